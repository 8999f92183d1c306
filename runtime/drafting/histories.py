"""The earlier output of each tenant and namespace, within a bound on their bytes.

Nothing that one of them does changes another, until the bound is reached. Then the tenant that holds the most loses
the namespace that it wrote to least recently.
"""

import sys
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from sortedcontainers import SortedList

from runtime.drafting.text import Text

MAX_BYTES = 128 << 20
_OVERHEAD_BYTES = 1024  # of the objects around a history's arrays, rounded up


class History:
    __slots__ = ("num_bytes", "text", "weights")

    def __init__(self, weights: "array[float]") -> None:
        self.text = Text()
        self.weights = weights
        self.num_bytes = 0


class _Tenant:
    __slots__ = ("histories", "num_bytes")

    def __init__(self) -> None:
        self.histories: OrderedDict[str, History] = OrderedDict()  # by namespace, the one written last at the end
        self.num_bytes = 0


class Histories:
    def __init__(self) -> None:
        self.num_bytes = 0
        self.is_closed = False
        self._tenants: dict[str, _Tenant] = {}
        self._by_size: SortedList[tuple[int, str]] = SortedList()  # each tenant's bytes and name

    def get(self, tenant: str, namespace: str) -> History | None:
        held = self._tenants.get(tenant)
        return held.histories.get(namespace) if held else None

    def add(self, tenant: str, namespace: str, tokens: Sequence[int], weights: "array[float]") -> None:
        """Append to a history. If it is new, it starts with these weights."""
        if self.is_closed:
            return
        histories = self._tenants.setdefault(tenant, _Tenant()).histories
        history = histories.setdefault(namespace, History(weights))
        histories.move_to_end(namespace)
        history.text.extend(tokens)
        history.text.index()  # now, so that the table's bytes are counted
        num_bytes = _OVERHEAD_BYTES + history.text.num_bytes + sum(map(sys.getsizeof, (tenant, namespace, weights)))
        self._charge(tenant, num_bytes - history.num_bytes)
        history.num_bytes = num_bytes
        while self.num_bytes > MAX_BYTES:
            _, largest = self._by_size[-1]
            _, oldest = self._tenants[largest].histories.popitem(last=False)
            self._charge(largest, -oldest.num_bytes)

    def close(self) -> None:
        """Drop everything, and take nothing more."""
        self.num_bytes = 0
        self.is_closed = True
        self._tenants.clear()
        self._by_size.clear()

    def _charge(self, tenant: str, num_bytes: int) -> None:
        held = self._tenants[tenant]
        self._by_size.discard((held.num_bytes, tenant))
        held.num_bytes += num_bytes
        self.num_bytes += num_bytes
        if held.histories:
            self._by_size.add((held.num_bytes, tenant))
        else:
            del self._tenants[tenant]
