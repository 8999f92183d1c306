"""Bounds the memory of all grammars together. Each has a limit of its own, but many can run at once."""

from contextlib import suppress

import psutil

TOTAL_LIMIT_BYTES = 4 * 2**30
_CHECK_INTERVAL_S = 0.25


class Forks:
    """The processes that this one has forked, each of which began with this one's memory."""

    def __init__(self, limit_bytes: int = TOTAL_LIMIT_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._inherited_bytes = psutil.Process().memory_info().rss
        self._processes: list[psutil.Process] = []

    @property
    def check_interval_s(self) -> float | None:
        return _CHECK_INTERVAL_S if self._processes else None

    def add(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._processes.append(psutil.Process(pid))

    def check(self) -> None:
        """Kill the largest until the others fit. Their requests fail as too complex."""
        sizes = {}
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                sizes[process] = max(process.memory_info().rss - self._inherited_bytes, 0)
        while sum(sizes.values()) > self._limit_bytes:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            with suppress(psutil.NoSuchProcess):
                largest.kill()
        self._processes = list(sizes)
