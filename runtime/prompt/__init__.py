"""From conversations to tokens, and from tokens back to text and tool calls."""
