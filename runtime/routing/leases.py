"""The router's memory of which replicas hold leases on which prefixes.

It has only what the replicas' bills have shown to be granted, so their budgets bound its size.
"""

from collections import Counter, OrderedDict
from typing import NamedTuple

from radix.hashing import SEGMENT_TOKENS
from radix.tokens import BLOCK_TOKENS
from radix.ttl import TTL, TTL_S
from runtime.routing.paths import Holdings, Name, PromptPath
from runtime.routing.prefixes import ReplicaSet, contains


class LeasedPrefix:
    """A prefix that has a lease on at least one replica."""

    __slots__ = ("anchor", "name", "num_leases", "reads")

    def __init__(self, name: Name, anchor: Name) -> None:
        self.name = name
        self.anchor = anchor
        self.num_leases: Counter[tuple[int, TTL]] = Counter()  # by replica and TTL; each tenant has its own
        self.reads = 0

    @property
    def holders(self) -> ReplicaSet:
        replicas = {replica for replica, _ in self.num_leases}
        return sum(1 << replica for replica in replicas)


class _Lease(NamedTuple):
    prefix: LeasedPrefix
    replica: int
    tenant: str
    ttl: TTL


class LeaseIndex:
    def __init__(self, ttl_scale: float) -> None:
        self._ttl_scale = ttl_scale
        # By anchor and then by name, so that a search hashes blocks only in the segments that have leases.
        self._segments: dict[Name, dict[Name, LeasedPrefix]] = {}
        self._deadlines: dict[TTL, OrderedDict[_Lease, float]] = {ttl: OrderedDict() for ttl in TTL_S}  # earliest first

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def find(self, path: PromptPath, limit: int, now: float) -> LeasedPrefix | None:
        """The deepest leased prefix of a prompt that ends at or before `limit`."""
        self._expire(now)
        for start in reversed(range(0, limit, SEGMENT_TOKENS)):
            leased = self._segments.get(path.anchor(start + 1))
            if not leased:
                continue
            end = min(start + SEGMENT_TOKENS, limit)
            for position in range(end, start, -BLOCK_TOKENS):
                prefix = leased.get(path.name(position))
                if prefix:
                    return prefix
        return None

    def is_held(self, path: PromptPath, position: int, replica: int, now: float) -> bool:
        """Whether a live lease on this replica ends at `position`."""
        self._expire(now)
        prefix = self._segments.get(path.anchor(position), {}).get(path.name(position))
        return prefix is not None and contains(prefix.holders, replica)

    def renew(self, path: PromptPath, position: int, replica: int, ttl: TTL | None, now: float) -> None:
        """With no `ttl`, as after a read, the prefix keeps the longest that it has on this replica."""
        self._expire(now)
        prefix = self._prefix(path.name(position), path.anchor(position))
        if ttl is None:
            ttl = "1h" if (replica, "1h") in prefix.num_leases else "5m"
        deadline = now + TTL_S[ttl] * self._ttl_scale
        self._set_deadline(_Lease(prefix, replica, path.scope.tenant, ttl), deadline)

    def adopt(self, replica: int, holdings: Holdings, now: float) -> None:
        """Add the leases that a replica has restored from its disk."""
        for held in holdings.leases:
            prefix = self._prefix(held.name, held.anchor)
            self._set_deadline(_Lease(prefix, replica, held.tenant, held.ttl), now + held.left_s)
        # These have less than their whole TTL left, so they are not the last to expire.
        for ttl, deadlines in self._deadlines.items():
            self._deadlines[ttl] = OrderedDict(sorted(deadlines.items(), key=lambda item: item[1]))

    def release(self, *, tenant: str | None = None, replica: int | None = None) -> None:
        """End the leases of this tenant on this replica. None stands for all."""
        for deadlines in self._deadlines.values():
            for lease in list(deadlines):
                if tenant in (lease.tenant, None) and replica in (lease.replica, None):
                    self._end(lease)

    def _prefix(self, name: Name, anchor: Name) -> LeasedPrefix:
        segment = self._segments.setdefault(anchor, {})
        return segment.setdefault(name, LeasedPrefix(name, anchor))

    def _set_deadline(self, lease: _Lease, deadline: float) -> None:
        deadlines = self._deadlines[lease.ttl]
        if lease not in deadlines:
            lease.prefix.num_leases[lease.replica, lease.ttl] += 1
        deadlines[lease] = deadline
        deadlines.move_to_end(lease)

    def _expire(self, now: float) -> None:
        for deadlines in self._deadlines.values():
            while deadlines:
                lease, deadline = next(iter(deadlines.items()))
                if deadline > now:
                    break
                self._end(lease)

    def _end(self, lease: _Lease) -> None:
        del self._deadlines[lease.ttl][lease]
        prefix = lease.prefix
        kind = lease.replica, lease.ttl
        prefix.num_leases[kind] -= 1
        if not prefix.num_leases[kind]:
            del prefix.num_leases[kind]
        if not prefix.num_leases:
            segment = self._segments[prefix.anchor]
            del segment[prefix.name]
            if not segment:
                del self._segments[prefix.anchor]
