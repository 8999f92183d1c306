"""Leases: promises to keep a prefix until a deadline.

A lease pins its path, and is listed among the entries of the node where it ends. Every lease of one TTL lasts
equally long, so the order of renewal is the order of expiry.
"""

from collections import OrderedDict

from radix.billing import TTL, TTL_S
from radix.cache import RadixCache
from radix.tokens import Scope
from radix.tree import Node


class Leases:
    def __init__(self, cache: RadixCache, ttl_scale: float) -> None:
        self._cache = cache
        self._ttl_scale = ttl_scale
        self._now = float("-inf")  # never goes back, whatever the caller's clock does
        self._deadlines: dict[TTL, OrderedDict[tuple[Node, str], float]] = {ttl: OrderedDict() for ttl in TTL_S}

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def advance(self, now: float) -> None:
        """Move the clock, and end the leases that are due. Their KV stays, as ordinary evictable KV."""
        self._now = max(now, self._now)
        for ttl, deadlines in self._deadlines.items():
            while deadlines and next(iter(deadlines.values())) <= self._now:
                self._end(*next(iter(deadlines)), ttl)

    def renew(self, key: bytes, scope: Scope, position: int, ttl: TTL) -> None:
        """Start or restart the tenant's lease on a cached prefix."""
        node = self._cache._pin(key, scope, position, scope.tenant)
        lease, deadlines = (node, scope.tenant), self._deadlines[ttl]
        if deadlines.pop(lease, None) is not None:
            self._cache._unpin(*lease)
        deadlines[lease] = self._now + TTL_S[ttl] * self._ttl_scale
        node.entries = node.entries or set()
        node.entries.add((scope.tenant, ttl))
        node.boundary = position <= scope.public_length

    def release(self, tenant: str | None) -> int:
        """End one tenant's leases, or everybody's. Returns how many."""
        before = len(self)
        for ttl, deadlines in self._deadlines.items():
            for node, holder in list(deadlines):
                if tenant in (holder, None):
                    self._end(node, holder, ttl)
        return before - len(self)

    def check(self) -> None:
        for ttl, deadlines in self._deadlines.items():
            assert list(deadlines.values()) == sorted(deadlines.values())
            assert all(node.entries and (tenant, ttl) in node.entries for node, tenant in deadlines)

    def _end(self, node: Node, tenant: str, ttl: TTL) -> None:
        del self._deadlines[ttl][node, tenant]
        assert node.entries
        node.entries.remove((tenant, ttl))
        node.entries = node.entries or None
        self._cache._unpin(node, tenant)
