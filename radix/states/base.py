"""The checkpoints of one open sequence: the one that it resumes from, and those that it leaves.

- Write, then publish: a new checkpoint enters the tree with the commit that reaches its position.
- The eviction policy is told which of them the next turn is likely to resume from.
"""

from abc import ABC, abstractmethod

from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints, ends_a_checkpoint, hook_of
from radix.tree.index import Index
from radix.tree.nodes import Node, ancestry, descendants


class States(ABC):
    def __init__(self, index: Index, checkpoints: Checkpoints, hit: Node, fork: int) -> None:
        """`hit` is the node where the sequence's hit ends. Its checkpoint counts as used."""
        self.source = checkpoints.on(hit)
        if self.source and not self.source.slots:  # a window is there without it
            self.source = None
        self.pending: dict[int, bytes] = {}  # by position: what it has of the checkpoints that are not published yet
        self.expected: set[int] = set()  # positions where later sequences are likely to resume
        self.unlikely: set[int] = set()  # and where they are not, so a new checkpoint counts as left behind at once
        self.prompt_end = 0  # where its prompt's last message ends, if that is known; the rest is a reply to it
        self.held: list[Node] = []  # the tree's checkpoints that it keeps on the device, as it starts
        self._index = index
        self._checkpoints = checkpoints
        self._hit = hit.end
        self._has_published = False
        self.fork = fork if fork >= self.earliest_checkpoint else 0
        if self.source:
            index.use_checkpoint(self.source)

    @property
    @abstractmethod
    def earliest_checkpoint(self) -> int:
        """The first position where it can leave one."""

    @property
    @abstractmethod
    def source_slots(self) -> bytes:
        """What it resumes from, until `release_held`."""

    @property
    @abstractmethod
    def num_own_slots(self) -> int:
        """What closing it would free, or leave to be evicted."""

    @abstractmethod
    def hold_at(self, key: bytes, scope: Scope, position: int) -> None:
        """Keep a checkpoint within the hit from eviction, because it is about to be leased."""

    @abstractmethod
    def take_checkpoint(self, position: int) -> bytes:
        """Have a checkpoint published at `position`. Returns the slots that the caller must fill, if any."""

    @abstractmethod
    def stop_at(self, position: int, num_planned: int) -> None:
        """Leave a checkpoint where the sequence ends, if it can. Steps were planned for `num_planned` tokens."""

    @abstractmethod
    def roll_back(self, num_tokens: int) -> bool:
        """Undo so many last tokens of a draft, or none. Returns whether its own state now lies in other slots."""

    @abstractmethod
    def _publish(self, key: bytes, slots: bytes, scope: Scope, position: int) -> Node:
        """Move a pending checkpoint into the tree, and hold it."""

    @abstractmethod
    def _discard(self, position: int) -> None:
        """Give up a pending checkpoint."""

    def release_held(self) -> None:
        """Call this once the checkpoint that it resumes from has been read."""
        self.source = None
        while self.held:
            self._index.unhold(self.held.pop())

    def publish(self, key: bytes, slots: bytes, scope: Scope, last: Node) -> None:
        """Publish the checkpoints within `key`. Its KV is in the tree, in `slots`, on the held path to `last`."""
        due = sorted(position for position in self.pending if position * WIDTH <= len(key))
        if due and not self._has_published:
            self._has_published = True
            self._leave_behind(last)
        for position in due:
            node = self._publish(key, slots[: position * WIDTH], scope, position)
            is_unlikely = position in self.unlikely
            is_shared = position == self.fork and not is_unlikely  # two sequences have gone on from there
            self._index.note_resumes(node, is_left_behind=is_unlikely, count=2 if is_shared else 0)
            if position == self.prompt_end:
                self._index.note_prompt_end(node)
            self._index.unhold(node)

    def discard(self, length: int) -> None:
        """Give up the checkpoints up to `length`, which can never be published."""
        for position in [position for position in self.pending if position <= length]:
            self._discard(position)

    def close(self) -> None:
        self.release_held()
        self.discard(max(self.pending, default=0))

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
