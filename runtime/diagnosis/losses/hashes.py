"""Two kinds of quick hash of a prompt's tokens: of its prefixes, and of its phrases wherever they stand.

Neither is cryptographic. They are compared only within one tenant, and never leave the process.
"""

from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.random import default_rng
from numpy.typing import ArrayLike, NDArray

from radix.tokens import IntArray

Hashes: TypeAlias = NDArray[np.uint32]

_MIXER = np.uint32(0x9E3779B1)
_ROUNDS = 1, 2, 4  # each joins neighbours so far apart, which makes runs of 8
_PHRASE_TOKENS = 15  # 8 neighbouring runs of 8 tokens
_STRIDE = 4  # a share is estimated from every 4th phrase


def prefix_hashes(tokens: IntArray, start: int = 0) -> Hashes:
    """Item i is of the first i tokens. They are sums of each token times a factor for its position, so they add up."""
    end = start + len(tokens)
    factors = _position_factors(1 << end.bit_length())[start:end]
    sums = np.zeros(len(tokens) + 1, np.uint32)
    np.cumsum(tokens.view(np.uint32) * factors, dtype=np.uint32, out=sums[1:])
    return sums


def phrase_hashes(tokens: IntArray) -> Hashes:
    """Item i is of the phrase that starts at token i: the least hash of a run in it. This is called winnowing.

    Neighbouring phrases mostly have the same hash, so a text has few distinct ones, but every stretch of it has some.
    """
    hashes = tokens.view(np.uint32)
    for gap in _ROUNDS:
        hashes = (hashes[:-gap] * _MIXER ^ hashes[gap:]) * _MIXER
        hashes ^= hashes >> np.uint32(15)
    for gap in _ROUNDS:
        hashes = np.minimum(hashes[:-gap], hashes[gap:])
    return hashes


def distinct(phrases: Hashes) -> Hashes:
    """Sorted, and without the repeats of neighbours."""
    changes = np.flatnonzero(phrases[1:] != phrases[:-1])
    return np.sort(np.concatenate([phrases[changes], phrases[-1:]]))


def least_phrase(phrases: Hashes, start: int, end: int) -> int:
    """A name for the text between two positions that most small edits leave as it is. 0 if the text is too short."""
    inside = phrases[start : max(end - _PHRASE_TOKENS + 1, 0)]
    return int(inside.min()) if len(inside) else 0


class KnownText:
    """Tells how much of any stretch of a new prompt is made of known phrases."""

    def __init__(self, phrases: Hashes, known: Hashes) -> None:
        sample = phrases[::_STRIDE]
        self._counts = np.zeros(len(sample) + 1, np.int64)  # of the known ones ahead of each
        if len(known):
            places = np.searchsorted(known, sample).clip(max=len(known) - 1)
            np.cumsum(known[places] == sample, out=self._counts[1:])

    def share(self, start: ArrayLike, end: ArrayLike) -> NDArray[np.float64]:
        """It takes positions, or arrays of them. A stretch that is shorter than a phrase has a share of 0."""
        most = len(self._counts) - 1
        first = np.clip((np.asarray(start) + _STRIDE - 1) // _STRIDE, 0, most)
        last = np.clip((np.asarray(end) - _PHRASE_TOKENS) // _STRIDE + 1, first, most)
        shares: NDArray[np.float64] = (self._counts[last] - self._counts[first]) / np.maximum(last - first, 1)
        return shares


@cache
def _position_factors(count: int) -> Hashes:
    """A longer table starts with the shorter ones. The factors are odd, so one changed token always changes a sum."""
    return default_rng(0).integers(2**32, size=count, dtype=np.uint32) | np.uint32(1)
