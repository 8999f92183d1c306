"""Memory that suits the kernels: aligned, and on huge pages where the system has them."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
LARGE_FLOATS = 1 << 20  # malloc may give so much back to the system, and then has to fault it in anew for each layer


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """A tensor's address, or zero for None. Kernels take bare addresses, so type and layout are checked here."""
    if tensor is None:
        return 0
    assert tensor.dtype == dtype and tensor.is_contiguous()
    return tensor.data_ptr()


def aligned(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes at the start of a page. They take no memory until they are touched."""
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the system may be built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    first = -whole.ctypes.data % _HUGE_PAGE
    return whole[first : first + size]


class Arena:
    """Allocates weights end to end, so that small ones share huge pages and a prefetch past one fetches the next."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = aligned(max(size, _SLAB))
        taken = self._rest[:size]
        padding = -size % CACHE_LINE
        self._rest = self._rest[size + padding :]
        return taken


class Lender:
    """Makes float32 tensors whose memory lasts as long as the lender. Once Python drops one, a later one reuses it."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by size

    def empty(self, *shape: int) -> Tensor:
        floats = math.prod(shape)
        is_large = floats >= LARGE_FLOATS
        size = 1 << (floats - 1).bit_length() if is_large else floats  # large ones in few sizes, so that few lie idle
        idle = self._idle[size]
        if idle:
            memory = idle.pop()
        elif is_large:
            memory = aligned(4 * size).view(np.float32)
        else:
            memory = torch.empty(size, dtype=torch.float32).numpy()  # torch aligns it to a cache line
        lent = memory[:floats].reshape(shape)
        weakref.finalize(lent, idle.append, memory)
        return torch.from_numpy(lent)
