"""Copies of KV below the device. This decides what is copied and loaded; the caller does the copying.

- A chunk is an immutable copy of a run of tokens in one tier. The nodes that it covers point to it.
- Whatever is committed is written through to every tier. A write holds its nodes while it is in flight, and a leased
  path is held until each tier that keeps leases has it or has failed to take it.
- A load is a sequence whose KV comes from chunks instead of a forward pass, so it follows the rules of any other.
- A durable tier keeps leases, for the next run. So does the largest, if it is larger than the device.
"""

from typing import NamedTuple

from radix.cache import Sequence, close_unused, end_node
from radix.contract.prompt_cache import PromptCache, restore_lease
from radix.tiers.copies import ChunkPart, Delete, LeaseNote, Load, Order, StoredChunk, StoredLease, TierSpec, Write
from radix.tiers.rate import Rate
from radix.tiers.tier import Tier, UnsavedPath
from radix.tokens import WIDTH, Scope, unpack
from radix.tree.index import split
from radix.tree.nodes import Chunk, Node, ancestry, find_hit, walk
from radix.ttl import TTL

_MAX_WRITES = 64  # in flight to one tier


class TierUsage(NamedTuple):
    name: str
    capacity: int  # in tokens, not counting what the tier spends on headers
    tokens: int
    pending: int  # writes and notes still to be done


