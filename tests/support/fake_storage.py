"""Tiers with no threads: a copy moves its bytes at the last moment, when the test says that it is done."""

from collections import deque

from radix.invariants import require
from radix.tiers.copies import Delete, LeaseNote, Load, StoredChunk, StoredLease, Write
from radix.tokens import WIDTH
from tests.support.fake_runner import GARBAGE


class FakeStorage:
    def __init__(self, runner):
        self.pool = runner.pool
        self.lanes = {"host": deque(), "disk": deque(), "load": deque()}
        self.chunks = {}  # by id: (the order that wrote it, its KV)
        self.leases = {}  # by chunk id, and then by (position, tenant, TTL): the deadline
        self.seconds_per_token = 0.0

    def start(self, order):
        if isinstance(order, Load):
            self.pool[order.slots] = GARBAGE
        self.lanes["load" if isinstance(order, Load) else order.chunk.tier].append(order)

    def busy_lane(self):
        return next((name for name, lane in self.lanes.items() if lane), None)

    def finish(self, lane, fail):
        """Carry out the oldest order of a lane, or fail it. Returns the arguments of `Scheduler.copied`."""
        if not self.lanes[lane]:
            return None
        match order := self.lanes[lane].popleft():
            case Load():
                return self._load(order, fail)
            case Write() if fail:
                return order, 0, []
            case Write():
                self.chunks[order.chunk.id] = order, self.pool[order.slots]
            case Delete():
                being_loaded = [part.chunk for load in self.lanes["load"] for part in load.parts]
                require(order.chunk not in being_loaded, "a chunk is not deleted while it is being loaded")
                self.chunks.pop(order.chunk.id, None)
            case LeaseNote():
                self.leases.setdefault(order.chunk.id, {})[order.position, order.tenant, order.ttl] = order.deadline
        return order, 1, []

    def _load(self, order, fail):
        """A load that fails gets half of its parts."""
        parts = order.parts[: len(order.parts) // 2] if fail else order.parts
        first = order.parts[0].start
        self.pool[order.slots] = GARBAGE
        for chunk, start, end in parts:
            require(chunk.id in self.chunks, "only a chunk that is stored is loaded")
            write, kv = self.chunks[chunk.id]
            require(write.key[: end * WIDTH] == order.key[: end * WIDTH], "a chunk is loaded for its own tokens")
            self.pool[order.slots[start - first : end - first]] = kv[start - chunk.start : end - chunk.start]
        return order, len(parts), [self.seconds_per_token * (end - start) for _, start, end in parts]

    def used(self, tier):
        return sum(write.chunk.cost for write, _ in self.chunks.values() if write.chunk.tier == tier)

    def take_over(self, crashed):
        """Inherit the disk of an earlier run, and return what a scan of it finds."""
        self.chunks = {id: stored for id, stored in crashed.chunks.items() if stored[0].chunk.tier == "disk"}
        self.leases = {id: leases for id, leases in crashed.leases.items() if id in self.chunks}
        return [
            StoredChunk(
                id,
                write.chunk.cost,
                write.key,
                write.chunk.start,
                write.scope,
                write.boundary,
                tuple(StoredLease(*lease, deadline) for lease, deadline in self.leases.get(id, {}).items()),
            )
            for id, (write, _) in sorted(self.chunks.items())
        ]
