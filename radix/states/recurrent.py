"""The recurrent state of an open sequence. Each step changes it, so it is never the tree's: a checkpoint is a copy."""

from radix.allocation import allocate
from radix.states.base import States
from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints
from radix.tree.index import Index
from radix.tree.nodes import Node


class RecurrentStates(States):
    def __init__(self, index: Index, checkpoints: Checkpoints, hit: Node, fork: int) -> None:
        super().__init__(index, checkpoints, hit, fork)
        self.working = b""  # the slots of its own state, if it has asked for them
        self._fallbacks: list[bytes] = []  # while a draft is checked: for the state before each of its tokens
        if self.source:
            self._hold(self.source)

    @property
    def earliest_checkpoint(self) -> int:
        return self._hit + 1

    @property
    def source_slots(self) -> bytes:
        return self._checkpoints.slots(self.source) if self.source else b""

    @property
    def own_slots(self) -> bytes:
        return b"".join([self.working, *self._fallbacks, *self.pending.values()])

    @property
    def num_own_slots(self) -> int:
        return len(self.own_slots) // WIDTH

    def hold_at(self, key: bytes, scope: Scope, position: int) -> None:
        checkpoint = self._checkpoints.at(self._index.root, key, scope, position)
        assert checkpoint and checkpoint.slots
        self._hold(checkpoint)

    def take_working(self) -> None:
        self.working = allocate(self._index, self._checkpoints.size)

    def take_fallbacks(self, count: int) -> list[bytes]:
        """Slots for the caller to fill with the state before each of so many drafted tokens, until `roll_back`."""
        assert not self._fallbacks
        self._fallbacks = [allocate(self._index, self._checkpoints.size) for _ in range(count)]
        return self._fallbacks

    def roll_back(self, num_tokens: int) -> bool:
        states = [*self._fallbacks, self.working]
        self.working = states.pop(-1 - num_tokens)
        self._index.free(b"".join(states))
        self._fallbacks = []
        return num_tokens > 0

    def take_checkpoint(self, position: int) -> bytes:
        if position not in self.pending:
            self.pending[position] = allocate(self._index, self._checkpoints.size)
        return self.pending[position]

    def stop_at(self, position: int, num_planned: int) -> None:
        """Its own state becomes the checkpoint, with no copy, unless a later step may have changed it."""
        if position == num_planned and position not in self.pending:
            self.pending[position] = self.working
            self.working = b""

    def close(self) -> None:
        super().close()
        self.roll_back(0)
        self._index.free(self.working)
        self.working = b""

    def _publish(self, key: bytes, slots: bytes, scope: Scope, position: int) -> Node:
        own = self.pending.pop(position)
        path_key, path_scope = self._checkpoints.path(key, scope, position)
        node, tree_slots = self._index.publish(path_key, slots + own, path_scope)
        self._index.free(own[: len(tree_slots) - len(slots)])  # the tree's copy wins
        return node

    def _discard(self, position: int) -> None:
        self._index.free(self.pending.pop(position))
