"""The hits of LRU at every capacity, from one pass over a trace (Mattson's stack distances).

Under LRU a token is still cached if fewer tokens than the capacity have been used since. Within one sequence the first
token counts as the newest, because a leaf is trimmed from its tail.
"""

from bisect import bisect_left

import numpy as np

from runtime.analysis.traces.trace import Trace


class LruCurve:
    """It is exact for a trace whose requests all store, and have no public prefix. For others it is a good guess."""

    def __init__(self, trace: Trace) -> None:
        self.is_exact = all(item.store and not item.scope.public_length for item in trace.items)
        last_users = np.full(len(trace.sizes), -1)  # by piece: the latest visit
        stack = _Stack(len(trace.visits))
        depths = []
        sizes = []
        for index, (_, pieces, is_prompt) in enumerate(trace.visits):
            # A path has a run of pieces for each earlier visit that was the last to use them.
            users = last_users[pieces]
            firsts = np.flatnonzero(np.diff(users, prepend=-2))
            run_sizes = np.add.reduceat(trace.sizes[pieces], firsts).tolist()
            runs = [(user, size) for user, size in zip(users[firsts].tolist(), run_sizes, strict=True) if user >= 0]
            if is_prompt:
                depths += [stack.newer_than(user) for user, _ in runs]
                sizes += [size for _, size in runs]
            for user, size in runs:
                stack.add(user, -size)
            stack.add(index, sum(run_sizes))
            last_users[pieces] = index
        self.possible = sum(sizes)
        self._depths = np.array(depths, np.int64)
        self._sizes = np.array(sizes, np.int64)
        self._most = trace.distinct_tokens

    def hits(self, capacity: int) -> int:
        return int((capacity - self._depths).clip(0, self._sizes).sum())

    def capacity_for(self, hits: float) -> int:
        """The least that gives so many."""
        return bisect_left(range(self._most), hits, lo=1, key=self.hits)


class _Stack:
    """For each visit, the tokens that it was the last to use. It is a Fenwick tree."""

    def __init__(self, num_visits: int) -> None:
        self._sums = [0] * (num_visits + 1)
        self._total = 0

    def add(self, visit: int, tokens: int) -> None:
        self._total += tokens
        index = visit + 1
        while index < len(self._sums):
            self._sums[index] += tokens
            index += index & -index

    def newer_than(self, visit: int) -> int:
        tokens = self._total
        index = visit + 1
        while index:
            tokens -= self._sums[index]
            index -= index & -index
        return tokens
