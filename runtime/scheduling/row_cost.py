"""Learns what one drafted token adds to a step's time.

The unit is one decode's share of a step with no drafts. So at a cost of 0.3, a drafted token pays if it is right more
than 3 times in 10. At 1 nothing does: the step is bound by arithmetic already.

Two steps in a row, with as many decodes but other drafts, give one measurement. Long contexts and a busy host slow
both alike. The median of the last few is used, so a step that something else has held up does not count.

Steps that are all alike tell nothing, so a long row of them is broken now and then, in either direction.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

_KEPT_MEASUREMENTS = 15
_LEAST_CONTRAST = 1.1  # between the two steps' numbers of tokens; with less, their times differ mostly by noise
_LEAST_COST = 0.05
_PLAIN_STEPS_PER_DOUBT = 64
_MOST_UNMEASURED_DRAFTS = 32


class _Timed(NamedTuple):
    num_decodes: int
    drafted_per_decode: float
    seconds: float


class _Record:
    """Of the steps whose numbers of decodes lie between two powers of 2."""

    def __init__(self, num_decodes: int) -> None:
        self._first_guess = min(0.2 * num_decodes.bit_length(), 0.6)
        self._measurements = deque([self._first_guess] * 3, _KEPT_MEASUREMENTS)
        self._median = self._first_guess
        self._num_plain = 0  # this and the next count steps since the last measurement
        self._num_drafting = 0
        self._patience = 2  # so many steps may draft with no measurement

    @property
    def cost(self) -> float:
        """It is 1 while a step with no drafts is needed, to compare the others with."""
        return 1.0 if self._num_drafting >= self._patience else self._median

    def add(self, cost: float) -> None:
        self._measurements.append(min(max(cost, _LEAST_COST), 1.0))
        self._median = median(self._measurements)
        self._num_plain = 0
        self._num_drafting = 0

    def count_drafting_step(self) -> None:
        self._num_drafting += 1

    def count_plain_step(self) -> None:
        """A cost that has stopped all drafts goes back slowly to the first guess."""
        if self._num_drafting >= self._patience:
            self._patience = min(2 * self._patience, _MOST_UNMEASURED_DRAFTS)
        self._num_drafting = 0
        self._num_plain += 1
        if self._num_plain >= _PLAIN_STEPS_PER_DOUBT and self._median > self._first_guess:
            self.add(self._first_guess)


class RowCost:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._last: _Timed | None = None

    def beside(self, num_decodes: int) -> float:
        return self._record(num_decodes).cost

    def measured(self, num_decodes: int, num_drafted: int, seconds: float) -> None:
        """Take in the time of a step that had no prompt in it."""
        record = self._record(num_decodes)
        if num_drafted:
            record.count_drafting_step()
        else:
            record.count_plain_step()
        last = self._last
        self._last = this = _Timed(num_decodes, num_drafted / num_decodes, seconds)
        if not last or last.num_decodes != num_decodes or min(last.seconds, seconds) <= 0:
            return
        short, long = sorted([last, this])
        if 1 + long.drafted_per_decode >= _LEAST_CONTRAST * (1 + short.drafted_per_decode):
            record.add(_cost_between(short, long))

    def _record(self, num_decodes: int) -> _Record:
        size = num_decodes.bit_length()
        if size not in self._records:
            self._records[size] = _Record(num_decodes)
        return self._records[size]


def _cost_between(short: _Timed, long: _Timed) -> float:
    """Solves seconds = plain_s * (1 + cost * drafted_per_decode) for both steps."""
    slope = (long.seconds - short.seconds) / (long.drafted_per_decode - short.drafted_per_decode)
    plain_s = short.seconds - slope * short.drafted_per_decode
    return slope / plain_s if plain_s > 0 else 1.0
