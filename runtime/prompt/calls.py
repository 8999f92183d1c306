"""Parses the tool calls out of a reply, in the Hermes and Llama 3 formats.

A call that has been announced cannot be taken back, and an agent would run one whose arguments were patched up. So
arguments are streamed only if a grammar guarantees that they are valid. Any other call is held until its JSON closes,
and is given back as text if it is malformed, cut short, or names no tool. The time is linear in the reply's length.
"""

import json
import re
from collections.abc import Callable, Container

from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta
from runtime.prompt.dialect import CallFormat
from runtime.prompt.scanner import Scanner, Trimmer

_SIGN_IN_STRING = re.compile(r'["\\\n]')
_SIGN_OUTSIDE_STRING = re.compile(r'["{}<]')
_HEAD = re.compile(r'\{\s*"name":\s*("(?:[^"\\]|\\.)*"),\s*"(?:arguments|parameters)":\s*\{')  # up to the arguments
_ARGUMENTS_DEPTH = 2  # in braces: the call's, and the arguments' own


class CallParser:
    """A state machine. Each state is a method that takes text, adds to `_out`, and returns what is left for the next.

    `vouched` says that a grammar guarantees the calls. With `after_text`, a call may also follow ordinary text.
    """

    def __init__(self, format: CallFormat, names: Container[str], *, vouched: bool, after_text: bool) -> None:
        self._opening = format.opening.strip()
        self._closing = format.closing.strip()
        self._names = names
        self._vouched = vouched
        self._scanner = Scanner([self._opening]) if self._opening and after_text else None
        self._trimmer = Trimmer()
        self._state: Callable[[str], str] = self._between
        self._out: list[Delta] = []
        self.text_offsets: list[int] = []  # for each `TextDelta` of the latest result, its start in all that was fed
        self._num_fed = 0
        self._next_text_offset = 0

        self._has_called = False
        self._expects_closing = False
        self._held: list[str] = []  # the space and tags ahead of the JSON, to give back if this turns out to be no call
        self._tag = ""  # the start of what may be a tag

        # The JSON of the current call.
        self._body: list[str] = []
        self._depth = 0
        self._in_string = False
        self._escaped = False  # the last character was a backslash
        self._streaming = False

    def feed(self, text: str) -> list[Delta]:
        self._num_fed += len(text)
        self.text_offsets = []
        while text:
            text = self._state(text)
        out = self._out
        self._out = []
        return out

    def flush(self) -> list[Delta]:
        self.text_offsets = []
        if self._streaming:
            return []
        if self._state == self._between and self._has_called and self._closing.startswith(self._tag):
            return []  # at most a closing tag that was cut short
        text = self._trimmer.flush() + "".join(self._held + self._body) + self._tag
        if self._scanner:
            text += self._scanner.flush()
        self._next_text_offset = self._num_fed - len(text)
        self._add_text(text)
        return self._out

    def _add_text(self, text: str) -> None:
        if text:
            self._out.append(TextDelta(text))
            self.text_offsets.append(self._next_text_offset)
            self._next_text_offset += len(text)

    def _between(self, text: str) -> str:
        """At the start of the reply, or after a call."""
        if not self._tag:
            may_have_semicolon = self._has_called and not self._opening  # Llama 3 puts one between two calls
            body = text.lstrip(" \t\r\n;" if may_have_semicolon else None)
            self._held.append(text[: len(text) - len(body)])
            if not body:
                return ""
            text = body
        text = self._tag + text
        self._tag = ""
        if self._expects_closing and text.startswith(self._closing):
            self._expects_closing = False
            self._held.clear()
            return text[len(self._closing) :]
        if text.startswith(self._opening):
            self._expects_closing = False
            self._held.append(self._opening)
            self._state = self._before_object
            return text[len(self._opening) :]
        if self._opening.startswith(text) or (self._expects_closing and self._closing.startswith(text)):
            self._tag = text
            return ""
        if self._has_called:
            self._held.clear()
        return self._give_back(text)

    def _text(self, text: str) -> str:
        """In ordinary text."""
        if self._scanner is None:
            self._add_text(text)
            return ""
        before, tag, after = self._scanner.feed(text)
        self._add_text(self._trimmer.feed(before))
        if tag:
            self._held += [self._trimmer.flush(), tag]
            self._state = self._before_object
        return after

    def _before_object(self, text: str) -> str:
        """After an opening tag, where the JSON should start."""
        body = text.lstrip()
        self._held.append(text[: len(text) - len(body)])
        if body.startswith("{"):
            self._state = self._object
            return body
        return self._give_back(body) if body else ""

    def _object(self, text: str) -> str:
        """Inside the call's JSON. Follows its strings and braces to its end."""
        if self._escaped:
            self._escaped = False
            self._take(text[0])
            return text[1:]
        pattern = _SIGN_IN_STRING if self._in_string else _SIGN_OUTSIDE_STRING
        match = pattern.search(text)
        if match is None:
            self._take(text)
            return ""
        sign = match[0]
        rest = text[match.end() :]
        if sign in "<\n":  # JSON cannot have these here, so a brace or a quote is missing
            self._take(text[: match.start()])
            return self._give_back(sign + rest)
        self._take(text[: match.end()])
        if sign == "\\":
            self._escaped = True
        elif sign == '"':
            self._in_string = not self._in_string
        elif sign == "{":
            self._depth += 1
            if self._depth == _ARGUMENTS_DEPTH and self._vouched and not self._streaming:
                self._start_streaming()
        else:
            self._depth -= 1
            if self._depth == 0:
                return self._finish(rest)
        return rest

    def _take(self, text: str) -> None:
        if not self._streaming:
            self._body.append(text)
        elif self._depth >= _ARGUMENTS_DEPTH and text:
            self._out.append(CallDelta(text))

    def _start_streaming(self) -> None:
        head = _HEAD.fullmatch("".join(self._body))
        name = _load(head[1]) if head else None
        if isinstance(name, str) and name in self._names:
            self._out += [CallStart(name), CallDelta("{")]
            self._streaming = True
            self._held.clear()
            self._body.clear()
        else:
            self._vouched = False

    def _finish(self, rest: str) -> str:
        if not self._streaming:
            call = self._parse("".join(self._body))
            if not call:
                return self._give_back(rest)
            self._out += call
        self._has_called = True
        self._expects_closing = bool(self._closing)
        self._reset(self._between)
        return rest

    def _parse(self, source: str) -> list[Delta]:
        """The deltas of a whole call, or [] if this JSON is no call."""
        call = _load(source)
        if not isinstance(call, dict):
            return []
        name = call.get("name")
        if not isinstance(name, str) or name not in self._names:
            return []
        arguments = call.get("arguments", call.get("parameters"))
        if self._opening and len(call) == 1:  # inside tags, a name alone is a call without arguments
            arguments = {}
        if isinstance(arguments, str):  # some models quote the object, as OpenAI's wire format does
            arguments = _load(arguments)
        if not isinstance(arguments, dict):
            return []
        return [CallStart(name), CallDelta(json.dumps(arguments, ensure_ascii=False))]

    def _give_back(self, rest: str) -> str:
        """What was held turned out to be no call, so pass it on as text."""
        text = "".join(self._held + self._body)
        self._next_text_offset = self._num_fed - len(rest) - len(text)
        self._add_text(self._trimmer.feed(text) if self._scanner else text)
        self._expects_closing = False
        self._reset(self._text)
        return rest

    def _reset(self, state: Callable[[str], str]) -> None:
        self._held.clear()
        self._body.clear()
        self._depth = 0
        self._in_string = False
        self._streaming = False
        self._state = state


def _load(source: str) -> object:
    """Decoded JSON, or None if it is not valid. Python also reads NaN and lone surrogates, which no client could."""
    try:
        value = json.loads(source)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value
