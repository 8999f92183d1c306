"""Checkpoints, and the walks that find them.

A model with recurrent or window layers cannot go on from any token whose KV it has. It also needs a *checkpoint*: what
those layers held at that very position. A checkpoint takes as many ordinary slots as its bytes need, and is stored as a
run of that many pseudo-tokens below the node that ends at its position. So holds, leases, budgets and tiers treat it
like any other run, and there is only one memory.

A window layer's checkpoint is its KV for the window before that position, so it is smaller near the start of a path.
Its slots are those of `radix.tree.panes`, and several checkpoints may have the same ones.

- The node that a checkpoint hangs on is its *hook*. They have the same owner, and a public hook is a boundary.
- Tiers cut it into a chain of nodes, one for each chunk. Its last node stands for it, and lists its leases.
- It counts only when it is whole. Its pseudo-tokens count down to the lowest int32, so any key tells whether it is.
"""

from collections.abc import Iterator

import numpy as np

from radix.tokens import WIDTH, Scope, unpack
from radix.tree.nodes import CheckpointNode, Node, ancestry, find_hit, joined_slots, walk
from radix.tree.panes import NONE, Panes

MAX_CHECKPOINT_SLOTS = 2**24
STATES_PER_SEQUENCE = 3  # the checkpoint that it resumes from, its own state, and the one that it leaves at its prompt

_LAST_TOKEN = -(2**31)
_LAST_KEY = np.int32(_LAST_TOKEN).tobytes()


class Checkpoints:
    """Reads the checkpoints of a tree, which have `size` slots. With a `window`, those before it ends have fewer."""

    def __init__(self, size: int, window: int = 0) -> None:
        self.size = size
        self.window = window
        self.pane_size = size // window if window else 0
        self._key = (_LAST_TOKEN + np.arange(size, dtype=np.int32)[::-1]).tobytes()

    def size_at(self, position: int) -> int:
        return self.pane_size * position if position < self.window else self.size

    def position_of(self, end: int) -> int:
        """The position of the checkpoint whose last node ends at `end`."""
        if self.window and end < self.window + self.size:  # it is smaller than a whole window
            return end // (1 + self.pane_size)
        return end - self.size

    def path(self, key: bytes, scope: Scope, position: int) -> tuple[bytes, Scope]:
        """The key and the scope that lead to the end of the checkpoint at `position`."""
        size = self.size_at(position)
        if position <= scope.public_length:
            scope = scope._replace(public_length=position + size)
        return key[: position * WIDTH] + self._key[(self.size - size) * WIDTH :], scope

    def num_tokens(self, key: bytes) -> int:
        """How many real tokens a key has, if it may end inside a checkpoint."""
        still_to_come = int(unpack(key)[-1]) - _LAST_TOKEN
        length = len(key) // WIDTH
        return length if still_to_come >= self.size else self.position_of(length + still_to_come)

    def refuse_pseudo_tokens(self, key: bytes) -> None:
        lowest = _LAST_TOKEN + self.size
        if key and unpack(key).min() < lowest:
            raise ValueError(f"token ids below {lowest} stand for checkpoints in this cache; use others")

    def on(self, node: Node) -> CheckpointNode | None:
        """The checkpoint that hangs on a node, on the device or not."""
        first = (self.size - self.size_at(node.end)) * WIDTH
        last = node.children.get((node.owner, self._key[first : first + WIDTH]))
        while last and last.children:
            (last,) = last.children.values()
        return last if isinstance(last, CheckpointNode) and ends_a_checkpoint(last) else None

    def at(self, root: Node, key: bytes, scope: Scope, position: int) -> CheckpointNode | None:
        """The checkpoint after the first `position` tokens, on the device or not."""
        path, length = walk(root, key[: position * WIDTH], scope)
        return self.on(path[-1]) if path and path[-1].end == length == position else None

    def above(self, last: Node) -> Iterator[tuple[int, CheckpointNode]]:
        """The checkpoints on the path to `last`, with their positions, the deepest first."""
        for node in ancestry(last):
            if checkpoint := self.on(node):
                yield node.end, checkpoint

    def find_hit(self, root: Node, key: bytes, scope: Scope, limit: int | None = None) -> tuple[list[Node], int]:
        """Like `nodes.find_hit`, but only as far as the deepest checkpoint that is on the device."""
        path, length = find_hit(root, key, scope, limit)
        hit = self.deepest(path, length)
        return [node for node in path if node.start < hit], hit

    def deepest(self, path: list[Node], length: int) -> int:
        """The position of the deepest checkpoint on the device within `length` tokens of a path, or 0."""
        for node in reversed(path):
            checkpoint = self.on(node) if node.end <= length else None
            if checkpoint and checkpoint.slots:
                return node.end
        return 0

    def slots(self, checkpoint: Node) -> bytes:
        runs = [node.slots for node in ancestry(checkpoint) if node.is_checkpoint]
        return b"".join(reversed(runs))


def ends_a_checkpoint(node: Node) -> bool:
    return node.is_checkpoint and node.key.endswith(_LAST_KEY)


def is_lost(checkpoint: Node) -> bool:
    """Is some part of it neither on the device nor in a tier?"""
    return any(node.is_checkpoint and not node.slots and not node.copies for node in ancestry(checkpoint))


def hook_of(node: Node) -> Node:
    """The node that a checkpoint hangs on. Any other node is returned as it is."""
    while node.is_checkpoint and node.parent:
        node = node.parent
    return node


def find_fork(root: Node, key: bytes, scope: Scope) -> int:
    """Where `key` goes one way and the tree another, or 0. Only the private part counts: see `find_hit`."""
    path, length = walk(root, key, scope)
    if not scope.public_length < length < len(key) // WIDTH:
        return 0
    last = path[-1]
    tree_goes_on = length < last.end or any(not child.is_checkpoint for child in last.children.values())
    return length if tree_goes_on else 0


def find_window(
    checkpoints: Checkpoints, panes: Panes, root: Node, key: bytes, scope: Scope, limit: int | None = None
) -> tuple[list[Node], int]:
    """Like `nodes.find_hit`, but only as far as the deepest position that a window model can resume from.

    That is a checkpoint, or any private token whose window is still there. A public hit may end only at a boundary.
    """
    path, length = find_hit(root, key, scope, limit)
    hit = checkpoints.deepest(path, length)
    if length > max(hit, scope.public_length):
        # The window before a checkpoint is whole, so only the tokens after it need a look.
        near = [node for node in path if node.end > hit]
        is_missing = panes.of_tokens(joined_slots(near)[: (length - hit) * WIDTH]) == NONE
        end = hit + _last_whole_window(np.flatnonzero(is_missing), length - hit, checkpoints.window)
        hit = end if end > scope.public_length else hit
    return [node for node in path if node.start < hit], hit


def _last_whole_window(missing: np.ndarray, length: int, window: int) -> int:
    """Where the last stretch of `window` tokens ends that has none missing. The tokens before 0 count as there."""
    ends = np.append(missing, length)  # of the stretches between the missing ones
    is_whole = np.append(True, np.diff(ends) > window)
    return int(ends[is_whole][-1])
