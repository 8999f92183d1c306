"""Weights as panels of LANES output columns, and their product with a step's tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cpu.compiler import Floats, Ints, Stored, inline, native
from radix_kernels.cpu.memory import Arena
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.tile import PLANES, multiply
from radix_kernels.cpu.vector import LOG2_E, Vector, exp2, load, maximum, splat, store, store_some

_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16_pairs"}
_BLOCK_FLOATS = 1 << 16  # of the tokens that meet a panel together: half of a small second-level cache
_MAX_BLOCK_ROWS = 32 * TILE_ROWS
_AHEAD = 256  # weights between a prefetch and the load that it is for
SCRATCH_FLOATS = 2 * _MAX_BLOCK_ROWS * LANES


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp2(maximum(splat(-128 / LOG2_E), x) * splat(-LOG2_E)))


def _linear(
    item: int,
    sums: Floats,
    out: Floats,
    x: Floats,
    panels: Stored,
    bias: Floats,
    tokens: int,
    depth: int,
    width: int,
    parts: int,
    block_rows: int,
) -> None:
    """An item is LANES columns of one block of tokens. With two parts, they are the gate's panel and then up's."""
    strips, turns = (width + LANES - 1) // LANES, (depth + PLANES - 1) // PLANES
    first, strip = item // strips * block_rows, item % strips
    rows, column = min(block_rows, tokens - first), strip * LANES
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # The first tile reads the whole panel, so the tiles share out the prefetch of the next one.
    pace, plane_stride = (LANES + tiles - 1) // tiles, strips * parts * turns * LANES
    for part in range(parts):
        panel = panels + (strip * parts + part) * turns * LANES
        for tile in range(tiles):
            row, end = rows * tile // tiles, rows * (tile + 1) // tiles
            ahead = panel + _AHEAD + turns * (LANES * (tiles - 1 + tile) // tiles)
            into, source = sums + (part * rows + row) * LANES, x + (first + row) * depth
            multiply(end - row, (into, LANES, source, depth, depth, panel, plane_stride, LANES, ahead, pace))
    for row in range(rows):
        value = load(sums + row * LANES) + load(bias + column)
        if parts == 2:
            value = _silu(value) * load(sums + (rows + row) * LANES)
        store_some(out + (first + row) * width + column, value, width - column)


def _rows(item: int, lanes: Floats, out: Floats, indices: Ints, panels: Stored, depth: int, width: int) -> None:
    """Unpack one row of the weight. One that does not exist is NaN, which harms no other token."""
    index, strips, turns = indices[item], (width + LANES - 1) // LANES, (depth + PLANES - 1) // PLANES
    for k in range(depth):
        row = panels + ((k % PLANES * strips + index // LANES) * turns + k // PLANES) * LANES
        store(lanes, load(row) if 0 <= index < width else splat(np.nan))
        out[item * depth + k] = lanes[index % LANES]


class Matrix:
    """One [width, depth] weight, or a gate and an up weight with their panels in turns. No bit of them is lost."""

    def __init__(self, arena: Arena, weights: Sequence[Tensor], bias: Tensor | None = None) -> None:
        dtype = weights[0].dtype if weights[0].dtype in _STORAGE else torch.float32
        self.width, self.depth = weights[0].shape
        self._parts, self._strips = len(weights), -(-self.width // LANES)
        halves = 2 if dtype == torch.bfloat16 else 1
        shape = PLANES, self._strips, self._parts, -(-self.depth // PLANES), LANES // halves, halves
        self._panels = torch.from_numpy(arena.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)
        padding = 0, -self.depth % PLANES, 0, -self.width % LANES
        for part, weight in enumerate(weights):
            padded = functional.pad(weight, padding) if any(padding) else weight
            split = padded.detach().reshape(self._strips, halves, LANES // halves, -1, PLANES)
            for half in range(halves):
                self._panels[:, :, part, :, :, half] = split[:, half].permute(3, 0, 2, 1)
        self._bias = torch.zeros(self._strips * LANES, dtype=torch.float32)
        if bias is not None:
            self._bias[: self.width] = bias.detach()
        self._storage = _STORAGE[dtype]
        self._block_rows = min(max(_BLOCK_FLOATS // self.depth // TILE_ROWS, 4) * TILE_ROWS, _MAX_BLOCK_ROWS)

    def rows(self, out: int, indices: int, count: int) -> Task:
        kernel = native(_rows, self._storage).address
        return kernel, count, out, indices, self._panels.data_ptr(), self.depth, self.width

    def product(self, out: int, x: int, tokens: int) -> Task:
        blocks = max(-(-tokens // self._block_rows), 1)
        block_rows = max(-(-tokens // (blocks * TILE_ROWS)), 1) * TILE_ROWS  # even blocks, of whole tiles
        items = -(-tokens // block_rows) * self._strips
        pointers = out, x, self._panels.data_ptr(), self._bias.data_ptr()
        kernel = native(_linear, self._storage).address
        return kernel, items, *pointers, tokens, self.depth, self.width, self._parts, block_rows