class Tiers:
    """Carry out `take_orders`, those of one tier in order (loads may overtake), and report each as `done`."""

    def __init__(self, contract: PromptCache, specs: list[TierSpec]) -> None:
        """`specs` has the fastest tier first."""
        self.compute_rate = Rate()  # the caller adds the time of each prefill
        self._contract = contract
        self._cache = contract.cache
        self._index = contract.cache.index
        self._orders: list[Order] = []
        self._next_id = 0
        self._tiers = {spec.name: Tier(spec, self._index, self._orders.append) for spec in specs}

        self._lease_tier: Tier | None = None  # it keeps the leases in place of the device
        largest = max(self._tiers.values(), key=lambda tier: tier.spec.capacity_tokens, default=None)
        if largest and largest.spec.capacity_tokens > self._cache.capacity:
            self._lease_tier = largest
            largest.keeps_leases = True
            self._index.leases_spill = True
        contract.leases.on_change = self._note_lease

    @property
    def lease_capacity(self) -> int | None:
        """The size in tokens of the tier that keeps the leases, unless that is the device."""
        return self._lease_tier.spec.capacity_tokens if self._lease_tier else None

    def stats(self) -> list[TierUsage]:
        tiers = self._tiers.values()
        return [TierUsage(tier.name, tier.spec.capacity_tokens, tier.tokens, tier.num_pending) for tier in tiers]

    def save(self, sequence: Sequence) -> None:
        """Write a sequence's committed tokens through. Call this before anything can evict what was just leased."""
        if not self._tiers or sequence.flushed or not sequence.committed:
            return
        self._mark_used(end_node(sequence))
        key = sequence.tokens[: sequence.committed].tobytes()
        for tier in self._tiers.values():
            if tier.keeps_leases:
                tier.discard_barely_leased(end_node(sequence))
            missing = [node for node in ancestry(end_node(sequence)) if tier.name not in node.copies]
            if missing:
                tier.backlog.append(UnsavedPath(key, sequence.scope))
            if tier.keeps_leases:
                self._hold_until_saved(tier, missing, key, sequence.scope)

    def take_orders(self) -> list[Order]:
        for tier in self._tiers.values():
            self._start_writes(tier)
        orders = self._orders.copy()
        self._orders.clear()
        return orders

    def find(self, key: bytes, scope: Scope, max_hit: int) -> list[ChunkPart]:
        """The copies that would lengthen the device's hit, if loading them beats recomputing."""
        if not self._tiers:
            return []
        path, length = walk(self._index.root, key, scope)
        if not path or path[-1].slots:
            return []
        _, device_hit = find_hit(self._index.root, key, scope)
        if device_hit >= max_hit:
            return []
        # A public prefix is committed whole or not at all, so it is loaded whole even beyond `max_hit`.
        length = min(length, max(max_hit, scope.public_length))
        nodes = [node for node in path if node.end > device_hit and node.start < length]
        parts = self._loadable_parts(nodes, length, scope.public_length)
        return parts if parts and self._beats_recomputing(parts) else []

    def load(self, key: bytes, scope: Scope, parts: list[ChunkPart]) -> Load:
        """Order the load of what `find` returned. The caller has made sure that the device has room."""
        end = parts[-1].end
        key = key[: end * WIDTH]
        sequence = self._cache.open(key, scope.up_to(end))
        assert sequence.hit == parts[0].start
        for part in parts:
            part.chunk.num_readers += 1
        load = Load(sequence, key, parts, sequence.grow())
        self._orders.append(load)
        return load

    def done(self, order: Order, num_done: int, seconds: list[float]) -> None:
        """`num_done` counts the parts of a load that arrived, each in its `seconds`. For other orders it is 0 or 1."""
        match order:
            case Load():
                self._finish_load(order, num_done, seconds)
            case Write(chunk=chunk):
                self._finish_write(chunk, failed=not num_done)
            case Delete(chunk=chunk):
                if not num_done:  # a file that could not be deleted still takes room
                    self._tiers[chunk.tier].used += chunk.cost
            case LeaseNote(chunk=chunk):
                self._tiers[chunk.tier].num_notes -= 1

    def flush(self) -> None:
        """End all leases, and forget all KV in every tier and on the device."""
        for tier in self._tiers.values():
            tier.backlog.clear()
            while tier.leased_backlog:
                self._let_go(tier.leased_backlog.pop())
            for chunk in list(tier.chunks):
                tier.discard(chunk)
        self._contract.flush()

    def restore(self, name: str, chunks: list[StoredChunk], now: float) -> None:
        """Take over what a tier kept from an earlier run, the oldest first, and the leases whose whole path it has."""
        tier = self._tiers[name]
        leases: list[tuple[StoredLease, StoredChunk]] = []
        for stored in chunks:
            self._next_id = max(self._next_id, stored.id + 1)
            last = tier.adopt(stored)
            if last:
                self._mark_used(last)
                leases += [(lease, stored) for lease in stored.leases if stored.start < lease.position <= last.end]
        leases.sort(key=lambda pair: pair[0].deadline)
        for lease, stored in leases:
            key = stored.key[: lease.position * WIDTH]
            scope = stored.scope.up_to(lease.position)._replace(tenant=lease.tenant)
            path, _ = walk(self._index.root, key, scope)
            if all(name in node.copies for node in path):
                restore_lease(self._contract, key, scope, lease.ttl, lease.deadline, now)
        tier.shrink_to_capacity()

    def check(self) -> None:
        for tier in self._tiers.values():
            tier.check()

    def _mark_used(self, last: Node) -> None:
        """Refresh the chunks on a path from the deepest up, so that a prefix outlives what follows it."""
        for node in ancestry(last):
            for name, chunk in node.copies.items():
                self._tiers[name].chunks.move_to_end(chunk)

    # Writing

    def _hold_until_saved(self, tier: Tier, missing: list[Node], key: bytes, scope: Scope) -> None:
        """Keep the leased part of a path on the device until the tier has it. `missing` has the deepest node first."""
        leased = next((node for node in missing if node.pins), None)
        if leased:
            self._index.borrow(leased)
            tier.leased_backlog.append(UnsavedPath(key[: leased.end * WIDTH], scope, held=leased))

    def _let_go(self, unsaved: UnsavedPath) -> None:
        if unsaved.held:
            self._index.give_back(unsaved.held)

    def _start_writes(self, tier: Tier) -> None:
        while (tier.leased_backlog or tier.backlog) and self._can_start_a_write(tier):
            queue = tier.leased_backlog or tier.backlog
            unsaved = queue[0]
            node = self._next_to_write(tier, unsaved)
            if node:
                if self._write(tier, unsaved, node):
                    continue
                if unsaved.held and tier is self._lease_tier and tier.is_copying:
                    return  # there is no room for this lease now, but the copies in flight may leave some
            self._let_go(queue.popleft())

    def _can_start_a_write(self, tier: Tier) -> bool:
        """Writes in flight hold their slots, so they may take only an eighth of the device."""
        tokens_in_flight = sum(chunk.length for chunk in tier.writes)
        return len(tier.writes) < _MAX_WRITES and tokens_in_flight <= self._cache.capacity // 8

    def _next_to_write(self, tier: Tier, unsaved: UnsavedPath) -> Node | None:
        """The first node of a path that the tier lacks, cut to the size of a chunk, if it can still be written."""
        path, length = walk(self._index.root, unsaved.key, unsaved.scope)
        node = next((node for node in path if tier.name not in node.copies), None)
        if node is None or not node.slots or unsaved.failed:
            return None
        return split(node, min(node.end, length, node.start + tier.spec.chunk_tokens))

    def _write(self, tier: Tier, unsaved: UnsavedPath, node: Node) -> bool:
        """Order the write of a node. False if the tier has no room."""
        slots = unpack(node.slots)
        self._index.borrow(node)
        chunk = tier.add(self._next_id, node)
        if chunk is None:
            self._index.give_back(node)
            return False
        self._next_id += 1
        tier.writes[chunk] = unsaved, node
        self._mark_used(node)
        key = unsaved.key[: node.end * WIDTH]
        self._orders.append(Write(chunk, key, unsaved.scope.up_to(node.end), node.boundary, slots))
        for tenant, ttl in sorted(node.entries or ()):
            self._note_lease(node, tenant, ttl, self._contract.leases.deadline(node, tenant, ttl))
        return True

    def _finish_write(self, chunk: Chunk, *, failed: bool) -> None:
        tier = self._tiers[chunk.tier]
        unsaved, node = tier.writes.pop(chunk)
        chunk.ready = True
        if failed:
            unsaved.failed = True
        if failed or not chunk.live:
            tier.discard(chunk)
        self._index.give_back(node)

    def _note_lease(self, node: Node, tenant: str, ttl: TTL, deadline: float) -> None:
        """Have each durable tier with a copy of `node` record the deadline of a lease that ends there."""
        for name, chunk in node.copies.items():
            tier = self._tiers[name]
            if tier.spec.durable:
                tier.num_notes += 1
                self._orders.append(LeaseNote(chunk, node.end, tenant, ttl, deadline))

    # Loading

    def _loadable_parts(self, nodes: list[Node], length: int, public_length: int) -> list[ChunkPart]:
        """The copies of these nodes, up to `length` or to the first node that has none."""
        parts: list[ChunkPart] = []
        hit = 0
        for node in nodes:
            chunk = self._fastest_copy(node)
            if chunk is None:
                break
            end = min(node.end, length)
            if parts and parts[-1].chunk is chunk:
                parts[-1] = parts[-1]._replace(end=end)
            else:
                parts.append(ChunkPart(chunk, node.start, end))
            # A public hit ends at a boundary, here as on the device.
            if end > public_length or (node.boundary and end == node.end):
                hit = end
        return [part._replace(end=min(part.end, hit)) for part in parts if part.start < hit]

    def _fastest_copy(self, node: Node) -> Chunk | None:
        for name in self._tiers:
            chunk = node.copies.get(name)
            if chunk and chunk.ready:
                return chunk
        return None

    def _beats_recomputing(self, parts: list[ChunkPart]) -> bool:
        load_s = sum(self._tiers[part.chunk.tier].load_rate.seconds(part.end - part.start) for part in parts)
        compute_s = self.compute_rate.seconds(parts[-1].end - parts[0].start)
        if not compute_s or load_s <= compute_s:
            return True
        for name in {part.chunk.tier for part in parts}:
            self._tiers[name].load_rate.doubt()
        return False

    def _finish_load(self, load: Load, num_done: int, seconds: list[float]) -> None:
        arrived = load.parts[:num_done]
        if arrived:
            load.sequence.commit(arrived[-1].end)
        close_unused(load.sequence)  # the use is that of the request which waits for this load
        for part, part_s in zip(arrived, seconds, strict=True):
            self._tiers[part.chunk.tier].load_rate.add(part.end - part.start, part_s)
        for index, (chunk, _, _) in enumerate(load.parts):
            chunk.num_readers -= 1
            failed = index == num_done  # the parts after it were not tried
            if failed or not chunk.live:
                self._tiers[chunk.tier].discard(chunk)
