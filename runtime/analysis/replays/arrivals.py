"""When the requests of a timed replay arrive. Each comes at its time in the trace, with two exceptions for a log.

- A client cannot send a reply that the replay has not finished. So it waits for that, and then as long as it did.
- At the log's own pace, a request that found the server idle waits a little for the one before it. Otherwise the error
  of the fitted speeds would make them overlap. The wait is bounded, so a server that is too slow still builds a queue.
"""

import heapq
import math
from typing import NamedTuple

from runtime.analysis.traces.trace import Trace

_PATIENCE = 0.5  # of the logged duration of the request that is waited for


class _Follower(NamedTuple):
    request: int
    time_s: float
    pause_s: float


class Arrivals:
    def __init__(self, trace: Trace, load: float, *, has_logged_pace: bool) -> None:
        self._due: list[tuple[float, int]] = []  # a heap of times and requests
        self._to_come = set(range(len(trace.items)))
        self._unfinished = set(self._to_come)
        self._followers: dict[int, list[_Follower]] = {}  # by the request whose end they wait for
        self._predecessors: dict[int, tuple[int, float]] = {}  # each with how long it is waited for
        start_s = trace.items[0].time_s or 0
        latest = 0  # of the requests so far, the last to end
        for index, (item, earlier) in enumerate(zip(trace.items, trace.answered_by, strict=True)):
            time_s = (item.queued_at_s - start_s) / load
            if earlier is None:
                heapq.heappush(self._due, (time_s, index))
            else:
                pause_s = max(item.queued_at_s - trace.items[earlier].ended_at_s, 0) / load
                self._followers.setdefault(earlier, []).append(_Follower(index, time_s, pause_s))
            before = trace.items[latest]
            if has_logged_pace and index and before.has_replies and before.ended_at_s <= item.queued_at_s:
                self._predecessors[index] = latest, _PATIENCE * (before.ended_at_s - before.queued_at_s)
            if item.ended_at_s >= before.ended_at_s:
                latest = index

    def __bool__(self) -> bool:
        return bool(self._to_come)

    @property
    def awaits_an_end(self) -> bool:
        return bool(self._followers)

    @property
    def next_time(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def pop(self) -> tuple[float, int] | None:
        """The time and the index of the request that is due. None if it waits a little more, or has come already."""
        now, index = heapq.heappop(self._due)
        earlier, patience_s = self._predecessors.pop(index, (None, 0))
        if earlier is not None and earlier in self._unfinished:
            self._followers.setdefault(earlier, []).append(_Follower(index, now, 0))
            heapq.heappush(self._due, (now + patience_s, index))
        elif index in self._to_come:
            self._to_come.remove(index)
            return now, index
        return None

    def finished(self, index: int, now: float) -> None:
        self._unfinished.remove(index)
        for follower in self._followers.pop(index, ()):
            heapq.heappush(self._due, (max(follower.time_s, now + follower.pause_s), follower.request))
