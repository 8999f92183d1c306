"""The cache: the only owner of KV slots.

- Every slot is in exactly one place: free, one node, or the tail of one open sequence.
- A node is in use (`ref_count` > 0), leased (`pins`), or evictable.
- Tokens enter the tree only through `Sequence.commit`, which the caller calls once their KV has been written.
"""

from array import array
from typing import Literal, NamedTuple, Self

from radix.tokens import DEFAULT_SCOPE, WIDTH, IntArray, Scope, Tokens, pack, unpack
from radix.tree.adaptive import Adaptive
from radix.tree.eviction import Learner
from radix.tree.index import Index
from radix.tree.nodes import Node, ancestry, find_hit, joined_slots, merge_path
from radix.views.snapshot import MAX_NODES, TreeView, snapshot

_EVICTION_UNIT = 32  # a decode step evicts a multiple of this, or of 0.1% of a small pool, so that the next need not


class CacheFullError(MemoryError):
    """There are too few free and evictable slots. Nothing was changed."""


class Match:
    """A cached prefix. Its slots are joined only when they are asked for."""

    __slots__ = ("_runs", "length")

    def __init__(self, length: int, runs: list[bytes]) -> None:
        self.length = length
        self._runs = runs

    @property
    def slots(self) -> IntArray:
        return unpack(b"".join(self._runs))[: self.length]

    def __repr__(self) -> str:
        return f"Match(length={self.length}, slots={self.slots})"


class CacheStats(NamedTuple):
    """Slots by state; the last four add up to the first. A slot that is leased and in use counts as in use."""

    capacity: int
    free: int
    evictable: int
    leased: int
    in_use: int


