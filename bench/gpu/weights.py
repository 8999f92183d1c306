"""Random weights that are made on the card.

Packing a quantized matrix goes through the host, which for a whole model takes minutes. So only a sample of rows is
packed in that way, and a matrix is put together on the card from random panels of the sample.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from radix_kernels.gpu import packing
from radix_kernels.gpu.backend import TritonBackend
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.gpu.mixture import ExpertMatrices, Experts
from radix_kernels.gpu.packing import PANEL_ROWS, Packed
from radix_kernels.gpu.products import Matrix, Weight
from radix_kernels.interface import Activation, ClampedGate
from radix_kernels.layouts import CODE_BITS, Layout
from radix_kernels.quantized import HostMatrix, Quantized, Rows
from runtime.model.layers import base
from runtime.model.weights import Weights

_SAMPLE_PANELS = 31
_SAMPLE_ROWS = _SAMPLE_PANELS * PANEL_ROWS


class RandomWeight:
    """[out, in] or [experts, out, in] values of about the size 1 / sqrt(in). Without a layout they have 16 bits."""

    def __init__(self, launcher: Launcher, layout: Layout | None, *shape: int) -> None:
        self.weight: Weight
        self.shape = shape
        *experts, count, depth = shape
        if layout is None:
            self.weight = launcher.empty(*shape).normal_(std=depth**-0.5)
            self.num_bytes = self.weight.nbytes
            return
        self._sample, packed = _sample(launcher, layout, depth)
        self._panels = torch.randint(_SAMPLE_PANELS, (*experts, math.ceil(count / PANEL_ROWS)), device=launcher.device)
        self.weight = Packed(packed.words[self._panels], packed.packing, shape)
        self.num_bytes = self.weight.words.nbytes

    def plain(self) -> Tensor:
        """The same values in float32."""
        return self.weight.float() if isinstance(self.weight, Tensor) else self._spread(self._sample.dequantize())

    def rows(self) -> Rows:
        """The codes and factors of a quantized one, on the card."""
        codes, factors = self._sample.read(torch.arange(_SAMPLE_ROWS))
        return Rows(self._spread(codes), tuple(map(self._spread, factors)))

    def _spread(self, sample_rows: Tensor) -> Tensor:
        by_panel = sample_rows.to(self._panels.device).unflatten(0, (_SAMPLE_PANELS, PANEL_ROWS))
        return by_panel[self._panels].flatten(-3, -2)[..., : self.shape[-2], :]


@cache
def _sample(launcher: Launcher, layout: Layout, depth: int) -> tuple[Quantized, Packed]:
    """The weights centre on 0. Otherwise all tokens would drift to one state, and choose the same experts."""
    num_codes = 2 ** CODE_BITS[layout.coding]
    codes = torch.randint(1, num_codes, (_SAMPLE_ROWS, depth), dtype=torch.uint8)
    if layout.coding == "fp8":
        codes &= 0xBF  # below 2, and so no NaN

    def around(mean: float, span: int) -> Tensor:
        return mean * (0.75 + 0.5 * torch.rand(_SAMPLE_ROWS, math.ceil(depth / span)))

    spread = {"fp4": 3, "fp8": 0.6}.get(layout.coding, num_codes / 3.5)
    first, *others = layout.scales
    growth = 2 ** len(others)
    values = [around(depth**-0.5 / spread / growth, first.span), *(around(2, factor.span).round() for factor in others)]
    if layout.offsets:  # as in AWQ: the first scale again, times a whole number
        _, zero_points = layout.offsets
        values += [values[0], around(growth * num_codes / 2, zero_points.span).round()]
    factors = [each.to(getattr(torch, factor.dtype)) for each, factor in zip(values, layout.factors, strict=True)]

    def read(wanted: Tensor) -> Rows:
        return Rows(codes.index_select(0, wanted), tuple(factor.index_select(0, wanted) for factor in factors))

    sample = Quantized(layout, (_SAMPLE_ROWS, depth), read)
    return sample, packing.pack(launcher, sample)


class ShapesOnly:
    """A model's weights with no values in their matrices, for `RandomBackend`. The vectors are those of `source`."""

    def __init__(self, source: Weights, device: torch.device) -> None:
        self.dtype = source.dtype
        self.mixes_types = source.mixes_types
        self.has = source.has
        self.storage = source.storage
        self._source = source
        self._device = device

    def get(self, weight: base.Weight) -> HostMatrix:
        if len(weight.shape) == 1 or isinstance(self.storage(weight), Layout):  # a quantized one is read lazily
            return self._source.get(weight)
        matrix = torch.empty(weight.own_shape, dtype=getattr(torch, self.dtype), device=self._device)
        return matrix.normal_(std=weight.shape[-1] ** -0.5)


class RandomBackend(TritonBackend):
    """It takes only the shape and the layout of each quantized matrix and of the experts, and makes up their values."""

    def pack(self, weight: HostMatrix | list[HostMatrix], bias: Tensor | None = None) -> Any:
        assert bias is None
        if isinstance(weight, list):
            return list(map(self.pack, weight))
        return Matrix(self._like(weight, *weight.shape), None)

    def pack_gated(
        self, gate: HostMatrix, up: HostMatrix, biases: object = None, activation: Activation = "silu"
    ) -> Matrix:
        assert biases is None
        count, depth = gate.shape
        return Matrix(self._like(gate, 2 * count, depth), None, activation)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
        activation: Activation | ClampedGate,
        *,
        biases: object = None,
    ) -> Experts:
        assert biases is None
        gate, _, down = next(iter(experts))
        inner_size, hidden_size = gate.shape
        gate_up = ExpertMatrices(self._like(gate, count, 2 * inner_size, hidden_size), None, activation)
        return Experts(gate_up, ExpertMatrices(self._like(down, count, hidden_size, inner_size), None))

    def _like(self, matrix: HostMatrix, *shape: int) -> Weight:
        return RandomWeight(self.launcher, matrix.layout if isinstance(matrix, Quantized) else None, *shape).weight
