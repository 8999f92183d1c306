"""The cache: the only owner of KV slots.

- Every slot is in exactly one place: free, one node, one open sequence, or one pane of a window.
- A node is in use (`ref_count` > 0), leased (`pins`), or evictable.
- With `checkpoint_slots`, a hit ends at a checkpoint, and a sequence may have slots for checkpoints beside its tail.
- With a `window` too, a hit may also end wherever the window before it has not been evicted yet.
"""

from collections.abc import Iterable
from functools import partial
from typing import Literal, NamedTuple

from radix.sequence import OpenSequences, Sequence, fill, held_nodes, states_of, window_of
from radix.tokens import DEFAULT_SCOPE, WIDTH, IntArray, Scope, Tokens, pack, unpack
from radix.tree.checkpoints import MAX_CHECKPOINT_SLOTS, Checkpoints, find_fork, find_window
from radix.tree.eviction.adaptive import Adaptive
from radix.tree.eviction.policy import Learner
from radix.tree.index import Index, Listener
from radix.tree.nodes import Hold, Node, find_hit
from radix.tree.shape import merge_path
from radix.views.snapshot import MAX_NODES, snapshot
from radix.views.view import TreeView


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

    With a `window`, a checkpoint is what the sliding-window layers keep of so many tokens. Each token has its share of
    `checkpoint_slots` for that, and checkpoints that overlap have the same slots.
    """

    def __init__(
        self,
        capacity: int,
        policy: Literal["auto", "lru", "adaptive"] | Learner = "lru",
        *,
        checkpoint_slots: int = 0,
        window: int = 0,
    ) -> None:
        if not 0 < capacity < 2**31:
            raise ValueError(f"capacity must be between 1 and {2**31 - 1} tokens, not {capacity}")
        most_slots = min(capacity - 1, MAX_CHECKPOINT_SLOTS)
        if not 0 <= checkpoint_slots <= most_slots:
            raise ValueError(f"checkpoint_slots must be between 0 and {most_slots}, not {checkpoint_slots}")
        if window and (not 0 < window <= checkpoint_slots or checkpoint_slots % window):
            raise ValueError(f"checkpoint_slots must be a positive multiple of the window, {window}")
        learner = _learner(auto_policy(checkpoint_slots) if policy == "auto" else policy, capacity)
        self.capacity = capacity
        self.checkpoint_slots = checkpoint_slots
        self.window = window
        checkpoints = Checkpoints(checkpoint_slots, window) if checkpoint_slots else None
        self.index = Index(capacity, learner, checkpoints)  # the contract and the tiers build on this
        self._find_hit = checkpoints.find_hit if checkpoints else find_hit
        if checkpoints and self.index.panes:
            self._find_hit = partial(find_window, checkpoints, self.index.panes)
        self._sequences = OpenSequences(self.index)

    def match_prefix(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE) -> Match:
        """The longest cached prefix. This counts as a use; the slots are good until the next eviction."""
        index = self.index
        key = pack(tokens)
        if index.learner and scope.public_length * WIDTH <= len(key):
            # A learner hears only of sequences that have grown.
            with self.open(key, scope) as sequence:
                sequence.grow(0)
                return Match(sequence.hit, [sequence.slots.tobytes()])
        path, length = self._find_hit(index.root, key, scope)
        match = Match(length, [node.slots for node in path])
        last = index.touch(path, length)
        merge_path(last)
        if index.checkpoints and (checkpoint := index.checkpoints.on(last)) and checkpoint.slots:
            index.use_checkpoint(checkpoint)
        return match

    def peek(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> Match:
        """What `match_prefix` would answer, with no effect."""
        path, length = self._find_hit(self.index.root, pack(tokens), scope, max_hit)
        return Match(length, [node.slots for node in path])

    def open(self, tokens: Tokens, scope: Scope = DEFAULT_SCOPE, *, max_hit: int | None = None) -> Sequence:
        """Match a prefix and hold it, in one act, until the sequence is closed."""
        key = pack(tokens)
        if not 0 <= scope.public_length <= len(key) // WIDTH:
            raise ValueError(f"public_length {scope.public_length} lies outside the {len(key) // WIDTH} tokens")
        index = self.index
        if not index.checkpoints:
            return self._sequences.open(key, scope, *find_hit(index.root, key, scope, max_hit))
        index.checkpoints.refuse_pseudo_tokens(key)
        fork = find_fork(index.root, key, scope)
        return self._sequences.open_with_states(key, scope, *self._find_hit(index.root, key, scope, max_hit), fork)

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

    def grow_each(self, sequences: list[Sequence]) -> IntArray:
        """One more slot for each sequence, all or nothing: a decode step's worth, with one allocation."""
        return self._sequences.grow_each(sequences)

    def evict(self, count: int) -> int:
        """Free `count` slots, or all that are evictable. Returns how many: more if something had to go whole."""
        return self.index.evict(count)

    def flush(self) -> None:
        """Forget everything. Open sequences go on unharmed, but nothing of theirs can be matched again."""
        self.index.flush()

    @property
    def available(self) -> int:
        """The slots that a sequence could grow by: free or evictable."""
        return self.index.available

    @property
    def evicted_tokens(self) -> int:
        return self.index.evicted

    def stats(self) -> CacheStats:
        index = self.index
        free = index.allocator.num_free
        resident, kept, held = index.resident, index.kept, index.held
        if index.panes:
            resident += index.panes.correction(Hold.EVICTABLE)
            kept += index.panes.correction(Hold.LEASED_IN_A_TIER)
            held += index.panes.correction(Hold.IN_USE)
        evictable = resident - kept
        leased = kept - held
        in_use = self.capacity - free - evictable - leased
        return CacheStats(self.capacity, free, evictable, leased, in_use)

    def view(self, tenant: str | None = None, max_nodes: int = MAX_NODES) -> TreeView:
        """A snapshot that draws itself: the whole tree, or what one tenant may see of it."""
        own = [sequence for sequence in self._sequences.all if sequence.scope.tenant == tenant]
        held = [node for sequence in own for node in held_nodes(sequence)]
        return snapshot(self.index.root, self.index.panes, self.capacity, tenant, held, max_nodes)

    def __repr__(self) -> str:
        return repr(self.view())

    def _repr_svg_(self) -> str:
        return self.view().svg()

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        self._sequences.check()

    def _insert_with_checkpoints(self, key: bytes, scope: Scope, given: Iterable[int] | None) -> int:
        length = len(key) // WIDTH
        positions = [length] if given is None else list(given)
        if given is not None and not all(0 < position <= length for position in positions):
            raise ValueError(f"checkpoints must lie between 1 and the {length} tokens, not at {positions}")
        with self.open(key, scope, max_hit=latest_resume(self, key, scope, positions)) as sequence:
            states_of(sequence).expected.update(positions)
            if given is None:
                positions.append(sequence.fork)
            fill(sequence, positions)
            sequence.commit()
            return sequence.hit


