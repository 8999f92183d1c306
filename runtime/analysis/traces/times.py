"""Turns a trace's times into seconds. They are ISO 8601, or numbers whose unit the file does not state.

- A time since the epoch shows its unit by its size.
- Other numbers all get one unit: the usual one for their field, unless that would spread them over years.
- Where the unit is only a guess, a note says which was taken.
"""

import math
import statistics
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal, TypeAlias

from runtime.analysis.traces.item import TraceItem
from runtime.errors import ConfigError, TraceError

TimeUnit: TypeAlias = Literal["s", "ms", "us", "ns"]

_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_YEAR_2001_S = 1e9
_YEAR_2100_S = 4.1e9
_DAY_S = 24 * 3600
_YEAR_S = 365 * _DAY_S
_LONGEST_USUAL_GAP_S = 600  # between two requests, at the median
_SHORTEST_USUAL_GAP_S = 0.002
_SPANS = {"years": _YEAR_S, "days": _DAY_S, "hours": 3600, "minutes": 60}


class Times:
    """Collects the times of one file, since only all of them together tell their unit."""

    def __init__(self, unit: TimeUnit | None) -> None:
        if unit is not None and unit not in _PER_SECOND:
            raise ConfigError(f"--time-unit must be {', '.join(_PER_SECOND)}, not {unit!r}")
        self._unit = unit
        self._numbers: dict[TimeUnit, list[tuple[TraceItem, float]]] = {}  # by the usual unit of their field
        self._has_dates = False

    def add(self, item: TraceItem, given: float | str | None, usual: TimeUnit) -> None:
        """The item has its `time_s` after `settle`."""
        if given is None:
            return
        try:
            number = float(given)
        except ValueError:
            item.time_s = _from_iso(item.line, str(given))
            self._has_dates = True
            return
        if not math.isfinite(number):
            raise TraceError(f"line {item.line}: the time is {number}, but must be a finite number")
        self._numbers.setdefault(usual, []).append((item, number))

    def settle(self, notes: list[str], *, format_has_unit: bool) -> None:
        """`format_has_unit` says that the usual unit is more than a habit, so it needs no note while it fits."""
        for usual, pairs in self._numbers.items():
            numbers = [number for _, number in pairs]
            seconds = None if self._unit else _since_the_epoch(numbers)
            if seconds is None:
                unit = self._unit or _likely_unit(numbers, usual)
                seconds = [number / _PER_SECOND[unit] for number in numbers]
                is_sure = format_has_unit and unit == usual and _has_usual_gaps(seconds)
                if not self._unit and not is_sure and max(seconds) > min(seconds):
                    notes.append(_ambiguity(unit, max(seconds) - min(seconds)))
                if self._has_dates and min(seconds) < _YEAR_2001_S:
                    notes.append("some times are dates and others small numbers, which were taken to count from 1970")
            for (item, _), time_s in zip(pairs, seconds, strict=True):
                item.time_s = time_s


def describe_span(seconds: float) -> str:
    for name, size in _SPANS.items():
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}" if seconds < 1e6 * size else f"{seconds / size:.2g} {name}"
    return f"{seconds:.3g} seconds"


def _from_iso(line: int, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise TraceError(f"line {line}: the time {text[:40]!a} is neither a number nor like 2026-01-31T12:00") from None


def _since_the_epoch(numbers: list[float]) -> list[float] | None:
    """In seconds, if each is a time of this century in some unit. A 0 stands for a time that was not known."""
    seconds = []
    for number in numbers:
        readings = (number / per_second for per_second in _PER_SECOND.values())
        reading = next((each for each in readings if _YEAR_2001_S <= each < _YEAR_2100_S), None)
        if reading is None and number:
            return None
        seconds.append(reading or 0.0)
    dated = [each for each in seconds if each]
    if len(dated) < 2 and len(dated) < len(seconds):
        return None
    # A clock that counts from the machine's start passes through the same numbers, but does so far more quickly.
    is_too_sparse = max(dated) - min(dated) > _YEAR_S and _median_gap(dated) > _DAY_S
    return None if is_too_sparse else seconds


def _likely_unit(numbers: list[float], usual: TimeUnit) -> TimeUnit:
    units = [unit for unit, per_second in _PER_SECOND.items() if per_second >= _PER_SECOND[usual]]
    units = [unit for unit in units if max(numbers) / _PER_SECOND[unit] < _YEAR_2100_S] or ["ns"]
    if (max(numbers) - min(numbers)) / _PER_SECOND[units[0]] <= _YEAR_S:
        return units[0]
    gap = _median_gap(numbers)
    return next((unit for unit in units[1:] if gap / _PER_SECOND[unit] <= _LONGEST_USUAL_GAP_S), "ns")


def _has_usual_gaps(seconds: list[float]) -> bool:
    gap = _median_gap(seconds)
    return gap <= _LONGEST_USUAL_GAP_S and max(seconds) - min(seconds) >= max(1, _SHORTEST_USUAL_GAP_S * len(seconds))


def _median_gap(times: list[float]) -> float:
    return statistics.median([later - earlier for earlier, later in pairwise(sorted(set(times)))] or [0])


def _ambiguity(unit: TimeUnit, span_s: float) -> str:
    others = [other for other in _PER_SECOND if other != unit]
    return (
        f"the unit of the times is ambiguous. They were read as {_NAMES[unit]}, so the requests span "
        f"{describe_span(span_s)}; if that is wrong, give --time-unit {', '.join(others[:-1])} or {others[-1]}"
    )
