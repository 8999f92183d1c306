"""Learns when cached tokens come back, and from that what a slot is worth.

The chance of reuse in the next tick is a product of learned factors, one for each trait of the tokens and each
depending on their age, times 1 / age. With no evidence every factor is 1, worth falls with age, and the order is LRU's.

- Tokens that have not come back *yet* count as evidence for as long as they have waited, and no longer.
- It keeps a fixed number of samples. A new one replaces a random old one, which is how it forgets.
- The fit is iterative scaling, one factor at a time, so that no call does more than one pass over the samples.
"""

from bisect import bisect_right
from random import Random
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# Ages are in ticks, in bins of half an octave. The last bin is open.
AGES = sorted({0} | {int(2 ** (half / 2)) for half in range(49)})

_BINS = len(AGES)
_EDGES = np.array(AGES)
_WIDTHS = np.diff(AGES, append=2 * AGES[-1]).astype(np.float32)
_PRIOR = (1 / (_EDGES + _WIDTHS / 2 + 1)).astype(np.float32)
_AHEAD = np.clip(np.arange(_BINS) - np.arange(_BINS)[:, None] + 0.5, 0, 1) * _WIDTHS  # ticks, from mid-bin on
_OCTAVES = 32
_SAMPLES = 8192
_CONFIDENCE = 16.0  # the reuses that it takes to move a factor halfway from 1 to what was seen
_ROWS_PER_TICK = 128  # spaces the fits, so that they cost so many samples a tick
_NEVER = np.iinfo(np.int64).max


class Traits(NamedTuple):
    """What is known of a run of tokens at its last use. Only the order of magnitude of each counts."""

    uses: int  # how many sequences have run through these tokens
    turn: int  # how many times the sequence's conversation had come back
    length: int  # of the sequence
    tail: int  # how much of it was new
    pace: int  # the conversation's usual ticks between turns, or 0
    bypassed: bool = False  # a later sequence came this way, and turned off just before these tokens


_FACTORS = 7  # one common to all, five traits, and age relative to pace
_TABLE = (2, _OCTAVES, 2 * _BINS)  # of one factor: bypassed or not, the trait's octave, the age

Cells: TypeAlias = tuple[int, ...]  # for each factor, where age 0 lies in the flattened tables


def age_bin(age: int) -> int:
    return bisect_right(AGES, age) - 1


def locate(traits: Traits) -> Cells:
    octaves = [0, *(min(value.bit_length(), _OCTAVES - 1) for value in traits[:5]), _OCTAVES - 1 if traits.pace else 0]
    cells = [((2 * f + traits.bypassed) * _OCTAVES + octave) * 2 * _BINS for f, octave in enumerate(octaves)]
    cells[-1] += _BINS - age_bin(traits.pace)
    return tuple(cells)


def _kernel(size: int, reach: float) -> NDArray[np.float64]:
    """Shares evidence between neighbouring bins."""
    return np.exp(-np.abs(np.arange(size)[:, None] - np.arange(size)) / reach)


_ACROSS_OCTAVES = _kernel(_OCTAVES, 1)
_ACROSS_AGES = _kernel(2 * _BINS, 2)
_SHARP = _kernel(2 * _BINS, 0.5)  # for the first and last factor, which pool all samples and can afford detail


class ReuseModel:
    def __init__(self) -> None:
        self._tables = np.ones((_FACTORS, *_TABLE), np.float32)
        self._curves = sliding_window_view(self._tables.reshape(-1), _BINS)
        self._cells = np.zeros((_SAMPLES, _FACTORS), np.intp)
        self._born = np.zeros(_SAMPLES, np.int64)
        self._ended = np.zeros(_SAMPLES, np.int64)
        self._tokens = np.zeros(_SAMPLES, np.float32)
        self._reused = np.zeros(_SAMPLES, np.float32)
        self._serials = [-1] * _SAMPLES
        self._count = 0
        self._fits = 0
        self._next_fit = 0
        self._random = Random(0)

    def watch(self, cells: Cells, tokens: int, now: int, population: int) -> int | None:
        """Start a sample, and name it. Of a large population few are taken, so that they live long enough to tell."""
        if self._random.random() * population > _SAMPLES:
            return None
        row = self._count if self._count < _SAMPLES else self._random.randrange(_SAMPLES)
        self._cells[row], self._born[row], self._ended[row] = cells, now, _NEVER
        self._tokens[row], self._reused[row] = tokens, 0
        serial = self._serials[row] = self._count * _SAMPLES + row
        self._count += 1
        return serial

    def end(self, sample: int | None, now: int, reused: int = 0) -> None:
        """So many of its tokens have come back; with none, it is merely lost from sight."""
        if sample is not None and self._serials[row := sample % _SAMPLES] == sample:
            self._ended[row], self._reused[row] = now, reused

    def worth(self, cells: list[Cells], bins: list[int]) -> list[float]:
        """Expected hits for each slot and tick, if kept for the best length of time: the Gittins index."""
        rate = self._curves[np.array(cells)].prod(axis=1) * _PRIOR + 1e-30
        risk = rate * _AHEAD[bins]
        hits = np.exp(risk - risk.cumsum(axis=1)) * -np.expm1(-risk)
        worth: list[float] = (hits.cumsum(axis=1) / ((hits / rate).cumsum(axis=1) + 1e-30)).max(axis=1).tolist()
        return worth

    def learn(self, now: int) -> None:
        """Call this at every tick. Now and then it fits the next factor."""
        rows = min(self._count, _SAMPLES)
        if rows and now >= self._next_fit:
            self._next_fit = now + 2 + rows // _ROWS_PER_TICK
            self._fit(self._fits % _FACTORS, rows, now)
            self._fits += 1

    def _fit(self, factor: int, rows: int, now: int) -> None:
        """Set a factor to the reuses that were seen, over those that the other factors expect."""
        ages = np.maximum(np.minimum(self._ended[:rows], now) - self._born[:rows], 0)
        last = np.searchsorted(_EDGES, ages, "right") - 1
        cells, unit = self._cells[:rows], self._tokens[:rows].mean()

        # One element for each sample and each bin that it has lived in.
        lived = last + 1
        stops = lived.cumsum()
        bins = np.arange(stops[-1]) - np.repeat(stops - lived, lived)
        expected = _WIDTHS[bins]
        expected[stops - 1] = ages - _EDGES[last] + 1
        expected *= _PRIOR[bins] * np.repeat(self._tokens[:rows] / unit, lived)
        for other in range(_FACTORS):
            if other != factor:
                expected *= self._tables.take(np.repeat(cells[:, other], lived) + bins)

        size = self._tables[factor].size
        own = cells[:, factor] - factor * size
        seen = _ACROSS_OCTAVES @ np.bincount(own + last, self._reused[:rows] / unit, size).reshape(_TABLE)
        due = _ACROSS_OCTAVES @ np.bincount(np.repeat(own, lived) + bins, expected, size).reshape(_TABLE)
        level = (seen.sum(2, keepdims=True) + _CONFIDENCE) / (due.sum(2, keepdims=True) + _CONFIDENCE)
        kernel = _SHARP if factor in (0, _FACTORS - 1) else _ACROSS_AGES
        self._tables[factor] = level * (seen @ kernel + _CONFIDENCE) / (level * due @ kernel + _CONFIDENCE)
