"""Linear layers, gated or plain, and the embedding lookup in the same packed weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.activations import UNGATED, activate
from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, native
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.panels import Panels, multiply_panel, panel_size
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.tile import PLANES
from radix_kernels.cpu.vector import load, splat, store, store_some


def _linear(
    item: int,
    sums: Floats,
    out: Floats,
    x: Floats,
    panels: Stored,
    plane_stride: int,
    biases: Floats,
    tokens: int,
    depth: int,
    width: int,
    block_rows: int,
    activation: int,
) -> None:
    """An item is one strip for one block of tokens."""
    strips = ceil_div(width, LANES)
    strip = item % strips
    first = item // strips * block_rows
    rows = min(block_rows, tokens - first)
    parts = 1 if activation == UNGATED else 2
    for part in range(parts):
        panel = panels + (strip * parts + part) * panel_size(depth)
        multiply_panel(sums + part * rows * LANES, x, first, rows, depth, panel, plane_stride)
    column = strip * LANES
    for row in range(rows):
        value = load(sums + row * LANES) + load(biases + column)
        if activation != UNGATED:
            up = load(sums + (rows + row) * LANES) + load(biases + strips * LANES + column)
            value = activate(value, activation) * up
        store_some(out + (first + row) * width + column, value, width - column)


def _embed(
    item: int, lanes: Floats, out: Floats, tokens: Ints, panels: Stored, plane_stride: int, depth: int, width: int
) -> None:
    """An item is one token. One outside the vocabulary gets a row of NaN, which harms no other token."""
    token = tokens[item]
    panel = panels + token // LANES * panel_size(depth)
    for k in range(depth):
        row = panel + k % PLANES * plane_stride + k // PLANES * LANES
        store(lanes, load(row) if 0 <= token < width else splat(np.nan))
        out[item * depth + k] = lanes[token % LANES]


class Matrix:
    """One [width, depth] weight, or a gate and an up weight with the code of their activation."""

    def __init__(
        self, arena: Arena, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), activation: int = UNGATED
    ) -> None:
        self.width, self.depth = parts[0].shape
        self._activation = activation
        self._panels = Panels(arena, parts)
        self._panels.fill(0, parts)
        self._biases = torch.zeros(len(parts), self._panels.strips * LANES, dtype=torch.float32)
        for part, bias in enumerate(biases):
            self._biases[part, : self.width] = bias.detach()

    def embed(self, out: Tensor, tokens: Tensor) -> Task:
        panels = self._panels
        kernel = native(_embed, panels.storage).address
        operands = address(out), address(tokens, torch.int32), panels.address, panels.plane_stride
        return kernel, len(tokens), *operands, self.depth, self.width

    def product(self, out: Tensor, x: Tensor) -> Task:
        tokens, depth = x.shape
        assert depth == self.depth
        panels = self._panels
        # Cut the tokens into even blocks of whole tiles.
        blocks = max(math.ceil(tokens / panels.block_rows), 1)
        block_rows = max(math.ceil(tokens / (blocks * TILE_ROWS)), 1) * TILE_ROWS
        items = math.ceil(tokens / block_rows) * panels.strips
        kernel = native(_linear, panels.storage).address
        operands = out.data_ptr(), address(x), panels.address, panels.plane_stride, self._biases.data_ptr()
        return kernel, items, *operands, tokens, depth, self.width, block_rows, self._activation
