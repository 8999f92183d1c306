"""The KV of sliding-window layers: who holds it, and which token it belongs to.

A *pane* is the window layers' KV of one token, in a fixed number of ordinary slots. It never changes once it is
written, so sequences and checkpoints share it. A checkpoint is the panes of the window before its position.

- A pane is *attached* to the slot of its token once it is written. A token has at most one, and loses it with its slot.
- A checkpoint has just the panes that are attached to its tokens. So checkpoints that overlap share them.
- A pane that nobody holds is *spare* if it is attached, and is otherwise freed. Spare panes are evicted first.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from radix.invariants import require
from radix.tokens import IntArray, unpack
from radix.tree.nodes import EVERYBODY, Hold, Keepers, Payer
from radix.tree.slots import SlotAllocator

NONE = -1  # in place of a pane or of a slot

_HOLDS = Hold.EVICTABLE, Hold.LEASED_IN_A_TIER, Hold.LEASED, Hold.IN_USE


class _Tally:
    """How many holders of one kind each pane has, and how many panes have any."""

    def __init__(self, max_panes: int) -> None:
        self.counts = np.zeros(max_panes, np.int32)
        self.num_panes = 0

    def add(self, panes: IntArray) -> None:
        before = self.counts[panes]
        self.counts[panes] = before + 1
        self.num_panes += len(panes) - int(np.count_nonzero(before))

    def remove(self, panes: IntArray) -> None:
        after = self.counts[panes] - 1
        self.counts[panes] = after
        self.num_panes -= len(panes) - int(np.count_nonzero(after))


class _LeasedOverlap:
    """Counts how far leased windows overlap, so that the budget and the quotas can charge each pane once."""

    def __init__(self) -> None:
        self._windows_with: dict[Payer, Counter[int]] = defaultdict(Counter)  # by pane: how many leased windows have it
        self._num_listed: Counter[Payer] = Counter()  # the sum of those counts

    def count(self, panes: list[int], payers: Iterable[Payer], sign: int) -> None:
        """These payers now have a lease on a window with these panes; or, with a sign of -1, no longer have."""
        for payer in payers:
            counts = self._windows_with[payer]
            self._num_listed[payer] += sign * len(panes)
            if sign > 0:
                counts.update(panes)
                continue
            for pane in panes:
                counts[pane] -= 1
                if not counts[pane]:
                    del counts[pane]
            if not counts:  # a dict never gives its memory back
                del self._windows_with[payer]

    def repeats(self, payer: Payer) -> int:
        """How many panes too many the payer's windows have, if each is counted in full."""
        return self._num_listed[payer] - len(self._windows_with.get(payer, ()))


