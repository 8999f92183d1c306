"""Linear layers and the embedding lookup on quantized weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.compiler import Floats, Ints, Stored, address_of, ceil_div, native
from radix_kernels.cpu.integer.panels import PackedPanels, multiply_strip
from radix_kernels.cpu.integer.rounding import round_row
from radix_kernels.cpu.integer.tile import TILE_ROWS
from radix_kernels.cpu.integer.unpacking import dequantize_group
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.rowwise import token_items, tokens_of
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.layouts import GROUP
from radix_kernels.quantized import Quantized


def _round_tokens(
    item: int,
    spare: Floats,
    records: Ints,
    stride: int,
    x: Floats,
    tokens: int,
    depth: int,
    inputs: Ints,
    panels: Stored,
) -> None:
    for token in tokens_of(item, tokens):
        round_row(records, token, stride, x + token * depth, depth, inputs, spare, panels)


def _packed_linear(
    item: int,
    sums: Floats,
    out: Floats,
    out_stride: int,
    records: Ints,
    stride: int,
    panels: Stored,
    biases: Floats,
    tokens: int,
    depth: int,
    width: int,
    block_rows: int,
    activation: int,
) -> None:
    """An item is one strip for one block of tokens."""
    block, strip = divmod(item, ceil_div(width, LANES))
    first = block * block_rows
    rows = min(block_rows, tokens - first)
    source = records, first, rows, stride
    multiply_strip(
        out + first * out_stride, out_stride, sums, source, (panels, biases, depth, width), 0, strip, activation
    )


def _packed_embed(
    item: int,
    weights: Floats,
    out: Floats,
    tokens: Ints,
    panels: Stored,
    depth: int,
    width: int,
    inputs: Ints,
) -> None:
    """An item is one token. One outside the vocabulary gets a row of NaN, which harms no other token."""
    token = tokens[item]
    is_known = 0 <= token < width
    groups = ceil_div(depth, GROUP)
    for group in range(groups):
        if is_known:
            dequantize_group(weights, panels, token // LANES, groups, group)
        for k in range(group * GROUP, min((group + 1) * GROUP, depth)):
            column = inputs[k] if address_of(inputs) else k
            out[item * depth + column] = weights[k % GROUP * LANES + token % LANES] if is_known else np.nan


class PackedMatrix:
    """One [width, depth] weight, or a gate and an up weight with the code of their activation."""

    def __init__(self, arena: Arena, parts: Sequence[Quantized], biases: Sequence[Tensor], activation: int) -> None:
        self.width, self.depth = parts[0].shape
        self._activation = activation
        self._panels = PackedPanels(arena, parts)
        self._panels.fill(0, parts)
        self._panels.biases.fill(biases)

    def embed(self, out: Tensor, tokens: Tensor) -> Task:
        panels = self._panels
        kernel = native(_packed_embed, panels.storage).address
        operands = address(out), address(tokens, torch.int32), panels.address
        return kernel, len(tokens), *operands, self.depth, self.width, address(panels.inputs, torch.int32)

    def multiply(self, out: Tensor, x: Tensor, empty: Callable[..., Tensor], run: Callable[..., None]) -> None:
        tokens, depth = x.shape
        assert depth == self.depth
        panels = self._panels
        records, stride = panels.new_records(tokens, empty)
        rounded = records.data_ptr(), stride
        rounding = *rounded, address(x), tokens, depth, address(panels.inputs, torch.int32), panels.address

        # Cut the tokens into even blocks of whole tiles.
        blocks = max(math.ceil(tokens / panels.block_rows), 1)
        block_rows = max(math.ceil(tokens / (blocks * TILE_ROWS)), 1) * TILE_ROWS
        items = math.ceil(tokens / block_rows) * panels.strips
        operands = out.data_ptr(), out.stride(0), *rounded, panels.address, panels.biases.address
        sizes = tokens, depth, self.width, block_rows
        run(
            (native(_round_tokens, panels.storage).address, token_items(tokens), *rounding),
            (native(_packed_linear, panels.storage).address, items, *operands, *sizes, self._activation),
        )
