"""The window of an open sequence: the panes of its last tokens; see `radix.tree.panes`.

- It holds the panes of the window before its written tokens end, and of all tokens after that.
- A pane is attached to its token only once it is written, so nobody else can find one that is not.
- A checkpoint takes no slots and no copy. It holds the panes that are there.
"""

from array import array

import numpy as np

from radix.states.base import States
from radix.tokens import WIDTH, IntArray, Scope, unpack
from radix.tree.checkpoints import Checkpoints
from radix.tree.index import Index
from radix.tree.nodes import Hold, Node
from radix.tree.panes import NONE, Panes

_MAX_SLACK = 32  # in tokens


class Window(States):
    def __init__(self, index: Index, checkpoints: Checkpoints, hit: Node, fork: int, token_slots: "array[int]") -> None:
        """`token_slots` is the sequence's own array, which it goes on changing."""
        super().__init__(index, checkpoints, hit, fork)
        assert index.panes
        self._panes: Panes = index.panes
        self._length = checkpoints.window
        self._slack = min(self._length // 8 + 1, _MAX_SLACK)
        self._token_slots = token_slots
        self._source_panes = self._attached_before(hit.end)
        self._start = hit.end - len(self._source_panes)  # the position of the first pane that it holds
        self._own = array("i", self._source_panes.tobytes())
        self._panes.change_hold(self._source_panes, Hold.NONE, Hold.IN_USE)

    @property
    def earliest_checkpoint(self) -> int:
        return self._hit + 1 if self.source else max(self._hit, 1)

    @property
    def source_slots(self) -> bytes:
        return self._panes.slots(self._source_panes).tobytes()

    @property
    def own_panes(self) -> IntArray:
        return unpack(self._own.tobytes())

    @property
    def held_panes(self) -> list[IntArray]:
        """Once for each hold."""
        return [self.own_panes, *map(unpack, self.pending.values())]

    @property
    def num_own_slots(self) -> int:
        return self._panes.size * sum(map(self._panes.held_once, self.held_panes))

    def newest(self, count: int) -> bytes:
        """The panes of its last `count` tokens."""
        return self._own[len(self._own) - count :].tobytes()

    def extend(self, panes: list[int]) -> None:
        """Take over the hold on new panes, for the tokens that it has grown by."""
        self._own.extend(panes)

    def slide(self, written: int) -> None:
        """The KV of so many tokens is written. Attach their panes, and let go of those before the window."""
        self._slide(written, written - self._length)

    def trail(self, written: int) -> None:
        """For a decode step: slide now and then, and keep a few more, in case a stop string takes back some tokens."""
        start = written - self._length - self._slack
        if start >= self._start + self._slack:
            self._slide(written, start)

    def hold_at(self, key: bytes, scope: Scope, position: int) -> None:
        """If there is no checkpoint yet, the window is there, and becomes one."""
        slots = self._token_slots[:position].tobytes()
        self.held.append(publish_window(self._index, key, slots, scope))

    def take_checkpoint(self, position: int) -> bytes:
        self.pending.setdefault(position, b"")  # its panes follow once they are written
        return b""

    def stop_at(self, position: int, num_planned: int) -> None:
        self.take_checkpoint(position)

    def roll_back(self, num_tokens: int) -> bool:
        kept = len(self._own) - num_tokens
        self._let_go(self.own_panes[kept:])
        del self._own[kept:]
        return False

    def release_held(self) -> None:
        super().release_held()
        self._source_panes = self._source_panes[:0]

    def close(self) -> None:
        super().close()
        self._let_go(self.own_panes)
        del self._own[:]

    def _slide(self, written: int, start: int) -> None:
        if written > self._start:
            slots = self._token_slots[self._start : written].tobytes()
            self._panes.attach(slots, self.own_panes[: written - self._start])
        for position in [position for position, panes in self.pending.items() if position <= written and not panes]:
            self._hold_for_checkpoint(position)
        if start > self._start:
            self._let_go(self.own_panes[: start - self._start])
            del self._own[: start - self._start]
            self._start = start

    def _hold_for_checkpoint(self, position: int) -> None:
        panes = self._attached_before(position)
        if np.any(panes == NONE):  # it has slid past this position, and some were evicted since
            del self.pending[position]
            return
        self._panes.change_hold(panes, Hold.NONE, Hold.IN_USE)
        self.pending[position] = panes.tobytes()

    def _attached_before(self, position: int) -> IntArray:
        return self._panes.of_tokens(self._token_slots[max(position - self._length, 0) : position].tobytes())

    def _let_go(self, panes: IntArray) -> None:
        self._panes.change_hold(panes, Hold.IN_USE, Hold.NONE)

    def _publish(self, key: bytes, slots: bytes, scope: Scope, position: int) -> Node:
        return publish_window(self._index, key, slots, scope, unpack(self.pending.pop(position)))

    def _discard(self, position: int) -> None:
        self._let_go(unpack(self.pending.pop(position)))


def publish_window(index: Index, key: bytes, slots: bytes, scope: Scope, offered: IntArray | None = None) -> Node:
    """Put a checkpoint after the tokens that have these slots in the tree, and hold it.

    `offered` has written panes for the last of them, and the caller's hold on those ends. The others must have theirs.
    """
    panes = index.panes
    checkpoints = index.checkpoints
    assert panes and checkpoints
    if offered is not None:
        panes.attach(slots[len(slots) - len(offered) * WIDTH :], offered)
    window = panes.of_tokens(slots[-checkpoints.window * WIDTH :])
    assert np.all(window != NONE)
    path_key, path_scope = checkpoints.path(key, scope, len(slots) // WIDTH)
    node, _ = index.publish(path_key, slots + panes.slots(window).tobytes(), path_scope)
    if offered is not None:
        panes.change_hold(offered, Hold.IN_USE, Hold.NONE)
    return node
