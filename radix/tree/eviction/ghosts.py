"""Remembers prompts long after their KV has gone, so that the adaptive policy can tell when one comes back.

- The *ghosts*, named after ARC's ghost lists, are a second radix tree. It has one checksum for each block of tokens,
  so its positions count blocks.
- It has the same owners as the cache's tree, so one tenant's prompt is never taken for the return of another's.
- A ghost's `ref_count` is the number of sequences that have ever run through it.
- Its memory is bounded in proportion to the cache's capacity. It forgets what was used least recently.
"""

from collections import OrderedDict

import numpy as np

from radix.tokens import BLOCK_TOKENS, WIDTH, Scope, pad_to_block
from radix.tree.nodes import Node
from radix.tree.shape import count_use, detach, graft

NODE_BYTES = 800  # roughly, with its forecast
MIN_BYTES = 4 << 20
_BYTES_PER_SLOT = 32  # a slot's KV takes thousands of times as much
_MULTIPLIERS = np.cumprod(np.full(BLOCK_TOKENS, 0x9E3779B1), dtype=np.uint32)


class Ghosts:
    def __init__(self, capacity: int) -> None:
        self.root = Node()
        self._nodes: set[Node] = set()
        self._ends: OrderedDict[Node, None] = OrderedDict()  # where sequences ended, the least recent first
        self._key_bytes = 0
        self._max_bytes = max(capacity * _BYTES_PER_SLOT, MIN_BYTES)

    def __len__(self) -> int:
        return len(self._nodes)

    @property
    def num_bytes(self) -> int:
        return self._key_bytes + NODE_BYTES * len(self._nodes)

    def find(self, key: bytes, scope: Scope) -> tuple[list[Node], int]:
        """A sequence's path, with new ghosts where there were none, and how many blocks were there already."""
        in_blocks = scope._replace(public_length=scope.public_length // BLOCK_TOKENS)
        return graft(self.root, _checksums(key), in_blocks)

    def remember(self, path: list[Node], known_blocks: int) -> None:
        """Count one more use of what `find` returned."""
        last = path[-1]
        count_use(path)
        self._nodes.update(path)
        self._key_bytes += (last.end - known_blocks) * WIDTH
        self._ends[last] = None
        self._ends.move_to_end(last)

    def shrink(self) -> list[Node]:
        """Forget the oldest sequences until the rest fit in memory. Returns the ghosts that are gone."""
        forgotten = []
        while self.num_bytes > self._max_bytes:
            node, _ = self._ends.popitem(last=False)
            while node.parent and not node.children and node not in self._ends:
                forgotten.append(node)
                self._nodes.remove(node)
                self._key_bytes -= len(node.key)
                node = detach(node)
        return forgotten


def _checksums(key: bytes) -> bytes:
    """One for each block, the last partial one included. A collision costs a poor forecast and nothing else."""
    blocks = np.frombuffer(pad_to_block(key), np.uint32).reshape(-1, BLOCK_TOKENS)
    return (blocks @ _MULTIPLIERS).tobytes()
