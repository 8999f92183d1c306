"""The ways in which models set their reasoning apart, and the one splitter that reads them all.

A reply is a row of parts. A *header* opens one and names its channel, and a closing marker ends it. `<think>` is the
plainest case: a header with no name, and then an answer with no header.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from runtime.prompt.conversation import ThinkingDelta
from runtime.prompt.parser_names import find_by_name
from runtime.prompt.replies.alignment import Passage
from runtime.prompt.scanner import Scanner, Trimmer

ReplyStart: TypeAlias = Literal["undecided", "thinking", "answer"]  # where the prompt leaves the reply

_FIRST_SIGN = 0xDC00  # a lone surrogate, which no bytes decode to
_RECIPIENT = re.compile(r"to= ?(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    opening: str  # the usual header of the reasoning
    closing: str
    gap: str = ""  # what usually follows the closing, up to the answer or its header
    header_starts: tuple[str, ...]
    header_end: str = ""
    answer_channel: str = ""  # how the answer's header begins, if it has one. Any other channel is reasoning
    markers: tuple[str, ...] = ()  # control tokens that count anywhere in a reply, but never when spelt as text
    endings: tuple[str, ...] = ()  # control tokens that end a reply

    @property
    def answer_opening(self) -> str:
        return self.answer_channel + self.header_end if self.answer_channel else ""

    @property
    def padding(self) -> str:
        """What models put between the tags and the thought."""
        return "\n" if self.gap.isspace() else ""

    def written(self, thought: str) -> str:
        """A reply up to its answer, as the model usually writes it."""
        return f"{self.opening}{self.padding}{thought}{self.padding}{self.closing}{self.gap}{self.answer_opening}"

    def signs(self, control_ids: Container[str]) -> dict[str, str]:
        """For each marker that is a token, the character that stands for that token in the splitter's input."""
        tokens = [marker for marker in self.markers if marker in control_ids]
        return {marker: chr(_FIRST_SIGN + index) for index, marker in enumerate(tokens)}


THINK = ReasoningFormat(opening="<think>", closing="</think>", gap="\n\n", header_starts=("<think>",))
THOUGHT_CHANNEL = ReasoningFormat(  # Gemma 4's
    opening="<|channel>thought\n",
    closing="<channel|>",
    header_starts=("<|channel>",),
    header_end="\n",
    markers=("<|channel>", "<channel|>"),
    endings=("<turn|>", "<|tool_response>"),
)
HARMONY = ReasoningFormat(  # gpt-oss's
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    gap="<|start|>assistant",
    header_starts=("<|channel|>", "<|start|>", "to="),  # a header may name a recipient ahead of its channel
    header_end="<|message|>",
    answer_channel="<|channel|>final",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    endings=("<|return|>", "<|call|>"),
)
BRACKETS = ReasoningFormat(opening="[THINK]", closing="[/THINK]", header_starts=("[THINK]",))  # Mistral's

_THINK_NAMES = "think qwen3 qwen3_thinking deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 olmo3 nemotron_v3 nemotron_3"

# By the names that --reasoning-parser takes, of which the first is ours. A template is searched for them in this order.
_FORMATS: dict[tuple[str, ...], ReasoningFormat] = {
    ("gpt_oss", "openai_gptoss"): HARMONY,
    ("gemma4",): THOUGHT_CHANNEL,
    ("mistral",): BRACKETS,
    tuple(_THINK_NAMES.split()): THINK,
}


def find_format(template_source: str, control_ids: Container[str], name: str | None = None) -> ReasoningFormat | None:
    """The format that --reasoning-parser names, or else that the template writes.

    A model with a token for <think> may use it under any template.
    """
    if named := find_by_name("--reasoning-parser", name, _FORMATS):
        return named
    for format in _FORMATS.values():
        if format.opening.strip() in template_source:
            return format
    return next((format for format in (THINK, BRACKETS) if format.opening in control_ids), None)


def is_reasoning_tag(token_text: str) -> bool:
    """Whether any format writes this around its reasoning."""
    return any(token_text in format.written("") for format in _FORMATS.values())


class Address(NamedTuple):
    """A header that sends its message to a tool. The message follows as if it were answer."""

    tool: str
    header: str


Piece: TypeAlias = ThinkingDelta | Address | str  # a string is more of the answer


