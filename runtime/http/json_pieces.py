"""Encodes a reply as JSON a piece at a time. The encoder holds the GIL, so a thread would not let other streams run."""

from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

_CHOICES_DEPTH = 1  # a list this near the top holds choices, each of which may be large; deeper ones hold tokens
_TOKENS_AT_ONCE = 64


def json_pieces(value: Any, min_bytes: int) -> Iterator[bytes]:
    """Only the last piece has fewer than `min_bytes`."""
    piece = bytearray()
    for fragment in _fragments(value, 0):
        piece += fragment
        if len(piece) >= min_bytes:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _fragments(value: Any, depth: int) -> Iterator[bytes]:
    if type(value) is dict and value:
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(str(key)))
            yield from _fragments(item, depth + 1)
        yield b"}"
    elif type(value) is list and value and depth <= _CHOICES_DEPTH:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _fragments(item, depth + 1)
        yield b"]"
    elif type(value) is list and value:
        for start in range(0, len(value), _TOKENS_AT_ONCE):
            yield b"," if start else b"["
            yield encode(value[start : start + _TOKENS_AT_ONCE])[1:-1]  # without its brackets
        yield b"]"
    else:
        yield encode(value)
