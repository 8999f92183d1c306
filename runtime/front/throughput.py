"""Output tokens per second, over the last few seconds."""

from collections import Counter

WINDOW_S = 5


class Throughput:
    def __init__(self) -> None:
        self._by_second: Counter[int] = Counter()  # oldest first

    def add(self, num_tokens: int, now: float) -> None:
        self._by_second[int(now)] += num_tokens
        if len(self._by_second) > WINDOW_S + 1:
            del self._by_second[next(iter(self._by_second))]

    def per_second(self, now: float) -> float:
        start = int(now) - WINDOW_S
        return sum(count for second, count in self._by_second.items() if second >= start) / (now - start)
