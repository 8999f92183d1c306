"""The order of eviction in a tree with checkpoints.

- KV with no checkpoint beyond it is of no use to anybody, so it goes first. So does the remnant of a checkpoint.
- A checkpoint saves the tokens since the one before it, and costs its own slots and the KV of those tokens. Its
  *weight* is the work that it saves per slot. So close neighbours are thinned out first, and the last one left weighs
  as much as all of them did.
- One that its conversation has left behind weighs less, since the next turn will hit a later one.
- The one to go has the least weight times chance of reuse. A learner forecasts that chance; without one it is 1 / age.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain

from radix.tree.checkpoints import Checkpoints, ends_a_checkpoint, hook_of
from radix.tree.eviction.policy import LRU, Learner
from radix.tree.nodes import CheckpointNode, Node

_LEFT_BEHIND_WEIGHT = 1 / 16
_GRADE_RATIO = math.sqrt(2)  # weights are rounded to its powers, so that a small change does not reorder anything


class CheckpointEviction:
    """Evicts useless KV first, and then asks the learner, or `_ByAge`, which checkpoint goes."""

    def __init__(self, checkpoints: Checkpoints, learner: Learner | None) -> None:
        self._checkpoints = checkpoints
        self._useless = LRU()
        self._useful = learner or _ByAge()
        self._useful.weigh = self._note_weight
        self._weights: dict[Node, float] = {}  # as `_useful` was last told them

    def __iter__(self) -> Iterator[Node]:
        return chain(self._useless, self._useful)

    def add(self, leaf: Node) -> None:
        (self._useful if ends_a_checkpoint(leaf) else self._useless).add(leaf)

    def remove(self, leaf: Node) -> None:
        (self._useful if ends_a_checkpoint(leaf) else self._useless).remove(leaf)
        self._weights.pop(leaf, None)

    def victim(self) -> Node:
        if self._useless:
            return self._useless.victim()
        while True:
            leaf = self._useful.victim()
            if self._weights[leaf] == self._weight(leaf):
                return leaf
            # Its weight has changed, most often because the checkpoint before it is gone.
            self.remove(leaf)
            self.add(leaf)

    def _note_weight(self, leaf: Node) -> float:
        self._weights[leaf] = self._weight(leaf)
        return self._weights[leaf]

    def _weight(self, leaf: Node) -> float:
        hook = hook_of(leaf)
        assert hook.parent and isinstance(leaf, CheckpointNode)
        before = (position for position, other in self._checkpoints.above(hook.parent) if other.slots)
        saved = hook.end - next(before, 0)
        weight = saved / (saved + self._checkpoints.size_at(saved))  # a window shares the rest with the one before it
        if leaf.is_left_behind:
            weight *= _LEFT_BEHIND_WEIGHT
        return _GRADE_RATIO ** round(math.log(weight, _GRADE_RATIO))


class _ByAge:
    """Evicts the leaf with the least weight for its age. There are few weights, so it compares the oldest of each."""

    def __init__(self) -> None:
        self.weigh: Callable[[Node], float] | None = None
        self._now = 0  # the latest stamp
        self._unweighed: dict[Node, None] = {}  # weighing walks a path, so it waits until a victim is needed
        self._weights: dict[Node, float] = {}
        self._by_weight: dict[float, LRU] = {}

    def __iter__(self) -> Iterator[Node]:
        return chain(self._unweighed, self._weights)

    def add(self, leaf: Node) -> None:
        self._now = max(self._now, leaf.stamp)
        self._unweighed[leaf] = None

    def remove(self, leaf: Node) -> None:
        if leaf in self._unweighed:
            del self._unweighed[leaf]
            return
        weight = self._weights.pop(leaf)
        self._by_weight[weight].remove(leaf)
        if not self._by_weight[weight]:
            del self._by_weight[weight]

    def victim(self) -> Node:
        assert self.weigh
        for leaf in self._unweighed:
            weight = self._weights[leaf] = self.weigh(leaf)
            self._by_weight.setdefault(weight, LRU()).add(leaf)
        self._unweighed.clear()
        oldest = [leaves.victim() for leaves in self._by_weight.values()]
        return min(oldest, key=lambda leaf: self._weights[leaf] / (self._now - leaf.stamp + 1))
