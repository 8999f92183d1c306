"""A sequence: tokens on their way into the cache, and the slots that it has for them meanwhile.

Tokens enter the tree only through `Sequence.commit`, which the caller calls once their KV has been written.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from typing import Self

from radix.allocation import allocate, allocate_with_panes
from radix.invariants import require
from radix.states.base import States
from radix.states.recurrent import RecurrentStates
from radix.states.window import Window, publish_window
from radix.tokens import WIDTH, IntArray, Scope, unpack
from radix.tree.audit import audit
from radix.tree.index import Index
from radix.tree.nodes import Node, joined_keys, joined_slots, path_to
from radix.tree.shape import merge_path

# A decode step that has to evict frees up to this many slots, so that the next few steps need not.
_MAX_EVICTION_UNIT = 32


class OpenSequences:
    """The sequences of one cache that have not been closed yet."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.all: set[Sequence] = set()
        self._eviction_unit = max(min(index.capacity // 1024, _MAX_EVICTION_UNIT), 1)  # at most 0.1% of a small pool

    def open(self, key: bytes, scope: Scope, path: list[Node], hit: int) -> Sequence:
        slots = joined_slots(path)[: hit * WIDTH]
        node = self.index.touch(path, hit)
        self.index.hold(node)
        merge_path(node)
        sequence = Sequence(self, key, slots, scope, node)
        self.all.add(sequence)
        return sequence

    def open_with_states(self, key: bytes, scope: Scope, path: list[Node], hit: int, fork: int) -> Sequence:
        checkpoints = self.index.checkpoints
        assert checkpoints
        sequence = self.open(key, scope, path, hit)
        if checkpoints.window:
            sequence._states = Window(self.index, checkpoints, sequence._node, fork, sequence._slots)
        else:
            sequence._states = RecurrentStates(self.index, checkpoints, sequence._node, fork)
        return sequence

    def grow_each(self, sequences: list[Sequence]) -> IntArray:
        if not self.all.issuperset(sequences):
            raise ValueError("one of these sequences is closed, or belongs to another cache; nothing was grown")
        if self.index.panes and sequences:
            packed, panes = allocate_with_panes(self.index, len(sequences), self._eviction_unit)
            for sequence, pane in zip(sequences, panes, strict=True):
                window_of(sequence).extend([pane])
        else:
            packed = allocate(self.index, len(sequences), self._eviction_unit)
        slots = unpack(packed)
        for sequence, slot in zip(sequences, slots.tolist(), strict=True):
            sequence._slots.append(slot)
        return slots

    def check(self) -> None:
        ends = [node for sequence in self.all for node in held_nodes(sequence)]
        states = [sequence._states for sequence in self.all]
        tails = [sequence._slots[sequence.committed :].tobytes() for sequence in self.all]
        tails += [each.own_slots for each in states if isinstance(each, RecurrentStates)]
        windows = [panes for each in states if isinstance(each, Window) for panes in each.held_panes]
        audit(self.index, ends, tails, windows)
        for sequence in self.all:
            in_tree = joined_slots(path_to(sequence._node))
            require(sequence._slots.tobytes().startswith(in_tree), "a sequence's committed slots are the tree's")


class Sequence:
    """Tokens on their way into the cache: opened, grown, committed, and closed, whatever happens to them.

    The slots of the first `committed` tokens are the tree's. The rest are this sequence's own tail.
    """

    __slots__ = ("_cache", "_is_use", "_node", "_opened_at", "_root", "_slots", "_states", "hit", "scope", "tokens")

    def __init__(self, cache: OpenSequences, key: bytes, slots: bytes, scope: Scope, node: Node) -> None:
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
    def window(self) -> IntArray:
        """[tokens, slots]: the window slots of its last tokens. A commit gives up those that lie before the window."""
        panes = self._cache.index.panes
        return panes.slots(window_of(self).own_panes) if panes else unpack(b"").reshape(0, 0)

    @property
    def fork(self) -> int:
        """Where it leaves a cached path beyond its hit, or 0. With a checkpoint there, the next to do so would hit."""
        return self._states.fork if self._states else 0

    def checkpoint(self, position: int) -> IntArray:
        """Take the slots for a checkpoint after `position` tokens, or raise CacheFullError.

        The next commit that reaches this position publishes it. A dense model and a window need no slots for it.
        """
        self._require_open()
        if position < (self._states.earliest_checkpoint if self._states else self.hit + 1):
            raise ValueError(f"the sequence resumes at {self.hit}, too late for position {position}; lower max_hit")
        return unpack(self._states.take_checkpoint(position) if self._states else b"")

    def grow(self, count: int | None = None) -> IntArray:
        """Take slots for `count` more tokens (default: all that have none), or raise CacheFullError."""
        self._require_open()
        if count is None:
            count = max(len(self.tokens) - len(self), 0)
        if count < 0:
            raise ValueError(f"a sequence cannot grow by {count} slots")
        if isinstance(self._states, Window) and count:
            slots, panes = allocate_with_panes(self._cache.index, count)
            self._states.extend(panes)
        else:
            slots = allocate(self._cache.index, count)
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
        if isinstance(self._states, Window):
            self._states.slide(length)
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
            if index.panes:  # the tree's copy of a token may have lost its pane
                index.panes.attach(tree_slots[held_before.end * WIDTH :], index.panes.of_tokens(duplicates))
            index.free(duplicates)
            self._slots[: len(tree_slots) // WIDTH] = array("i", tree_slots)
        return bool(duplicates)

    def close(self) -> None:
        """Free the uncommitted tail and let go of the path. Closing twice is harmless."""
        if self not in self._cache.all:
            return
        self._cache.all.remove(self)
        index = self._cache.index
        committed = self._node.end
        if self._states:
            self._states.close()
        index.free(self._slots[committed:].tobytes())
        index.touch(path_to(self._node), committed)
        if index.learner and self._is_use and committed and not self.flushed:
            key = joined_keys(path_to(self._node))
            index.observe(self._node, key, self.scope.up_to(committed), self._opened_at)
        index.unhold(self._node)

    def _require_open(self) -> None:
        if self not in self._cache.all:
            raise ValueError("this sequence is closed; open a new one")


# For radixserve's own packages. These are functions, so that the public class does not have to keep them for ever.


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


def recurrent_states_of(sequence: Sequence) -> RecurrentStates:
    assert isinstance(sequence._states, RecurrentStates)
    return sequence._states


def window_of(sequence: Sequence) -> Window:
    assert isinstance(sequence._states, Window)
    return sequence._states


def pending_checkpoints(sequence: Sequence) -> Collection[int] | None:
    """The positions of the checkpoints that a sequence is yet to publish. None if every position is one."""
    return sequence._states.pending if sequence._states else None


def num_own_slots(sequence: Sequence) -> int:
    """What closing it would free, if it had grown by all its tokens and committed no more."""
    tail = max(len(sequence), len(sequence.tokens)) - sequence.committed
    return tail + (sequence._states.num_own_slots if sequence._states else 0)


def truncate(sequence: Sequence, length: int) -> bool:
    """Give back the slots beyond `length` tokens, which a draft had taken. True if a recurrent state has moved."""
    assert length >= sequence.committed
    num_dropped = len(sequence) - length
    sequence._cache.index.free(sequence._slots[length:].tobytes())
    del sequence._slots[length:]
    return sequence._states.roll_back(num_dropped) if sequence._states else False


def fill(sequence: Sequence, required: Iterable[int], wanted: Iterable[int] = ()) -> None:
    """Grow a sequence by all its tokens as if they were computed at once, with checkpoints at these positions.

    Those that are only `wanted` are taken while there is room.
    """
    index = sequence._cache.index
    checkpoints = index.checkpoints
    assert checkpoints
    states = states_of(sequence)
    for position in required:
        if position >= states.earliest_checkpoint:
            sequence.checkpoint(position)
        elif position:
            states.hold_at(sequence.tokens.tobytes(), sequence.scope, position)
    for position in wanted:
        # A window takes its slots only as it moves: for each checkpoint, for itself, and for the tokens after it.
        num_states = len(states.pending) + 3 if checkpoints.window else 1
        needed = len(sequence.tokens) - len(sequence) + num_states * checkpoints.size
        if position >= states.earliest_checkpoint and index.available >= needed:
            sequence.checkpoint(position)
    while isinstance(states, Window) and len(sequence) < len(sequence.tokens):
        sequence.grow(min(len(sequence.tokens) - len(sequence), checkpoints.window))
        states.slide(len(sequence))
    sequence.grow()


def commit_load(sequence: Sequence, length: int) -> None:
    """Commit what has arrived for a sequence of `open_to_load`.

    The slots of a window are not the tree's own, so they become panes, and only if all of them have arrived.
    """
    index = sequence._cache.index
    if not index.panes or not index.checkpoints:
        sequence.commit(length)
        return
    position = index.checkpoints.position_of(len(sequence.tokens))
    sequence.scope = sequence.scope.up_to(position)
    sequence.commit(min(length, position))
    if length == len(sequence.tokens) and not sequence.flushed:
        first = max(position, sequence.committed)  # the start of the checkpoint may have been there
        loaded = index.panes.make(sequence.slots[first:].reshape(-1, index.panes.size))
        del sequence._slots[first:]
        slots = sequence._slots[:position].tobytes()
        index.unhold(publish_window(index, sequence.tokens.tobytes(), slots, sequence.scope, loaded))


def close_unused(sequence: Sequence) -> None:
    """Close a sequence, but keep the eviction policy from learning of it: it only prefetched tokens for another."""
    sequence._is_use = False
    sequence.close()


def close_ahead_of_use(sequence: Sequence) -> None:
    """Close a sequence that has computed tokens for a turn to come. They are as likely to be used as its hit is."""
    index = sequence._cache.index
    if index.learner and not sequence.flushed:
        index.pass_on_forecast(sequence._node)
    close_unused(sequence)
