"""The last part of a product, for any kind of weights: a strip's sums get their biases and their gate."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from radix_kernels.cpu.activations import CLAMPED, activate, clamped_gate
from radix_kernels.cpu.compiler import Floats, ceil_div, inline, native
from radix_kernels.cpu.memory import address
from radix_kernels.cpu.rowwise import float_from_bits, token_items, tokens_of
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.vector import Vector, load, load_some, splat, store_some


class Biases:
    """[count, parts, width] for `count` matrices, with each row padded to whole vectors. They are zero until filled."""

    def __init__(self, count: int, parts: int, width: int) -> None:
        self._values = torch.zeros(count, parts, math.ceil(width / LANES) * LANES, dtype=torch.float32)
        self.address = self._values.data_ptr()

    def fill(self, parts: Sequence[Tensor]) -> None:
        """Each part has the biases of all the matrices: [count, width], or [width] if there is one."""
        for part, bias in enumerate(parts):
            self._values[:, part, : bias.shape[-1]] = bias.detach()


@inline
def store_plain(out: Floats, out_stride: int, sums: Floats, biases: Floats, rows: int, column: int, width: int) -> None:
    bias = load(biases + column)
    for row in range(rows):
        store_some(out + row * out_stride + column, load(sums + row * LANES) + bias, width - column)


@inline
def _gated(gate: Vector, up: Vector, activation: int, limit: float, alpha: float) -> Vector:
    if activation == CLAMPED:
        return clamped_gate(gate, up, splat(limit), splat(alpha))
    return activate(gate, activation) * up


@inline
def store_gated(
    out: Floats,
    sums: Floats,
    biases: Floats,
    rows: int,
    column: int,
    width: int,
    activation: int,
    limit: float,
    alpha: float,
) -> None:
    """Up's sums follow the gate's. `limit` and `alpha` are those of a clamped gate."""
    gate_bias = load(biases + column)
    up_bias = load(biases + ceil_div(width, LANES) * LANES + column)
    for row in range(rows):
        gate = load(sums + row * LANES) + gate_bias
        up = load(sums + (rows + row) * LANES) + up_bias
        store_some(out + row * width + column, _gated(gate, up, activation, limit, alpha), width - column)


def _gate_rows(
    item: int, _: Floats, gate: Floats, up: Floats, rows: int, width: int, activation: int, limit: int, alpha: int
) -> None:
    for row in tokens_of(item, rows):
        end = (row + 1) * width
        for i in range(row * width, end, LANES):
            pair = load_some(gate + i, end - i), load_some(up + i, end - i)
            store_some(gate + i, _gated(*pair, activation, float_from_bits(limit), float_from_bits(alpha)), end - i)


def gate_task(gate: Tensor, up: Tensor, activation: int, limit_bits: int = 0, alpha_bits: int = 0) -> Task:
    """For a gate and an up that are not alike, and so have a product each. The result replaces the gate's."""
    operands = address(gate), address(up), *gate.shape
    return native(_gate_rows).address, token_items(len(gate)), *operands, activation, limit_bits, alpha_bits
