"""Tokens to draft from, with a hashed index of their n-grams.

A slot of the index holds only the latest position, and a reader checks the tokens there. So a collision can lose a
match, but costs no time and never makes a false one.
"""

from array import array
from collections.abc import Sequence

import numpy as np

END = -1  # closes each output in a history, so that no draft spans two
MAX_TOKENS = 1 << 17  # a text that outgrows this drops its older half
MAX_MATCH = 16  # longer matches count as this long, when they are looked up

_ORDERS = (1, 2, 4, 8)
_FACTORS = (0x2545F491, 0x1B873593, 0x27D4EB2F, 0x165667B1, 0x3C6EF373, 0x2C1B3C6D, 0x297A2D39, 0x0B5297A5)


class Text:
    __slots__ = ("_indexed", "_table", "dropped", "tokens")

    def __init__(self) -> None:
        self.tokens = array("i", [END] * MAX_MATCH)
        self.dropped = 0
        self._indexed = MAX_MATCH
        self._table = array("i", [0])

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens.extend(tokens)
        size = len(self.tokens)
        if size > MAX_TOKENS:
            self.dropped += size - MAX_TOKENS // 2
            self.tokens = self.tokens[-MAX_TOKENS // 2 :]
            size = len(self.tokens)
            self._table = array("i", [0])
        if 4 * size > len(self._table):
            self._table = array("i", [0]) * (4 << size.bit_length())
            self._indexed = MAX_MATCH
        mask = len(self._table) - 1
        start = self._indexed
        if size - start < 12:
            for position in range(start, size):
                for key in keys(self.tokens, position):
                    self._table[key & mask] = position
        else:
            view = np.frombuffer(self.tokens, np.int32)
            key = np.zeros(size - start, np.int32)
            for back, factor in enumerate(_FACTORS, 1):
                key += view[start - back : size - back] * factor
                if back in _ORDERS:
                    np.frombuffer(self._table, np.int32)[key & mask] = np.arange(start, size, dtype=np.int32)
        self._indexed = size

    def find(self, keys: Sequence[int]) -> list[int]:
        mask = len(self._table) - 1
        return [position for key in keys if (position := self._table[key & mask])]


def keys(tokens: Sequence[int], end: int) -> list[int]:
    found = []
    key = 0
    for back, factor in enumerate(_FACTORS, 1):
        key += tokens[end - back] * factor
        if back in _ORDERS:
            found.append(key)
    return found
