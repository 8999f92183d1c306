"""The experts of a mixture-of-experts layer: tokens are grouped by expert, and only chosen experts are read.

A *pair* is a token with one of its chosen experts. Four things happen in turn:

1. Sort the pairs by expert, and cut each expert's run of pairs into blocks.
2. Multiply each block's tokens with its expert's gate and up weights.
3. Multiply the results with its down weight.
4. Add up each token's results, in the order of its choices.

Python never sees the routing, so a recorded step can replay these tasks for any tokens. A pair's result does not
depend on the block that it falls into (see `tile`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.activations import CLAMPED, CODES, UNGATED
from radix_kernels.cpu.blocks import BLOCK_FIELDS, EXPERT, FIRST_ROW, NUM_ROWS, Blocks, sort_pairs
from radix_kernels.cpu.compiler import Floats, Ints, Stored, native
from radix_kernels.cpu.integer.experts import packed_product
from radix_kernels.cpu.integer.panels import PackedPanels
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.outputs import gate_task
from radix_kernels.cpu.panels import Panels, count_panels, multiply_strip, panel_size
from radix_kernels.cpu.rowwise import float_bits, float_from_bits, token_items, tokens_of
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.vector import fma, load_some, splat, store_some
from radix_kernels.interface import Activation, ClampedGate
from radix_kernels.quantized import Quantized, is_alike

AnyPanels: TypeAlias = Panels | PackedPanels


def _multiply_blocks(
    item: int,
    sums: Floats,
    out: Floats,
    x: Floats,
    sources: Ints,
    blocks: Ints,
    panels: Stored,
    plane_stride: int,
    biases: Floats,
    depth: int,
    width: int,
    strips: int,
    items: int,
    activation: int,
    limit_bits: int,
    alpha_bits: int,
) -> None:
    """Multiply each block with its expert's weights: out[row] comes from x[sources[row]].

    The number of blocks is unknown when the task is made, so each item takes an even share of all blocks' strips.
    """
    limit = float_from_bits(limit_bits)
    alpha = float_from_bits(alpha_bits)
    units = blocks[0] * strips
    for unit in range(units * item // items, units * (item + 1) // items):
        block = blocks + 1 + unit // strips * BLOCK_FIELDS
        strip = unit % strips
        rows = np.int64(block[NUM_ROWS])
        into = out + block[FIRST_ROW] * width
        x_rows = sources + block[FIRST_ROW]
        first_panel = block[EXPERT] * count_panels(width, activation)
        own = panels + first_panel * panel_size(depth)
        bias = biases + first_panel * LANES
        multiply_strip(
            into,
            width,
            sums,
            x,
            x_rows,
            rows,
            own,
            plane_stride,
            bias,
            depth,
            width,
            strip,
            strips,
            activation,
            limit,
            alpha,
        )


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


def _float_product(
    out: Tensor, x: Tensor, sources: Tensor, blocks: Blocks, panels: Panels, activation: Sequence[int]
) -> Task:
    kernel = native(_multiply_blocks, panels.storage).address
    items = blocks.most * panels.paired_strips
    operands = out.data_ptr(), address(x), sources.data_ptr(), blocks.table
    matrices = panels.address, panels.plane_stride, panels.biases.address, panels.depth, panels.width
    return kernel, items, *operands, *matrices, panels.paired_strips, items, *activation


def _new_panels(arena: Arena, parts: Sequence[Any], count: int) -> AnyPanels:
    kind = PackedPanels if isinstance(parts[0], Quantized) else Panels
    return kind(arena, parts, count)


class Experts:
    """The packed weights of one layer's experts."""

    def __init__(
        self,
        arena: Arena,
        count: int,
        experts: Iterable[tuple[Any, Any, Any]],  # tensors, or quantized
        activation: Activation | ClampedGate,
        biases: tuple[Tensor, Tensor, Tensor] | None,
    ) -> None:
        self._count = count
        if isinstance(activation, ClampedGate):
            self._activation = CLAMPED, float_bits(activation.limit), float_bits(activation.alpha)
        else:
            self._activation = CODES[activation], 0, 0
        self.scratch_floats = 2 * count
        for index, (gate, up, down) in zip(range(count), experts, strict=True):
            if index == 0:
                # Which of gate, up and down share panels, and so a product.
                cuts = [slice(0, 2), slice(2, 3)] if is_alike(gate, up) else [slice(i, i + 1) for i in range(3)]
                self._panels = [_new_panels(arena, [gate, up, down][cut], count) for cut in cuts]
            for panels, cut in zip(self._panels, cuts, strict=True):
                panels.fill(index, [gate, up, down][cut])
        if biases:
            for panels, cut in zip(self._panels, cuts, strict=True):
                panels.biases.fill([*biases][cut])

    def run(
        self, x: Tensor, chosen: Tensor, weights: Tensor, empty: Callable[..., Tensor], run: Callable[..., None]
    ) -> Tensor:
        """The layer's output. The back end lends `empty(*shape)` for float32 memory, and `run(*tasks)`."""
        first, *unlike_up, down = self._panels
        tokens, top_k = chosen.shape
        assert x.shape == (tokens, down.width) and weights.shape == chosen.shape
        pairs = tokens * top_k
        most_blocks = min(pairs, self._count + pairs // first.block_rows)

        table = empty(1 + most_blocks * BLOCK_FIELDS)  # these four hold int32
        row_of_pair = empty(pairs)
        token_of_row = empty(pairs)
        rows_in_order = empty(pairs)
        tables = [each.data_ptr() for each in (table, row_of_pair, token_of_row, rows_in_order)]
        sizes = pairs, top_k, self._count, first.block_rows
        run((native(sort_pairs).address, 1, *tables, address(chosen, torch.int32), *sizes))

        def product(source: Tensor, source_rows: Tensor, panels: AnyPanels, *activation: int) -> Tensor:
            into = empty(pairs, panels.width)
            operands = into, source, source_rows, Blocks(table.data_ptr(), most_blocks)
            if isinstance(panels, Panels):
                run(_float_product(*operands, panels, activation))
            else:
                records, stride = panels.new_records(pairs, empty)
                run(*packed_product(*operands, panels, activation, records, stride))
            return into

        if unlike_up:
            hidden = product(x, token_of_row, first, UNGATED)
            up = product(x, token_of_row, unlike_up[0], UNGATED)
            run(gate_task(hidden, up, *self._activation))
        else:
            hidden = product(x, token_of_row, first, *self._activation)
        results = product(hidden, rows_in_order, down, UNGATED)

        out = empty(tokens, down.width)
        combining = out.data_ptr(), results.data_ptr(), row_of_pair.data_ptr(), address(weights)
        run((native(_combine).address, token_items(tokens), *combining, tokens, top_k, down.width))
        return out
