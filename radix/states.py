"""The slots that an open sequence has beside its KV, if the model resumes from checkpoints.

- A sequence works on a state of its own, never on the tree's checkpoint.
- Write, then publish: a new checkpoint enters the tree with the commit that reaches its position.
"""

from collections.abc import Callable

from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints
from radix.tree.index import Index
from radix.tree.nodes import Node


class States:
    def __init__(
        self, index: Index, checkpoints: Checkpoints, allocate: Callable[[int], bytes], hit: Node, fork: int
    ) -> None:
        """`hit` is the node where the sequence's hit ends. Its checkpoint counts as used, and is held."""
        self.source = checkpoints.on(hit)
        self.working = b""  # the slots of its own state, if it has asked for them
        self.pending: dict[int, bytes] = {}  # by position: the slots of the checkpoints that are not published yet
        self.expected: set[int] = set()  # positions where later sequences are likely to resume
        self.fork = fork
        self._index = index
        self._checkpoints = checkpoints
        self._allocate = allocate
        self._hit = hit.end
        self._has_published = False
        if self.source:
            index.use_checkpoint(self.source)
            index.hold(self.source)

    @property
    def source_slots(self) -> bytes:
        return self._checkpoints.slots(self.source) if self.source else b""

    @property
    def own_slots(self) -> bytes:
        return b"".join([self.working, *self.pending.values()])

    def release_source(self) -> None:
        """Call this once the checkpoint that it resumes from has been read."""
        if self.source:
            self._index.unhold(self.source)
            self.source = None

    def take_working(self) -> None:
        self.working = self._allocate(self._checkpoints.size)

    def take_checkpoint(self, position: int) -> bytes:
        if position not in self.pending:
            self.pending[position] = self._allocate(self._checkpoints.size)
        return self.pending[position]

    def keep_working(self, position: int) -> None:
        """The sequence has stopped at `position`, so its own state becomes a checkpoint there, with no copy."""
        if position not in self.pending:
            self.pending[position] = self.working
            self.working = b""

    def publish(self, key: bytes, slots: bytes, scope: Scope, last: Node) -> None:
        """Publish the checkpoints within `key`. Its KV is in the tree, in `slots`, on the held path to `last`."""
        due = sorted(position for position in self.pending if position * WIDTH <= len(key))
        if due and not self._has_published:
            self._has_published = True
            self._leave_behind(last)
        for position in due:
            own = self.pending.pop(position)
            path_key, path_scope = self._checkpoints.path(key, scope, position)
            node, tree_slots = self._index.publish(path_key, slots[: position * WIDTH] + own, path_scope)
            self._index.allocator.free(own[: len(tree_slots) - position * WIDTH])  # the tree's copy wins
            self._index.note_resumes(node, is_left_behind=False, count=2 if position == self.fork else 0)
            self._index.unhold(node)

    def close(self) -> None:
        self.release_source()
        self._index.allocator.free(self.own_slots)
        self.working = b""
        self.pending = {}

    def _leave_behind(self, last: Node) -> None:
        """The next turn will resume from a checkpoint of this sequence, and no longer from the earlier ones."""
        for position, checkpoint in list(self._checkpoints.above(last)):
            if position <= self._hit:
                is_left_behind = position not in self.expected
                self._index.note_resumes(checkpoint, is_left_behind=is_left_behind, count=int(position == self._hit))
                if not is_left_behind and checkpoint.slots:
                    self._index.use_checkpoint(checkpoint)
