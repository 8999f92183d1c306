"""Learns when cached tokens come back, and from that what a slot is worth.

The *hazard* is the chance that tokens are reused in the next tick. It is modelled as 1 / age, times one learned
factor for each trait of the tokens. Each factor is a table by the trait's value and the age. With no evidence every
factor is 1, so worth falls with age, and the order is that of LRU.

- Tokens that have not come back *yet* count as evidence for as long as they have waited, and no longer.
- It keeps a fixed number of samples. A new one replaces a random old one, which is how it forgets.
- The fit is iterative scaling, one factor at a time, so that no call does more than one pass over the samples.
"""

from bisect import bisect_right
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# Where each bin of ages starts, in ticks. Two bins make a doubling (an octave), and the last bin has no end.
AGES = sorted({0} | {int(2 ** (half / 2)) for half in range(49)})

_BINS = len(AGES)
_BIN_STARTS = np.array(AGES)
_BIN_WIDTHS = np.diff(AGES, append=2 * AGES[-1]).astype(np.float32)
_PRIOR = (1 / (_BIN_STARTS + _BIN_WIDTHS / 2 + 1)).astype(np.float32)  # the hazard of 1 / age, in each bin
# [i, j]: how many ticks of bin j lie ahead of tokens that are in the middle of bin i.
_TICKS_AHEAD = np.clip(np.arange(_BINS) - np.arange(_BINS)[:, None] + 0.5, 0, 1) * _BIN_WIDTHS

_OCTAVES = 32
_FACTORS = 7  # one that is common to all samples, one for each of five traits, and one for age relative to pace
_AGE_CELLS = 2 * _BINS  # twice the bins, since the last factor shifts the age by the pace
_TABLE = (2, _OCTAVES, _AGE_CELLS)  # the shape of one factor: bypassed or not, the trait's octave, the age

_SAMPLES = 8192
_CONFIDENCE = 16.0  # the reuses that it takes to move a factor halfway from 1 to what was seen
_SAMPLES_PER_TICK = 128  # fits are spaced so that they read this many samples a tick, on average
_STILL_WAITING = np.iinfo(np.int64).max  # as the tick at which a sample ended
_TINY = 1e-30  # keeps a divisor from being 0

Cells: TypeAlias = tuple[int, ...]  # for each factor, where some traits' age 0 lies in the flattened tables


class Traits(NamedTuple):
    """What is known of a run of tokens at its last use. Only the order of magnitude of each counts."""

    uses: int  # how many sequences have run through these tokens
    turn: int  # how many times the sequence's conversation had come back
    length: int  # of the sequence
    tail: int  # how much of the sequence was new
    pace: int  # the conversation's usual ticks between turns, or 0 if that is unknown
    bypassed: bool = False  # a later sequence came this way, and turned off just before these tokens


def age_bin(age: int) -> int:
    return bisect_right(AGES, age) - 1


def locate(traits: Traits) -> Cells:
    values = traits.uses, traits.turn, traits.length, traits.tail, traits.pace
    trait_octaves = [min(value.bit_length(), _OCTAVES - 1) for value in values]
    # The last factor has two rows, as far apart as can be: for tokens with a pace, and for those without.
    relative_octave = _OCTAVES - 1 if traits.pace else 0
    cells = []
    for factor, octave in enumerate([0, *trait_octaves, relative_octave]):
        row = (2 * factor + traits.bypassed) * _OCTAVES + octave
        cells.append(row * _AGE_CELLS)
    cells[-1] += _BINS - age_bin(traits.pace)  # bins are logarithmic, so this shift divides the age by the pace
    return tuple(cells)


def _smoothing(size: int, reach: float) -> NDArray[np.float64]:
    """A matrix that shares evidence between neighbouring bins, less and less with their distance."""
    distances = np.abs(np.arange(size)[:, None] - np.arange(size))
    return np.exp(-distances / reach)


_ACROSS_OCTAVES = _smoothing(_OCTAVES, 1)
_ACROSS_AGES = _smoothing(_AGE_CELLS, 2)
_ACROSS_NEAR_AGES = _smoothing(_AGE_CELLS, 0.5)