class RadixCache:
    """Maps token prefixes to the slots that hold their KV, for a pool of `capacity` slots.

    When it is full, `lru` evicts what was used least recently, and `adaptive` what is least likely to come back soon.
    """

    def __init__(self, capacity: int, policy: Literal["lru", "adaptive"] | Learner = "lru") -> None:
        if not 0 < capacity < 2**31:
            raise ValueError(f"capacity must be between 1 and {2**31 - 1} tokens, not {capacity}")
        if isinstance(policy, str) and policy not in ("lru", "adaptive"):
            raise ValueError(f"policy must be 'lru' or 'adaptive', not {policy!r}")
        self.capacity = capacity
        self._index = Index(
            capacity, None if policy == "lru" else Adaptive(capacity) if policy == "adaptive" else policy
        )
        self._sequences: set[Sequence] = set()

    def match_prefix(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """The longest cached prefix. This counts as a use; the slots are good until the next eviction."""
        if self._index.learner and scope.public_length * WIDTH <= len(pack(tokens)):
            with self.open(tokens, scope) as sequence:
                sequence.grow(0)
                return Match(sequence.hit, [sequence._slots.tobytes()])
        path, length = find_hit(self._index.root, pack(tokens), scope)
        match = Match(length, [node.slots for node in path])
        merge_path(self._index.touch(path, length))
        return match

    def peek(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """What `match_prefix` would answer, with no effect."""
        path, length = find_hit(self._index.root, pack(tokens), scope)
        return Match(length, [node.slots for node in path])

    def open(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> "Sequence":
        """Match a prefix and hold it, in one act, until the sequence is closed."""
        key = pack(tokens)
        if not 0 <= scope.public_length <= len(key) // WIDTH:
            raise ValueError(f"public_length {scope.public_length} lies outside the {len(key) // WIDTH} tokens")
        path, length = find_hit(self._index.root, key, scope, max_hit)
        slots = joined_slots(path)[: length * WIDTH]
        node = self._index.touch(path, length)
        self._index.hold(node)
        merge_path(node)
        sequence = Sequence(self, key, slots, scope, node)
        self._sequences.add(sequence)
        return sequence

    def insert(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> int:
        """Cache a whole sequence, evicting if need be. Returns how many of its tokens were there already."""
        with self.open(tokens, scope) as sequence:
            sequence.grow()
            sequence.commit()
            return sequence.hit

    def grow_each(self, sequences: "list[Sequence]") -> IntArray:
        """One more slot for each sequence, all or nothing: a decode step's worth, with one allocation."""
        slots = unpack(self._allocate(len(sequences), min(self.capacity // 1024, _EVICTION_UNIT) or 1))
        for sequence, slot in zip(sequences, slots.tolist(), strict=True):
            sequence._slots.append(slot)
        return slots

    def evict(self, count: int) -> int:
        """Free `count` slots, or all that are evictable. Returns how many: more if a public prefix went whole."""
        return self._index.evict(count)

    def flush(self) -> None:
        """Forget everything. Open sequences go on unharmed, but nothing of theirs can be matched again."""
        self._index.flush()

    @property
    def available(self) -> int:
        """The slots that a sequence could grow by: free or evictable."""
        return self._index.allocator.num_free + self._index.reclaimable

    @property
    def evicted_tokens(self) -> int:
        return self._index.evicted

    def stats(self) -> CacheStats:
        index = self._index
        free, evictable, leased = index.allocator.num_free, index.resident - index.kept, index.kept - index.held
        return CacheStats(self.capacity, free, evictable, leased, self.capacity - free - evictable - leased)

    def view(self, tenant: str | None = None, max_nodes: int = MAX_NODES) -> TreeView:
        """A snapshot that draws itself: the whole tree, or what one tenant may see of it."""
        return snapshot(self, tenant, max_nodes)

    def __repr__(self) -> str:
        return repr(self.view())

    def _repr_svg_(self) -> str:
        return self.view()._repr_svg_()

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        tails = [sequence._slots[sequence.committed :].tobytes() for sequence in self._sequences]
        self._index.check([sequence._node for sequence in self._sequences], tails)
        for sequence in self._sequences:
            path = list(ancestry(sequence._node))[::-1]
            assert sequence._slots.tobytes().startswith(joined_slots(path))

    def _allocate(self, count: int, unit: int = 1) -> bytes:
        allocator = self._index.allocator
        if count > allocator.num_free:
            if count > self.available:
                raise CacheFullError(
                    f"{count} slots are needed, but only {self.available} of {self.capacity} are free or evictable; "
                    "close some sequences, or use a larger capacity"
                )
            self.evict(-((allocator.num_free - count) // unit) * unit)
        return allocator.take(count)


class Sequence:
    """Tokens on their way into the cache: opened, grown, committed, and closed, whatever happens to them.

    The slots of the first `committed` tokens are the tree's. The rest are this sequence's own tail.
    """

    __slots__ = ("_cache", "_node", "_root", "_since", "_slots", "_used", "hit", "scope", "tokens")

    def __init__(self, cache: RadixCache, key: bytes, slots: bytes, scope: Scope, node: Node) -> None:
        self.tokens = array("i", key)  # append to these as they are generated
        self.scope = scope
        self.hit = node.end
        self._cache = cache
        self._root = cache._index.root
        self._node = node
        self._slots = array("i", slots)
        self._since = learner.now if (learner := cache._index.learner) else 0
        self._used = False  # one that is closed before it has grown was only a look, as at a failed admission

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """How many tokens have a slot."""
        return len(self._slots)

    @property
    def slots(self) -> IntArray:
        return unpack(self._slots.tobytes())

    @property
    def committed(self) -> int:
        return self._node.end

    @property
    def flushed(self) -> bool:
        """The cache was flushed after this was opened, so commits do nothing."""
        return self._root is not self._cache._index.root

    def grow(self, count: int | None = None) -> IntArray:
        """Take slots for `count` more tokens (default: all that have none), or raise CacheFullError."""
        self._require_open()
        if count is None:
            count = max(len(self.tokens) - len(self), 0)
        if count < 0:
            raise ValueError(f"a sequence cannot grow by {count} slots")
        slots = self._cache._allocate(count)
        self._slots.frombytes(slots)
        self._used = True
        return unpack(slots)

    def commit(self, length: int | None = None) -> bool:
        """Publish the first `length` tokens (default: all that have a slot), whose KV must have been written.

        Where the tree got the same tokens first, its copy wins. Returns whether that changed `slots`.
        A public prefix is published whole or not at all.
        """
        self._require_open()
        most = min(len(self.tokens), len(self))
        if length is None:
            length = most
        if length > most:
            raise ValueError(f"cannot commit {length} tokens: only {most} are known and have a slot; grow() first")
        if length <= self.committed or length < self.scope.public_length or self.flushed:
            return False
        cache, before, mine = self._cache, self._node, self._slots[:length].tobytes()
        self._node, known = cache._index.publish(self.tokens[:length].tobytes(), mine, self.scope)
        duplicates = mine[before.end * WIDTH : len(known)]
        cache._index.unhold(before)
        merge_path(self._node)
        if duplicates:
            cache._index.allocator.free(duplicates)
            self._slots[: len(known) // WIDTH] = array("i", known)
        return bool(duplicates)

    def close(self) -> None:
        """Free the uncommitted tail and let go of the path. Closing twice is harmless."""
        cache, node = self._cache, self._node
        if self not in cache._sequences:
            return
        cache._sequences.remove(self)
        cache._index.allocator.free(self._slots[node.end :].tobytes())
        cache._index.touch(list(ancestry(node))[::-1], node.end)
        if cache._index.learner and self._used and node.end and not self.flushed:
            scope = self.scope._replace(public_length=min(self.scope.public_length, node.end))
            cache._index.observe(node, self.tokens[: node.end].tobytes(), scope, self._since)
        cache._index.unhold(node)

    def _require_open(self) -> None:
        if self not in self._cache._sequences:
            raise ValueError("this sequence is closed; open a new one")
