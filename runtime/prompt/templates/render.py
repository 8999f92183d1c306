"""Renders a conversation through a chat template, as text with a mark around each block.

Without its marks, the text is what the template makes of the conversation, with three exceptions: `tools_first` moves
the tools, past calls are written as the model spelt them, and a prefill that the template would cut is appended.
The whole conversation is rendered at once, because templates rewrite history: the rendering of fewer messages says
nothing about positions in this one.
"""

from datetime import datetime
from functools import partial
from typing import NamedTuple

from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.calls.detection import SAMPLE
from runtime.prompt.conversation import Conversation, Text, ToolResult
from runtime.prompt.marks import OWN_SYSTEM, SLOT, Located, absent_labels, marked_json, transfer_marks, unmarked
from runtime.prompt.outline import Outline
from runtime.prompt.replies.reasoning import THINK, find_format
from runtime.prompt.templates import prefill
from runtime.prompt.templates.dialect import learn_dialect
from runtime.prompt.templates.image_parts import mark_placeholders
from runtime.prompt.templates.omissions import with_omissions_told
from runtime.prompt.templates.printable import printable
from runtime.prompt.templates.probes import (
    QUESTION,
    RESULT,
    SYSTEM,
    USER,
    answering,
    attempt,
    calling,
    probe_tool,
    turn,
)
from runtime.prompt.templates.template import Template, Variables
from runtime.prompt.templates.tool_passage import Attempt, ToolPassage, find_late_passage, mark_ends, move_ahead
from runtime.prompt.templates.turns import TurnWriter, defused, describe_tools
from runtime.prompt.tokenizer import Tokenizer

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


class Parsers(NamedTuple):
    """The values of --tool-call-parser and --reasoning-parser."""

    calls: str | None = None
    reasoning: str | None = None


class _ToolPlacement(NamedTuple):
    tools: list[Located]  # for the template; none if it has no wording for them
    preface: str  # goes ahead of the system text: the built-in wording, or the place for the passage
    passage: ToolPassage | None  # the template's text for the tools, if that must move ahead of the system text


