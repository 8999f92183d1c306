"""Copies KV between the pool and host buffers, from any thread, beside the steps.

A buffer has one row of bytes for each slot: its cell in each plane. For a token's KV in floats, that is
[layers, 2, KV heads, head size].
On CUDA the copies run on a stream of their own, and each call returns when its copy is over.
"""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from radix.tokens import IntArray
from runtime.errors import ConfigError
from runtime.scheduling.step import Buffer

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned on every card


def pinned_bytes(size: int) -> Buffer:
    """Pinned memory of just this size, which is released with its last view.

    torch's own `pin_memory` rounds a size up to a power of two, so 65 GB would take 128, and it never gives them back.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # whole pages, since a page can be registered only once
    array = np.frombuffer(pages, np.uint8)
    address = array.ctypes.data
    error = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
    if error:
        raise ConfigError(f"cannot pin {size / 1e9:.3g} GB of memory (CUDA error {error}); lower --host-cache-tokens")
    weakref.finalize(array, _unpin, address, pages).atexit = False
    return array


def _unpin(address: int, pages: mmap.mmap) -> None:
    """It is given `pages` so that they stay mapped until CUDA has let go of them."""
    torch.cuda.cudart().cudaHostUnregister(address)


class PoolMover:
    def __init__(self, pool: Tensor) -> None:
        # As integers, because the bits of a float32 state may be any 16-bit NaN, and each must come back as it was.
        bits = pool.view(torch.int16 if pool.itemsize == 2 else torch.int32)
        self._tokens = bits.movedim(-2, 0)  # [slots, planes, d]
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def buffer(self, num_tokens: int) -> Buffer:
        token_bytes = self._tokens[0].numel() * self._tokens.element_size()
        if not self._stream:
            return torch.empty((num_tokens, token_bytes), dtype=torch.uint8).numpy()
        with torch.cuda.device(self._stream.device):  # or this thread would set up CUDA on the first card
            return pinned_bytes(num_tokens * token_bytes).reshape(num_tokens, token_bytes)

    def save(self, slots: IntArray, buffer: Buffer, rows: IntArray) -> None:
        with self._beside_steps():
            for indices, host in self._runs(slots, buffer, rows):
                host.copy_(self._tokens[indices], non_blocking=self._stream is not None)

    def load(self, slots: IntArray, buffer: Buffer, rows: IntArray) -> None:
        with self._beside_steps():
            for indices, host in self._runs(slots, buffer, rows):
                self._tokens[indices] = host.to(self._tokens.device, non_blocking=self._stream is not None)

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        with torch.inference_mode():
            if not self._stream:
                yield
                return
            # A step in flight may still use these slots, for a request that has since ended.
            self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
            with torch.cuda.stream(self._stream):
                try:
                    yield
                finally:
                    self._stream.synchronize()

    def _runs(self, slots: IntArray, buffer: Buffer, rows: IntArray) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of rows that is contiguous in the buffer: its slots on the device, and a view of it."""
        host = torch.from_numpy(buffer).view(self._tokens.dtype).view(-1, *self._tokens.shape[1:])
        indices = torch.from_numpy(slots.astype(np.int64)).to(self._tokens.device)
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(rows)]):
            first_row = rows[start]
            yield indices[start:end], host[first_row : first_row + end - start]