class ReuseModel:
    def __init__(self) -> None:
        self._tables = np.ones((_FACTORS, *_TABLE), np.float32)
        self._curves = sliding_window_view(self._tables.reshape(-1), _BINS)  # by cell: its factor at every age
        self._random = Random(0)
        self._num_watched = 0
        self._num_fits = 0
        self._next_fit = 0

        # One row for each sample.
        self._names = [-1] * _SAMPLES
        self._cells = np.zeros((_SAMPLES, _FACTORS), np.intp)
        self._born = np.zeros(_SAMPLES, np.int64)
        self._ended = np.zeros(_SAMPLES, np.int64)
        self._sizes = np.zeros(_SAMPLES, np.float32)
        self._reused = np.zeros(_SAMPLES, np.float32)  # how much of its size came back

    def watch(self, cells: Cells, size: int, now: int, population: int) -> int | None:
        """Start a sample, and return its name, or None if it is not taken.

        Of a large population few are taken, or each would be replaced before its tokens had time to come back.
        """
        if self._random.random() * population > _SAMPLES:
            return None
        row = self._num_watched if self._num_watched < _SAMPLES else self._random.randrange(_SAMPLES)
        name = self._num_watched * _SAMPLES + row  # it tells the row, and is never used again
        self._num_watched += 1
        self._names[row] = name
        self._cells[row] = cells
        self._born[row] = now
        self._ended[row] = _STILL_WAITING
        self._sizes[row] = size
        self._reused[row] = 0
        return name

    def end(self, sample: int | None, now: int, reused: int = 0) -> None:
        """End a sample, of which `reused` has come back. With 0, it was only lost from sight."""
        if sample is None:
            return
        row = sample % _SAMPLES
        if self._names[row] == sample:  # otherwise a newer sample has replaced it
            self._ended[row] = now
            self._reused[row] = reused

    def worth(self, cells: list[Cells], bins: list[int]) -> list[float]:
        """Expected hits for each slot and tick, if kept for the best length of time: the Gittins index."""
        # Each array is [leaves, age bins].
        hazard = self._curves[np.array(cells)].prod(axis=1) * _PRIOR + _TINY
        risk = hazard * _TICKS_AHEAD[bins]
        still_unused = np.exp(risk - risk.cumsum(axis=1))  # the chance of that, at the start of each bin
        hits = still_unused * -np.expm1(-risk)
        ticks_kept = hits / hazard
        hits_per_tick = hits.cumsum(axis=1) / (ticks_kept.cumsum(axis=1) + _TINY)
        best: list[float] = hits_per_tick.max(axis=1).tolist()
        return best

    def learn(self, now: int) -> None:
        """Call this at every tick. Now and then it fits the next factor."""
        num_samples = min(self._num_watched, _SAMPLES)
        if num_samples and now >= self._next_fit:
            self._next_fit = now + 2 + num_samples // _SAMPLES_PER_TICK
            self._fit(self._num_fits % _FACTORS, num_samples, now)
            self._num_fits += 1

    def _fit(self, factor: int, num_samples: int, now: int) -> None:
        """Set a factor to the reuses that were seen, over those that the other factors expect."""
        seen, expected = self._count_reuses(factor, num_samples, now)
        seen = _ACROSS_OCTAVES @ seen
        expected = _ACROSS_OCTAVES @ expected
        # First one ratio for all ages. Each age then departs from it as far as its own evidence goes.
        level = (seen.sum(2, keepdims=True) + _CONFIDENCE) / (expected.sum(2, keepdims=True) + _CONFIDENCE)
        # The first and the last factor pool all samples, so they can afford finer detail.
        smoothing = _ACROSS_NEAR_AGES if factor in (0, _FACTORS - 1) else _ACROSS_AGES
        self._tables[factor] = level * (seen @ smoothing + _CONFIDENCE) / (level * expected @ smoothing + _CONFIDENCE)

    def _count_reuses(self, factor: int, num_samples: int, now: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each cell of a factor's table: the reuses that were seen, and those that the other factors expect."""
        cells = self._cells[:num_samples]
        sizes = self._sizes[:num_samples]
        mean_size = sizes.mean()  # a sample of this size counts as one reuse
        ages = np.maximum(np.minimum(self._ended[:num_samples], now) - self._born[:num_samples], 0)
        last_bins = np.searchsorted(_BIN_STARTS, ages, "right") - 1

        # `bins` and `expected` have one element for each sample and each bin that it has lived in.
        num_bins = last_bins + 1
        stops = num_bins.cumsum()
        bins = np.arange(stops[-1]) - np.repeat(stops - num_bins, num_bins)
        expected = _BIN_WIDTHS[bins]
        expected[stops - 1] = ages - _BIN_STARTS[last_bins] + 1  # it has lived through only a part of its last bin
        expected *= _PRIOR[bins] * np.repeat(sizes / mean_size, num_bins)
        for other in range(_FACTORS):
            if other != factor:
                expected *= self._tables.take(np.repeat(cells[:, other], num_bins) + bins)

        table_size = self._tables[factor].size
        own_cells = cells[:, factor] - factor * table_size
        seen_by_cell = np.bincount(own_cells + last_bins, self._reused[:num_samples] / mean_size, table_size)
        expected_by_cell = np.bincount(np.repeat(own_cells, num_bins) + bins, expected, table_size)
        return seen_by_cell.reshape(_TABLE), expected_by_cell.reshape(_TABLE)
