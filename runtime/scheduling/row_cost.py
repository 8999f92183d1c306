"""Learns what one drafted token adds to a step's time.

The unit is one decode's share of a step with no drafts. So at a cost of 0.3, a drafted token pays if it is right more
than 3 times in 10. At 1 nothing does: the step is bound by arithmetic already.

Two steps in a row, with as many decodes but other drafts, give one measurement. Long contexts and a busy host slow
both alike. The median of the last few is used, so a step that something else has held up does not count.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

_KEPT_MEASUREMENTS = 15
_LEAST_CONTRAST = 1.1  # between the two steps' numbers of tokens; with less, their times differ mostly by noise
_LEAST_COST = 0.05
_PLAIN_STEPS_PER_DOUBT = 64


class _Timed(NamedTuple):
    num_decodes: int
    drafted_per_decode: float
    seconds: float


class _Record:
    """Of the steps whose numbers of decodes lie between two powers of 2."""

    def __init__(self, num_decodes: int) -> None:
        self.cost = self._first_guess = min(0.2 * num_decodes.bit_length(), 0.6)
        self._measurements = deque([self._first_guess] * 3, _KEPT_MEASUREMENTS)
        self._num_plain_steps = 0

    def add(self, cost: float) -> None:
        self._measurements.append(min(max(cost, _LEAST_COST), 1.0))
        self._num_plain_steps = 0
        self.cost = median(self._measurements)

    def doubt(self) -> None:
        """Without drafts nothing is measured. So a cost that has stopped them goes back slowly to the first guess."""
        self._num_plain_steps += 1
        if self._num_plain_steps >= _PLAIN_STEPS_PER_DOUBT and self.cost > self._first_guess:
            self.add(self._first_guess)


class RowCost:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._last: _Timed | None = None

    def beside(self, num_decodes: int) -> float:
        return self._record(num_decodes).cost

    def measured(self, num_decodes: int, num_drafted: int, seconds: float) -> None:
        """Take in the time of a step that had no prompt in it."""
        last = self._last
        self._last = this = _Timed(num_decodes, num_drafted / num_decodes, seconds)
        if not last or last.num_decodes != num_decodes or min(last.seconds, seconds) <= 0:
            return
        short, long = sorted([last, this])
        if 1 + long.drafted_per_decode >= _LEAST_CONTRAST * (1 + short.drafted_per_decode):
            self._record(num_decodes).add(_cost_between(short, long))
        elif not num_drafted:
            self._record(num_decodes).doubt()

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
