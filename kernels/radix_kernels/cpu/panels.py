"""How weights are laid out for the matrix product, and the product of some tokens with one strip of them.

A matrix is a run of panels (see `tile`), each for LANES columns. In a gated matrix, up's panels follow the gate's.
A *strip* is the unit of work. If a matrix is cut into n strips, strip i has panel i, and panel i + n if there is one.
So a gated strip has the gate's and up's panel for the same columns, and a plain matrix may be cut either way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cpu.activations import UNGATED
from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, inline, subroutine
from radix_kernels.cpu.memory import Arena
from radix_kernels.cpu.outputs import Biases, store_gated, store_plain
from radix_kernels.cpu.target import LANES, PAIRED_ROWS, TILE_ROWS
from radix_kernels.cpu.tile import PLANES, multiply, multiply_pair

_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16_pairs"}
_BLOCK_FLOATS = 1 << 16  # the size of a block of tokens: half of a small second-level cache
_MIN_BLOCK_ROWS = 4 * TILE_ROWS
MAX_BLOCK_ROWS = 32 * TILE_ROWS
_PREFETCH_DISTANCE = 256  # in weights
SCRATCH_FLOATS = 2 * MAX_BLOCK_ROWS * LANES


class Panels:
    """Room for `count` matrices, each shaped like `parts`: one [width, depth] weight, or a gate and an up weight.

    Weights keep their type, so no bit of them is lost.
    """

    def __init__(self, arena: Arena, parts: Sequence[Tensor], count: int = 1) -> None:
        dtype = parts[0].dtype if parts[0].dtype in _STORAGE else torch.float32
        self.storage = _STORAGE[dtype]
        self.width, self.depth = parts[0].shape
        self.part_panels = math.ceil(self.width / LANES)
        self.paired_strips = math.ceil(len(parts) * self.part_panels / 2)
        # A block is the tokens that go through all the strips together, and so stay in the cache.
        fitting_rows = _BLOCK_FLOATS // self.depth // TILE_ROWS * TILE_ROWS
        self.block_rows = min(max(fitting_rows, _MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)

        # In bfloat16, the two halves of a panel's row are interleaved: see `vector._widen_pairs`.
        self._halves = 2 if dtype == torch.bfloat16 else 1
        rows_per_plane = math.ceil(self.depth / PLANES)
        shape = PLANES, count, len(parts), self.part_panels, rows_per_plane, LANES // self._halves, self._halves
        memory = arena.take(math.prod(shape) * dtype.itemsize)
        self._weights = torch.from_numpy(memory).view(dtype).view(shape)
        self.address = self._weights.data_ptr()
        self.plane_stride = math.prod(shape[1:])
        self.biases = Biases(count, len(parts), self.width)

    def fill(self, index: int, parts: Sequence[Tensor]) -> None:
        """Copy in matrix number `index`, padded with zeros to whole panels and planes."""
        padding = 0, -self.depth % PLANES, 0, -self.width % LANES
        for part, weight in enumerate(parts):
            assert weight.shape == (self.width, self.depth)
            padded = functional.pad(weight, padding) if any(padding) else weight
            split = padded.detach().reshape(self.part_panels, self._halves, LANES // self._halves, -1, PLANES)
            for half in range(self._halves):
                self._weights[:, index, part, :, :, :, half] = split[:, half].permute(3, 0, 2, 1)


@inline
def panel_size(depth: int) -> int:
    """The number of a panel's weights that lie in one plane."""
    return ceil_div(depth, PLANES) * LANES


@subroutine
def _multiply_panel(
    sums: Floats, x: Floats, x_rows: Ints | int, rows: int, depth: int, panel: Stored, plane_stride: int
) -> None:
    """sums[:rows, :LANES] = rows of x @ panel"""
    tiles = ceil_div(rows, TILE_ROWS)
    least_height, taller_tiles = divmod(rows, tiles)
    # The first tile reads the whole panel. So each tile prefetches a share of the next panel, at a slower pace.
    pace = ceil_div(LANES, tiles)
    share = panel_size(depth) // tiles
    ahead = panel + _PREFETCH_DISTANCE + (tiles - 1) * share
    first = 0
    for tile in range(tiles):
        height = least_height + 1 if tile < taller_tiles else least_height
        out = sums + first * LANES
        multiply(height, (out, LANES, x, depth, x_rows + first, depth, panel, plane_stride, LANES, ahead, pace))
        first += height
        ahead = ahead + share


@inline
def count_panels(width: int, activation: int) -> int:
    parts = 1 if activation == UNGATED else 2
    return parts * ceil_div(width, LANES)


@inline
def multiply_strip(
    out: Floats,
    out_stride: int,
    sums: Floats,
    x: Floats,
    x_rows: Ints | int,
    rows: int,
    matrix: Stored,
    plane_stride: int,
    biases: Floats,
    depth: int,
    width: int,
    strip: int,
    strips: int,
    activation: int,
    limit: float = 0.0,
    alpha: float = 0.0,
) -> None:
    """Write one strip's columns of out[:rows]. `x_rows` lists the rows of x, or is the first of consecutive ones.

    `limit` and `alpha` are those of a clamped gate.
    """
    panels = 2 if strip + strips < count_panels(width, activation) else 1
    panel = matrix + strip * panel_size(depth)
    distance = strips * panel_size(depth)
    if panels == 2 and rows <= PAIRED_ROWS:
        ahead = panel + _PREFETCH_DISTANCE
        multiply_pair(rows, (sums, LANES, x, depth, x_rows, depth, panel, plane_stride, LANES, ahead, LANES), distance)
    else:
        for index in range(panels):
            _multiply_panel(sums + index * rows * LANES, x, x_rows, rows, depth, panel + index * distance, plane_stride)

    column = strip * LANES
    if activation != UNGATED:
        store_gated(out, sums, biases, rows, column, width, activation, limit, alpha)
        return
    for index in range(panels):
        store_plain(out, out_stride, sums + index * rows * LANES, biases, rows, column + index * strips * LANES, width)
