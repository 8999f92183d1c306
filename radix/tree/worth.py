"""The order of eviction in a tree with checkpoints.

- KV with no checkpoint beyond it is of no use to anybody, so it goes first. So does the remnant of a checkpoint.
- A checkpoint saves the tokens since the one before it, and costs its own slots and the KV of those tokens. The one
  to go is that with the least work saved per slot, divided by its age. So close neighbours are thinned out first, and
  the last one left is worth as much as all of them were.
- One that its conversation has left behind counts for less, since the next turn will hit a later one.
"""

import math
from collections.abc import Iterator
from itertools import chain

from radix.tree.checkpoints import Checkpoints, ends_a_checkpoint, hook_of
from radix.tree.eviction import LRU
from radix.tree.nodes import CheckpointNode, Node

_LEFT_BEHIND_WORTH = 1 / 16
_GRADE_RATIO = math.sqrt(2)  # between the worth of one grade and that of the next


class ByWorth:
    """Checkpoints are sorted into grades of about equal worth. The victim is the oldest of one of those few."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._now = 0  # the latest stamp
        self._useless = LRU()
        self._ungraded: dict[CheckpointNode, None] = {}  # grading walks a path, so it waits until a victim is needed
        self._grade_of: dict[Node, int] = {}
        self._grades: dict[int, LRU] = {}

    def __iter__(self) -> Iterator[Node]:
        return chain(self._useless, self._ungraded, self._grade_of)

    def add(self, leaf: Node) -> None:
        self._now = max(self._now, leaf.stamp)
        if isinstance(leaf, CheckpointNode) and ends_a_checkpoint(leaf):
            self._ungraded[leaf] = None
        else:
            self._useless.add(leaf)

    def remove(self, leaf: Node) -> None:
        if leaf in self._grade_of:
            grade = self._grade_of.pop(leaf)
            self._grades[grade].remove(leaf)
            if not self._grades[grade]:
                del self._grades[grade]
        elif isinstance(leaf, CheckpointNode) and ends_a_checkpoint(leaf):
            del self._ungraded[leaf]
        else:
            self._useless.remove(leaf)

    def victim(self) -> Node:
        if self._useless:
            return self._useless.victim()
        while True:
            self._grade_all()
            grade = min(self._grades, key=self._worth_for_age)
            leaf = self._grades[grade].victim()
            assert isinstance(leaf, CheckpointNode)
            if self._grade(leaf) == grade:
                return leaf
            # Its worth has changed since it was graded, most often because the checkpoint before it is gone.
            self.remove(leaf)
            self.add(leaf)

    def _grade_all(self) -> None:
        for leaf in self._ungraded:
            grade = self._grade_of[leaf] = self._grade(leaf)
            self._grades.setdefault(grade, LRU()).add(leaf)
        self._ungraded.clear()

    def _worth_for_age(self, grade: int) -> float:
        age = self._now - self._grades[grade].victim().stamp + 1
        return _GRADE_RATIO**grade / age

    def _grade(self, leaf: CheckpointNode) -> int:
        hook = hook_of(leaf)
        assert hook.parent
        before = (position for position, other in self._checkpoints.above(hook.parent) if other.slots)
        saved = hook.end - next(before, 0)
        worth = saved / (saved + self._checkpoints.size)
        if leaf.is_left_behind:
            worth *= _LEFT_BEHIND_WORTH
        return round(math.log(worth, _GRADE_RATIO))
