"""The slots that an open sequence has beside its KV, if the model resumes from checkpoints.

- A sequence works on a state of its own, never on the tree's checkpoint.
- Write, then publish: a new checkpoint enters the tree with the commit that reaches its position.
"""

from collections.abc import Callable

from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints, ends_a_checkpoint, hook_of
from radix.tree.index import Index
from radix.tree.nodes import Node, ancestry, descendants


class States:
    def __init__(
        self, index: Index, checkpoints: Checkpoints, allocate: Callable[[int], bytes], hit: Node, fork: int
    ) -> None:
        """`hit` is the node where the sequence's hit ends. Its checkpoint counts as used, and is held."""
        self.source = checkpoints.on(hit)
        self.working = b""  # the slots of its own state, if it has asked for them
        self.pending: dict[int, bytes] = {}  # by position: the slots of the checkpoints that are not published yet
        self.expected: set[int] = set()  # positions where later sequences are likely to resume
        self.unlikely: set[int] = set()  # and where they are not, so a new checkpoint counts as left behind at once
        self.prompt_end = 0  # where its prompt's last message ends, if that is known; the rest is a reply to it
        self.held: list[Node] = []  # the tree's checkpoints that it keeps on the device, as it starts
        self.fork = fork
        self._index = index
        self._checkpoints = checkpoints
        self._allocate = allocate
        self._hit = hit.end
        self._has_published = False
        if self.source:
            index.use_checkpoint(self.source)
            self._hold(self.source)

    @property
    def source_slots(self) -> bytes:
        return self._checkpoints.slots(self.source) if self.source else b""

    @property
    def own_slots(self) -> bytes:
        return b"".join([self.working, *self.pending.values()])

    def hold_at(self, key: bytes, scope: Scope, position: int) -> None:
        """Keep a resident checkpoint behind the hit from eviction, because it is about to be leased."""
        checkpoint = self._checkpoints.at(self._index.root, key, scope, position)
        assert checkpoint and checkpoint.slots
        self._hold(checkpoint)

    def release_held(self) -> None:
        """Call this once the checkpoint that it resumes from has been read."""
        self.source = None
        while self.held:
            self._index.unhold(self.held.pop())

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
            is_unlikely = position in self.unlikely
            is_shared = position == self.fork and not is_unlikely  # two sequences have gone on from there
            self._index.note_resumes(node, is_left_behind=is_unlikely, count=2 if is_shared else 0)
            if position == self.prompt_end:
                self._index.note_prompt_end(node)
            self._index.unhold(node)

    def discard(self, length: int) -> None:
        """Free the checkpoints up to `length`, which can never be published."""
        for position in [position for position in self.pending if position <= length]:
            self._index.allocator.free(self.pending.pop(position))

    def close(self) -> None:
        self.release_held()
        self._index.allocator.free(self.own_slots)
        self.working = b""
        self.pending = {}

    def _hold(self, checkpoint: Node) -> None:
        self._index.hold(checkpoint)
        self.held.append(checkpoint)

    def _leave_behind(self, last: Node) -> None:
        """The next turn will resume from a checkpoint of this sequence, and no longer from the earlier ones."""
        for position, checkpoint in list(self._checkpoints.above(last)):
            if position == self._hit < self.prompt_end and checkpoint.ends_a_prompt and not checkpoint.num_resumes:
                self._abandon_replies(hook_of(checkpoint), last)
            if position <= self._hit:
                is_left_behind = position not in self.expected
                self._index.note_resumes(checkpoint, is_left_behind=is_left_behind, count=int(position == self._hit))
                if not is_left_behind and checkpoint.slots:
                    self._index.use_checkpoint(checkpoint)

    def _abandon_replies(self, hook: Node, last: Node) -> None:
        """A conversation goes on from the end of its last prompt, and not from the reply as that was computed.

        Its template has rewritten the reply, or a whole tool loop. So nobody will come back to those.
        """
        own_path = set(ancestry(last))
        replies = [child for child in hook.children.values() if child not in own_path and not child.is_checkpoint]
        below = [node for reply in replies for node in descendants(reply)]
        for checkpoint in filter(ends_a_checkpoint, below):
            self._index.note_resumes(checkpoint, is_left_behind=True, count=0)
