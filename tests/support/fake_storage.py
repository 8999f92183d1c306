"""Tiers with no threads: a copy moves its bytes at the last moment, when the test says that it is done.

The disk has the faults of a real one. Others can take its room, its chunks can be lost or spoiled, and it can hang.
"""

from collections import deque

from radix.contract.leases import StoredLease
from radix.invariants import require
from radix.tiers.copies import Clear, Delete, Load, Readable, Record, Room, Stored, StoredChunk, Write
from radix.tokens import WIDTH
from tests.support.fake_runner import GARBAGE


class FakeStorage:
    def __init__(self, runner, specs=()):
        self.pool = runner.pool
        self.lanes = {"host": deque(), "disk": deque(), "load": deque()}
        self.chunks = {}  # by (tier, id): (the order that wrote it, its KV or None if that is spoiled)
        self.lost = set()  # the chunks that a fault or a flush has removed behind a load's back
        self.synced = set()  # the chunks that a power cut would leave
        self.leases = {}  # by (key, scope, TTL): the deadline
        self.sizes = {spec.name: spec.capacity for spec in specs}  # what each tier can really hold
        self.is_hung = False  # the disk's orders stay in their lanes, until `give_up`
        self.seconds_per_token = 0.0

    def start(self, order):
        if isinstance(order, Load):
            self.pool[order.slots] = GARBAGE
        self.lanes["load" if isinstance(order, Load) else order.tier].append(order)

    def busy_lane(self):
        return next((name for name in self.lanes if self._next_order(name)), None)

    def finish(self, lane, fail):
        """Carry out the oldest order of a lane, or fail it. Returns the arguments of `Scheduler.copied`, in a list."""
        order = self._next_order(lane)
        if not order:
            return []
        self.lanes[lane].remove(order)
        if isinstance(order, Load):
            return [self._load(order, fail)]
        return [(order, int(self._change(order, fail)), [])]

    def survey(self):
        return [(self._room(tier), 1, []) for tier in self.sizes]

    def hang(self):
        self.is_hung = True

    def give_up(self):
        """Fail all that waits for a hung disk. Its removals are done all the same, as the real ones are in the end."""
        if not self.is_hung:
            return []
        outcomes = [(self._room("disk"), 1, []), (Readable("disk", False), 1, [])]
        for order in [order for order in self.lanes["load"] if _needs_the_disk(order)]:
            outcomes.append(self.stop_a_load(order))
        while self.lanes["disk"]:
            order = self.lanes["disk"].popleft()
            self._change(order, fail=True)
            outcomes.append((order, 0, []))
        return outcomes

    def stop_a_load(self, order):
        """It has taken too long."""
        self.lanes["load"].remove(order)
        return order, 0, [], True

    def wake(self):
        self.is_hung = False
        return [(Readable("disk", True), 1, []), *self.survey()]

    def spoil(self, name):
        """Damage that only a load finds."""
        self.chunks[name] = self.chunks[name][0], None

    def lose(self, name):
        del self.chunks[name]
        self.lost.add(name)

    def used(self, tier):
        return sum(write.chunk.cost for write, _ in self.chunks.values() if write.tier == tier)

    def take_over(self, crashed, *, power_cut):
        """Inherit the disk of an earlier run, and return what a scan of it finds."""
        self.chunks = {name: stored for name, stored in crashed.chunks.items() if name[0] == "disk"}
        self.synced = crashed.synced & set(self.chunks)
        if power_cut:
            self.chunks = {name: stored for name, stored in self.chunks.items() if name in self.synced}
        self.leases = crashed.leases.copy()
        chunks = [
            StoredChunk(write.chunk.id, write.chunk.cost, write.key, write.chunk.start, write.scope, write.boundary)
            for write, _ in self.chunks.values()
        ]
        leases = [StoredLease(*lease, deadline) for lease, deadline in self.leases.items()]
        return Stored(chunks, leases, self._room("disk"))

    def _room(self, tier):
        return Room(tier, self.sizes[tier], is_writable=not (self.is_hung and tier == "disk"))

    def _next_order(self, lane):
        return next((order for order in self.lanes[lane] if not (self.is_hung and _needs_the_disk(order))), None)

    def _change(self, order, fail):
        match order:
            case Write():
                if fail or self.used(order.tier) + order.chunk.cost > self.sizes[order.tier]:
                    return False
                self.chunks[order.tier, order.chunk.id] = order, self.pool[order.slots]
                if order.chunk.synced:
                    self.synced.add((order.tier, order.chunk.id))
            case Delete():
                being_loaded = [part.chunk for load in self.lanes["load"] for part in load.parts]
                require(order.chunk not in being_loaded, "a chunk is not deleted while it is being loaded")
                self.chunks.pop((order.tier, order.chunk.id), None)
            case Record():
                if fail:
                    return False
                self.synced |= {(order.tier, chunk.id) for chunk in order.chunks}
                for note in order.notes:
                    self.leases[b"".join(note.runs), note.scope, note.ttl] = note.deadline
            case Clear():
                self.leases.clear()
                for name in [name for name in self.chunks if name[0] == order.tier]:
                    self.lose(name)
        return True

    def _load(self, order, fail):
        """A load that fails gets half of its parts."""
        parts = order.parts[: len(order.parts) // 2] if fail else order.parts
        first = order.parts[0].start
        seconds = []
        self.pool[order.slots] = GARBAGE
        for chunk, start, end in parts:
            name = chunk.tier, chunk.id
            if name in self.chunks and self.chunks[name][1] is None:
                self.lose(name)
            if name not in self.chunks:
                require(name in self.lost, "only a chunk that is stored is loaded")
                break
            write, kv = self.chunks[name]
            require(write.key[: end * WIDTH] == order.key[: end * WIDTH], "a chunk is loaded for its own tokens")
            offset = write.chunk.start
            self.pool[order.slots[start - first : end - first]] = kv[start - offset : end - offset]
            seconds.append(self.seconds_per_token * (end - start))
        return order, len(seconds), seconds


def _needs_the_disk(order):
    tiers = [part.chunk.tier for part in order.parts] if isinstance(order, Load) else [order.tier]
    return "disk" in tiers
