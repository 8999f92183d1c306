"""Copies of KV below the device. This decides what is copied and loaded; the caller does the copying.

- A chunk is an immutable copy of a run of tokens in one tier. The nodes that it covers point to it.
- Whatever is committed is written through to every tier.
- A load is a sequence whose KV comes from chunks instead of a forward pass, so it follows the rules of any other.
- A durable tier keeps leases, for the next run. So does the largest, if it is larger than the device, and then only
  what fits in the room that it really has is granted.
- A lease outlives its KV: whatever is lost is recomputed by the next request that reads it, and written again.
- A checkpoint is written and loaded as the end of a path. A load must reach one, or its KV would be of no use.
"""

from typing import Literal, NamedTuple

from radix.cache import open_to_load
from radix.contract.prompt_cache import PromptCache, restore_leases
from radix.invariants import require
from radix.sequence import Sequence, close_unused, commit_load, end_node
from radix.tiers.copies import ChunkPart, Clear, Load, Order, Readable, Record, Room, Stored, TierSpec, Write
from radix.tiers.rate import Rate
from radix.tiers.recorder import Recorder
from radix.tiers.tier import Tier
from radix.tiers.writer import Writer
from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints
from radix.tree.nodes import Chunk, Node, find_hit, walk
from radix.tree.shape import mark_foreign
from radix.ttl import TTL

_UNMEASURED_TOKEN_S = 0.01  # what computing a token is taken to cost until that has been measured


class TierUsage(NamedTuple):
    name: str
    capacity: int  # in tokens, not counting what the tier spends on headers
    tokens: int
    pending: int  # writes and changes of leases still to be stored


