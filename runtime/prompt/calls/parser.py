"""Parses the tool calls out of a reply, while it is being generated.

A call that has been announced cannot be taken back. So one is held while its arguments are short, and is given back as
text if it is malformed, cut short, or names no tool. Longer arguments stream. If they go wrong after that, they stay
unfinished JSON, which no client runs, and the rest of the call is text. The time is linear in the reply's length.

A near miss without the usual tag is *doubtful*, since prose could quote it. It is held to its end, and counts only if
its line ends there.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtime.prompt.calls.arguments import ArgumentReader, load, read_arguments
from runtime.prompt.calls.cursor import Cursor, MismatchError, Reading
from runtime.prompt.calls.format import ARGUMENTS, ID, JSON, NAME, Call, CallFormat, Listing, Notation, words_of
from runtime.prompt.calls.formats import HERMES
from runtime.prompt.calls.spelling import Written, id_suffix, spellings
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta
from runtime.prompt.scanner import Trimmer

HELD_CHARACTERS = 64  # of arguments

_ID = re.compile(r"[\w-]+")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")
_MAX_NESTING = 2  # of objects under "function"


@dataclass
class _Call:
    """The call that is being read."""

    name: str = ""
    id: str = ""
    is_first: bool = True  # of its run
    arguments_start: int | None = None  # an offset in the reply
    notation: Notation | Listing = JSON  # of the arguments
    held: list[str] = field(default_factory=list)  # the JSON of the arguments, until the call is announced
    num_characters: int = 0  # of that JSON
    passed_on_to: int = 0  # the offset up to which the reply has become that JSON
    is_announced: bool = False
    has_arguments: bool = False  # they are complete
    has_other_keys: bool = False  # its object has members that were skipped


class CallParser:
    """`tools` has the schema of each tool that may be called.

    `vouched` says that a grammar keeps the model to its own format. With `after_text`, a call may also follow text.
    With `in_reasoning`, calls count only if the reply ends with them. `after_empty_thought` says how the prompt ended.
    """

    def __init__(
        self,
        own: CallFormat,
        tools: Mapping[str, dict[str, Any]],
        *,
        vouched: bool,
        after_text: bool,
        in_reasoning: bool = False,
        after_empty_thought: bool = False,
    ) -> None:
        self._own = own
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._vouched = vouched
        self._in_reasoning = in_reasoning
        self._after_empty_thought = after_empty_thought
        formats = (own, *own.variants) if vouched else spellings(own)
        self._formats = [format for format in formats if not format.in_header and (format.tag or not in_reasoning)]
        self._tags = {format.tag for format in self._formats if format.tag and after_text}
        # An id that follows the arguments is worth a short wait.
        streams_at_once = vouched and ID not in own.call.partition(ARGUMENTS)[2]
        self._held_characters = 0 if streams_at_once else HELD_CHARACTERS

        self._cursor = Cursor()
        self._trimmer = Trimmer()
        self._reading = self._reply()
        self._out: list[Delta] = []
        self.text_offsets: list[int] = []  # for each `TextDelta` of the latest result, its start in all that was fed
        self._text_offset = 0  # of the next text

        self._call = _Call()
        self._is_doubtful = False  # whether the format being tried is a doubtful near miss
        self._waiting: list[Delta] = []  # calls that count only if the right thing follows them
        self._is_closed = False  # the reasoning has been closed, so the reply did not end with them
        self._start = 0  # the offset at which the current run of calls starts
        self._header = ""  # the channel header ahead of that run, if any
        self._gap: str | None = None  # the white space between the reply's text and that run, if text came first

    def for_reasoning(self) -> "CallParser":
        """Another one, for the calls with which reasoning may end."""
        return CallParser(self._own, self._tools, vouched=self._vouched, after_text=True, in_reasoning=True)

    def feed(self, text: str) -> list[Delta]:
        self._cursor.feed(text)
        return self._resume()

    def flush(self, *, is_closed: bool = False) -> list[Delta]:
        """What was held back. `is_closed` says that the text was reasoning, and that more follows it."""
        self._is_closed = is_closed
        self._cursor.has_ended = True
        return self._resume()

    def address(self, name: str, header: str) -> None:
        """After a flush: what follows is a message that this header addresses to a tool."""
        self._cursor.has_ended = False
        self._reading = self._addressed(name, header)

    def _resume(self) -> list[Delta]:
        self._out = []
        self.text_offsets = []
        next(self._reading, None)
        return self._out

    def _reply(self, *, has_called: bool = False) -> Reading[None]:
        cursor = self._cursor
        formats = self._formats
        while True:
            self._text_offset = text_start = cursor.offset
            space = yield from cursor.skip_space()
            if has_called:
                self._text_offset = text_start = cursor.offset
                space = ""
            while not (yield from self._calls_in_any(formats)):
                self._pass_text(space + cursor.since(text_start + len(space)))
                if not (yield from cursor.until(self._tags, self._pass_text)):
                    self._add_text(self._trimmer.flush())
                    return
                formats = [format for format in self._formats if format.tag]
                text_start = cursor.offset
                space = ""
                self._gap = self._trimmer.held
            self._trimmer.flush()
            self._gap = None
            formats = self._formats
            has_called = True

    def _addressed(self, name: str, header: str) -> Reading[None]:
        self._call = _Call(name)
        self._header = header
        self._is_doubtful = False
        self._start = self._cursor.offset
        with suppress(MismatchError):  # the header has left no doubt that this is a call
            yield from self._arguments(JSON, "")
        self._announce()
        self._header = ""
        yield from self._reply(has_called=True)

    def _calls_in_any(self, formats: Iterable[CallFormat]) -> Reading[bool]:
        """Read calls in the first format that fits. If none does, stop as far on as any came."""
        cursor = self._cursor
        self._start = furthest = cursor.offset
        for format in formats:
            cursor.seek(self._start)
            try:
                yield from self._calls(format)
                return True
            except MismatchError:
                furthest = max(furthest, cursor.offset)
        cursor.seek(furthest)
        return False

    def _calls(self, format: CallFormat) -> Reading[None]:
        cursor = self._cursor
        if self._vouched and not format.tag and not (yield from cursor.sees(format.head)):
            raise MismatchError  # the grammar took this for prose
        self._is_doubtful = format not in (self._own, *self._own.variants) and format.tag != HERMES.tag
        self._waiting = []
        yield from cursor.expect(format.opening)
        goes_on = yield from self._one_call(format)
        while goes_on:
            end = cursor.offset
            yield from cursor.accept("," if format.opening.endswith("[") else ";")
            try:
                goes_on = yield from self._one_call(format, is_first=False)
            except MismatchError:
                cursor.seek(end)
                break
        yield from self._closing(format.closing)
        if self._in_reasoning:
            yield from cursor.skip_space()
            if (yield from cursor.peek()) or self._is_closed:
                raise MismatchError
        elif self._is_doubtful:
            end = cursor.offset
            if "\n" not in (yield from cursor.skip_space()) and (yield from cursor.peek()):
                raise MismatchError
            cursor.seek(end)
        self._out += self._waiting

    def _one_call(self, format: CallFormat, *, is_first: bool = True) -> Reading[bool]:
        """Returns False if the call went wrong after it was announced."""
        self._call = call = _Call(is_first=is_first)
        try:
            closing = yield from self._object_call(format) if format.around_object else self._fields(format)
        except MismatchError:
            if not call.is_announced:
                raise
            if not call.has_arguments:
                return False
            closing = format.pieces[-1].lstrip('"}')
        self._announce()
        yield from self._closing(closing)
        return True

    def _fields(self, format: CallFormat) -> Reading[str]:
        """Read a call up to the end of its last field, and return what is to follow that."""
        *pieces, closing = format.pieces
        for piece in pieces:
            if piece == NAME:
                yield from self._cursor.skip_space()
                yield from self._name()
            elif piece == ID:
                self._call.id = yield from self._cursor.take_run(_ID)
            elif piece == ARGUMENTS:
                yield from self._arguments(format.arguments, closing)
            else:
                yield from self._cursor.expect(piece)
        return closing

    def _name(self) -> Reading[None]:
        """The longest name that comes next. Text is held only while it may become one."""
        for name in self._names:
            if (yield from self._cursor.take(name)):
                self._call.name = name
                return
        raise MismatchError

    def _object_call(self, format: CallFormat) -> Reading[str]:
        """As `_fields`, for a call that is a JSON object. Its keys may come in any order."""
        assert format.around_object
        before, after = format.around_object
        yield from self._cursor.expect(before)
        yield from self._object(0, skips_other_keys=bool(format.tag) and not self._is_doubtful)
        # Inside tags, a name alone is a call without arguments. Beside other keys it is not, as they may be meant so.
        may_lack_arguments = format.tag and not self._call.has_other_keys
        if not self._call.name or not (self._call.has_arguments or may_lack_arguments):
            raise MismatchError
        if not self._call.has_arguments:
            self._add_json("{}")
        elif self._is_doubtful and self._is_definition():
            raise MismatchError
        return after

    def _is_definition(self) -> bool:
        """Whether the model has only repeated the tool's own entry in the prompt."""
        schema = self._tools[self._call.name]
        return bool(schema) and load("".join(self._call.held)) == schema

    def _object(self, nesting: int, *, skips_other_keys: bool) -> Reading[None]:
        cursor = self._cursor
        call = self._call
        yield from cursor.expect("{")
        while True:
            key = yield from ArgumentReader(cursor, self._add_json).key()
            yield from cursor.expect(":")
            holds_object = yield from cursor.sees("{")
            if key == "function" and holds_object and nesting < _MAX_NESTING:
                yield from self._object(nesting + 1, skips_other_keys=skips_other_keys)
            elif key in _ARGUMENT_KEYS and holds_object and not call.has_arguments:
                yield from self._arguments(JSON, "")
            elif skips_other_keys or key in (*_ARGUMENT_KEYS, "name", "function", "id", "type"):
                pieces: list[str] = []
                yield from ArgumentReader(cursor, pieces.append).value()
                self._take_member(key, load("".join(pieces)))
            else:
                raise MismatchError
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")

    def _take_member(self, key: str, value: Any) -> None:
        call = self._call
        if key in ("name", "function"):
            if call.name or not isinstance(value, str) or value not in self._tools:
                raise MismatchError
            call.name = value
        elif key in _ARGUMENT_KEYS:  # some models quote the object, as OpenAI's wire format does
            if call.has_arguments or not isinstance(value, str) or not isinstance(load(value), dict):
                raise MismatchError
            self._add_json(JSON.write(load(value)))
            call.has_arguments = True
        elif key == "id" and isinstance(value, str):
            call.id = value
        elif (key, value) != ("type", "function"):
            call.has_other_keys = True

    def _arguments(self, notation: Notation | Listing, after: str) -> Reading[None]:
        call = self._call
        call.arguments_start = self._cursor.offset
        call.notation = notation
        call.passed_on_to = self._cursor.offset
        try:
            yield from read_arguments(self._cursor, self._add_json, notation, after, self._tools.get(call.name, {}))
        except MismatchError:
            stands = call.is_announced or self._header
            if stands and (yield from self._cursor.peek()):
                self._cursor.seek(call.passed_on_to)  # so that the word at fault is text too
            raise
        call.has_arguments = True

    def _closing(self, framing: str) -> Reading[None]:
        """Go past what there is of it. The call is whole without it, and the reply may end inside it."""
        cursor = self._cursor
        for word in words_of(framing):
            if not (yield from cursor.accept(word)):
                start = cursor.offset
                yield from cursor.skip_space()
                rest = yield from cursor.peek(len(word))
                if not (word.startswith(rest) and (yield from cursor.take(rest))):
                    cursor.seek(start)

    @property
    def _must_wait(self) -> bool:
        return self._in_reasoning or self._is_doubtful

    def _add_json(self, text: str) -> None:
        call = self._call
        call.passed_on_to = self._cursor.offset
        if call.is_announced:
            self._out += [CallDelta(text)] if text else []
            return
        call.held.append(text)
        call.num_characters += len(text)
        if call.name and call.num_characters > self._held_characters and not self._must_wait:
            self._announce()

    def _announce(self) -> None:
        call = self._call
        if call.is_announced:
            return
        call.is_announced = True
        arguments = "" if call.arguments_start is None else self._cursor.since(call.arguments_start)
        # Only the first call's head tells the format. A later one's would hold all the calls before it.
        head = self._header + self._cursor.since(self._start).removesuffix(arguments) if call.is_first else ""
        written = Written(head, arguments, call.notation, self._gap, self._after_empty_thought)
        suffix = id_suffix(self._own, Call(call.name, None, call.id), written)
        out = self._waiting if self._must_wait else self._out
        out += CallStart(call.name, suffix), CallDelta("".join(call.held))

    def _pass_text(self, text: str) -> None:
        """White space at the end is held, since it is dropped if a call follows."""
        self._add_text(self._trimmer.feed(text) if self._tags else text)

    def _add_text(self, text: str) -> None:
        if text:
            self._out.append(TextDelta(text))
            self.text_offsets.append(self._text_offset)
            self._text_offset += len(text)
