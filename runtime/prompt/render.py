"""Renders a conversation through a chat template, as text with a mark around each block.

Without its marks, the text is what the template makes of the conversation. Only `tools_first` changes it, by moving
the template's own passage about tools. The whole conversation is rendered at once, because templates rewrite history:
the rendering of fewer messages says nothing about positions in this one.
"""

from datetime import datetime
from typing import Any, NamedTuple

from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import Conversation, Text
from runtime.prompt.dialect import learn_dialect
from runtime.prompt.marks import CUT, MARK, SLOT, absent_labels, common_ends, transfer_marks, unmarked
from runtime.prompt.outline import Outline
from runtime.prompt.probes import SYSTEM, USER, turn
from runtime.prompt.reasoning import find_format
from runtime.prompt.template import Template, TemplateRefusalError, Variables
from runtime.prompt.tokenizer import Tokenizer
from runtime.prompt.turns import TurnWriter, defused, describe_tools

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"})

# A model that is told its effort in words knows three. The APIs have more.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class _ToolsPassage(NamedTuple):
    """What a template adds to a prompt for its tools."""

    text: str
    is_turn: bool  # it has control tokens of its own around it, so it cannot go inside the system message


class Renderer:
    def __init__(self, source: str, tokenizer: Tokenizer, date: datetime | None) -> None:
        self._template = Template(source, tokenizer.named_tokens)
        self._tokenizer = tokenizer
        self._date = date
        self.dialect = learn_dialect(self._template)
        self.reasoning = find_format(source, tokenizer.control_ids)
        self.signs = self.reasoning.signs(tokenizer.control_ids) if self.reasoning else {}

    def render(self, conversation: Conversation, outline: Outline, budget: Budget) -> str:
        variables = self._variables(conversation, budget)
        writer = TurnWriter(outline, self.dialect, self._tokenizer, budget)
        tools = writer.tools()
        preface = ""  # goes ahead of the system text
        passage = None
        if tools and not self.dialect.has_tools:
            preface = describe_tools(tools)
            tools = []
        elif tools and conversation.tools_first:
            passage = self._find_late_tools(tools, variables, budget)
            if passage and not passage.is_turn:
                preface = SLOT
        turns = writer.turns(preface)
        if conversation.prefill:
            last = conversation.messages[-1]
            if last.role != "assistant" or "tool_calls" in turns[-1]:
                raise InvalidRequestError("only a final assistant message that ends in text can be continued")
            turns[-1]["content"] += f"{CUT} "  # if the space survives, the template does not trim messages

        # The marks might change what a template does, so a second rendering without them gives the true text.
        reply = not conversation.prefill
        plain = self._template.render(unmarked(turns), unmarked(tools) or None, variables, budget, reply=reply)
        try:
            with_marks = self._template.render(turns, tools or None, variables, budget, reply=reply)
        except TemplateRefusalError:  # the template checks something that the marks changed
            text = plain
        else:
            if dropped := absent_labels(writer.required_labels, with_marks):
                raise InvalidRequestError(
                    f"{outline.path_of(dropped[0])}: the model's chat template leaves this out of the prompt; "
                    "move it into a message that the template shows, or start the server with another --chat-template"
                )
            text = transfer_marks(with_marks, plain)
        if passage:
            text = self._move_tools_ahead(passage, text)
        return _cut_after_prefill(text) if conversation.prefill else text

    def opens_thinking(self, conversation: Conversation) -> bool:
        """Whether the reply starts inside reasoning that the prompt has opened."""
        if not self.reasoning:
            return False
        if not conversation.prefill:
            budget = Budget()
            rendering = self._try_render([turn("user", USER)], None, self._variables(conversation, budget), budget)
            text = rendering.rpartition(USER)[2]
        elif self.signs:  # a caller's text has no markers, whatever it spells
            return False
        else:
            text = "".join(block.text for block in conversation.messages[-1].blocks if isinstance(block, Text))
        return text.rfind(self.reasoning.opening) > text.rfind(self.reasoning.closing)

    def expects_thinking(self, conversation: Conversation) -> bool:
        """Whether the model is all but sure to open a channel for reasoning. If the answer has one, it always does."""
        if not self.reasoning or not self.signs or conversation.prefill:
            return False
        return conversation.asks_for_thinking or bool(self.reasoning.answer_channel)

    def printed_day(self) -> int:
        """As `Prompt.day`."""
        return self._now().toordinal() if self.dialect.prints_date else 0

    def _now(self) -> datetime:
        return self._date or datetime.now()

    def _variables(self, conversation: Conversation, budget: Budget) -> Variables:
        for name in conversation.template_options:
            if name in _RESERVED or name in self._tokenizer.named_tokens:
                raise InvalidRequestError(f"{name!r} is set by the server, and cannot be a chat template option")
        now = self._now()  # one instant for all the renderings of a request
        options = defused(conversation.template_options, self._tokenizer, budget)
        if conversation.effort is not None and self.dialect.prints_effort:
            if conversation.effort not in _EFFORTS:
                raise InvalidRequestError(f"the reasoning effort must be one of {', '.join(_EFFORTS)}")
            options.setdefault("reasoning_effort", _EFFORTS[conversation.effort])
        return options | {"strftime_now": lambda format: now.strftime(format)}

    def _try_render(self, turns: list[Any], tools: list[Any] | None, variables: Variables, budget: Budget) -> str:
        try:
            return self._template.render(turns, tools, variables, budget)
        except TemplateRefusalError:
            return ""

    def _find_late_tools(self, tools: list[Any], variables: Variables, budget: Budget) -> _ToolsPassage | None:
        """The text that tools insert after the system text. None if they come first anyway, or cannot be cut out."""
        turns = [turn("system", SYSTEM), turn("user", USER)]
        full = self._try_render(turns, tools, variables, budget)
        first_mark = MARK.search(full)
        if not first_mark or not 0 <= full.find(SYSTEM) < first_mark.start():
            return None
        # Compare what follows the system text, with and without tools. The tools must be one insertion.
        full = full.partition(SYSTEM)[2]
        bare = self._try_render(turns, None, variables, budget).partition(SYSTEM)[2]
        head, tail = common_ends(full, bare)
        if not bare or head + tail != len(bare):
            return None
        # An insertion that ends in the character before it could equally start one character earlier.
        # Try each such start, in case one makes it a whole turn.
        length = len(full) - len(bare)
        for start in range(head, -1, -1):
            text = full[start : start + length]
            runs, controls = self._tokenizer.split(text)
            if controls and not runs[0] and not runs[-1].strip():
                return _ToolsPassage(text, is_turn=True)
            if full[start - 1] != text[-1]:
                break
        return _ToolsPassage(full[head : head + length], is_turn=False)

    def _move_tools_ahead(self, passage: _ToolsPassage, text: str) -> str:
        before, found, after = text.partition(passage.text)
        if not found:  # the passage's wording depends on the conversation, so it stays where it is
            return text.replace(f"{SLOT}\n\n", "").replace(SLOT, "")
        if not passage.is_turn:
            return (before + after).replace(SLOT, found.strip())
        bos = self._tokenizer.named_tokens.get("bos_token", "")
        # A BOS that opens every turn, as SmolLM2's does, belongs to the system turn.
        start = len(bos) if before.startswith(bos) and not found.startswith(bos) else 0
        return before[:start] + found + before[start:] + after


def _cut_after_prefill(text: str) -> str:
    """Drop what the template wrote after the prefilled reply, such as the end of the turn."""
    before, found, after = text.rpartition(CUT)
    if not found:
        raise InvalidRequestError("the model's chat template drops the final assistant message: it cannot be continued")
    before = before.replace(CUT, "")
    return before if after.startswith(" ") else before.rstrip()