class Tiers:
    """Carry out `take_orders`, those of one tier in order (loads may overtake), and report each as `done`."""

    def __init__(self, contract: PromptCache, specs: list[TierSpec], sequence_slots: int | None = None) -> None:
        """`specs` has the fastest tier first. Leases leave `sequence_slots` slots of the device, or by default all."""
        self.compute_rate = Rate()  # the caller adds the time of each prefill
        self._contract = contract
        self._cache = contract.cache
        self._index = contract.cache.index
        self._anchor_budget = max(self._cache.capacity - (sequence_slots or self._cache.capacity), 0)
        self._orders: list[Order] = []
        order = self._orders.append
        self._tiers = {spec.name: Tier(spec, self._index, order) for spec in specs}
        self._writers = {name: Writer(tier, self._cache, order) for name, tier in self._tiers.items()}
        self._recorders = {spec.name: Recorder(spec.name, order) for spec in specs if spec.durable}

        self._lease_tier: Tier | None = None  # it keeps the leases in place of the device
        largest = max(self._tiers.values(), key=lambda tier: tier.spec.capacity_tokens, default=None)
        if largest and largest.spec.capacity_tokens > self._cache.capacity:
            self._keep_leases_in(largest)
            contract.budget.keepable = largest.keepable_tokens
        self._index.leases_in_tier = any(tier.keeps_leases for tier in self._tiers.values())
        contract.leases.on_change = self._note_lease

    @property
    def lease_capacity(self) -> int | None:
        """The size in tokens of the tier that keeps the leases, unless that is the device."""
        return self._lease_tier.spec.capacity_tokens if self._lease_tier else None

    @property
    def flush_state(self) -> Literal["pending", "failed", "done"]:
        """Have the durable tiers followed the latest `flush`? Until it is done, a crash may bring some of it back."""
        if any(recorder.num_clears for recorder in self._recorders.values()):
            return "pending"
        return "failed" if any(recorder.clear_failed for recorder in self._recorders.values()) else "done"

    def stats(self) -> list[TierUsage]:
        usages = []
        for name, tier in self._tiers.items():
            pending = self._writers[name].num_pending
            if name in self._recorders:
                pending += self._recorders[name].num_pending
            usages.append(TierUsage(name, tier.spec.capacity_tokens, tier.tokens, pending))
        return usages

    def save(self, sequence: Sequence) -> None:
        """Write a sequence's committed tokens through. Call this before anything can evict what was just leased."""
        if not self._tiers or sequence.flushed or not sequence.committed:
            return
        key = sequence.tokens[: sequence.committed].tobytes()
        for writer in self._writers.values():
            writer.tier.mark_used(end_node(sequence))
            writer.save(end_node(sequence), key, sequence.scope)
        if self._index.checkpoints:
            self._save_checkpoints(self._index.checkpoints, sequence, key)

    def take_orders(self) -> list[Order]:
        for writer in self._writers.values():
            writer.start_writes()
        for recorder in self._recorders.values():
            recorder.start_record()
        orders = self._orders.copy()
        self._orders.clear()
        return orders

    def find(self, key: bytes, scope: Scope, max_hit: int) -> list[ChunkPart]:
        """The copies that would lengthen the device's hit, if loading them beats recomputing."""
        if not self._tiers:
            return []
        if self._index.checkpoints:
            return self._find_checkpoint(self._index.checkpoints, key, scope, max_hit)
        parts = self._find_tokens(key, scope, max_hit)
        return parts if parts and self._beats_recomputing(parts, parts[-1].end - parts[0].start) else []

    def hit_after(self, parts: list[ChunkPart]) -> int:
        """The position to resume from, once what `find` returned is loaded."""
        checkpoints = self._index.checkpoints
        return checkpoints.position_of(parts[-1].end) if checkpoints else parts[-1].end

    def load(self, key: bytes, scope: Scope, parts: list[ChunkPart]) -> Load:
        """Order the load of what `find` returned. The caller has made sure that the device has room."""
        hit = self.hit_after(parts)
        saved = hit - self._cache.peek(key, scope, max_hit=hit).length
        if self._index.checkpoints:
            key, scope = self._index.checkpoints.path(key, scope, hit)
        else:
            key = key[: hit * WIDTH]
            scope = scope.up_to(hit)
        sequence = open_to_load(self._cache, key, scope)
        assert sequence.hit == parts[0].start
        for part in parts:
            part.chunk.num_readers += 1
            self._tiers[part.chunk.tier].num_reads += 1
        slots = sequence.grow()
        recompute_s = self.compute_rate.seconds(saved) or _UNMEASURED_TOKEN_S * saved
        load = Load(sequence, key, hit, parts, slots, recompute_s)
        self._orders.append(load)
        return load

    def done(self, order: Order, num_done: int, seconds: list[float], *, is_late: bool = False) -> None:
        """`num_done` counts the parts of a load that arrived, each in its `seconds`. For other orders it is 0 or 1.

        A load that `is_late` was given up because the tier was too slow, so its chunks are not at fault.
        A `Delete` needs no answer: what it fails to free is missing from the tier's next `Room`.
        """
        match order:
            case Load():
                self._finish_load(order, num_done, seconds, is_late)
            case Write():
                self._writers[order.tier].finish_write(order.chunk, failed=not num_done)
            case Record():
                self._recorders[order.tier].finish_record(order, failed=not num_done)
                if not num_done:
                    self._tiers[order.tier].is_writable = False
            case Clear():
                self._recorders[order.tier].finish_clear(failed=not num_done)
            case Room():
                self._take_room(order)
            case Readable():
                self._tiers[order.tier].is_readable = order.is_readable

    def flush(self) -> None:
        """End all leases, and forget all KV in every tier and on the device. `flush_state` follows the disk."""
        # A `Clear` stands for all the notes and deletes of a durable tier, which would keep the step loop for long.
        self._contract.leases.on_change = lambda *_: None
        self._contract.leases.release(None)
        self._contract.leases.on_change = self._note_lease
        for name, tier in self._tiers.items():
            self._writers[name].forget_backlog()
            for chunk in list(tier.chunks):
                tier.discard(chunk, is_cleared=tier.spec.durable)
        self._contract.flush()
        for recorder in self._recorders.values():
            recorder.start_clear()

    def restore(self, name: str, stored: Stored, now: float) -> None:
        """Take over what a tier kept from an earlier run. Call this before the first request."""
        tier = self._tiers[name]
        tier.adopt(stored.chunks)
        restore_leases(self._contract, stored.leases, now)
        if not self._lease_tier and self._index.pinned > self._contract.budget_tokens:
            self._keep_leases_in(tier)  # they were granted when there was more room, and would block the device
            if self._index.checkpoints:  # the device leaves room for more of those now, so it cannot back every grant
                self._contract.budget.keepable = tier.keepable_tokens
        tier.shrink_to_capacity()
        self._take_room(stored.room)

    def check(self) -> None:
        for tier in self._tiers.values():
            tier.check()
        require(self._index.anchored <= self._anchor_budget, "leases leave the device room for one longest sequence")

    def _keep_leases_in(self, tier: Tier) -> None:
        """From now on, leased KV may leave the device. Nothing may be on the device yet."""
        assert not self._index.resident
        self._lease_tier = tier
        tier.keeps_leases = True
        self._writers[tier.name].anchor_budget = self._anchor_budget
        self._index.leases_spill = True

    def _take_room(self, room: Room) -> None:
        tier = self._tiers[room.tier]
        tier.is_writable = room.is_writable
        tier.set_limit(room.limit)
        self._writers[room.tier].catch_up()
        if room.tier in self._recorders:
            self._recorders[room.tier].is_paused = False

    def _note_lease(self, node: Node, tenant: str, ttl: TTL, deadline: float) -> None:
        for recorder in self._recorders.values():
            recorder.note(node, tenant, ttl, deadline)

    def _save_checkpoints(self, checkpoints: Checkpoints, sequence: Sequence, key: bytes) -> None:
        """Write those on its path that may be resumed from again. Those that were left behind make room first."""
        for position, checkpoint in list(checkpoints.above(end_node(sequence))):
            for writer in self._writers.values():
                if checkpoint.is_left_behind and not checkpoint.pins:
                    writer.tier.mark_unneeded(checkpoint)
                    continue
                is_unwritten_lease = checkpoint.pins and writer.tier.name not in checkpoint.copies
                if checkpoint.slots and (is_unwritten_lease or not checkpoint.is_left_behind):
                    writer.tier.mark_used(checkpoint)
                    writer.save(checkpoint, *checkpoints.path(key, sequence.scope, position))

    # Loading

    def _find_tokens(self, key: bytes, scope: Scope, max_hit: int) -> list[ChunkPart]:
        """The copies that would bring more of `key` to the device."""
        path, length = walk(self._index.root, key, scope)
        if not path or path[-1].slots:
            return []
        _, device_hit = find_hit(self._index.root, key, scope)
        if device_hit >= max_hit:
            return []
        # A public prefix is committed whole or not at all, so it is loaded whole even beyond `max_hit`.
        length = min(length, max(max_hit, scope.public_length))
        nodes = [node for node in path if node.end > device_hit and node.start < length]
        return self._loadable_parts(nodes, length, scope.public_length)

    def _find_checkpoint(self, checkpoints: Checkpoints, key: bytes, scope: Scope, max_hit: int) -> list[ChunkPart]:
        """The copies of the deepest checkpoint that can be loaded, after those of the KV that the device lacks."""
        path, length = walk(self._index.root, key, scope)
        device_hit = self._cache.peek(key, scope, max_hit=max_hit).length
        # Nothing can be loaded beyond the first node that is lost.
        reach = next((node.start for node in path if not node.slots and not self._fastest_copy(node)), length)
        reach = min(reach, length, max_hit)
        for node in reversed(path):
            if not device_hit < node.end <= reach or not (checkpoint := checkpoints.on(node)):
                continue
            parts = self._find_tokens(*checkpoints.path(key, scope, node.end), checkpoint.end)
            if parts and parts[-1].end == checkpoint.end:
                return parts if self._beats_recomputing(parts, node.end - device_hit) else []
        return []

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
        for name, tier in self._tiers.items():
            chunk = node.copies.get(name)
            if chunk and chunk.ready and tier.is_readable:
                return chunk
        return None

    def _beats_recomputing(self, parts: list[ChunkPart], saved_tokens: int) -> bool:
        load_s = sum(self._tiers[part.chunk.tier].load_rate.seconds(part.end - part.start) for part in parts)
        compute_s = self.compute_rate.seconds(saved_tokens)
        if not compute_s or load_s <= compute_s:
            return True
        for name in {part.chunk.tier for part in parts}:
            self._tiers[name].load_rate.doubt()
        return False

    def _finish_load(self, load: Load, num_done: int, seconds: list[float], is_late: bool) -> None:
        arrived = load.parts[:num_done]
        if arrived:
            commit_load(load.sequence, arrived[-1].end)
        if foreign := next((part for part in arrived if part.chunk.foreign), None):
            # All KV that is computed from a foreign checkpoint is foreign, so the tokens that it is for are marked too.
            mark_foreign(end_node(load.sequence), min(foreign.start, load.hit - (self._cache.window or 1)))
        close_unused(load.sequence)  # the use is that of the request which waits for this load
        for part, part_s in zip(arrived, seconds, strict=True):
            self._tiers[part.chunk.tier].load_rate.add(part.end - part.start, part_s)

        at_fault = None if is_late else num_done  # the parts after the first that failed were not tried
        for index, (chunk, _, _) in enumerate(load.parts):
            tier = self._tiers[chunk.tier]
            chunk.num_readers -= 1
            tier.num_reads -= 1
            if not chunk.live:
                tier.discard(chunk)
            elif index == at_fault:
                tier.set_aside(chunk)
