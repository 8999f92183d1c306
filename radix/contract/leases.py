"""Leases: promises to keep a prefix until a deadline.

A lease pins its path, and is listed among the entries of the node where it ends. If the cache has
checkpoints, its path goes on through the checkpoint at its position.

Every lease of one TTL lasts equally long, so the order of renewal is the order of expiry, and nothing is sorted.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from radix.invariants import require
from radix.tokens import Scope
from radix.tree.index import Index
from radix.tree.nodes import EVERYBODY, Node
from radix.ttl import TTL, TTL_S


class StoredLease(NamedTuple):
    """A lease from an earlier run. It has its own tokens, so it does not depend on any stored KV."""

    key: bytes
    scope: Scope  # its tenant holds the lease
    ttl: TTL
    deadline: float


class Leases:
    def __init__(self, index: Index, ttl_scale: float) -> None:
        # It is told the node, tenant, TTL and deadline of each lease that is renewed or released.
        self.on_change: Callable[[Node, str, TTL, float], None] = lambda *_: None
        self._index = index
        self._ttl_scale = ttl_scale
        self._now = -math.inf  # never goes back, whatever the caller's clock does
        # For each TTL, the deadlines by (node, tenant), the earliest first.
        self._deadlines: dict[TTL, OrderedDict[tuple[Node, str], float]] = {ttl: OrderedDict() for ttl in TTL_S}

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def advance(self, now: float) -> None:
        """Move the clock, and end the leases that are due. Their KV stays, as ordinary evictable KV."""
        if math.isnan(now):
            raise ValueError("now must be a time in seconds, not NaN")
        self._now = max(now, self._now)
        for ttl, deadlines in self._deadlines.items():
            while deadlines:
                (node, tenant), deadline = next(iter(deadlines.items()))
                if deadline > self._now:
                    break
                self._end(node, tenant, ttl)

    def path(self, key: bytes, scope: Scope, position: int) -> tuple[bytes, Scope, int]:
        """What a lease on the first `position` tokens pins: a key, its scope, and how much of it."""
        checkpoints = self._index.checkpoints
        if not checkpoints:
            return key, scope, position
        return *checkpoints.path(key, scope, position), position + checkpoints.size_at(position)

    def renew(self, key: bytes, scope: Scope, position: int, ttl: TTL) -> None:
        """Start or restart the tenant's lease on a prefix of the tree."""
        deadline = self._full_term(ttl)
        node = self._set(*self.path(key, scope, position), ttl, deadline)
        self.on_change(node, scope.tenant, ttl, deadline)

    def resume(self, key: bytes, scope: Scope, position: int, ttl: TTL, deadline: float) -> None:
        """Take up a lease from an earlier run, by its `path`. Call this in the order of the deadlines, and first."""
        self._index.graft_path(key, scope)
        self._set(key, scope, position, ttl, min(deadline, self._full_term(ttl)))

    def deadline(self, node: Node, tenant: str, ttl: TTL) -> float:
        return self._deadlines[ttl][node, tenant]

    def charged(self, tenant: str | None = None) -> int:
        """What the leases take of the budget, or a tenant's of its quota.

        Windows that overlap count once, unless a tier keeps the leases. That stores each by itself, and after a restart
        none is on the device to be shared; so they count in full, and the charge never depends on what is loaded.
        """
        index = self._index
        in_full = index.pinned if tenant is None else index.pinned_by[tenant]
        if not index.panes:
            return in_full
        return in_full - index.panes.size * index.panes.leased_overlap.repeats(EVERYBODY if tenant is None else tenant)

    def release(self, tenant: str | None) -> int:
        """End one tenant's leases, or with None everybody's. Returns how many."""
        before = len(self)
        for ttl, deadlines in self._deadlines.items():
            for node, holder in list(deadlines):
                if tenant is None or holder == tenant:
                    self.on_change(node, holder, ttl, self._now)
                    self._end(node, holder, ttl)
        return before - len(self)

    def check(self) -> None:
        for ttl, deadlines in self._deadlines.items():
            require(list(deadlines.values()) == sorted(deadlines.values()), "leases are in the order of expiry")
            for node, tenant in deadlines:
                require(node.entries and (tenant, ttl) in node.entries, "a lease is listed on the node where it ends")

    def _full_term(self, ttl: TTL) -> float:
        """The deadline of a lease that starts now."""
        return self._now + TTL_S[ttl] * self._ttl_scale

    def _set(self, key: bytes, scope: Scope, position: int, ttl: TTL, deadline: float) -> Node:
        node = self._index.add_entry(key, scope, position, ttl)
        self._deadlines[ttl][node, scope.tenant] = deadline
        self._deadlines[ttl].move_to_end((node, scope.tenant))
        return node

    def _end(self, node: Node, tenant: str, ttl: TTL) -> None:
        del self._deadlines[ttl][node, tenant]
        self._index.remove_entry(node, tenant, ttl)
