"""Bounds the memory that one tenant's request bodies hold at once.

A body counts as it arrives and until its reply ends, since it and what was parsed from it live that long.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runtime.errors import OverloadedError

TENANT_BYTES = 256 * 2**20  # for each replica
UNCOUNTED_BYTES = 64 * 2**10  # of each body, so that a tenant at its limit can still abort a request


class BodyBudget:
    def __init__(self, num_replicas: int) -> None:
        self._num_replicas = num_replicas
        self._held_bytes: dict[str, int] = {}  # by tenant, for those that hold any

    @contextmanager
    def hold(self, tenant: str) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the body's size so far. It raises if the tenant has no room for that."""
        counted = 0

        def grow_to(size: int) -> None:
            nonlocal counted
            more = size - UNCOUNTED_BYTES - counted
            if more > 0:
                self._take(tenant, more)
                counted += more

        try:
            yield grow_to
        finally:
            if held := self._held_bytes.pop(tenant, 0) - counted:
                self._held_bytes[tenant] = held

    def _take(self, tenant: str, num_bytes: int) -> None:
        limit = TENANT_BYTES * self._num_replicas
        held = self._held_bytes.get(tenant, 0) + num_bytes
        if held > limit:
            rule = f"the bodies of a tenant's open requests may have {limit // 2**20} MiB in all"
            raise OverloadedError(f"{rule}; retry when some have ended")
        self._held_bytes[tenant] = held
