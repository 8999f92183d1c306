"""Leases: promises to keep a prefix until a deadline.

A lease pins its path, and is listed among the entries of the node where it ends. Every lease of one TTL lasts
equally long, so the order of renewal is the order of expiry.
"""

import math
from collections import OrderedDict
from collections.abc import Callable

from radix.tokens import Scope
from radix.tree.index import Index
from radix.tree.nodes import Node
from radix.ttl import TTL, TTL_S


class Leases:
    def __init__(self, index: Index, ttl_scale: float) -> None:
        self.on_change: Callable[[Node, str, TTL, float], None] = lambda *_: None  # told of each new deadline
        self._index = index
        self._ttl_scale = ttl_scale
        self._now = -math.inf  # never goes back, whatever the caller's clock does
        self._deadlines: dict[TTL, OrderedDict[tuple[Node, str], float]] = {ttl: OrderedDict() for ttl in TTL_S}

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def advance(self, now: float) -> None:
        """Move the clock, and end the leases that are due. Their KV stays, as ordinary evictable KV."""
        self._now = max(now, self._now)
        for ttl, deadlines in self._deadlines.items():
            while deadlines and next(iter(deadlines.values())) <= self._now:
                self._end(*next(iter(deadlines)), ttl)

    def renew(self, key: bytes, scope: Scope, position: int, ttl: TTL, latest: float = math.inf) -> None:
        """Start or restart the tenant's lease on a prefix of the tree. Only restored leases have a `latest` end."""
        node = self._index.pin(key, scope, position, scope.tenant)
        lease, deadlines = (node, scope.tenant), self._deadlines[ttl]
        if deadlines.pop(lease, None) is not None:
            self._index.unpin(*lease)
        deadlines[lease] = min(self._now + TTL_S[ttl] * self._ttl_scale, latest)
        node.entries = node.entries or set()
        node.entries.add((scope.tenant, ttl))
        node.boundary = position <= scope.public_length
        if latest == math.inf:
            self.on_change(node, scope.tenant, ttl, deadlines[lease])

    def deadline(self, node: Node, tenant: str, ttl: TTL) -> float:
        return self._deadlines[ttl][node, tenant]

    def release(self, tenant: str | None) -> int:
        """End one tenant's leases, or everybody's. Returns how many."""
        before = len(self)
        for ttl, deadlines in self._deadlines.items():
            for node, holder in list(deadlines):
                if tenant in (holder, None):
                    self.on_change(node, holder, ttl, self._now)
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
        self._index.unpin(node, tenant)
