"""The cache: the only owner of KV slots.

- Every slot is in exactly one place: free, one node, or one open sequence.
- A node is in use (`ref_count` > 0), leased (`pins`), or evictable.
- Tokens enter the tree only through `Sequence.commit`, which the caller calls once their KV has been written.
- With `checkpoint_slots`, a hit ends at a checkpoint, and a sequence may have slots for checkpoints beside its tail.
"""

import math
from array import array
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, Self

from radix.invariants import require
from radix.states import States
from radix.tokens import DEFAULT_SCOPE, WIDTH, IntArray, Scope, Tokens, pack, unpack
from radix.tree.adaptive import Adaptive
from radix.tree.audit import audit
from radix.tree.checkpoints import MAX_CHECKPOINT_SLOTS, find_fork
from radix.tree.eviction import Learner
from radix.tree.index import Index, Listener
from radix.tree.nodes import Node, find_hit, joined_keys, joined_slots, path_to
from radix.tree.shape import merge_path
from radix.views.snapshot import MAX_NODES, snapshot
from radix.views.view import TreeView

# A decode step that has to evict frees up to this many slots, so that the next few steps need not.
_MAX_EVICTION_UNIT = 32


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

    `checkpoint_slots` is for a model that cannot resume at just any token: it needs a checkpoint there, which takes so
    many slots. A hit then ends at the deepest checkpoint, and eviction also weighs the work that each one saves.
    `auto` is `adaptive` for such a cache, and otherwise `lru`.
    """

    def __init__(
        self, capacity: int, policy: Literal["auto", "lru", "adaptive"] | Learner = "lru", *, checkpoint_slots: int = 0
    ) -> None:
        if not 0 < capacity < 2**31:
            raise ValueError(f"capacity must be between 1 and {2**31 - 1} tokens, not {capacity}")
        most_slots = min(capacity - 1, MAX_CHECKPOINT_SLOTS)
        if not 0 <= checkpoint_slots <= most_slots:
            raise ValueError(f"checkpoint_slots must be between 0 and {most_slots}, not {checkpoint_slots}")
        learner = _learner(auto_policy(checkpoint_slots) if policy == "auto" else policy, capacity)
        self.capacity = capacity
        self.checkpoint_slots = checkpoint_slots
        self.index = Index(capacity, learner, checkpoint_slots)  # the contract and the tiers build on this
        self._find_hit = self.index.checkpoints.find_hit if self.index.checkpoints else find_hit
        self._sequences: set[Sequence] = set()
        self._eviction_unit = max(min(capacity // 1024, _MAX_EVICTION_UNIT), 1)  # at most 0.1% of a small pool

    def match_prefix(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """The longest cached prefix. This counts as a use; the slots are good until the next eviction."""
        index = self.index
        key = pack(tokens)
        if index.learner and scope.public_length * WIDTH <= len(key):
            # A learner hears only of sequences that have grown.
            with self.open(key, scope) as sequence:
                sequence.grow(0)
                return Match(sequence.hit, [sequence._slots.tobytes()])
        path, length = self._find_hit(index.root, key, scope)
        match = Match(length, [node.slots for node in path])
        last = index.touch(path, length)
        merge_path(last)
        if index.checkpoints and (checkpoint := index.checkpoints.on(last)):
            index.use_checkpoint(checkpoint)
        return match

    def peek(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> Match:
        """What `match_prefix` would answer, with no effect."""
        path, length = self._find_hit(self.index.root, pack(tokens), scope, max_hit)
        return Match(length, [node.slots for node in path])

    def open(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> "Sequence":
        """Match a prefix and hold it, in one act, until the sequence is closed."""
        key = pack(tokens)
        if not 0 <= scope.public_length <= len(key) // WIDTH:
            raise ValueError(f"public_length {scope.public_length} lies outside the {len(key) // WIDTH} tokens")
        index = self.index
        if not index.checkpoints:
            return self._open(key, scope, *find_hit(index.root, key, scope, max_hit))
        index.checkpoints.refuse_pseudo_tokens(key)
        fork = find_fork(index.root, key, scope)
        sequence = self._open(key, scope, *self._find_hit(index.root, key, scope, max_hit))
        fork = fork if fork > sequence.hit else 0
        sequence._states = States(index, index.checkpoints, self._allocate, sequence._node, fork)
        return sequence

    def insert(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, checkpoints: Iterable[int] | None = None) -> int:
        """Cache a whole sequence, evicting if need be. Returns its hit: how many tokens need not be computed.

        If the cache has checkpoints, it gets one at each of these positions: by default, at its end and at its fork.
        """
        if self.checkpoint_slots:
            return self._insert_with_checkpoints(pack(tokens), scope, checkpoints)
        with self.open(tokens, scope) as sequence:
            sequence.grow()
            sequence.commit()
            return sequence.hit

    def grow_each(self, sequences: "list[Sequence]") -> IntArray:
        """One more slot for each sequence, all or nothing: a decode step's worth, with one allocation."""
        if not self._sequences.issuperset(sequences):
            raise ValueError("one of these sequences is closed, or belongs to another cache; nothing was grown")
        slots = unpack(self._allocate(len(sequences), self._eviction_unit))
        for sequence, slot in zip(sequences, slots.tolist(), strict=True):
            sequence._slots.append(slot)
        return slots

    def evict(self, count: int) -> int:
        """Free `count` slots, or all that are evictable. Returns how many: more if something had to go whole."""
        return self.index.evict(count)

    def flush(self) -> None:
        """Forget everything. Open sequences go on unharmed, but nothing of theirs can be matched again."""
        self.index.flush()

    @property
    def available(self) -> int:
        """The slots that a sequence could grow by: free or evictable."""
        return self.index.allocator.num_free + self.index.reclaimable

    @property
    def evicted_tokens(self) -> int:
        return self.index.evicted

    def stats(self) -> CacheStats:
        index = self.index
        free = index.allocator.num_free
        evictable = index.resident - index.kept
        leased = index.kept - index.held
        in_use = self.capacity - free - evictable - leased
        return CacheStats(self.capacity, free, evictable, leased, in_use)

    def view(self, tenant: str | None = None, max_nodes: int = MAX_NODES) -> TreeView:
        """A snapshot that draws itself: the whole tree, or what one tenant may see of it."""
        own = [sequence for sequence in self._sequences if sequence.scope.tenant == tenant]
        held = [node for sequence in own for node in held_nodes(sequence)]
        return snapshot(self.index.root, self.capacity, tenant, held, max_nodes)

    def __repr__(self) -> str:
        return repr(self.view())

    def _repr_svg_(self) -> str:
        return self.view().svg()

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        ends = [node for sequence in self._sequences for node in held_nodes(sequence)]
        tails = [sequence._slots[sequence.committed :].tobytes() for sequence in self._sequences]
        tails += [sequence._states.own_slots for sequence in self._sequences if sequence._states]
        audit(self.index, ends, tails)
        for sequence in self._sequences:
            in_tree = joined_slots(path_to(sequence._node))
            require(sequence._slots.tobytes().startswith(in_tree), "a sequence's committed slots are the tree's")

    def _open(self, key: bytes, scope: Scope, path: list[Node], hit: int) -> "Sequence":
        slots = joined_slots(path)[: hit * WIDTH]
        node = self.index.touch(path, hit)
        self.index.hold(node)
        merge_path(node)
        sequence = Sequence(self, key, slots, scope, node)
        self._sequences.add(sequence)
        return sequence

    def _insert_with_checkpoints(self, key: bytes, scope: Scope, given: Iterable[int] | None) -> int:
        length = len(key) // WIDTH
        positions = [length] if given is None else list(given)
        if given is not None and not all(0 < position <= length for position in positions):
            raise ValueError(f"checkpoints must lie between 1 and the {length} tokens, not at {positions}")
        with self.open(key, scope, max_hit=latest_resume(self, key, scope, positions)) as sequence:
            states_of(sequence).expected.update(positions)
            if given is None:
                positions.append(sequence.fork)
            sequence.grow()
            for position in positions:
                if position > sequence.hit:
                    sequence.checkpoint(position)
            sequence.commit()
            return sequence.hit

    def _allocate(self, count: int, eviction_unit: int = 1) -> bytes:
        """Take `count` slots. If too few are free, evict a multiple of `eviction_unit`."""
        allocator = self.index.allocator
        missing = count - allocator.num_free
        if missing > 0:
            if count > self.available:
                raise CacheFullError(
                    f"{count} slots are needed, but only {self.available} of {self.capacity} are free or evictable; "
                    "close some sequences, or use a larger capacity"
                )
            self.evict(math.ceil(missing / eviction_unit) * eviction_unit)
        return allocator.take(count)


