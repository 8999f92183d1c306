"""The slot allocator. A slot is free or taken, and freeing it twice is caught."""

import numpy as np

from radix.invariants import require
from radix.tokens import unpack


class SlotAllocator:
    """A stack: the slots freed last go out first and in their order, so runs stay contiguous and warm."""

    def __init__(self, capacity: int) -> None:
        self.num_free = capacity
        self._stack = np.arange(capacity, dtype=np.int32)  # the last `num_free` are free
        self._taken = np.zeros(capacity, np.bool_)

    def take(self, count: int) -> bytes:
        assert 0 <= count <= self.num_free
        top = len(self._stack) - self.num_free
        slots = self._stack[top : top + count]
        self._taken[slots.astype(np.intp)] = True  # numpy indexes fastest by its own integer type
        self.num_free -= count
        return slots.tobytes()

    def free(self, packed: bytes) -> None:
        slots = unpack(packed)
        indices = slots.astype(np.intp)
        assert np.count_nonzero(self._taken[indices]) == len(slots), "a slot was freed twice"
        self._taken[indices] = False
        top = len(self._stack) - self.num_free
        self._stack[top - len(slots) : top] = slots
        self.num_free += len(slots)

    def check(self, packed: bytes) -> None:
        """Check that these taken slots and the free ones make up the pool, each once."""
        taken = unpack(packed)
        free = self._stack[len(self._stack) - self.num_free :]
        num_places = np.bincount(np.concatenate([free, taken]), minlength=len(self._stack))
        require((num_places == 1).all(), "every slot is in exactly one place")
        require(self._taken.sum() == len(taken) and not self._taken[free].any(), "just the taken slots are marked so")
