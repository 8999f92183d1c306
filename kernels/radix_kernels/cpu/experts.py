"""The experts of a mixture-of-experts layer: tokens are grouped by expert, and only chosen experts are read.

A *pair* is a token with one of its chosen experts. Four tasks run in turn:

1. Sort the pairs by expert, and cut each expert's run of pairs into blocks.
2. Multiply each block's tokens with its expert's gate and up weights.
3. Multiply the results with its down weight.
4. Add up each token's results, in the order of its choices.

Python never sees the routing, so a recorded step can replay these tasks for any tokens. A pair's result does not
depend on the block that it falls into (see `tile`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.activations import UNGATED, activate
from radix_kernels.cpu.compiler import Floats, Ints, Stored, as_ints, ceil_div, native
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.panels import Panels, multiply_panel, panel_size
from radix_kernels.cpu.rowwise import token_items, tokens_of
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.vector import fma, load, load_some, splat, store_some

# The table of blocks is their number, followed by these fields for each. A block's rows are sorted pairs.
_BLOCK_FIELDS = 3
_EXPERT, _FIRST_ROW, _NUM_ROWS = range(_BLOCK_FIELDS)


def _sort_pairs(
    _: int,
    scratch: Floats,
    blocks: Ints,
    row_of_pair: Ints,
    token_of_row: Ints,
    chosen: Ints,
    pairs: int,
    top_k: int,
    count: int,
    block_rows: int,
) -> None:
    """A counting sort, as one item."""
    sizes = as_ints(scratch)
    next_rows = sizes + count
    for expert in range(count):
        sizes[expert] = 0
    for pair in range(pairs):
        sizes[chosen[pair]] += 1

    num_blocks = 0
    row = 0
    for expert in range(count):
        next_rows[expert] = row
        cuts = ceil_div(sizes[expert], block_rows)
        for cut in range(cuts):
            block = blocks + 1 + num_blocks * _BLOCK_FIELDS
            block[_EXPERT] = expert
            block[_FIRST_ROW] = row
            block[_NUM_ROWS] = (sizes[expert] + cut) // cuts  # even shares, which add up to the size
            row += block[_NUM_ROWS]
            num_blocks += 1
    blocks[0] = num_blocks

    for pair in range(pairs):
        row = next_rows[chosen[pair]]
        next_rows[chosen[pair]] += 1
        row_of_pair[pair] = row
        token_of_row[row] = pair // top_k


def _multiply_blocks(
    item: int,
    sums: Floats,
    out: Floats,
    x: Floats,
    token_of_row: Ints,
    blocks: Ints,
    panels: Stored,
    plane_stride: int,
    depth: int,
    width: int,
    items: int,
    activation: int,
) -> None:
    """Multiply each block with its expert's weights, and write the results by sorted row.

    The gated product reads x by token, and the down product by sorted row.
    The number of blocks is unknown when the task is made, so each item takes an even share of all blocks' strips.
    """
    strips = ceil_div(width, LANES)
    units = blocks[0] * strips
    for unit in range(units * item // items, units * (item + 1) // items):
        block = blocks + 1 + unit // strips * _BLOCK_FIELDS
        first = np.int64(block[_FIRST_ROW])
        rows = np.int64(block[_NUM_ROWS])
        strip = block[_EXPERT] * strips + unit % strips
        if activation == UNGATED:
            multiply_panel(sums, x, first, rows, depth, panels + strip * panel_size(depth), plane_stride)
        else:
            for part in range(2):
                panel = panels + (2 * strip + part) * panel_size(depth)
                multiply_panel(sums + part * rows * LANES, x, token_of_row + first, rows, depth, panel, plane_stride)
        column = unit % strips * LANES
        for row in range(rows):
            value = load(sums + row * LANES)
            if activation != UNGATED:
                value = activate(value, activation) * load(sums + (rows + row) * LANES)
            store_some(out + (first + row) * width + column, value, width - column)


def _combine(
    item: int,
    _: Floats,
    out: Floats,
    results: Floats,
    row_of_pair: Ints,
    weights: Floats,
    tokens: int,
    top_k: int,
    size: int,
) -> None:
    for token in tokens_of(item, tokens):
        for i in range(0, size, LANES):
            total = splat(0.0)
            for pair in range(token * top_k, (token + 1) * top_k):
                result = load_some(results + row_of_pair[pair] * size + i, size - i)
                total = fma(result, splat(weights[pair]), total)
            store_some(out + token * size + i, total, size - i)


class Experts:
    """The packed weights of one layer's experts."""

    def __init__(
        self, arena: Arena, count: int, experts: Iterable[tuple[Tensor, Tensor, Tensor]], activation: int
    ) -> None:
        self._count = count
        self._activation = activation
        self.scratch_floats = 2 * count
        for index, (gate, up, down) in zip(range(count), experts, strict=True):
            if index == 0:
                self._gate_up = Panels(arena, [gate, up], count)
                self._down = Panels(arena, [down], count)
            self._gate_up.fill(index, [gate, up])
            self._down.fill(index, [down])

    def run(
        self, x: Tensor, chosen: Tensor, weights: Tensor, empty: Callable[..., Tensor], run: Callable[..., None]
    ) -> Tensor:
        """The layer's output. The back end lends `empty(*shape)` for float32 memory, and `run(*tasks)`."""
        tokens, top_k = chosen.shape
        size = self._down.width
        assert x.shape == (tokens, size) and weights.shape == chosen.shape
        pairs = tokens * top_k
        block_rows = self._gate_up.block_rows
        most_blocks = min(pairs, self._count + pairs // block_rows)

        blocks = empty(1 + most_blocks * _BLOCK_FIELDS)  # these three hold int32
        row_of_pair = empty(pairs)
        token_of_row = empty(pairs)
        hidden = empty(pairs, self._gate_up.width)
        results = empty(pairs, size)
        out = empty(tokens, size)

        def product(into: Tensor, source: Tensor, panels: Panels, activation: int) -> Task:
            kernel = native(_multiply_blocks, panels.storage).address
            items = most_blocks * panels.strips
            operands = into.data_ptr(), address(source), token_of_row.data_ptr(), blocks.data_ptr(), panels.address
            return kernel, items, *operands, panels.plane_stride, panels.depth, panels.width, items, activation

        sorting = blocks.data_ptr(), row_of_pair.data_ptr(), token_of_row.data_ptr(), address(chosen, torch.int32)
        combining = out.data_ptr(), results.data_ptr(), row_of_pair.data_ptr(), address(weights)
        run(
            (native(_sort_pairs).address, 1, *sorting, pairs, top_k, self._count, block_rows),
            product(hidden, x, self._gate_up, self._activation),
            product(results, hidden, self._down, UNGATED),
            (native(_combine).address, token_items(tokens), *combining, tokens, top_k, size),
        )
        return out
