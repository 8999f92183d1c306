"""The product of each block of tokens with its expert's quantized weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.blocks import BLOCK_FIELDS, EXPERT, FIRST_ROW, NUM_ROWS, Blocks
from radix_kernels.cpu.compiler import Floats, Ints, Stored, address_of, ceil_div, native
from radix_kernels.cpu.integer.panels import PackedPanels, multiply_strip
from radix_kernels.cpu.integer.rounding import round_row
from radix_kernels.cpu.memory import address
from radix_kernels.cpu.rowwise import float_from_bits
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task


def _round_block(
    item: int,
    spare: Floats,
    records: Ints,
    stride: int,
    blocks: Ints,
    panels: Stored,
    depth: int,
    x: Floats,
    sources: Ints,
    inputs: Ints,
) -> None:
    """An item is one block, if there are so many. Its row r is rounded from x[sources[r]]."""
    if item >= blocks[0]:
        return
    block = blocks + 1 + item * BLOCK_FIELDS
    own_inputs = inputs + block[EXPERT] * depth if address_of(inputs) else inputs
    for row in range(block[FIRST_ROW], block[FIRST_ROW] + block[NUM_ROWS]):
        round_row(records, row, stride, x + sources[row] * depth, depth, own_inputs, spare, panels)


def _multiply_packed_blocks(
    item: int,
    sums: Floats,
    records: Ints,
    stride: int,
    blocks: Ints,
    panels: Stored,
    depth: int,
    out: Floats,
    biases: Floats,
    width: int,
    items: int,
    activation: int,
    limit_bits: int,
    alpha_bits: int,
) -> None:
    """The number of blocks is unknown when the task is made, so each item takes an even share of all blocks' strips."""
    limit = float_from_bits(limit_bits)
    alpha = float_from_bits(alpha_bits)
    strips = ceil_div(width, LANES)
    matrices = panels, biases, depth, width
    units = blocks[0] * strips
    for unit in range(units * item // items, units * (item + 1) // items):
        block = blocks + 1 + unit // strips * BLOCK_FIELDS
        first = np.int64(block[FIRST_ROW])
        rows = np.int64(block[NUM_ROWS])
        tokens = records, first, rows, stride
        into = out + first * width
        multiply_strip(into, width, sums, tokens, matrices, block[EXPERT], unit % strips, activation, limit, alpha)


def packed_product(
    out: Tensor,
    x: Tensor,
    sources: Tensor,
    blocks: Blocks,
    panels: PackedPanels,
    activation: Sequence[int],
    records: Tensor,
    stride: int,
) -> list[Task]:
    common = records.data_ptr(), stride, blocks.table, panels.address, panels.depth
    rounding = address(x), sources.data_ptr(), address(panels.inputs, torch.int32)
    items = blocks.most * panels.strips
    product = out.data_ptr(), panels.biases.address, panels.width, items, *activation
    return [
        (native(_round_block, panels.storage).address, blocks.most, *common, *rounding),
        (native(_multiply_packed_blocks, panels.storage).address, items, *common, *product),
    ]
