"""Chooses the capacities when none is given: the least that gives most of the possible hits, and round ones near it."""

import math
from collections.abc import Callable

from runtime.analysis.replays.lru_curve import LruCurve

ENOUGH_SHARE = 0.95  # of the hits with unlimited memory

_TOLERANCE = 1.01  # a capacity that is smaller by this factor is known to fall short
_DIGITS = 3


def find_enough(hit_rate: Callable[[int], float], possible: float, curve: LruCurve, least: int, most: int) -> int:
    """A capacity between `least` and `most`. A replay is slow, so each guess comes from the shape of LRU's curve."""

    def as_lru(capacity: int) -> int:
        """The capacity at which LRU has the same share of its possible hits."""
        return curve.capacity_for(hit_rate(capacity) / possible * curve.possible)

    goal = curve.capacity_for(ENOUGH_SHARE * curve.possible)
    short = least - 1  # the largest that is known to fall short
    enough = most
    guess: float = goal
    outcomes: list[bool] = []
    while enough > max(short * _TOLERANCE, short + 1):
        lowest = max(_rounded(short * _TOLERANCE, math.floor), short + 1)
        highest = min(_rounded(enough / _TOLERANCE), enough - 1)
        capacity = min(max(_rounded(guess), lowest), highest)
        outcomes.append(hit_rate(capacity) >= ENOUGH_SHARE * possible)
        if outcomes[-1]:
            enough = capacity
        else:
            short = capacity

        if len(set(outcomes)) == 1:  # go further each time, until there is a capacity on either side
            guess = capacity * min(max(goal / as_lru(capacity), 1 / 4), 4)
            least_factor = _TOLERANCE ** (4 ** min(len(outcomes) - 1, 4))
            guess = min(guess, capacity / least_factor) if outcomes[-1] else max(guess, capacity * least_factor)
        elif len(set(outcomes[-3:])) == 1 or as_lru(enough) == as_lru(short):  # the curve is of no help here
            guess = math.sqrt(short * enough)
        else:
            guess = short + (enough - short) * (goal - as_lru(short)) / (as_lru(enough) - as_lru(short))
    return enough


def around(enough: int, least: int, most: int) -> list[int]:
    """Round capacities that show the curve on both sides of `enough`."""
    rounds = [digit * 10**power for power in range(10) for digit in (1, 3)]
    below = [capacity for capacity in rounds if max(enough / 30, least) <= capacity < enough / 1.2]
    above = [capacity for capacity in rounds if enough * 1.2 < capacity <= most]
    return [*below, enough, *above[:1]]


def _rounded(number: float, to_whole: Callable[[float], int] = math.ceil) -> int:
    """To three significant digits."""
    unit = 10 ** max(math.floor(math.log10(max(number, 1))) + 1 - _DIGITS, 0)
    return to_whole(number / unit) * unit
