"""The last part of a product, for any kind of weights: a strip's sums get their biases and their gate."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from radix_kernels.cpu.activations import CLAMPED, activate, clamped_gate
from radix_kernels.cpu.compiler import Floats, ceil_div, inline
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import load, splat, store_some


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
        if activation == CLAMPED:
            joined = clamped_gate(gate, up, splat(limit), splat(alpha))
        else:
            joined = activate(gate, activation) * up
        store_some(out + row * width + column, joined, width - column)
