"""Learns what drafted tokens add to a step's time.

The unit is one decode's share of a step with no drafts. So at a cost of 0.3, a drafted token pays if it is right more
than 3 times in 10. At 1 nothing does: the step is bound by arithmetic already.

The first few rows are often much cheaper than later ones. So there is a cost for each *band*: the steps with 1 drafted
token, with 2 or 3, with 4 to 7, and so on.

Two steps close together, with as many decodes but in different bands, give one measurement. Long contexts and a busy
host slow both alike. The median of the last few is used, so a step that something else has held up does not count.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

_KEPT_MEASUREMENTS = 8
_RECENT_STEPS = 4  # a step is compared with one of these, since a pipeline's batches of other sizes come between
_LEAST_CONTRAST = 1.1  # between the two steps' numbers of tokens; with less, their times differ mostly by noise
_LEAST_COST = 0.05
_FIRST_DOUBT_STEPS = 64
_MOST_STEPS_BETWEEN_DOUBTS = 256
_MOST_UNMEASURED_DRAFTS = 32
_FIRST_GUESS_AT_A_WAIT = 0.1


class _Timed(NamedTuple):
    num_decodes: int
    num_drafted: int
    has_waited: bool  # it could not be planned until the step before it had completed
    seconds: float


class _Costs:
    """What drafts cost in the steps whose numbers of decodes lie between two powers of 2."""

    def __init__(self, num_decodes: int, wait: float) -> None:
        self.least = self._first_guess = min(0.2 * num_decodes.bit_length(), 0.6)
        self.wait = wait  # what a step that has waited takes longer, as a share of one that has not
        self._waits = deque([wait], _KEPT_MEASUREMENTS)
        self._measurements: dict[int, deque[float]] = {}  # this and the next by band
        self._costs: dict[int, float] = {}
        self._recent_bands: set[int] = set()  # those measured since the last doubt
        self._num_steps = 0
        self._next_doubt = _FIRST_DOUBT_STEPS
        self._num_unmeasured = 0  # steps with drafts, in a row
        self._patience: dict[int, int] = {}  # by band: so many of those there may be
        # Steps that are all alike tell nothing. One with no drafts is something to compare them with.
        self.needs_a_plain_step = False

    def cost(self, num_drafted: int) -> float:
        """A band that has not been measured is taken to be cheap, so that it is tried."""
        return self._costs.get(num_drafted.bit_length(), self.least)

    def add(self, num_drafted: int, cost: float) -> None:
        band = num_drafted.bit_length()
        self._measurements.setdefault(band, deque(maxlen=_KEPT_MEASUREMENTS)).append(min(max(cost, _LEAST_COST), 1.0))
        self._recent_bands.add(band)
        self._update()

    def add_wait(self, wait: float) -> None:
        self._waits.append(max(wait, 0.0))
        self.wait = median(self._waits)

    def count_step(self, num_drafted: int, *, was_measured: bool) -> None:
        band = num_drafted.bit_length()
        patience = self._patience.get(band, 1)
        self._num_unmeasured = self._num_unmeasured + 1 if num_drafted and not was_measured else 0
        self.needs_a_plain_step = self._num_unmeasured >= patience
        if self.needs_a_plain_step or was_measured:
            self._patience[band] = min(2 * patience, _MOST_UNMEASURED_DRAFTS)
        self._num_steps += 1
        if self._num_steps == self._next_doubt:
            self._next_doubt += min(self._num_steps, _MOST_STEPS_BETWEEN_DOUBTS)
            self._doubt()

    def _doubt(self) -> None:
        """Forget the higher measurements of the bands that were not tried, or a costly one would never be again."""
        for band, measurements in self._measurements.items():
            if band not in self._recent_bands:
                for cost in sorted(measurements)[len(measurements) // 2 :]:
                    if cost > self._first_guess:
                        measurements.remove(cost)
        self._recent_bands.clear()
        self._update()

    def _update(self) -> None:
        """Take each band's median. The first guess counts as one measurement, so that no single step decides."""
        self._costs = {band: median([self._first_guess, *each]) for band, each in self._measurements.items() if each}
        self.least = min([self._first_guess, *self._costs.values()])


class RowCost:
    def __init__(self, *, plans_ahead: bool = False) -> None:
        """With `plans_ahead`, a step is planned while the one before it runs, unless that one has drafts."""
        self._plans_ahead = plans_ahead
        self._by_size: dict[int, _Costs] = {}
        self._recent = deque([_Timed(0, 0, False, 0.0)], _RECENT_STEPS)  # the newest first

    @property
    def last_step_s(self) -> float:
        return self._recent[0].seconds

    def least(self, num_decodes: int) -> float:
        """The cost of the cheapest drafted token. It is 1, so that none pays, while a step with no drafts is needed."""
        costs = self._costs(num_decodes)
        return 1.0 if costs.needs_a_plain_step else costs.least

    def slowdown(self, num_decodes: int, num_drafted: int) -> float:
        """How many times as long these drafts make a step, if the next step's wait for it is counted too."""
        costs = self._costs(num_decodes)
        return 1 + costs.wait + costs.cost(num_drafted) * num_drafted / num_decodes

    def measured(self, num_decodes: int, num_drafted: int, seconds: float) -> None:
        """Take in the time of a step that had no prompt in it."""
        costs = self._costs(num_decodes)
        this = _Timed(num_decodes, num_drafted, self._plans_ahead and self._recent[0].num_drafted > 0, seconds)
        last = next((each for each in self._recent if each.num_decodes == num_decodes), None)
        self._recent.appendleft(this)
        was_measured = False
        if last and min(last.seconds, seconds) > 0:
            short, long = sorted([last, this])
            if _differ_enough(short, long):
                costs.add(long.num_drafted, _cost_of_longer(costs, short, long))
                was_measured = True
            elif last.has_waited and not this.has_waited and not long.num_drafted:
                costs.add_wait(last.seconds / seconds - 1)
        costs.count_step(num_drafted, was_measured=was_measured)

    def _costs(self, num_decodes: int) -> _Costs:
        size = num_decodes.bit_length()
        if size not in self._by_size:
            self._by_size[size] = _Costs(num_decodes, _FIRST_GUESS_AT_A_WAIT if self._plans_ahead else 0.0)
        return self._by_size[size]


def _differ_enough(short: _Timed, long: _Timed) -> bool:
    if short.num_drafted.bit_length() == long.num_drafted.bit_length():
        return False
    return long.num_decodes + long.num_drafted >= _LEAST_CONTRAST * (short.num_decodes + short.num_drafted)


def _cost_of_longer(costs: _Costs, short: _Timed, long: _Timed) -> float:
    """The shorter step tells what one with no drafts would take now. That gives the cost of the longer one's rows."""
    short_rows = costs.cost(short.num_drafted) * short.num_drafted / short.num_decodes
    plain_s = short.seconds / (1 + costs.wait * short.has_waited + short_rows)
    long_rows = long.seconds / plain_s - 1 - costs.wait * long.has_waited
    return long_rows * long.num_decodes / long.num_drafted
