"""The host tier: one buffer, pinned where there is a GPU, whose rows are handed out like the pool's slots."""

import psutil

from radix.tiers.copies import ChunkPart, Delete, TierSpec, Write
from radix.tokens import IntArray, unpack
from radix.tree.slots import SlotAllocator
from runtime.errors import ConfigError
from runtime.scheduling.step import Mover


class HostStore:
    def __init__(self, mover: Mover, num_tokens: int, token_bytes: int, chunk_tokens: int) -> None:
        if num_tokens * token_bytes > (free := psutil.virtual_memory().available) or num_tokens >= 2**31:
            raise ConfigError(
                f"--host-cache-tokens {num_tokens} needs {num_tokens * token_bytes / 1e9:.1f} GB, "
                f"but {free / 1e9:.1f} GB of memory is free; use at most {min(free // token_bytes, 2**31 - 1)}"
            )
        self.spec = TierSpec("host", num_tokens, chunk_tokens)
        self._mover = mover
        self._buffer = mover.buffer(num_tokens)
        self._allocator = SlotAllocator(num_tokens)
        self._rows: dict[int, bytes] = {}  # by chunk

    def write(self, order: Write) -> None:
        rows = self._rows[order.chunk.id] = self._allocator.take(len(order.slots))
        self._mover.save(order.slots, self._buffer, unpack(rows))

    def read(self, part: ChunkPart, key: bytes, slots: IntArray) -> None:
        rows = unpack(self._rows[part.chunk.id])[part.start - part.chunk.start : part.end - part.chunk.start]
        self._mover.load(slots, self._buffer, rows)

    def delete(self, order: Delete) -> None:
        self._allocator.free(self._rows.pop(order.chunk.id, b""))
