"""Writes the grammar of a chat reply: reasoning, and then tool calls, a constrained answer or free text."""

import json

from runtime.errors import InvalidRequestError
from runtime.prompt.calls.grammar import CallGrammar
from runtime.prompt.conversation import Constraint, Conversation, Tool, ToolChange
from runtime.prompt.grammars.constraints import constraint_grammar
from runtime.prompt.grammars.lark import ANY_TEXT, Lark, either, text, without
from runtime.prompt.templates.render import Renderer
from runtime.prompt.tokenizer import Tokenizer


def callable_tools(conversation: Conversation) -> list[Tool]:
    """The tools that the reply may call."""
    if conversation.tool_choice == "none":
        return []
    allowed = conversation.allowed_tools
    if unknown := sorted((allowed or set()) - {tool.name for tool in conversation.tools}):
        raise InvalidRequestError(f"tool_choice: the tool {unknown[0]!r} is allowed, but `tools` does not have it")
    if conversation.tool_choice == "required" and conversation.forced_tool is not None:
        allowed = frozenset([conversation.forced_tool])
    blocks = (block for message in conversation.messages if message.role == "system" for block in message.blocks)
    is_removed = {block.name: block.is_removal for block in blocks if isinstance(block, ToolChange)}
    offered = [tool for tool in conversation.tools if not is_removed.get(tool.name)]
    tools = [tool for tool in offered if allowed is None or tool.name in allowed]
    if conversation.tool_choice == "required" and not tools:
        wanted = "a tool" if conversation.forced_tool is None else f"the tool {conversation.forced_tool!r}"
        raise InvalidRequestError(f"tool_choice: {wanted} must be called, but `tools` does not offer it")
    return tools


def binds_calls(conversation: Conversation, tools: list[Tool]) -> bool:
    """Whether calls need a grammar: one is required, a tool is strict, or only one call is allowed."""
    is_limited = conversation.tool_choice == "required" or not conversation.parallel_tool_calls
    return any(is_limited or tool.strict for tool in tools)


class ReplyGrammar:
    """Writes the grammar for one conversation."""

    def __init__(self, renderer: Renderer, tokenizer: Tokenizer, conversation: Conversation) -> None:
        self._renderer = renderer
        self._conversation = conversation
        self._lark = Lark(tokenizer)
        self._in_thinking = renderer.opens_thinking(conversation)
        # A prefill that is not reasoning is the start of the answer.
        self._reasoning = renderer.reasoning if self._in_thinking or not conversation.prefill else None
        self._budget = conversation.thinking_budget if self._reasoning else None
        # Under a budget, the answer must not open reasoning that the budget would not see.
        barred_start = self._reasoning.header_starts[0] if self._reasoning and self._budget is not None else ""
        self._calls = CallGrammar(self._lark, renderer.dialect.calls, barred_start)

    def build(self, constraint: Constraint | None) -> str | None:
        """Returns None if the reply is free."""
        conversation = self._conversation
        tools = callable_tools(conversation)
        bars_tools = conversation.tool_choice == "none" or conversation.allowed_tools is not None
        is_limited = (conversation.tools and bars_tools) or self._budget is not None
        if not (constraint or is_limited or binds_calls(conversation, tools)):
            return None

        required = conversation.tool_choice == "required"
        if constraint and constraint.kind != "json_schema" and not required:
            tools = []
        lead = self._lead(is_free=not (required or constraint))
        header = self._lark.framing(self._reasoning.answer_opening) if self._reasoning else ""
        if constraint and not (tools or lead or header):
            return json.dumps({"grammars": [constraint_grammar(constraint)]})

        choices = []
        if not required:
            if constraint:
                answer = self._lark.part(constraint_grammar(constraint))
            else:
                answer = f"{self._calls.prose(None if tools else conversation.tools)}?"
            choices.append(f"{header} {answer}")
        if tools:
            calls = self._call_choices(tools, required=required, after_text=not (required or constraint))
            choices.append(calls if self._renderer.dialect.calls.in_header else f"{header} {calls}")
        return self._lark.finish(f"{lead} {either(*choices)}", "the tools' schemas" if tools else "the format")

    def _call_choices(self, tools: list[Tool], *, required: bool, after_text: bool) -> str:
        conversation = self._conversation
        # A model that was not trained to call tools does not know when to stop calling them.
        knows_when_to_stop = self._renderer.dialect.has_calls or not required
        many = conversation.parallel_tool_calls and conversation.forced_tool is None and knows_when_to_stop
        return self._calls.calls(tools, required=required, many=many, after_text=after_text)

    def _lead(self, *, is_free: bool) -> str:
        """What precedes the answer: the rest of open reasoning, or all of it if that is allowed."""
        lark = self._lark
        format = self._reasoning
        is_forced = self._conversation.tool_choice == "required" and not (format and format.answer_channel)
        # A forced call starts as it will in the history. Free text has room for any space after the reasoning.
        unreasoned = self._renderer.ahead_of_calls(self._conversation) if is_forced else ""
        if format is None:
            return lark.framing(unreasoned)
        gap = format.gap if format.answer_channel or not (is_free or is_forced) else unreasoned
        if self._in_thinking:
            return f"{self._thought(format.closing)} {lark.framing(gap)}"

        # Without channels, a constrained answer that starts with the tag could not be told from reasoning.
        may_think = is_free or (bool(self._renderer.signs) and self._conversation.asks_for_thinking)
        if not may_think or not (lark.is_token(format.header_starts[0]) or self._budget is not None):
            return lark.framing(unreasoned)
        space = "" if format.markers else '"\\n"?'
        return f"({space} {lark.framing(format.opening)} {self._thought(format.closing)} {lark.framing(gap)})?"

    def _thought(self, closing: str) -> str:
        """Reasoning and its closing tag, which is forced once the budget is spent."""
        lark = self._lark
        if self._budget == 0:
            return lark.framing(closing)
        limit = [] if self._budget is None else [f"max_tokens={self._budget}"]
        unclosed = f"{lark.rule(lark.terminal(ANY_TEXT + without(closing)), *limit)} {lark.framing(closing)}"
        if lark.is_token(closing):
            return unclosed
        # A tag of plain text must be in the same terminal. At the limit, llguidance takes the first of the two.
        closed = lark.rule(f"{ANY_TEXT} {text(closing)}", ", ".join(["lazy", *limit]))
        return either(unclosed, closed) if limit else closed
