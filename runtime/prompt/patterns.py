"""Reads a caller's regular expression as far as its pieces, and compiles it with RE2, which cannot backtrack."""

import re
from typing import Any, TypeAlias

import re2

Regex: TypeAlias = Any  # re2 does not export its class

# An unclosed class or brace takes all the rest, so that no text is read twice.
_STRUCTURE = r"\(\?[a-zA-Z-]*[:)] | \(\?P?<\w+> | \(\?<?[=!] | [()|*+?] | \{\d+\} | \{\d*,\d*\}"
_ESCAPE = r"\\[pPx]\{[^}]*\}? | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\."
_CLASS = r"\[\^?\]?(?: \[:\^?\w+:\] | \\. | [^\]] )*+\]?"
_PIECE = re.compile(f"{_STRUCTURE} | {_ESCAPE} | {_CLASS} | .", re.VERBOSE | re.DOTALL)
_IS_STRUCTURE = re.compile(_STRUCTURE, re.VERBOSE)
_CODE_POINT = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_SPELLINGS = {r"\Z": r"\z", "{": r"\{"}


def pieces(pattern: str) -> list[str]:
    """Each character, class, escape, anchor, bracket and count. Python's and JavaScript's spellings become RE2's."""
    pattern = _CODE_POINT.sub(
        lambda found: rf"\x{{{found[found.lastindex]}}}" if found.lastindex else found[0], pattern
    )
    return list(map(_respelt, _PIECE.findall(pattern)))


def _respelt(piece: str) -> str:
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("(?") and piece.endswith(">"):  # nothing reads a group, and joined patterns may share a name
        return "(?:"
    return _SPELLINGS.get(piece, piece)


def is_structure(piece: str) -> bool:
    """Whether it groups, joins or repeats other pieces."""
    return _IS_STRUCTURE.fullmatch(piece) is not None


def compile_linear(pattern: str, max_bytes: int) -> Regex:
    """A regex for searching UTF-8 bytes. Raises ValueError with RE2's reason."""
    options = re2.Options()
    options.max_mem = max_bytes
    options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