def auto_policy(checkpoint_slots: int) -> Literal["lru", "adaptive"]:
    """The default policy. A trimmed dense prompt still hits, but a wrong choice of checkpoint loses a whole chat."""
    return "adaptive" if checkpoint_slots else "lru"


def _learner(policy: str | Learner, capacity: int) -> Learner | None:
    if not isinstance(policy, str):
        return policy
    if policy not in ("lru", "adaptive"):
        raise ValueError(f"policy must be 'lru' or 'adaptive', not {policy!r}")
    return Adaptive(capacity) if policy == "adaptive" else None


# For radixserve's own packages. These are functions, so that the public classes do not have to keep them for ever.


def latest_resume(cache: RadixCache, key: bytes, scope: Scope, positions: Iterable[int]) -> int | None:
    """The longest hit for a sequence that must leave a checkpoint at each of these positions. None if any will do.

    A state cannot be run backwards. So this is the first of them that the device cannot resume from yet.
    """
    for position in sorted(positions):
        if cache.peek(key[: position * WIDTH], scope, max_hit=position).length < position:
            return position
    return None


def checkpoint_size(cache: RadixCache, position: int) -> int:
    """The slots of a checkpoint there, whether or not others have some of them too."""
    return cache.index.checkpoints.size_at(position) if cache.index.checkpoints else 0


def count_checkpoint_slots(cache: RadixCache) -> int:
    """What the checkpoints on the device take of it. A slot that several of them have counts once."""
    panes = cache.index.panes
    return panes.checkpoint_slots if panes else cache.index.num_checkpoints * cache.checkpoint_slots


def newest_window_slots(cache: RadixCache, grown: Iterable[tuple[Sequence, int]]) -> IntArray:
    """The window slots of so many last tokens of each sequence, token by token."""
    assert cache.index.panes
    panes = b"".join([window_of(sequence).newest(count) for sequence, count in grown])
    return cache.index.panes.slots(unpack(panes)).ravel()


def count_unused_slots(cache: RadixCache) -> int:
    """The slots that can be taken at no real loss: the free ones, and the spare ones of windows."""
    return cache.index.allocator.num_free + (cache.index.panes.spare_slots if cache.index.panes else 0)


def count_checkpoints(cache: RadixCache) -> int:
    """How many whole checkpoints are on the device."""
    return cache.index.num_checkpoints


def open_to_load(cache: RadixCache, key: bytes, scope: Scope) -> Sequence:
    """Open a path that may end with a checkpoint, which is then filled and committed like so many tokens."""
    return cache._sequences.open(key, scope, *find_hit(cache.index.root, key, scope))


def is_kept_by_lease(cache: RadixCache, node: Node) -> bool:
    """Would this node stay on the device even if no sequence used it?"""
    return cache.index.is_kept_by_lease(node)


def set_listener(cache: RadixCache, listener: Listener | None) -> None:
    """From now on, tell `listener` of every prefix that enters or leaves the device."""
    cache.index.listener = listener
