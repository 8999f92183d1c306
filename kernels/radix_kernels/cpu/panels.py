"""How weights are laid out for the matrix product, and the product of some tokens with one strip of them.

A *strip* is LANES output columns. It has one panel (see `tile`), or two in a gated matrix: the gate's and then up's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, inline
from radix_kernels.cpu.memory import Arena
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.tile import PLANES, multiply

_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16_pairs"}
_BLOCK_FLOATS = 1 << 16  # the size of a block of tokens: half of a small second-level cache
_MIN_BLOCK_ROWS = 4 * TILE_ROWS
_MAX_BLOCK_ROWS = 32 * TILE_ROWS
_PREFETCH_DISTANCE = 256  # in weights
SCRATCH_FLOATS = 2 * _MAX_BLOCK_ROWS * LANES


class Panels:
    """Room for `count` matrices, each shaped like `parts`: one [width, depth] weight, or a gate and an up weight.

    Weights keep their type, so no bit of them is lost.
    """

    def __init__(self, arena: Arena, parts: Sequence[Tensor], count: int = 1) -> None:
        dtype = parts[0].dtype if parts[0].dtype in _STORAGE else torch.float32
        self.storage = _STORAGE[dtype]
        self.width, self.depth = parts[0].shape
        self.strips = math.ceil(self.width / LANES)
        # A block is the tokens that go through all the strips together, and so stay in the cache.
        fitting_rows = _BLOCK_FLOATS // self.depth // TILE_ROWS * TILE_ROWS
        self.block_rows = min(max(fitting_rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)

        # In bfloat16, the two halves of a strip are interleaved: see `vector._widen_pairs`.
        self._halves = 2 if dtype == torch.bfloat16 else 1
        rows_per_plane = math.ceil(self.depth / PLANES)
        shape = PLANES, count, self.strips, len(parts), rows_per_plane, LANES // self._halves, self._halves
        memory = arena.take(math.prod(shape) * dtype.itemsize)
        self._weights = torch.from_numpy(memory).view(dtype).view(shape)
        self.address = self._weights.data_ptr()
        self.plane_stride = math.prod(shape[1:])

    def fill(self, index: int, parts: Sequence[Tensor]) -> None:
        """Copy in matrix number `index`, padded with zeros to whole strips and planes."""
        padding = 0, -self.depth % PLANES, 0, -self.width % LANES
        for part, weight in enumerate(parts):
            assert weight.shape == (self.width, self.depth)
            padded = functional.pad(weight, padding) if any(padding) else weight
            split = padded.detach().reshape(self.strips, self._halves, LANES // self._halves, -1, PLANES)
            for half in range(self._halves):
                self._weights[:, index, :, part, :, :, half] = split[:, half].permute(3, 0, 2, 1)


@inline
def panel_size(depth: int) -> int:
    """The number of a panel's weights that lie in one plane."""
    return ceil_div(depth, PLANES) * LANES


@inline
def multiply_panel(
    sums: Floats, x: Floats, x_rows: Ints | int, rows: int, depth: int, panel: Stored, plane_stride: int
) -> None:
    """sums[:rows, :LANES] = rows of x @ panel. `x_rows` lists the rows, or is the first of consecutive ones."""
    tiles = ceil_div(rows, TILE_ROWS)
    rows_per_plane = ceil_div(depth, PLANES)
    # The first tile reads the whole panel. So each tile prefetches a share of the next panel, at a slower pace.
    pace = ceil_div(LANES, tiles)
    for tile in range(tiles):
        first = rows * tile // tiles
        end = rows * (tile + 1) // tiles
        ahead = panel + _PREFETCH_DISTANCE + rows_per_plane * (LANES * (tiles - 1 + tile) // tiles)
        out = sums + first * LANES
        multiply(end - first, (out, LANES, x, depth, x_rows + first, depth, panel, plane_stride, LANES, ahead, pace))
