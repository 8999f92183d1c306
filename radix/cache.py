"""The cache: the only owner of KV slots.

- Every slot is in exactly one place: free, one node, or the tail of one open sequence.
- A node is in use (`ref_count` > 0), leased (`pins`), or evictable. The policy holds exactly the evictable leaves.
- Tokens enter the tree only through `Sequence.commit`, which the caller calls once their KV has been written.
"""

from array import array
from collections import Counter
from typing import NamedTuple, Self

from radix.eviction import LRU
from radix.slots import SlotAllocator
from radix.tokens import DEFAULT_SCOPE, WIDTH, IntArray, Scope, Tokens, pack, unpack
from radix.tree import Node, ancestry, audit, descendants, find_hit, merge, merge_path, split, walk
from radix.view import MAX_NODES, TreeView, snapshot


class CacheFullError(MemoryError):
    """There are too few free and evictable slots. Nothing was changed."""


class Match(NamedTuple):
    length: int
    slots: IntArray


class CacheStats(NamedTuple):
    """Slots by state; the last four add up to the first. A slot that is leased and in use counts as in use."""

    capacity: int
    free: int
    evictable: int
    leased: int
    in_use: int


class RadixCache:
    """Maps token prefixes to the slots that hold their KV, for a pool of `capacity` slots."""

    def __init__(self, capacity: int) -> None:
        if not 0 < capacity < 2**31:
            raise ValueError(f"capacity must be between 1 and {2**31 - 1} tokens, not {capacity}")
        self.capacity = capacity
        self.evicted_tokens = 0
        self._root = Node()
        self._flushed_roots: list[Node] = []  # what a flush could not free yet; no walk reaches it
        self._allocator = SlotAllocator(capacity)
        self._policy = LRU()
        self._sequences: set[Sequence] = set()
        self._clock = 0
        self._cached = 0  # tokens in nodes
        self._held = 0  # of those, the ones in use
        self._kept = 0  # in use or leased
        self._pinned = 0  # leased
        self._pinned_by: Counter[str | None] = Counter()

    def match_prefix(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """The longest cached prefix. This counts as a use; the slots are good until the next eviction."""
        path, length = find_hit(self._root, pack(tokens), scope)
        match = Match(length, unpack(_slots(path, length)))
        merge_path(self._touch(path, length))
        return match

    def peek(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """What `match_prefix` would answer, with no effect."""
        path, length = find_hit(self._root, pack(tokens), scope)
        return Match(length, unpack(_slots(path, length)))

    def open(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> "Sequence":
        """Match a prefix and hold it, in one act, until the sequence is closed."""
        key = pack(tokens)
        if not 0 <= scope.public_length <= len(key) // WIDTH:
            raise ValueError(f"public_length {scope.public_length} lies outside the {len(key) // WIDTH} tokens")
        path, length = find_hit(self._root, key, scope, max_hit)
        slots = _slots(path, length)
        node = self._touch(path, length)
        self._hold(node)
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
        slots = unpack(self._allocate(len(sequences)))
        for sequence, slot in zip(sequences, slots.tolist(), strict=True):
            sequence._slots.append(slot)
        return slots

    def evict(self, count: int) -> int:
        """Free `count` slots, or all that are evictable. Returns how many: more if a public prefix went whole."""
        freed = 0
        while freed < count and self._cached > self._kept:
            leaf = self._policy.victim()
            if leaf.length > count - freed and not leaf.boundary:
                self._trim(leaf, count - freed)
                freed = count
            else:
                freed += leaf.length
                merge(self._drop(leaf))
        self.evicted_tokens += freed
        return freed

    def flush(self) -> None:
        """Forget everything. Open sequences go on unharmed, but nothing of theirs can be matched again."""
        for node in reversed(descendants(self._root)):
            if node.is_evictable_leaf:
                self._drop(node)
            else:
                merge(node)
        self._flushed_roots = [root for root in (*self._flushed_roots, self._root) if root.children]
        self._root = Node()

    @property
    def available(self) -> int:
        """The slots that a sequence could grow by: free or evictable."""
        return self._allocator.num_free + self._cached - self._kept

    def stats(self) -> CacheStats:
        free, evictable, leased = self._allocator.num_free, self._cached - self._kept, self._kept - self._held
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
        nodes = audit([self._root, *self._flushed_roots], [sequence._node for sequence in self._sequences])
        tails = [sequence._slots[sequence.committed :].tobytes() for sequence in self._sequences]
        self._allocator.check(b"".join([node.slots for node in nodes] + tails))
        assert set(self._policy) == {node for node in nodes if node.is_evictable_leaf}
        assert self._cached == sum(node.length for node in nodes)
        assert self._held == sum(node.length for node in nodes if node.ref_count)
        assert self._kept == sum(node.length for node in nodes if node.ref_count or node.pins)
        assert self._pinned == sum(node.length for node in nodes if node.pins)
        pinned_by: Counter[str | None] = Counter()
        for node in nodes:
            pinned_by.update(dict.fromkeys(node.pins or (), node.length))
        assert self._pinned_by == pinned_by
        for sequence in self._sequences:
            path = list(ancestry(sequence._node))[::-1]
            assert sequence._slots.tobytes().startswith(_slots(path, sequence.committed))

    # The rest is for this package alone.

    def _allocate(self, count: int) -> bytes:
        if count > self._allocator.num_free:
            if count > self.available:
                raise CacheFullError(
                    f"{count} slots are needed, but only {self.available} of {self.capacity} are free or evictable; "
                    "close some sequences, or use a larger capacity"
                )
            self.evict(count - self._allocator.num_free)
        return self._allocator.take(count)

    def _touch(self, path: list[Node], length: int) -> Node:
        """Stamp a path as used up to `length`, and return the node that ends there."""
        if not path:
            return self._root
        last = path[-1] = split(path[-1], length)
        listed = last.is_evictable_leaf
        if listed:
            self._policy.remove(last)
        stamp = self._clock = self._clock + 1
        for node in path:
            node.stamp = stamp
        if listed:
            self._policy.add(last)
        return last

    def _publish(self, key: bytes, slots: bytes, scope: Scope) -> tuple[Node, bytes]:
        """Put a prefix in the tree, and hold it. Returns its node, and the slots that the tree has for it."""
        path, length = walk(self._root, key, scope)
        known = _slots(path, length)
        if path:
            path[-1] = split(path[-1], length)
        node = path[-1] if path else self._root
        for owner, end in (scope.public, scope.public_length), (scope.private, len(key) // WIDTH):
            if node.end < end:
                if node.is_evictable_leaf:
                    self._policy.remove(node)
                part = slice(node.end * WIDTH, end * WIDTH)
                node = Node(node, owner, key[part], slots[part])
                self._cached += node.length
                self._clock = node.stamp = self._clock + 1
                self._policy.add(node)
                path.append(node)
        if scope.public_length:
            next(node for node in path if node.end == scope.public_length).boundary = True
        self._hold(self._touch(path, node.end))
        return node, known

    def _hold(self, last: Node) -> None:
        if last.is_evictable_leaf:
            self._policy.remove(last)
        for node in ancestry(last):
            if not node.ref_count:
                self._held += node.length
                self._kept += 0 if node.pins else node.length
            node.ref_count += 1

    def _unhold(self, last: Node) -> None:
        for node in ancestry(last):
            node.ref_count -= 1
            if not node.ref_count:
                self._held -= node.length
                self._kept -= 0 if node.pins else node.length
        self._settle(last)

    def _pin(self, key: bytes, scope: Scope, position: int, payer: str | None) -> Node:
        """Keep a cached prefix from eviction, without counting that as a use. Returns the node to unpin."""
        path, length = walk(self._root, key[: position * WIDTH], scope)
        assert length == position > 0
        last = split(path[-1], position)
        if last.is_evictable_leaf:
            self._policy.remove(last)
        for node in ancestry(last):
            if node.pins is None:
                node.pins = {}
                self._pinned += node.length
                self._kept += 0 if node.ref_count else node.length
            if payer not in node.pins:
                self._pinned_by[payer] += node.length
            node.pins[payer] = node.pins.get(payer, 0) + 1
        return last

    def _unpin(self, last: Node, payer: str | None) -> None:
        for node in ancestry(last):
            assert node.pins
            node.pins[payer] -= 1
            if not node.pins[payer]:
                del node.pins[payer]
                self._pinned_by[payer] -= node.length
            if not node.pins:
                node.pins = None
                self._pinned -= node.length
                self._kept -= 0 if node.ref_count else node.length
        self._settle(last)

    def _settle(self, node: Node) -> None:
        """After a path was let go: list its leaf and merge, or free what a flush has left behind."""
        if node.is_evictable_leaf:
            self._policy.add(node)
        if self._flushed_roots and node.parent and list(ancestry(node))[-1].parent is not self._root:
            while node.is_evictable_leaf:
                node = self._drop(node)
            self._flushed_roots = [root for root in self._flushed_roots if root.children]
        merge_path(node)

    def _trim(self, leaf: Node, count: int) -> None:
        cut = -count * WIDTH
        self._allocator.free(leaf.slots[cut:])
        leaf.key, leaf.slots = leaf.key[:cut], leaf.slots[:cut]
        leaf.end -= count
        self._cached -= count

    def _drop(self, leaf: Node) -> Node:
        """Remove a leaf, and return its parent."""
        parent = leaf.parent
        assert parent is not None
        self._policy.remove(leaf)
        self._allocator.free(leaf.slots)
        self._cached -= leaf.length
        del parent.children[leaf.edge]
        if parent.is_evictable_leaf:
            self._policy.add(parent)
        return parent


def _slots(path: list[Node], length: int) -> bytes:
    return b"".join([node.slots for node in path])[: length * WIDTH]


class Sequence:
    """Tokens on their way into the cache: opened, grown, committed, and closed, whatever happens to them.

    The slots of the first `committed` tokens are the tree's. The rest are this sequence's own tail.
    """

    __slots__ = ("_cache", "_node", "_root", "_slots", "hit", "scope", "tokens")

    def __init__(self, cache: RadixCache, key: bytes, slots: bytes, scope: Scope, node: Node) -> None:
        self.tokens = array("i", key)  # append to these as they are generated
        self.scope = scope
        self.hit = node.end
        self._cache = cache
        self._root = cache._root
        self._node = node
        self._slots = array("i", slots)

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
        return self._root is not self._cache._root

    def grow(self, count: int | None = None) -> IntArray:
        """Take slots for `count` more tokens (default: all that have none), or raise CacheFullError."""
        self._require_open()
        if count is None:
            count = max(len(self.tokens) - len(self), 0)
        if count < 0:
            raise ValueError(f"a sequence cannot grow by {count} slots")
        slots = self._cache._allocate(count)
        self._slots.frombytes(slots)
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
        self._node, known = cache._publish(self.tokens[:length].tobytes(), mine, self.scope)
        duplicates = mine[before.end * WIDTH : len(known)]
        cache._unhold(before)
        merge_path(self._node)
        if duplicates:
            cache._allocator.free(duplicates)
            self._slots[: len(known) // WIDTH] = array("i", known)
        return bool(duplicates)

    def close(self) -> None:
        """Free the uncommitted tail and let go of the path. Closing twice is harmless."""
        cache, node = self._cache, self._node
        if self not in cache._sequences:
            return
        cache._sequences.remove(self)
        cache._allocator.free(self._slots[node.end :].tobytes())
        cache._touch(list(ancestry(node))[::-1], node.end)
        cache._unhold(node)

    def _require_open(self) -> None:
        if self not in self._cache._sequences:
            raise ValueError("this sequence is closed; open a new one")
