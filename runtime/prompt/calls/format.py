"""The description of a call format, and how a call is written in it.

A format is described by example: NAME, ID, ARGUMENTS, KEY and VALUE stand for what changes from call to call.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

NAME = "NAME"
ID = "ID"
ARGUMENTS = "ARGUMENTS"

ID_LENGTH = 9  # of an id that a model writes, in letters and digits

_FIELD = re.compile(rf"(?<!_)({NAME}|{ID}|{ARGUMENTS})")  # but not the end of [CALL_ID]
_TAG = re.compile(r"<[^<>\s]+(?:[>=]| \w+=)|\[[A-Z_]+\]")  # <call>, <call=, <call name= or [CALL]
_WORD = re.compile(rf"{_TAG.pattern}|\w+|\S")


class Call(NamedTuple):
    name: str
    arguments: Any  # decoded JSON
    id: str = ""


@cache
def words_of(framing: str) -> tuple[str, ...]:
    """The tags, words and signs in a format's own text. Models vary in the white space between them."""
    return tuple(_WORD.findall(framing))


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How values are written: as JSON, or with other quotes, spacing or constants."""

    quote: str | None = None  # goes around a string, which then has no escapes, while keys have no quotes
    comma: str = ", "
    colon: str = ": "
    true: str = "true"
    false: str = "false"
    null: str = "null"
    sorts_keys: bool = False

    def write(self, value: Any) -> str:
        if value is None:
            return self.null
        if isinstance(value, bool):
            return self.true if value else self.false
        if self.quote is None:  # a template's `tojson`, which spells what is nested as JSON does
            return json.dumps(value, ensure_ascii=False, separators=(self.comma, self.colon))
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        if isinstance(value, dict):
            members = (f"{key}{self.colon}{self.write(value[key])}" for key in self.in_order(value))
            return f"{{{self.comma.join(members)}}}"
        return json.dumps(value)

    def in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)


JSON = Notation()


@dataclass(frozen=True)
class Listing:
    """Arguments that are written one after the other, and not as an object."""

    argument: str  # with KEY and VALUE
    separator: str = ""
    notation: Notation = JSON  # of the values
    quotes_strings: bool = False  # if not, only the tool's schema tells the string "1" from the number

    def __post_init__(self) -> None:
        assert re.findall("KEY|VALUE", self.argument) == ["KEY", "VALUE"], f"{self.argument!r} needs KEY, then VALUE"

    @cached_property
    def framing(self) -> tuple[str, str, str]:
        """What stands before the key, between the key and the value, and after the value."""
        before, between, after = re.split("KEY|VALUE", self.argument)
        return before, between, after

    def write(self, arguments: Any) -> str:
        before, between, after = self.framing
        return self.separator.join(
            f"{before}{key}{between}{self.write_value(value)}{after}" for key, value in arguments.items()
        )

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) and not self.quotes_strings else self.notation.write(value)


@dataclass(frozen=True)
class CallFormat:
    """How a model writes the calls of one turn. The writer, the parser and the grammar all follow from this."""

    call: str  # with NAME, ARGUMENTS and perhaps ID
    arguments: Notation | Listing = JSON
    separator: str | None = "\n"  # between two calls; None if a turn holds only one
    opening: str = ""  # around all the calls of a turn
    closing: str = ""
    in_header: bool = False  # all that precedes the arguments is the header of a channel, which the splitter reads
    variants: tuple["CallFormat", ...] = ()  # what the model was also trained to write, though no template does

    def __post_init__(self) -> None:
        fields = [field for field in self.pieces[1::2] if field != ID]
        assert fields == [NAME, ARGUMENTS], f"{self.call!r} needs NAME, then ARGUMENTS, once each"

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        """The call's own text and its fields, in turns."""
        return tuple(_FIELD.split(self.call))

    @cached_property
    def head(self) -> str:
        """All that precedes the first call's first field."""
        return self.opening + self.pieces[0]

    @cached_property
    def tag(self) -> str:
        """What announces a call, even after text. A format without one is only known at the start of an answer."""
        match = _TAG.match(self.head)
        return match[0] if match and not self.in_header else ""

    @cached_property
    def around_object(self) -> tuple[str, str] | None:
        """If a call is one JSON object that has the name in it: what stands before that object, and after it."""
        if not self.pieces[0].endswith('{"name": "'):
            return None
        return self.call.partition("{")[0], self.call.rpartition("}")[2]

    @cached_property
    def framing(self) -> str:
        """All of the format's own text, in which to look for control tokens."""
        arguments = self.arguments
        inner = arguments.argument if isinstance(arguments, Listing) else arguments.quote or ""
        return " ".join([self.opening, self.call, self.closing, inner])

    @property
    def has_id(self) -> bool:
        return ID in self.pieces

    def write(self, calls: Iterable[Call]) -> str:
        return self.opening + (self.separator or "").join(map(self.write_call, calls)) + self.closing

    def write_call(self, call: Call) -> str:
        fields = {NAME: call.name, ID: call.id, ARGUMENTS: self.arguments.write(call.arguments)}
        return "".join(fields.get(piece, piece) for piece in self.pieces)
