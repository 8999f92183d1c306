"""A conversation to marked text, through one chat template.

Without its marks, the text is what the template makes of the conversation. Only `tools_first` changes it, by moving
the template's own passage about tools. The whole conversation is rendered at once: templates rewrite history, so the
rendering of fewer messages says nothing about positions in this one.
"""

from datetime import datetime
from typing import Any, NamedTuple

from runtime.errors import InvalidRequestError
from runtime.prompt.blocks import Outline
from runtime.prompt.conversation import Conversation, Text
from runtime.prompt.dialect import SYSTEM, THINK_TAGS, USER, learn, turn
from runtime.prompt.marks import CUT, MARK, SLOT, common_ends, transfer, unmarked
from runtime.prompt.template import Template, Variables
from runtime.prompt.tokenizer import Tokenizer
from runtime.prompt.turns import Writer, defused, describe_tools

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"})


class _Passage(NamedTuple):
    """What a template adds to a prompt for its tools."""

    text: str
    is_turn: bool  # it has control tokens of its own around it, so it cannot go inside the system message


class Renderer:
    def __init__(self, source: str, tokenizer: Tokenizer, date: datetime | None) -> None:
        self._template = Template(source, tokenizer.named_tokens)
        self._tokenizer = tokenizer
        self._date = date
        self.dialect = learn(self._template)
        self.thinks = THINK_TAGS[0] in source or THINK_TAGS[0] in tokenizer.control_ids

    def render(self, conversation: Conversation, outline: Outline) -> str:
        variables = self._variables(conversation)
        writer = Writer(outline, self.dialect, self._tokenizer)
        tools = writer.tools()
        preface, passage = "", None
        if tools and not self.dialect.has_tools:
            preface, tools = describe_tools(tools), []
        elif tools and conversation.tools_first:
            passage = self._late_passage(tools, variables)
            preface = SLOT if passage and not passage.is_turn else ""
        turns = writer.turns(preface)
        if conversation.prefill:
            last = conversation.messages[-1]
            if last.role != "assistant" or "tool_calls" in turns[-1]:
                raise InvalidRequestError("only a final assistant message that ends in text can be continued")
            turns[-1]["content"] += f"{CUT} "  # the space shows whether the template trims

        reply = not conversation.prefill
        plain = self._template.render(unmarked(turns), unmarked(tools) or None, variables, reply=reply)
        try:
            text = transfer(self._template.render(turns, tools or None, variables, reply=reply), plain)
        except InvalidRequestError:  # the template checks something that the marks changed
            text = plain
        if passage:
            text = self._move(passage, text)
        return _cut(text) if conversation.prefill else text

    def opens_thinking(self, conversation: Conversation) -> bool:
        """Whether the reply starts inside a <think> that the prompt has opened."""
        if not self.thinks:
            return False
        if conversation.prefill:
            text = "".join(block.text for block in conversation.messages[-1].blocks if isinstance(block, Text))
        else:
            text = self._probe([turn("user", USER)], None, self._variables(conversation)).rpartition(USER)[2]
        return text.rfind(THINK_TAGS[0]) > text.rfind(THINK_TAGS[1])

    def _variables(self, conversation: Conversation) -> Variables:
        for name in conversation.template_options:
            if name in _RESERVED or name in self._tokenizer.named_tokens:
                raise InvalidRequestError(f"{name!r} is set by the server, and cannot be a chat template option")
        now = self._date or datetime.now()  # one instant for all the renderings of a request
        return defused(conversation.template_options, self._tokenizer) | {"strftime_now": lambda f: now.strftime(f)}

    def _probe(self, turns: list[Any], tools: list[Any] | None, variables: Variables) -> str:
        try:
            return self._template.render(turns, tools, variables)
        except InvalidRequestError:
            return ""

    def _late_passage(self, tools: list[Any], variables: Variables) -> _Passage | None:
        """The text that tools insert after the system text. None if they come first anyway, or cannot be cut out."""
        turns = [turn("system", SYSTEM), turn("user", USER)]
        full = self._probe(turns, tools, variables)
        first_mark = MARK.search(full)
        if not first_mark or not 0 <= full.find(SYSTEM) < first_mark.start():
            return None
        full, bare = full.partition(SYSTEM)[2], self._probe(turns, None, variables).partition(SYSTEM)[2]
        head, tail = common_ends(full, bare)
        if not bare or head + tail != len(bare):
            return None
        # The insertion could as well start earlier, for as long as it ends in what precedes it.
        length = len(full) - len(bare)
        for start in range(head, -1, -1):
            text = full[start : start + length]
            runs, controls = self._tokenizer.split(text)
            if controls and not runs[0] and not runs[-1].strip():
                return _Passage(text, is_turn=True)
            if full[start - 1] != text[-1]:
                break
        return _Passage(full[head : head + length], is_turn=False)

    def _move(self, passage: _Passage, text: str) -> str:
        before, found, after = text.partition(passage.text)
        if not found:  # its wording depends on the conversation
            return text.replace(f"{SLOT}\n\n", "").replace(SLOT, "")
        if not passage.is_turn:
            return (before + after).replace(SLOT, found.strip())
        bos = self._tokenizer.named_tokens.get("bos_token", "")
        # A BOS that opens every turn, as SmolLM2's does, belongs to the system turn.
        start = len(bos) if before.startswith(bos) and not found.startswith(bos) else 0
        return before[:start] + found + before[start:] + after


def _cut(text: str) -> str:
    before, found, after = text.rpartition(CUT)
    if not found:
        raise InvalidRequestError("the model's chat template drops the final assistant message: it cannot be continued")
    before = before.replace(CUT, "")
    return before if after.startswith(" ") else before.rstrip()
