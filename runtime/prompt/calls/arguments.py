"""Reads a call's arguments in its format's notation, and writes them out as JSON while they come.

It takes what is unambiguous, such as Python's quotes and constants, but never guesses what is missing. If it gives up,
what it has written is not a whole JSON object.
"""

import json
import re
from contextlib import suppress
from typing import Any

from runtime.prompt.calls.cursor import Cursor, MismatchError, Reading, Sink
from runtime.prompt.calls.format import Listing, Notation, words_of
from runtime.prompt.calls.schema import Branch, SchemaReader

_MAX_DEPTH = 100
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPED = '"\\/bfnrtu'
_TELLING_CHARACTERS = 8
_MAY_BE_NO_STRING = re.compile(r"[\s\d\[{-]|true|false|null|none", re.IGNORECASE)
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"""[^\n<>:=,(){}"']+""")
_PLAIN = {'"': re.compile(r'[^"\\]+'), "'": re.compile(r"[^'\\]+")}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def load(source: str) -> Any:
    """Decoded JSON. Python also reads NaN and lone surrogates, which no client could."""
    try:
        value = json.loads(source)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MismatchError from None
    return value


class ArgumentReader:
    def __init__(self, cursor: Cursor, sink: Sink, quote: str | None = None) -> None:
        """`quote` is that of a `Notation`. JSON's and Python's are always known."""
        self._cursor = cursor
        self._sink = sink
        self._quote = quote

    def value(self, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        first = yield from cursor.peek()
        if first in ("{", "[") and depth < _MAX_DEPTH:
            yield from self._container(first, depth + 1)
        elif _WORD.match(first):
            word = yield from cursor.take_run(_WORD)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MismatchError
            self._sink(_CONSTANTS.get(word, word))
        else:
            self._sink('"')
            yield from self._string(self._characters)
            self._sink('"')

    def key(self) -> Reading[str]:
        yield from self._cursor.skip_space()
        if bare := (yield from self._cursor.take_run(_BARE_KEY)):
            return bare.rstrip()
        pieces: list[str] = []
        yield from self._string(pieces.append)
        return "".join(pieces)

    def listing(self, listing: Listing, after: str, schema: dict[str, Any]) -> Reading[None]:
        """The arguments up to the first of the words in `after`, which is the rest of the call."""
        cursor = self._cursor
        before_key, before_value, after_value = listing.framing
        key_end = before_value.lstrip()[:1]
        tagged_key = re.compile(rf"[^\n<>{re.escape(key_end)}]+")
        reader = SchemaReader(schema)
        self._sink("{")
        comma = ""
        while not (yield from self._sees_any(words_of(after))):
            yield from cursor.expect(before_key)
            key = yield from self.key() if listing.quotes_strings else cursor.take_run(tagged_key)
            yield from cursor.expect(before_value)
            self._sink(f"{comma}{quoted(key.strip())}: ")
            comma = ", "
            if listing.quotes_strings:
                yield from self.value()
                yield from cursor.accept(listing.separator)
                continue
            yield from cursor.take(before_value[len(before_value.rstrip()) :])
            followers = words_of(before_key)[:1] + words_of(after)
            yield from self._bare_value(after_value.rstrip(), followers, reader, reader.of_argument(key.strip()))
        self._sink("}")

    def _container(self, opening: str, depth: int) -> Reading[None]:
        cursor = self._cursor
        closing = "}" if opening == "{" else "]"
        yield from cursor.expect(opening)
        self._sink(opening)
        comma = ""
        while not (yield from cursor.accept(closing)):
            self._sink(comma)
            comma = ", "
            if opening == "{":
                key = yield from self.key()
                yield from cursor.expect(":")
                self._sink(f"{quoted(key)}: ")
            yield from self.value(depth)
            if not (yield from cursor.accept(",")):
                yield from cursor.expect(closing)
                break
        self._sink(closing)

    def _characters(self, text: str) -> None:
        self._sink(quoted(text)[1:-1])

    def _string(self, sink: Sink) -> Reading[None]:
        cursor = self._cursor
        if self._quote and (yield from cursor.take(self._quote)):
            yield from cursor.until([self._quote], sink)
            yield from cursor.expect(self._quote)
            return
        quote = yield from cursor.peek()
        if quote not in _PLAIN:
            raise MismatchError
        yield from cursor.take(quote)
        while True:
            yield from cursor.take_run(_PLAIN[quote], sink)
            if (yield from cursor.take(quote)):
                return
            sink((yield from self._escaped_character()))

    def _escaped_character(self) -> Reading[str]:
        cursor = self._cursor
        if (yield from cursor.take("\\'")):
            return "'"
        escape = yield from cursor.peek(2)
        if len(escape) == 2 and escape[1] not in _ESCAPED:  # as in a regex or a path; Python keeps such a backslash too
            yield from cursor.take("\\")
            return "\\"
        if escape == "\\u":
            escape = yield from cursor.peek(6)
            if "\\ud800" <= escape.lower() < "\\udc00":  # the first half of a pair
                escape = yield from cursor.peek(12)
        if not escape:
            raise MismatchError
        character: str = load(f'"{escape}"')
        yield from cursor.take(escape)
        return character

    def _bare_value(
        self, closing: str, followers: tuple[str, ...], reader: SchemaReader, branches: list[Branch]
    ) -> Reading[None]:
        """A string streams. What may be another value is held, since only its whole text tells its type."""
        types = {branch["type"] for branch in branches}
        start = "" if types == {"string"} else (yield from self._cursor.peek(_TELLING_CHARACTERS))
        if types == {"string"} or ("string" in types and not _MAY_BE_NO_STRING.match(start)):
            self._sink('"')
            yield from self._bare_text(closing, followers, self._characters)
            self._sink('"')
        else:
            pieces: list[str] = []
            yield from self._bare_text(closing, followers, pieces.append)
            self._sink(_typed("".join(pieces), reader, branches))

    def _bare_text(self, closing: str, followers: tuple[str, ...], sink: Sink) -> Reading[None]:
        """There are no escapes, so a closing tag is part of the text unless the call goes on properly after it."""
        while needle := (yield from self._cursor.until([closing, closing.lstrip()], sink)):
            yield from self._cursor.take(needle)
            if (yield from self._sees_any(followers)):
                return
            sink(needle)
        raise MismatchError

    def _sees_any(self, words: tuple[str, ...]) -> Reading[bool]:
        for word in words:
            if (yield from self._cursor.sees(word)):
                return True
        return False


def read_arguments(
    cursor: Cursor, sink: Sink, notation: Notation | Listing, after: str, schema: dict[str, Any]
) -> Reading[None]:
    """`after` is what follows them in the call."""
    if isinstance(notation, Listing):
        yield from ArgumentReader(cursor, sink).listing(notation, after, schema)
    elif (yield from cursor.sees("{")):
        yield from ArgumentReader(cursor, sink, notation.quote).value()
    else:
        raise MismatchError


def _typed(text: str, reader: SchemaReader, branches: list[Branch]) -> str:
    """The JSON of a bare value: what it spells, if the schema allows that type or no string, and else its text."""
    cursor = Cursor()
    cursor.feed(text.strip())
    cursor.has_ended = True
    pieces: list[str] = []
    with suppress(MismatchError):
        next(ArgumentReader(cursor, pieces.append).value(), None)
        spelt = json.loads("".join(pieces), parse_int=len)  # only types count, and `int` limits digits
        is_whole = cursor.offset == len(text.strip()) and not isinstance(spelt, str)
        may_be_text = any(branch["type"] == "string" for branch in branches)
        if is_whole and (not may_be_text or any(reader.fits(spelt, branch) for branch in branches)):
            return "".join(pieces)
    return quoted(text)
