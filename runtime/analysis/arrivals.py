"""When the requests of a timed replay arrive.

Each comes at its time in the trace, unless it holds a reply that the replay has not finished by then. A client cannot
send that, so it waits for the reply, and then for as long as it did in the trace.
"""

import heapq
import math

from runtime.analysis.trace import Trace


class Arrivals:
    def __init__(self, trace: Trace, load: float) -> None:
        self.num_waiting = 0  # for a reply
        self._due: list[tuple[float, int]] = []  # a heap of times and indices
        self._followers: dict[int, list[tuple[int, float, float]]] = {}  # by request: an index, its time, its pause
        start_s = trace.items[0].time_s or 0
        for index, (item, earlier) in enumerate(zip(trace.items, trace.answered_by, strict=True)):
            time_s = (item.queued_at_s - start_s) / load
            if earlier is None:
                self._due.append((time_s, index))
                continue
            answer = trace.items[earlier]
            assert answer.logged
            pause_s = max(item.queued_at_s - (answer.time_s or 0) - answer.logged.duration_s, 0) / load
            self._followers.setdefault(earlier, []).append((index, time_s, pause_s))
            self.num_waiting += 1
        heapq.heapify(self._due)

    def __bool__(self) -> bool:
        return bool(self._due or self.num_waiting)

    @property
    def next_time(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def pop(self) -> tuple[float, int]:
        return heapq.heappop(self._due)

    def finished(self, index: int, now: float) -> None:
        for follower, time_s, pause_s in self._followers.pop(index, ()):
            heapq.heappush(self._due, (max(time_s, now + pause_s), follower))
            self.num_waiting -= 1