class ThinkingSplitter:
    """Splits a reply into reasoning and answer. It drops headers, markers, and the newlines around the reasoning.

    A state machine. Each state is a method that takes the end of what was fed, and returns what is left for the next.
    """

    def __init__(
        self, format: ReasoningFormat, signs: Mapping[str, str], start: ReplyStart, tools: Container[str] = ()
    ) -> None:
        """A header may address its message to one of `tools`."""

        def signed(text: str) -> str:
            for marker, sign in signs.items():
                text = text.replace(marker, sign)
            return text

        self._tools = tools if format.answer_channel else ()
        self._speaker = format.gap  # a prompt ends with it, and so does a rendering ahead of a call's header
        self._markers = {ord(sign): marker for marker, sign in signs.items()}
        self._header_starts = tuple(map(signed, format.header_starts))
        self._header_end = signed(format.header_end)
        self._closing = signed(format.closing)
        self._answer_channel = signed(format.answer_channel)
        self._in_header = Scanner(filter(None, [self._header_end, self._closing]))
        self._in_thinking = Scanner([self._closing, *signs.values()])
        self._in_answer = Scanner(signs.values()) if signs else None

        states = {"undecided": self._undecided, "thinking": self._thinking, "answer": self._answer}
        self._state: Callable[[str], str] = states[start]
        self._out: list[Piece] = []
        self._held: list[str] = []  # the space ahead of what may be a header, or the header so far
        self._tag = ""  # what has come of a header's start
        self._skips_newlines = start == "thinking"
        self._trimmer = Trimmer("\n")
        self._has_thought = False
        self._separator = ""  # is due ahead of more reasoning

        # These count characters.
        self._num_fed = 0
        self._answer_length = 0
        self._passages: list[Passage] = []  # of the answer, in what was fed

    @property
    def is_thinking(self) -> bool:
        return self._state == self._thinking

    def feed(self, text: str, *, final: bool) -> list[Piece]:
        """More of the reasoning, and more of the answer, in the reply's order. A header that is cut short is lost."""
        self._num_fed += len(text)
        self._out = []
        while text:
            text = self._state(text)
        if final and self.is_thinking:
            self._add_thinking(self._in_thinking.flush())
        elif final and self._state == self._undecided:
            self._answer("".join(self._held) + self._tag)
        return self._out

    def sources(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """For each unbroken piece of this stretch of the answer: its offset in what was fed, and its length."""
        index = bisect_right(self._passages, start, key=attrgetter("text_offset"))
        while start < end:
            passage = self._passages[index - 1]
            piece_end = min(end, self._passages[index].text_offset) if index < len(self._passages) else end
            yield passage.raw_offset + start - passage.text_offset, piece_end - start
            start = piece_end
            index += 1

    def _undecided(self, text: str) -> str:
        """Where a header may start. Whatever else comes is the answer."""
        if not self._tag:
            body = text.lstrip()
            self._held.append(text[: len(text) - len(body)])
            text = body
        text = self._tag + text
        self._tag = ""
        for start in self._header_starts:
            if text.startswith(start):
                self._cross(start)
                return text.removeprefix(start)
        if any(start.startswith(text) for start in self._header_starts):
            self._tag = text
            return ""
        self._state = self._answer
        return "".join(self._held) + text

    def _header(self, text: str) -> str:
        before, marker, rest = self._in_header.feed(text)
        self._held.append(before)
        if marker == self._closing:
            self._cross(marker)
        elif marker:
            self._enter_message("".join(self._held))
        return rest

    def _enter_message(self, header: str) -> None:
        written = header.translate(self._markers)
        recipient = _RECIPIENT.search(written)
        # SentencePiece may put a space ahead of the channel's name.
        is_answer = self._answer_channel and self._answer_channel in header.replace(" ", "")
        if recipient and recipient[1] in self._tools:
            own_part = written.rpartition(self._speaker)[2]
            self._out.append(Address(recipient[1], own_part + self._header_end.translate(self._markers)))
        elif not is_answer:
            self._start_thinking()
            return
        self._state = self._answer
        self._skips_newlines = False

    def _thinking(self, text: str) -> str:
        before, marker, rest = self._in_thinking.feed(self._skip_newlines(text))
        self._add_thinking(before)
        if marker:
            self._cross(marker)
        return rest

    def _answer(self, text: str) -> str:
        text = self._skip_newlines(text)
        before, marker, rest = self._in_answer.feed(text) if self._in_answer else (text, None, "")
        if before:
            self._add_answer(before, self._num_fed - len(text))
        if marker:
            self._cross(marker)
        return rest

    def _cross(self, marker: str) -> None:
        """Go on in the state that a marker leads to. One that makes no sense where it stands is only dropped."""
        if marker in self._header_starts and self._header_end:
            self._held = [marker]
            self._state = self._header
        elif marker in self._header_starts:
            self._start_thinking()
        elif marker == self._closing:
            self._held = []
            self._skips_newlines = self._skips_newlines or self._state != self._answer
            self._state = self._undecided if self._answer_channel else self._answer

    def _start_thinking(self) -> None:
        self._state = self._thinking
        self._skips_newlines = True
        self._trimmer.flush()
        self._separator = "\n" if self._has_thought else ""

    def _skip_newlines(self, text: str) -> str:
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        return text

    def _add_thinking(self, text: str) -> None:
        if text := self._trimmer.feed(text):
            self._out.append(ThinkingDelta(self._separator + text))
            self._separator = ""
            self._has_thought = True

    def _add_answer(self, text: str, raw_offset: int) -> None:
        last = self._passages[-1] if self._passages else None
        if last is None or raw_offset - last.raw_offset != self._answer_length - last.text_offset:
            self._passages.append(Passage(raw_offset, self._answer_length))
        self._answer_length += len(text)
        self._out.append(text)
