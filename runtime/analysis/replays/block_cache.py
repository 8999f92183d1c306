"""A prefix cache in the manner of vLLM, to compare with: whole blocks, found by their chained hashes.

A block is in use while its count is positive, and otherwise in the free queue, where it can still be hit.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class BlockCache:
    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._ref_counts: dict[Hashable, int] = {}  # the table: every cached block, by its hash
        self._free: OrderedDict[Hashable, None] = OrderedDict()  # least recently used first

    def acquire(self, hashes: Sequence[Hashable]) -> int:
        """Hold a prompt's full blocks. Returns how many of the leading ones were cached."""
        counts = self._ref_counts
        hits = next((index for index, name in enumerate(hashes) if name not in counts), len(hashes))
        for name in hashes:
            count = counts.get(name)
            if count == 0:
                del self._free[name]
            counts[name] = (count or 0) + 1
        return hits

    def release(self, hashes: Sequence[Hashable]) -> None:
        """Release a prompt's blocks, and evict down to the capacity. Its last block will be the first to go."""
        counts = self._ref_counts
        for name in reversed(hashes):
            counts[name] -= 1
            if not counts[name]:
                self._free[name] = None
        while len(counts) > self._num_blocks and self._free:
            oldest, _ = self._free.popitem(last=False)
            del counts[oldest]

    def __contains__(self, name: Hashable) -> bool:
        return name in self._ref_counts
