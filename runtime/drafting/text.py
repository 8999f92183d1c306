"""Tokens to draft from, with a hashed index of their last 1, 2, 4 and 8 tokens at each position.

A slot of the index holds only the latest position, and readers check the tokens there. So a collision can lose a
match, but it costs no time and never makes a false one.
"""

import sys
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

END = -1  # pads the start of a text, and closes each output in a history. A draft ends before any negative key
MAX_TOKENS = 1 << 18  # a text that outgrows this keeps its newer half
KEY_TOKENS = 8  # the longest n-gram in the index
MAX_MATCH = 16  # a match is checked this far back

_SLOTS_PER_TOKEN = 8  # at least, until the table has its largest size. A token writes to 4
_MAX_SLOTS = 1 << 20
_FEW = 16  # fewer tokens than this are indexed faster without numpy


def _keys(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> tuple[Any, ...]:
    """The hashes of the last 1, 2, 4 and 8 of these tokens. The factors are arbitrary odd numbers.

    Only the low bits are used, which are the same for Python's integers and for int32 arrays, which wrap around.
    """
    one = h * 0x2545F491
    two = one + g * 0x1B873593
    four = two + f * 0x27D4EB2F + e * 0x165667B1
    eight = four + d * 0x3C6EF373 + c * 0x2C1B3C6D + b * 0x297A2D39 + a * 0x0B5297A5
    return one, two, four, eight


class Text:
    """`tokens` only grows. When it is full, a new array takes its place, so a position in the old one stays good."""

    __slots__ = ("_num_indexed", "_table", "tokens")

    def __init__(self) -> None:
        self.tokens = array("i", [END]) * MAX_MATCH
        self._table = array("i")  # 0 is an empty slot
        self._num_indexed = MAX_MATCH

    @property
    def num_bytes(self) -> int:
        return sys.getsizeof(self.tokens) + sys.getsizeof(self._table)

    def extend(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) <= MAX_TOKENS:
            self.tokens.extend(tokens)
            return
        kept = MAX_TOKENS // 2
        self.tokens = (self.tokens[-kept:] + array("i", tokens[-kept:]))[-kept:]
        self._table = array("i")

    def last_keys(self) -> tuple[int, ...]:
        return _keys(*self.tokens[-KEY_TOKENS:])

    def find(self, keys: Sequence[int]) -> set[int]:
        """The positions that may follow the n-grams with these keys."""
        if self._num_indexed < len(self.tokens) or not self._table:
            self.index()
        table = self._table
        mask = len(table) - 1
        one, two, four, eight = keys
        return {table[one & mask], table[two & mask], table[four & mask], table[eight & mask]} - {0}

    def index(self) -> None:
        """Add the new tokens to the table. It doubles when it is full, so a token costs the same on average."""
        tokens = self.tokens
        end = len(tokens)
        if len(self._table) < _SLOTS_PER_TOKEN * end and len(self._table) < _MAX_SLOTS:
            self._table = array("i", [0]) * min(_SLOTS_PER_TOKEN << (end - 1).bit_length(), _MAX_SLOTS)
            self._num_indexed = MAX_MATCH
        table = self._table
        mask = len(table) - 1
        start = self._num_indexed
        self._num_indexed = end
        if end - start < _FEW:
            for position in range(start, end):
                for key in _keys(*tokens[position - KEY_TOKENS : position]):
                    table[key & mask] = position
            return
        token_view = np.frombuffer(tokens, np.int32)
        table_view = np.frombuffer(table, np.int32)
        positions = np.arange(start, end, dtype=np.int32)
        for keys in _keys(*(token_view[start - back : end - back] for back in range(KEY_TOKENS, 0, -1))):
            table_view.put(keys & mask, positions)
