"""Tiers with no threads: a copy moves its bytes at the last moment, when the test says that it is done."""

from collections import deque

from radix.tiers.copies import Delete, LeaseNote, Load, StoredChunk, StoredLease, Write
from tests.support.fake_runner import GARBAGE


class FakeStorage:
    def __init__(self, runner):
        self.pool = runner.pool
        self.lanes = {"host": deque(), "disk": deque(), "load": deque()}
        self.chunks = {}  # by id: (the order that wrote it, its KV)
        self.leases = {}
        self.seconds_per_token = 0.0

    def start(self, order):
        if isinstance(order, Load):
            self.pool[order.slots] = GARBAGE
        self.lanes["load" if isinstance(order, Load) else order.chunk.tier].append(order)

    def busy_lane(self):
        return next((name for name, lane in self.lanes.items() if lane), None)

    def finish(self, lane, fail):
        """Returns the arguments of `Scheduler.copied`."""
        if not self.lanes[lane]:
            return None
        match order := self.lanes[lane].popleft():
            case Load(parts=parts):
                parts, first = parts[: len(parts) // 2] if fail else parts, parts[0].start
                self.pool[order.slots] = GARBAGE
                for chunk, start, end in parts:
                    write, kv = self.chunks[chunk.id]
                    assert write.key[: 4 * end] == order.key[: 4 * end]
                    self.pool[order.slots[start - first : end - first]] = kv[start - chunk.start : end - chunk.start]
                return order, len(parts), [self.seconds_per_token * (end - start) for _, start, end in parts]
            case Write() if fail:
                return order, 0, []
            case Write():
                self.chunks[order.chunk.id] = order, self.pool[order.slots]
            case Delete():
                self.chunks.pop(order.chunk.id, None)
            case LeaseNote():
                self.leases.setdefault(order.chunk.id, {})[order.position, order.tenant, order.ttl] = order.deadline
        return order, 1, []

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
