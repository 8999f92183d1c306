"""The host tier: one buffer, pinned where there is a GPU, whose rows are handed out like the pool's slots."""

import psutil

from radix.tiers.copies import Change, ChunkPart, Delete, Room, TierSpec, Write
from radix.tokens import IntArray, unpack
from radix.tree.slots import SlotAllocator
from runtime.errors import ConfigError
from runtime.scheduling.step import Mover
from runtime.storage.store import OnDisk

_MAX_ROWS = 2**31 - 1  # rows are numbered in int32


class HostStore:
    def __init__(self, mover: Mover, num_tokens: int, token_bytes: int, chunk_tokens: int) -> None:
        needed_bytes = num_tokens * token_bytes
        free_bytes = psutil.virtual_memory().available
        most_tokens = min(free_bytes // token_bytes, _MAX_ROWS)
        if num_tokens > most_tokens:
            raise ConfigError(
                f"--host-cache-tokens {num_tokens} needs {needed_bytes / 1e9:.1f} GB, "
                f"but {free_bytes / 1e9:.1f} GB of memory is free; use at most {most_tokens}"
            )
        self.spec = TierSpec("host", num_tokens, chunk_tokens)
        self._mover = mover
        self._buffer = mover.buffer(num_tokens)
        self._allocator = SlotAllocator(num_tokens)
        self._rows: dict[int, bytes] = {}  # by chunk id, the packed numbers of its rows in the buffer

    def read(self, part: ChunkPart, key: bytes, slots: IntArray, on_disk: OnDisk) -> None:
        chunk = part.chunk
        rows = unpack(self._rows[chunk.id])
        self._mover.load(slots, self._buffer, rows[part.start - chunk.start : part.end - chunk.start])

    def change(self, order: Change, on_disk: OnDisk) -> None:
        if isinstance(order, Write):
            rows = self._allocator.take(len(order.slots))
            self._rows[order.chunk.id] = rows
            self._mover.save(order.slots, self._buffer, unpack(rows))
        else:
            assert isinstance(order, Delete)  # only a durable tier is told of leases
            self._allocator.free(self._rows.pop(order.chunk.id, b""))

    def room(self) -> Room:
        return Room("host", self.spec.capacity)

    def recover(self) -> None:
        """A failed copy leaves nothing to repair."""
