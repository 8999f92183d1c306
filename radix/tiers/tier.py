"""What one tier holds, and what it drops to make room.

- It drops its least recently used chunks, and of one path the deeper first.
- A tier that keeps leases never drops a leased chunk to make room.
- A discarded chunk leaves the tree at once, but is deleted only when no copy is using it.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from radix.invariants import require
from radix.tiers.copies import Delete, Order, StoredChunk, TierSpec
from radix.tiers.rate import Rate
from radix.tokens import WIDTH, Scope
from radix.tree.index import Index
from radix.tree.nodes import Chunk, Node, ancestry

_MAX_BACKLOG = 1024  # paths that wait to be written; beyond that, the oldest are left unwritten


@dataclass(slots=True)
class UnsavedPath:
    """A path that waits to be written to a tier, one chunk after another."""

    key: bytes
    scope: Scope
    held: Node | None = None  # a leased path is held on the device meanwhile
    failed: bool = False  # one of its writes failed, so the rest are not tried


class Tier:
    def __init__(self, spec: TierSpec, index: Index, order: Callable[[Order], None]) -> None:
        self.spec = spec
        self.name = spec.name
        self.keeps_leases = spec.durable
        self.chunks: OrderedDict[Chunk, None] = OrderedDict()  # the least recently used first
        self.used = 0  # of its capacity
        self.tokens = 0  # in the chunks that the tree points to
        self.load_rate = Rate()
        self._index = index
        self._order = order

        # Its work: paths that wait, with the leased ones going first, and the orders in flight.
        self.leased_backlog: deque[UnsavedPath] = deque()
        self.backlog: deque[UnsavedPath] = deque(maxlen=_MAX_BACKLOG)
        self.writes: dict[Chunk, tuple[UnsavedPath, Node]] = {}  # each with the node that it holds
        self.num_notes = 0

    @property
    def num_pending(self) -> int:
        return len(self.leased_backlog) + len(self.backlog) + len(self.writes) + self.num_notes

    @property
    def is_copying(self) -> bool:
        return bool(self.writes) or any(chunk.num_readers for chunk in self.chunks)

    def add(self, id: int, node: Node) -> Chunk | None:
        """Make room for a chunk that copies a held node, and point the node to it. None if there is no room."""
        chunk = Chunk(id, self.name, node.start, node.end, self.spec.cost(node.start, node.end))
        # The copy is attached first. It keeps the node from merging with its neighbours, as their chunks are dropped.
        self._index.add_copy(chunk, node)
        if not self._make_room(chunk.cost, for_lease=self.keeps_leases and bool(node.pins)):
            self._index.remove_copy(chunk)
            return None
        self.chunks[chunk] = None
        self.used += chunk.cost
        self.tokens += chunk.length
        return chunk

    def adopt(self, stored: StoredChunk) -> Node | None:
        """Take over a chunk from an earlier run. Returns the node where it ends, or None if no hit can reach it."""
        chunk = Chunk(stored.id, self.name, stored.start, len(stored.key) // WIDTH, stored.cost, ready=True)
        self.chunks[chunk] = None
        self.used += chunk.cost
        if stored.key and self._index.graft_copy(chunk, stored.key, stored.scope, stored.boundary):
            self.tokens += chunk.length
        else:
            self.chunks.move_to_end(chunk, last=False)  # it is of no use, so it is the first to go
        return chunk.node

    def discard(self, chunk: Chunk) -> None:
        """Take a chunk out of the tree. If a copy is using it, call this again when that copy is done."""
        if chunk.live:
            chunk.live = False
            del self.chunks[chunk]
            if chunk.node:
                self.tokens -= chunk.length
                self._index.remove_copy(chunk)
        if chunk.ready and not chunk.num_readers:
            self.used -= chunk.cost
            self._order(Delete(chunk))

    def discard_barely_leased(self, last: Node) -> None:
        """Discard the chunks on a resident path whose leases end in their first half.

        Leased chunks are never dropped, so these could fill the tier with tokens that nobody has leased. Their leased
        part is still on the device, and is written again by itself.
        """
        barely_leased = []
        for node in ancestry(last):
            chunk = node.copies.get(self.name)
            if chunk and node.pins and node.end - chunk.start < chunk.length / 2:
                deepest_leased = next(covered for covered in chunk.nodes() if covered.pins)
                if deepest_leased is node:
                    barely_leased.append(chunk)
        for chunk in barely_leased:
            self.discard(chunk)

    def shrink_to_capacity(self) -> None:
        """For a tier that an earlier run has left too full. If nothing else helps, even leased chunks go."""
        self._make_room(0)
        while self.used > self.spec.capacity:
            self.discard(next(iter(self.chunks)))

    def check(self) -> None:
        in_tree = [chunk for chunk in self.chunks if chunk.node]
        require(self.tokens == sum(chunk.length for chunk in in_tree), "a tier's count of tokens is right")
        require(self.used >= sum(chunk.cost for chunk in self.chunks), "a tier counts the cost of all its chunks")
        for chunk in in_tree:
            nodes = list(chunk.nodes())
            require(all(node.copies.get(self.name) is chunk for node in nodes), "a chunk's nodes point to it")
            require(sum(node.length for node in nodes) == chunk.length, "a chunk starts and ends where nodes do")

    def _make_room(self, cost: int, *, for_lease: bool = False) -> bool:
        """Drop chunks until `cost` more fits, looking at each at most once. Returns whether it fits."""
        for _ in range(len(self.chunks)):
            if self.used + cost <= self.spec.capacity:
                break
            oldest = next(iter(self.chunks))
            if self._must_stay(oldest, for_lease):
                self.chunks.move_to_end(oldest)
            else:
                self.discard(oldest)
        return self.used + cost <= self.spec.capacity

    def _must_stay(self, chunk: Chunk, for_lease: bool) -> bool:
        if chunk.num_readers or not chunk.ready:
            return True
        if self.keeps_leases and any(node.pins for node in chunk.nodes()):
            return True
        # The copy of a path that is in use gives way only to a lease.
        return not for_lease and any(node.ref_count for node in chunk.nodes())
