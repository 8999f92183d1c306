"""Carries the way in which a model spelt a call to the next turn, inside the call's id.

Clients send back only a call's id, name and arguments. A template would write it in one way, where the model may have
written another, and the next turn would miss from there on. With the spelling in the id, the prompt has the text that
was generated, and still depends on the request alone.
"""

import re
from dataclasses import replace
from typing import NamedTuple, Self

from runtime.prompt.calls.format import ARGUMENTS, ID_LENGTH, JSON, NAME, Call, CallFormat, Listing, Notation
from runtime.prompt.calls.formats import NEAR_MISSES

_COMPACT_JSON = Notation(comma=",", colon=":")
_COMPACT_START = re.compile(r'\s*\{"[^"]*":[^ ]')
_GAPS = {"": "n", " ": "s", "\n": "l", "\n\n": "p"}
_SUFFIX = re.compile(r"_w([0-9]{1,2})(c?)([nslp]?)(e?)\Z")
_MODEL_ID = re.compile(f"[A-Za-z0-9]{{{ID_LENGTH}}}")


def spellings(own: CallFormat) -> tuple[CallFormat, ...]:
    """Every format in which a model with this one of its own is understood."""
    return own, *own.variants, *NEAR_MISSES


class Spelling(NamedTuple):
    format: CallFormat
    gap: str | None  # between the text ahead of the calls and the first of them; None leaves it to the template
    after_empty_thought: bool = False  # the prompt ended with one, which templates leave out of the history

    @classmethod
    def of(cls, call_id: str, own: CallFormat) -> Self | None:
        """None if the call is to be written as the template writes it."""
        match = _SUFFIX.search(call_id)
        if not match or int(match[1]) >= len(spellings(own)):
            return None
        format = spellings(own)[int(match[1])]
        if match[2] and format.arguments == JSON:
            format = replace(format, arguments=_COMPACT_JSON)
        gap = next((gap for gap, letter in _GAPS.items() if letter == match[3]), None)
        return cls(format, gap, bool(match[4]))


class Written(NamedTuple):
    """What is known of a call's text when it gets its id."""

    head: str  # all that precedes the arguments
    arguments: str  # their start
    notation: Notation | Listing  # in which they were read
    gap: str | None
    after_empty_thought: bool


def id_suffix(own: CallFormat, call: Call, written: Written) -> str:
    """The end of a call's id, such as `_w3cl`, or nothing if the template would write the call as the model did.

    After `_w` come the format's index in `spellings`, `c` for compact JSON, a letter of `_GAPS`, and `e` for an empty
    thought. Clients keep ids, so this code must stay as it is.
    """
    if own.has_id:  # the template prints the end of the id
        return f"_{call.id}" if _MODEL_ID.fullmatch(call.id) else ""

    def fits(format: CallFormat) -> bool:
        head = (format.opening + format.call.partition(ARGUMENTS)[0]).replace(NAME, call.name)
        is_same_kind = format.in_header == own.in_header and format.arguments == written.notation
        return is_same_kind and head.strip() == written.head.strip()

    code = str(next((index for index, format in enumerate(spellings(own)) if fits(format)), 0))
    if written.notation == JSON and _COMPACT_START.match(written.arguments):
        code += "c"
    if written.gap is not None:
        code += _GAPS.get(written.gap, "")
    if written.after_empty_thought:
        code += "e"
    return "" if code == "0" else f"_w{code}"
