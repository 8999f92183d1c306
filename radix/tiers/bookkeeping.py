"""Copies of KV below the device. This decides what is copied, kept and loaded; the caller does the copying.

- A chunk is an immutable copy of a run of tokens in one tier. The nodes that it covers point to it.
- Whatever is committed is written through to every tier. A write holds its nodes while it is in flight, and a leased
  path is held until each tier that keeps leases has it or has failed to take it.
- A load is a sequence whose KV comes from chunks instead of a forward pass. So it races with nothing.
- Each tier drops its least recently used chunks, the deeper first. One that keeps leases never drops a leased one.
- A durable tier keeps leases, for the next run. So does the largest, if it is larger than the device.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from radix.cache import Sequence
from radix.contract.prompt_cache import PromptCache
from radix.tiers.copies import Chunk, ChunkPart, Delete, LeaseNote, Load, Order, Rate, StoredChunk, TierSpec, Write
from radix.tokens import WIDTH, Scope, unpack
from radix.tree.nodes import Node, ancestry, find_hit, graft, merge_path, split, walk
from radix.ttl import TTL

_MAX_BACKLOG = 1024  # paths that wait to be written to one tier; beyond that, the oldest are left unwritten
_MAX_WRITES = 64  # in flight to one tier


class TierUsage(NamedTuple):
    name: str
    capacity: int  # in tokens, not counting what the tier spends on headers
    tokens: int
    pending: int  # writes and notes still to be done


@dataclass(slots=True)
class _Saving:
    """A path that is to be written."""

    key: bytes
    scope: Scope
    held: Node | None = None
    failed: bool = False


class _Tier:
    def __init__(self, spec: TierSpec) -> None:
        self.spec = spec
        self.keeps_leases = spec.durable
        self.chunks: OrderedDict[Chunk, None] = OrderedDict()  # least recently used first
        self.used = 0
        self.tokens = 0
        self.load_rate = Rate()
        self.leased: deque[_Saving] = deque()
        self.backlog: deque[_Saving] = deque(maxlen=_MAX_BACKLOG)
        self.writes: dict[Chunk, tuple[_Saving, Node]] = {}
        self.num_notes = 0


class Tiers:
    """Carry out `take_orders`, those of one tier in order (loads may overtake), and report each as `done`."""

    def __init__(self, contract: PromptCache, specs: list[TierSpec]) -> None:
        self.compute_rate = Rate()
        self._cache, self._index, self._leases = contract.cache, contract.cache._index, contract._leases
        self._contract = contract
        self._tiers = {spec.name: _Tier(spec) for spec in specs}  # the fastest first
        largest = max(self._tiers.values(), key=lambda tier: tier.spec.capacity_tokens, default=None)
        self._lease_tier = largest if largest and largest.spec.capacity_tokens > self._cache.capacity else None
        if self._lease_tier:
            self._index.leases_spill = self._lease_tier.keeps_leases = True
        self._leases.on_change = self._note
        self._orders: list[Order] = []
        self._next_id = 0

    @property
    def lease_capacity(self) -> int | None:
        """The size in tokens of the tier that keeps the leases, unless that is the device."""
        return self._lease_tier.spec.capacity_tokens if self._lease_tier else None

    def stats(self) -> list[TierUsage]:
        return [
            TierUsage(
                name,
                tier.spec.capacity_tokens,
                tier.tokens,
                len(tier.leased) + len(tier.backlog) + len(tier.writes) + tier.num_notes,
            )
            for name, tier in self._tiers.items()
        ]

    def save(self, sequence: Sequence) -> None:
        """Write a sequence's committed tokens through. Call this before anything can evict what was just leased."""
        if not self._tiers or sequence.flushed or not sequence.committed:
            return
        self._refresh(sequence._node)
        key = sequence.tokens[: sequence.committed].tobytes()
        for name, tier in self._tiers.items():
            if tier.keeps_leases:
                for chunk in _barely_leased(name, sequence._node):
                    self._discard(chunk)  # its leased part is resident, and is written again by itself
            missing = [node for node in ancestry(sequence._node) if name not in node.copies]
            if missing:
                tier.backlog.append(_Saving(key, sequence.scope))
            if tier.keeps_leases and (leased := next((node for node in missing if node.pins), None)):
                self._index.borrow(leased)
                tier.leased.append(_Saving(key[: leased.end * WIDTH], sequence.scope, leased))

    def take_orders(self) -> list[Order]:
        for tier in self._tiers.values():
            while (queue := tier.leased or tier.backlog) and self._has_room_in_flight(tier):
                node = self._first_missing(tier, saving := queue[0])
                if node and self._write(tier, saving, node):
                    continue
                if node and saving.held and tier is self._lease_tier and _is_busy(tier):
                    break  # no room, but the copies in flight may leave some
                self._dismiss(queue.popleft())
        orders, self._orders = self._orders, []
        return orders

    def find(self, key: bytes, scope: Scope, max_hit: int) -> list[ChunkPart]:
        """The copies that would lengthen the device's hit, if loading them beats recomputing."""
        if not self._tiers:
            return []
        path, length = walk(self._index.root, key, scope)
        if not path or path[-1].slots or (hit := find_hit(self._index.root, key, scope)[1]) >= max_hit:
            return []
        parts: list[ChunkPart] = []
        length, usable = min(length, max(max_hit, scope.public_length)), 0
        for node in path:
            if node.end <= hit:
                continue
            chunks = (node.copies[name] for name in self._tiers if name in node.copies)
            if node.start >= length or not (chunk := next((chunk for chunk in chunks if chunk.ready), None)):
                break
            start = parts.pop().start if parts and parts[-1].chunk is chunk else node.start
            parts.append(ChunkPart(chunk, start, end := min(node.end, length)))
            if end > scope.public_length or (node.boundary and end == node.end):
                usable = end  # a public hit ends at a boundary, here as on the device
        parts = [part._replace(end=min(part.end, usable)) for part in parts if part.start < usable]
        return parts if parts and self._beats_recomputing(parts) else []

    def load(self, key: bytes, scope: Scope, parts: list[ChunkPart]) -> Load:
        """Order the load of what `find` returned. The caller has made sure that the device has room."""
        end = parts[-1].end
        key, scope = key[: end * WIDTH], scope._replace(public_length=min(scope.public_length, end))
        sequence = self._cache.open(key, scope)
        assert sequence.hit == parts[0].start
        for part in parts:
            part.chunk.num_readers += 1
        self._orders.append(load := Load(sequence, key, parts, sequence.grow()))
        sequence._used = False  # the use is that of the request which waits for this
        return load

    def done(self, order: Order, num_done: int, seconds: list[float]) -> None:
        """`num_done` counts the parts of a load that arrived, each in its `seconds`. For other orders it is 0 or 1."""
        match order:
            case Load():
                self._loaded(order, num_done, seconds)
            case Write(chunk=chunk):
                saving, node = self._tiers[chunk.tier].writes.pop(chunk)
                chunk.ready, saving.failed = True, saving.failed or not num_done
                if not num_done or not chunk.live:
                    self._discard(chunk)
                self._index.give_back(node)
            case Delete(chunk=chunk):
                self._tiers[chunk.tier].used += 0 if num_done else chunk.cost  # a file that stays still takes room
            case LeaseNote(chunk=chunk):
                self._tiers[chunk.tier].num_notes -= 1

    def flush(self) -> None:
        """End all leases, and forget all KV in every tier and on the device."""
        for tier in self._tiers.values():
            tier.backlog.clear()
            while tier.leased:
                self._dismiss(tier.leased.pop())
            for chunk in list(tier.chunks):
                self._discard(chunk)
        self._contract.flush()

    def restore(self, name: str, chunks: list[StoredChunk], now: float) -> None:
        """Take over what a tier kept from an earlier run, the oldest first, and the leases whose whole path it has."""
        tier, leases = self._tiers[name], []
        for stored in chunks:
            self._next_id = max(self._next_id, stored.id + 1)
            end = len(stored.key) // WIDTH
            chunk = Chunk(stored.id, name, stored.start, end, stored.cost, ready=True)
            tier.chunks[chunk] = None
            tier.used += chunk.cost
            if stored.key and self._graft(chunk, stored):
                leases += [(lease, stored) for lease in stored.leases if stored.start < lease.position <= end]
            else:
                tier.chunks.move_to_end(chunk, last=False)  # no hit can reach it, so it is the first to go
        for lease, stored in sorted(leases, key=lambda pair: pair[0].deadline):
            scope = Scope(lease.tenant, stored.scope.namespace, min(stored.scope.public_length, lease.position))
            key = stored.key[: lease.position * WIDTH]
            path, _ = walk(self._index.root, key, scope)
            if all(name in node.copies for node in path):
                self._contract._restore(key, scope, lease.ttl, lease.deadline, now)
        self._make_room(tier, 0)
        while tier.used > tier.spec.capacity:  # it has shrunk below its leases
            self._discard(next(iter(tier.chunks)))

    def check(self) -> None:
        for name, tier in self._tiers.items():
            assert tier.tokens == sum(chunk.end - chunk.start for chunk in tier.chunks if chunk.node)
            assert tier.used >= sum(chunk.cost for chunk in tier.chunks)
            for chunk in tier.chunks:
                nodes = list(_nodes(chunk))
                assert all(node.copies[name] is chunk for node in nodes)
                assert not nodes or (nodes[-1].start, nodes[0].end) == (chunk.start, chunk.end)

    def _has_room_in_flight(self, tier: _Tier) -> bool:
        """Writes hold their slots, so they may take only a small part of the device."""
        tokens = sum(chunk.end - chunk.start for chunk in tier.writes)
        return len(tier.writes) < _MAX_WRITES and tokens <= self._cache.capacity // 8

    def _first_missing(self, tier: _Tier, saving: _Saving) -> Node | None:
        """The first run of this path that the tier lacks, cut to a chunk, if it can still be written."""
        path, length = walk(self._index.root, saving.key, saving.scope)
        node = next((node for node in path if tier.spec.name not in node.copies), None)
        if node is None or not node.slots or saving.failed:
            return None
        return split(node, min(node.end, length, node.start + tier.spec.chunk_tokens))

    def _write(self, tier: _Tier, saving: _Saving, node: Node) -> bool:
        """Order the write of a node. False if there is no room."""
        chunk = Chunk(self._next_id, tier.spec.name, node.start, node.end, tier.spec.cost(node.start, node.end))
        slots, boundary = unpack(node.slots), node.boundary
        self._index.borrow(node)
        self._attach(chunk, node)
        if not self._make_room(tier, chunk.cost, for_lease=tier.keeps_leases and bool(node.pins)):
            self._detach(chunk)
            self._index.give_back(node)
            return False
        self._next_id += 1
        tier.chunks[chunk], tier.writes[chunk] = None, (saving, node)
        tier.used += chunk.cost
        self._refresh(node)
        scope = saving.scope._replace(public_length=min(saving.scope.public_length, node.end))
        self._orders.append(Write(chunk, saving.key[: node.end * WIDTH], scope, boundary, slots))
        for tenant, ttl in sorted(node.entries or ()):
            self._note(node, tenant, ttl, self._leases.deadline(node, tenant, ttl))
        return True

    def _dismiss(self, saving: _Saving) -> None:
        if saving.held:
            self._index.give_back(saving.held)

    def _note(self, node: Node, tenant: str, ttl: TTL, deadline: float) -> None:
        for name, chunk in node.copies.items():
            if self._tiers[name].spec.durable:
                self._tiers[name].num_notes += 1
                self._orders.append(LeaseNote(chunk, node.end, tenant, ttl, deadline))

    def _beats_recomputing(self, parts: list[ChunkPart]) -> bool:
        load_s = sum(self._tiers[part.chunk.tier].load_rate.seconds(part.end - part.start) for part in parts)
        compute_s = self.compute_rate.seconds(parts[-1].end - parts[0].start)
        if compute_s and load_s > compute_s:
            for name in {part.chunk.tier for part in parts}:
                self._tiers[name].load_rate.doubt()  # or one slow spell would rule a tier out for good
            return False
        return True

    def _loaded(self, load: Load, num_done: int, seconds: list[float]) -> None:
        if num_done:
            load.sequence.commit(load.parts[num_done - 1].end)
        load.sequence.close()
        for part, part_s in zip(load.parts[:num_done], seconds, strict=True):
            self._tiers[part.chunk.tier].load_rate.add(part.end - part.start, part_s)
        for index, (chunk, _, _) in enumerate(load.parts):
            chunk.num_readers -= 1
            if index == num_done or not chunk.live:
                self._discard(chunk)

    def _refresh(self, last: Node) -> None:
        for node in ancestry(last):
            for name, chunk in node.copies.items():
                self._tiers[name].chunks.move_to_end(chunk)

    def _make_room(self, tier: _Tier, cost: int, *, for_lease: bool = False) -> bool:
        """The copies of paths in use give way only to a lease."""

        def is_needed(node: Node) -> bool:
            return bool((node.pins and tier.keeps_leases) or (node.ref_count and not for_lease))

        for _ in range(len(tier.chunks)):
            if tier.used + cost <= tier.spec.capacity:
                break
            chunk = next(iter(tier.chunks))
            if chunk.num_readers or not chunk.ready or any(map(is_needed, _nodes(chunk))):
                tier.chunks.move_to_end(chunk)
            else:
                self._discard(chunk)
        return tier.used + cost <= tier.spec.capacity

    def _discard(self, chunk: Chunk) -> None:
        """Take a chunk out of the tree now, and delete it once no copy is using it."""
        tier = self._tiers[chunk.tier]
        if chunk.live:
            chunk.live = False
            del tier.chunks[chunk]
            self._detach(chunk)
        if chunk.ready and not chunk.num_readers:
            tier.used -= chunk.cost
            self._orders.append(Delete(chunk))

    def _graft(self, chunk: Chunk, stored: StoredChunk) -> bool:
        path, _ = graft(self._index.root, stored.key, stored.scope)
        if any(chunk.tier in node.copies for node in path if node.end > chunk.start):
            self._index.tidy(path[-1])
            return False
        for node in path:
            if node.start < chunk.start < node.end:
                split(node, chunk.start)
            if node.end == stored.scope.public_length:
                node.boundary |= node.end < chunk.end or stored.boundary
        self._attach(chunk, path[-1])
        self._refresh(path[-1])
        return True

    def _attach(self, chunk: Chunk, last: Node) -> None:
        chunk.node = last
        self._tiers[chunk.tier].tokens += chunk.end - chunk.start
        for node in _nodes(chunk):
            node.copies = node.copies | {chunk.tier: chunk}
        merge_path(last)

    def _detach(self, chunk: Chunk) -> None:
        if last := chunk.node:
            for node in _nodes(chunk):
                node.copies = {name: copy for name, copy in node.copies.items() if copy is not chunk}
            chunk.node = None
            self._tiers[chunk.tier].tokens -= chunk.end - chunk.start
            self._index.tidy(last)


def _barely_leased(name: str, last: Node) -> list[Chunk]:
    """The chunks whose leases end on this path, in their first half. Kept whole, they could overfill the tier."""
    return [
        chunk
        for node in ancestry(last)
        if node.pins and (chunk := node.copies.get(name)) and 2 * node.end < chunk.start + chunk.end
        if next(each for each in _nodes(chunk) if each.pins) is node
    ]


def _is_busy(tier: _Tier) -> bool:
    return bool(tier.writes) or any(chunk.num_readers for chunk in tier.chunks)


def _nodes(chunk: Chunk) -> Iterator[Node]:
    """The nodes that a chunk covers, the deepest first."""
    node = chunk.node
    while node and node.end > chunk.start:
        yield node
        node = node.parent
