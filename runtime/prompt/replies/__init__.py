"""From sampled tokens to deltas of text, reasoning and calls."""