class Panes:
    def __init__(self, allocator: SlotAllocator, capacity: int, size: int) -> None:
        max_panes = capacity // size
        self.size = size  # the slots of one pane
        self.leased_overlap = _LeasedOverlap()
        self._allocator = allocator
        self._numbers = SlotAllocator(max_panes)
        self._slots = np.zeros((max_panes, size), np.int32)
        self._starting_at = np.zeros(capacity, np.int32)  # for the first slot of a pane: that pane
        self._attached = np.full(capacity, NONE, np.int32)  # for the slot of a token: its pane
        self._token_slot = np.full(max_panes, NONE, np.int32)  # the other way round
        self._spare: OrderedDict[int, None] = OrderedDict()  # the oldest first
        self._held = {hold: _Tally(max_panes) for hold in _HOLDS}  # each counts the firmer holds too
        self._in_checkpoints = _Tally(max_panes)
        self._node_slots: Counter[Hold] = Counter()  # the lengths of the checkpoints' nodes, by their hold

    @property
    def spare_slots(self) -> int:
        return len(self._spare) * self.size

    @property
    def checkpoint_slots(self) -> int:
        return self._in_checkpoints.num_panes * self.size

    def correction(self, hold: Hold) -> int:
        """Add this to the length of all nodes that are held at least so firmly, for the slots that really are.

        That length has a pane once for each of its checkpoints, and lacks the panes that are in none.
        """
        in_nodes = sum(length for its_hold, length in self._node_slots.items() if its_hold >= hold)
        return self.held_slots(hold) - in_nodes

    def held_slots(self, hold: Hold) -> int:
        """Those of the panes that are held at least so firmly. Spare ones count as evictable."""
        return self._held[hold].num_panes * self.size + (self.spare_slots if hold == Hold.EVICTABLE else 0)

    def slots(self, panes: IntArray) -> IntArray:
        """[panes, size]"""
        return self._slots[panes]

    def of_tokens(self, token_slots: bytes) -> IntArray:
        """The pane of each token, or NONE."""
        return self._attached[unpack(token_slots)]

    def held_once(self, panes: IntArray) -> int:
        """How many of these would be evictable or free, if one sequence let go of them."""
        return int(np.count_nonzero(self._held[Hold.LEASED].counts[panes] == 1))

    def make(self, slots: IntArray) -> IntArray:
        """Turn [panes, size] taken slots into panes, which the caller holds as in use."""
        panes = unpack(self._numbers.take(len(slots)))
        self._slots[panes] = slots
        self._starting_at[slots[:, 0]] = panes
        self.change_hold(panes, Hold.NONE, Hold.IN_USE)
        return panes

    def attach(self, token_slots: bytes, panes: IntArray) -> None:
        """Give written panes to their tokens. Where a token has one already, that one wins."""
        slots = unpack(token_slots)
        is_new = (self._attached[slots] == NONE) & (panes != NONE)
        slots = slots[is_new]
        panes = panes[is_new]
        old_slots = self._token_slot[panes]
        self._attached[old_slots[old_slots != NONE]] = NONE
        self._attached[slots] = panes
        self._token_slot[panes] = slots

    def detach(self, token_slots: bytes) -> None:
        """Call this for the slots of tokens before they are freed."""
        panes = self.of_tokens(token_slots)
        panes = panes[panes != NONE]
        self._unattach(panes)
        self._drop_spare(panes[self._held[Hold.EVICTABLE].counts[panes] == 0])

    def change_hold(self, panes: IntArray, old: Hold, new: Hold) -> None:
        """One holder of these panes holds them differently from now on."""
        if old == Hold.NONE:
            unheld = panes[self._held[Hold.EVICTABLE].counts[panes] == 0]
            self._unlist_spare(unheld[self._token_slot[unheld] != NONE])
        for hold, tally in self._held.items():
            if old < hold <= new:
                tally.add(panes)
            elif new < hold <= old:
                tally.remove(panes)
        if new == Hold.NONE:
            unheld = panes[self._held[Hold.EVICTABLE].counts[panes] == 0]
            is_attached = self._token_slot[unheld] != NONE
            self._spare.update(dict.fromkeys(unheld[is_attached].tolist()))
            self._free(unheld[~is_attached])

    def change_node(self, slots: bytes, old: Keepers, new: Keepers) -> None:
        """The same, for a holder that is a node of a checkpoint."""
        panes = self._of_node(slots)
        if old.hold == Hold.NONE:
            self._in_checkpoints.add(panes)
        else:
            self._node_slots[old.hold] -= len(panes) * self.size
        if new.hold == Hold.NONE:
            self._in_checkpoints.remove(panes)
        else:
            self._node_slots[new.hold] += len(panes) * self.size
        if old.payers != new.payers:
            self.leased_overlap.count(panes.tolist(), new.payers - old.payers, 1)
            self.leased_overlap.count(panes.tolist(), old.payers - new.payers, -1)
        self.change_hold(panes, old.hold, new.hold)

    def evict_spare(self, num_slots: int) -> int:
        """Free the oldest spare panes, as many as cover `num_slots`. Returns how many slots that was."""
        panes = np.fromiter(islice(self._spare, -(-num_slots // self.size)), np.int32)
        self._unattach(panes)
        self._drop_spare(panes)
        return len(panes) * self.size

    def check(self, in_sequences: Iterable[IntArray], nodes: list[tuple[bytes, Keepers]], token_slots: bytes) -> bytes:
        """Check the counts against all holders: the sequences, and the checkpoints' nodes. Returns all panes' slots."""
        in_nodes = [(self._of_node(slots), keepers.hold) for slots, keepers in nodes]
        holders = in_nodes + [(panes, Hold.IN_USE) for panes in in_sequences]
        tallies = [(self._held[hold], [panes for panes, its in holders if its >= hold]) for hold in _HOLDS]
        for tally, held in [*tallies, (self._in_checkpoints, [panes for panes, _ in in_nodes])]:
            counts = np.bincount(np.concatenate([np.zeros(0, np.int32), *held]), minlength=len(tally.counts))
            is_right = np.array_equal(counts, tally.counts) and np.count_nonzero(counts) == tally.num_panes
            require(is_right, "a pane counts its holders")
        for payer in {payer for _, keepers in nodes for payer in keepers.payers} | {EVERYBODY}:
            leased = unpack(b"".join([slots for slots, keepers in nodes if payer in keepers.payers]))
            repeats = (len(leased) - len(np.unique(leased))) // self.size
            require(self.leased_overlap.repeats(payer) == repeats, "the overlap of leased windows is right")

        is_held = self._held[Hold.EVICTABLE].counts > 0
        is_attached = self._token_slot != NONE
        attached = np.flatnonzero(is_attached)
        is_mutual = np.array_equal(self._attached[self._token_slot[attached]], attached)
        num_in_use = np.count_nonzero(self.of_tokens(token_slots) != NONE)
        require(is_mutual and num_in_use == len(attached), "an attached pane has one token, whose slot is not free")
        spare = np.flatnonzero(is_attached & ~is_held).tolist()
        require(sorted(self._spare) == spare, "a pane that nobody holds is spare")
        alive = np.flatnonzero(is_attached | is_held).astype(np.int32)
        self._numbers.check(alive.tobytes())
        return self._slots[alive].tobytes()

    def _of_node(self, slots: bytes) -> IntArray:
        return self._starting_at[unpack(slots)[:: self.size]]

    def _unattach(self, panes: IntArray) -> None:
        self._attached[self._token_slot[panes]] = NONE
        self._token_slot[panes] = NONE

    def _unlist_spare(self, panes: IntArray) -> None:
        for pane in panes.tolist():
            del self._spare[pane]

    def _drop_spare(self, panes: IntArray) -> None:
        self._unlist_spare(panes)
        self._free(panes)

    def _free(self, panes: IntArray) -> None:
        if len(panes):
            self._allocator.free(self._slots[panes].T.tobytes())  # the order in which `split_off` deals them out
            self._numbers.free(panes.tobytes())


def split_off(slots: bytes, num_tokens: int) -> tuple[bytes, IntArray]:
    """Share out fresh slots: one for each token, and the rest for their panes, as [tokens, size].

    A layer reads the same slot of one pane after another, so those are the ones that lie side by side.
    """
    rows = unpack(slots).reshape(-1, num_tokens)
    return rows[0].tobytes(), rows[1:].T
