"""A bounded queue in which tenants take turns."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """For work that may be dropped. When it is full, the tenant with the most loses its oldest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queues: dict[str, deque[T]] = {}  # by tenant, in the order of their turns; none is empty

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, tenant: str, item: T) -> T | None:
        """Returns the item that was dropped to make room, if any."""
        self._queues.setdefault(tenant, deque()).append(item)
        if len(self) <= self._capacity:
            return None
        return self._take_from(max(self._queues, key=lambda each: len(self._queues[each])))

    def pop(self) -> T:
        """The oldest item of the tenant whose turn it is."""
        tenant = next(iter(self._queues))
        self._queues[tenant] = self._queues.pop(tenant)
        return self._take_from(tenant)

    def remove(self, tenant: str | None, is_unwanted: Callable[[T], bool] = lambda _: True) -> list[T]:
        """Take items out, and return them. None stands for every tenant."""
        removed: list[T] = []
        for each in list(self._queues) if tenant is None else self._queues.keys() & {tenant}:
            kept: deque[T] = deque()
            for item in self._queues[each]:
                (removed if is_unwanted(item) else kept).append(item)
            if kept:
                self._queues[each] = kept
            else:
                del self._queues[each]
        return removed

    def _take_from(self, tenant: str) -> T:
        item = self._queues[tenant].popleft()
        if not self._queues[tenant]:
            del self._queues[tenant]
        return item
