"""Ends a reply at a stop string or at a match of a `stop_regex`, wherever the pieces of its text are cut.

The match that ends first counts, and of those the longest. Text is held back for as long as a match may begin in it.
A pattern is tried after each character, so `$` is the end of the text so far. One with `\\b` or `\\B` depends on the
character after it, and is tried one character later.
"""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import re2

from runtime.errors import InvalidRequestError
from runtime.prompt.patterns import Regex, compile_linear, is_structure, pieces
from runtime.prompt.scanner import Scanner

_MAX_REGEX_BYTES = 2**20
# A search is linear, but held text is searched again with each token, in the thread that serves all streams.
_SLOW_S = 0.001  # of CPU time for one token; a usual one takes a fiftieth of it
_MAX_SLOW_TOKENS = 64


class _Stop(NamedTuple):
    name: str  # as the caller gave it
    ending: Regex  # matches at the end of a text
    is_late: bool  # its match includes one more character


class _Stops(NamedTuple):
    each: list[_Stop]
    ending: Regex  # any of theirs
    beginning: Regex  # matches the end of a text that more text could turn into a match


@lru_cache(maxsize=32)
def compile_stops(strings: tuple[str, ...], patterns: tuple[str, ...]) -> _Stops:
    named = [(string, pieces(re2.escape(string))) for string in strings]
    named += [(pattern, _checked_pieces(pattern)) for pattern in patterns]
    are_late = [r"\b" in parts or r"\B" in parts for _, parts in named]
    endings = [f"(?:{''.join(parts)}){'(?s:.)' * is_late}" for (_, parts), is_late in zip(named, are_late, strict=True)]
    # A pattern matches the beginning of one of its matches if each of its pieces may give way to the end of the text.
    beginnings = ["".join(part if is_structure(part) else rf"(?:{part}|\z)" for part in parts) for _, parts in named]
    beginning = _at_end(*beginnings)  # first, as it is the largest
    each = [
        _Stop(name, _at_end(ending), is_late)
        for (name, _), ending, is_late in zip(named, endings, are_late, strict=True)
    ]
    return _Stops(each, _at_end(*endings), beginning)


def _checked_pieces(pattern: str) -> list[str]:
    parts = pieces(pattern)
    try:
        if unusable := {r"\C", r"\Q"}.intersection(parts):
            raise ValueError(f"invalid escape sequence: {min(unusable)}")
        regex = compile_linear("".join(parts), _MAX_REGEX_BYTES // 8)
    except ValueError as error:
        raise InvalidRequestError(
            f"stop_regex: {pattern[:80]!a} cannot be used ({str(error)[:120]}); "
            "write it in RE2's syntax, which has no look-around and no back-references, and with small counts"
        ) from None
    if regex.search(b""):
        raise InvalidRequestError(f"stop_regex: {pattern[:80]!a} matches the empty text; make it need a character")
    return parts


def _at_end(*patterns: str) -> Regex:
    """RE2 runs such a regex backwards from the end, and only as far as it can match."""
    alternatives = "|".join(f"(?:{pattern})" for pattern in patterns)
    try:
        return compile_linear(rf"(?:{alternatives})\z", _MAX_REGEX_BYTES)
    except ValueError:
        raise InvalidRequestError("stop_regex: with the stop strings it is too large; use fewer or shorter") from None


class StringStops:
    """Once `matched` is set, the reply is over."""

    def __init__(self, strings: Sequence[str], keep: bool) -> None:
        self.matched: str | None = None
        self._scanner = Scanner(strings)
        self._keep = keep

    def feed(self, text: str, *, final: bool) -> str:
        """Returns the text that is now sure to be part of the reply."""
        text, self.matched, _ = self._scanner.feed(text)
        if self.matched:
            return text + self.matched if self._keep else text
        return text + self._scanner.flush() if final else text


class PatternStops:
    """Like `StringStops`. `matched` is the string or the pattern, as in SGLang."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[str], keep: bool) -> None:
        self.matched: str | None = None
        self._stops = compile_stops(tuple(strings), tuple(patterns))
        self._keep = keep
        self._text = b""  # the last byte that was given out, which `^` and `\b` depend on, and then what is held
        self._start = 0  # of what is held
        self._num_slow = 0

    def feed(self, text: str, *, final: bool) -> str:
        started = time.thread_time()
        end = self._advance(text, final=final)
        self._num_slow += time.thread_time() - started > _SLOW_S
        if self._num_slow > _MAX_SLOW_TOKENS and not final:
            raise InvalidRequestError("stop_regex: it takes too long to search; use a simpler one, with short matches")
        released = self._text[self._start : end]
        if released:
            self._text = self._text[end - 1 :]
            self._start = 1
        return released.decode()

    def _advance(self, text: str, *, final: bool) -> int:
        """Take in the text, and return how far it can be given out."""
        for character in text:
            before = len(self._text)
            self._text += character.encode()
            if self._stops.ending.search(self._text, self._start):
                return self._earliest_stop(self._text, before, self._stops.each)
        if not final:
            return self._stops.beginning.search(self._text, self._start).start()
        # To `\b`, the end of the reply is like a space.
        late = [stop for stop in self._stops.each if stop.is_late]
        return self._earliest_stop(self._text + b" ", len(self._text), late)

    def _earliest_stop(self, text: bytes, last_character: int, stops: list[_Stop]) -> int:
        """Where the reply ends, by the stops that match at the text's end. With none, before its last character."""
        found = []
        for stop in stops:
            if match := stop.ending.search(text, self._start):
                found.append((last_character if stop.is_late else len(text), match.start(), stop.name))
        if not found:
            return last_character
        end, start, self.matched = min(found)
        return end if self._keep else start


def stops_of(strings: Sequence[str], patterns: Sequence[str], *, keep: bool) -> StringStops | PatternStops | None:
    """`keep` leaves the match in the text."""
    strings = [string for string in strings if string]
    if patterns:
        return PatternStops(strings, patterns, keep)
    return StringStops(strings, keep) if strings else None