class Renderer:
    """One chat template, and what was learned about it at start-up."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, date: datetime | None, parsers: Parsers, placeholder: str = ""
    ) -> None:
        self._template = Template(source, tokenizer.named_tokens, placeholder)
        self._tokenizer = tokenizer
        self._date = date
        self.dialect = learn_dialect(self._template, parsers.calls)
        self.reasoning = find_format(source, tokenizer.control_ids, parsers.reasoning)
        self.signs = self.reasoning.signs(tokenizer.control_ids) if self.reasoning else {}

    def render(self, conversation: Conversation, outline: Outline, budget: Budget) -> str:
        variables = self._variables(conversation, budget)
        probe = partial(attempt, self._template, variables=variables, budget=budget)
        writer = TurnWriter(outline, self.dialect, self._tokenizer, budget)
        tools, preface, passage = self._place_tools(writer.tools(), probe, tools_first=conversation.tools_first)
        turns = writer.turns(preface, has_tools=bool(tools))

        ending = None  # a prefilled turn that the template cannot write
        format = self.reasoning or THINK
        if conversation.prefill:
            if conversation.messages[-1].role != "assistant" or "tool_calls" in turns[-1]:
                raise InvalidRequestError("only a final assistant message that ends in text can be continued")
            if prefill.loses_some(turns, format, partial(probe, tools=tools, reply=False)):
                ending = turns.pop()
            else:
                turns[-1] = prefill.with_cut(turns[-1])
        is_cut = conversation.prefill and ending is None
        reply = conversation.opens_reply and not is_cut

        # The template runs twice. Marks might change what it does, so the true text is the one without them, and the
        # rendering with them only tells where each block lies.
        text = self._template.render(unmarked(turns), unmarked(tools), variables, budget, reply=reply)
        if with_marks := probe(turns, tools, reply=reply):  # else the template checks something that they changed
            shown = with_marks + (ending["content"] if ending else "")
            _check_nothing_is_dropped(writer.required_labels, shown, outline)
            text = writer.respeller.apply(transfer_marks(with_marks, text), partial(self._dropped_thought, variables))
        if outline.images:
            text = mark_placeholders(text, self._template.placeholder, turns, outline.images)
        if preface and OWN_SYSTEM in text:
            text = _with_own_system(text, probe, has_tools=bool(tools))
        if passage:
            text = move_ahead(passage, text, self._tokenizer)
        if tools and self.dialect.splits_tools:
            text = mark_ends(text, tools, probe, self._tokenizer)
        if ending:
            return prefill.appended(text, self._handover(variables, budget), ending, format)
        return prefill.up_to_cut(text) if is_cut else text

    def opens_thinking(self, conversation: Conversation) -> bool:
        """Whether the reply starts inside reasoning that the prompt has opened."""
        if not self.reasoning:
            return False
        if not conversation.prefill:
            budget = Budget()
            last_blocks = conversation.messages[-1].blocks
            after_result = self.dialect.has_calls and bool(last_blocks) and isinstance(last_blocks[-1], ToolResult)
            text = self._handover(self._variables(conversation, budget), budget, after_result=after_result)
        elif self.signs:  # a caller's text has no markers, whatever it spells
            return False
        else:
            text = "".join(block.text for block in conversation.messages[-1].blocks if isinstance(block, Text))
        return text.rfind(self.reasoning.opening) > text.rfind(self.reasoning.closing)

    def ahead_of_calls(self, conversation: Conversation) -> str:
        """What the template will write between this prompt, or the reasoning that it opens, and a reply's calls."""
        asked, ahead = self._up_to_calls(self._variables(conversation, Budget()))
        if self.reasoning and self.opens_thinking(conversation):
            _, has_closing, gap = ahead.rpartition(self.reasoning.closing)
            return gap if has_closing else self.reasoning.gap
        return ahead.removeprefix(asked) if ahead.startswith(asked) and not conversation.prefill else ""

    def expects_thinking(self, conversation: Conversation) -> bool:
        """Whether the model is all but sure to open a channel for reasoning. If the answer has one, it always does."""
        if not self.reasoning or not self.signs or conversation.prefill:
            return False
        return conversation.asks_for_thinking or bool(self.reasoning.answer_channel)

    def printed_day(self) -> int:
        """The ordinal of today if the template prints the date, and else 0."""
        return self._now().toordinal() if self.dialect.prints_date else 0

    def _place_tools(self, tools: list[Located], probe: Attempt, *, tools_first: bool) -> _ToolPlacement:
        if tools and not self.dialect.has_tools:
            return _ToolPlacement([], describe_tools(map(marked_json, tools), self.dialect.calls), None)
        tools = self._fitted(tools, probe)
        passage = find_late_passage(tools, probe, self._tokenizer) if tools and tools_first else None
        return _ToolPlacement(tools, SLOT if passage and not passage.is_turn else "", passage)

    def _fitted(self, tools: list[Located], probe: Attempt) -> list[Located]:
        """The tools, each in a form that the template can print and of which it loses no text."""

        def render(tool: Located) -> str:
            return probe([QUESTION], [tool])

        if tools and not probe([QUESTION], tools):
            tools = [printable(tool, lambda form: bool(render(form))) for tool in tools]
        if self.dialect.splits_tools:
            tools = [with_omissions_told(tool, self.dialect.hidden_parameters, render) for tool in tools]
        return tools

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

    def _up_to_calls(self, variables: Variables) -> tuple[str, str]:
        """What follows a user's text: in a prompt that ends there, and in a history, up to the reply's calls."""
        written = self.dialect.calls.write([SAMPLE])
        if self.dialect.has_calls:
            reply = [calling(SAMPLE.arguments, name=SAMPLE.name), answering(name=SAMPLE.name)]
        else:
            reply = [turn("assistant", written)]
        asked = attempt(self._template, [QUESTION], [probe_tool()], variables).rpartition(USER)[2]
        answered = attempt(self._template, [QUESTION, *reply], [probe_tool()], variables).rpartition(USER)[2]
        ahead, has_call, _ = answered.partition(written)
        return asked, ahead if has_call else ""

    def _dropped_thought(self, variables: Variables) -> str:
        """With thinking off, Qwen3's template ends a prompt with an empty thought that it leaves out of a history."""
        asked, ahead = self._up_to_calls(variables)
        rest = asked.removeprefix(ahead) if ahead and asked.startswith(ahead) else ""
        return rest if self.reasoning and self.reasoning.closing in rest else ""

    def _handover(self, variables: Variables, budget: Budget, *, after_result: bool = False) -> str:
        """What the template writes between a user's text, or a tool's result, and the reply."""
        if after_result:
            turns = [QUESTION, calling(), answering()]
            return attempt(self._template, turns, [probe_tool()], variables, budget).rpartition(RESULT)[2]
        return attempt(self._template, [QUESTION], None, variables, budget).rpartition(USER)[2]


def _with_own_system(text: str, probe: Attempt, *, has_tools: bool) -> str:
    """Replace `OWN_SYSTEM` with the system text that the template writes, under this request's options, if given none.

    It cannot go in as a message: SmolLM3's template would take the "/think" in it for an order.
    """
    for tools in [[probe_tool()], None] if has_tools else [None]:
        bare = probe([QUESTION], tools)
        before, found, after = probe([turn("system", SYSTEM), QUESTION], tools).partition(SYSTEM)
        is_same_around = found and bare.startswith(before) and bare.endswith(after)
        if is_same_around and (own := bare[len(before) : len(bare) - len(after)]):
            return text.replace(OWN_SYSTEM, own)
    return text.replace(f"\n\n{OWN_SYSTEM}", "")


def _check_nothing_is_dropped(labels: list[str], text: str, outline: Outline) -> None:
    if dropped := absent_labels(labels, text):
        raise InvalidRequestError(
            f"{outline.path_of(dropped[0])}: the model's chat template leaves this out of the prompt; "
            "move it into a message that the template shows, or start the server with another --chat-template"
        )