def auto_policy(checkpoint_slots: int) -> Literal["lru", "adaptive"]:
    """A dense prompt is trimmed, and the rest still hits. With its last checkpoint all is lost, so choose better."""
    return "adaptive" if checkpoint_slots else "lru"


def _learner(policy: str | Learner, capacity: int) -> Learner | None:
    if not isinstance(policy, str):
        return policy
    if policy not in ("lru", "adaptive"):
        raise ValueError(f"policy must be 'lru' or 'adaptive', not {policy!r}")
    return Adaptive(capacity) if policy == "adaptive" else None


class Sequence:
    """Tokens on their way into the cache: opened, grown, committed, and closed, whatever happens to them.

    The slots of the first `committed` tokens are the tree's. The rest are this sequence's own tail.
    """

    __slots__ = ("_cache", "_is_use", "_node", "_opened_at", "_root", "_slots", "_states", "hit", "scope", "tokens")

    def __init__(self, cache: RadixCache, key: bytes, slots: bytes, scope: Scope, node: Node) -> None:
        learner = cache.index.learner
        self.tokens = array("i", key)  # append to these as they are generated
        self.scope = scope
        self.hit = node.end
        self._node = node  # where its committed tokens end in the tree; it holds the path to there
        self._cache = cache
        self._root = cache.index.root
        self._slots = array("i", slots)
        self._states: States | None = None  # only if the cache has checkpoints
        self._opened_at = learner.now if learner else 0
        self._is_use = False  # one that is closed before it has grown was only a look, as at a failed admission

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
        return self._root is not self._cache.index.root

    @property
    def resumes_from(self) -> IntArray:
        """The slots of the checkpoint at `hit`, if there is one. They are the tree's, so work on a copy."""
        return unpack(self._states.source_slots if self._states else b"")

    @property
    def fork(self) -> int:
        """Where it leaves a cached path beyond its hit, or 0. With a checkpoint there, the next to do so would hit."""
        return self._states.fork if self._states else 0

    def checkpoint(self, position: int) -> IntArray:
        """Take the slots for a checkpoint after `position` tokens, or raise CacheFullError.

        The next commit that reaches this position publishes it. A cache without checkpoints needs no slots.
        """
        self._require_open()
        if position <= self.hit:
            raise ValueError(f"the sequence resumes at {self.hit}, too late for position {position}; lower max_hit")
        return unpack(self._states.take_checkpoint(position) if self._states else b"")

    def grow(self, count: int | None = None) -> IntArray:
        """Take slots for `count` more tokens (default: all that have none), or raise CacheFullError."""
        self._require_open()
        if count is None:
            count = max(len(self.tokens) - len(self), 0)
        if count < 0:
            raise ValueError(f"a sequence cannot grow by {count} slots")
        slots = self._cache._allocate(count)
        self._slots.frombytes(slots)
        self._is_use = True
        return unpack(slots)

    def commit(self, length: int | None = None) -> bool:
        """Publish the first `length` tokens (default: all that have a slot), and the checkpoints among them.

        All of that must have been written.
        Where the tree got the same tokens first, its copy wins. Returns whether that changed `slots`.
        A public prefix is published whole or not at all.
        """
        self._require_open()
        most = min(len(self.tokens), len(self))
        if length is None:
            length = most
        if length > most:
            raise ValueError(f"cannot commit {length} tokens: only {most} are known and have a slot; grow() first")
        if self._states and self.flushed:
            self._states.discard(length)
        if length < self.scope.public_length or self.flushed:
            return False
        slots_changed = length > self.committed and self._commit_tokens(length)
        if self._states and self._states.pending:
            self._states.publish(self.tokens[:length].tobytes(), self._slots.tobytes(), self.scope, self._node)
        return slots_changed

    def _commit_tokens(self, length: int) -> bool:
        index = self._cache.index
        held_before = self._node
        key = self.tokens[:length].tobytes()
        if self._states and index.checkpoints:
            index.checkpoints.refuse_pseudo_tokens(key)
        if not key.startswith(joined_keys(path_to(held_before))):
            raise ValueError(f"the first {self.committed} tokens are cached, and cannot be changed; only append")
        own_slots = self._slots[:length].tobytes()
        self._node, tree_slots = index.publish(key, own_slots, self.scope)
        duplicates = own_slots[held_before.end * WIDTH : len(tree_slots)]
        index.unhold(held_before)
        merge_path(self._node)
        if duplicates:
            index.allocator.free(duplicates)
            self._slots[: len(tree_slots) // WIDTH] = array("i", tree_slots)
        return bool(duplicates)

    def close(self) -> None:
        """Free the uncommitted tail and let go of the path. Closing twice is harmless."""
        if self not in self._cache._sequences:
            return
        self._cache._sequences.remove(self)
        index = self._cache.index
        committed = self._node.end
        if self._states:
            self._states.close()
        index.allocator.free(self._slots[committed:].tobytes())
        index.touch(path_to(self._node), committed)
        if index.learner and self._is_use and committed and not self.flushed:
            key = joined_keys(path_to(self._node))
            index.observe(self._node, key, self.scope.up_to(committed), self._opened_at)
        index.unhold(self._node)

    def _require_open(self) -> None:
        if self not in self._cache._sequences:
            raise ValueError("this sequence is closed; open a new one")


# For radixserve's own packages. These are functions, so that the public classes do not have to keep them for ever.


def end_node(sequence: Sequence) -> Node:
    """The node at which the committed tokens of an open sequence end."""
    return sequence._node


def held_nodes(sequence: Sequence) -> list[Node]:
    """The ends of the paths that an open sequence holds: its committed tokens, and perhaps checkpoints."""
    return [sequence._node, *sequence._states.held] if sequence._states else [sequence._node]


def states_of(sequence: Sequence) -> States:
    """What a sequence has beside its KV, in a cache with checkpoints."""
    assert sequence._states
    return sequence._states


def pending_checkpoints(sequence: Sequence) -> Collection[int] | None:
    """The positions of the checkpoints that a sequence is yet to publish. None if every position is one."""
    return sequence._states.pending if sequence._states else None


def num_own_slots(sequence: Sequence) -> int:
    """What closing it would free, if it had grown by all its tokens and committed no more."""
    tail = max(len(sequence), len(sequence.tokens)) - sequence.committed
    return tail + (len(sequence._states.own_slots) // WIDTH if sequence._states else 0)


def latest_resume(cache: RadixCache, key: bytes, scope: Scope, positions: Iterable[int]) -> int | None:
    """The first of these positions that has no checkpoint on the device. A state cannot be run backwards, so a sequence
    that must leave one there has to resume before it."""
    checkpoints = cache.index.checkpoints
    assert checkpoints
    for position in sorted(positions):
        checkpoint = checkpoints.at(cache.index.root, key, scope, position)
        if not checkpoint or not checkpoint.slots:
            return position
    return None


def count_checkpoints(cache: RadixCache) -> int:
    """Those that are on the device."""
    return cache.index.num_checkpoints


def open_to_load(cache: RadixCache, key: bytes, scope: Scope) -> Sequence:
    """Open a path that may end with a checkpoint, which is then filled and committed like so many tokens."""
    return cache._open(key, scope, *find_hit(cache.index.root, key, scope))


def is_kept_by_lease(cache: RadixCache, node: Node) -> bool:
    """Would this node stay on the device even if no sequence used it?"""
    return cache.index.is_kept_by_lease(node)


def close_unused(sequence: Sequence) -> None:
    """Close a sequence, but keep the eviction policy from learning of it: it only prefetched tokens for another."""
    sequence._is_use = False
    sequence.close()


def set_listener(cache: RadixCache, listener: Listener | None) -> None:
    """From now on, tell `listener` of every prefix that enters or leaves the device."""
    cache.index.listener = listener
