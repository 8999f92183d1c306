import pytest

from radix.tree.slots import SlotAllocator


def test_the_allocator_refuses_a_second_free():
    allocator = SlotAllocator(4)
    slots = allocator.take(2)
    allocator.free(slots)
    with pytest.raises(AssertionError, match="twice"):
        allocator.free(slots)
