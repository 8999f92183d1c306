"""Quantized matrices as runs of panels (see `geometry`), and the product of some tokens with one strip of them.

A *strip* is the unit of work: one panel, or in a gated matrix the gate's and up's panel for the same columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cpu.activations import UNGATED
from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, inline
from radix_kernels.cpu.integer.geometry import for_any_depth, geometry_of, span_bytes
from radix_kernels.cpu.integer.tile import multiply
from radix_kernels.cpu.memory import CACHE_LINE, Arena
from radix_kernels.cpu.outputs import Biases, store_gated, store_plain
from radix_kernels.cpu.panels import MAX_BLOCK_ROWS, count_panels
from radix_kernels.cpu.target import LANES
from radix_kernels.layouts import GROUP
from radix_kernels.quantized import Quantized

Tokens: TypeAlias = tuple[Ints, int, int, int]  # see `tile.multiply`

_TABLE_BYTES = CACHE_LINE
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedPanels:
    """Room for `count` matrices, each like `parts`: one [width, depth] weight, or a gate and an up weight."""

    block_rows = MAX_BLOCK_ROWS

    def __init__(self, arena: Arena, parts: Sequence[Quantized], count: int = 1) -> None:
        self.width, self.depth = parts[0].shape
        self.storage = for_any_depth(parts[0].layout, self.depth)
        self.strips = math.ceil(self.width / LANES)
        self.biases = Biases(count, len(parts), self.width)
        self.inputs: Tensor | None = None  # [count, depth]
        self._count = count
        self._geometry = geometry = geometry_of(self.storage)
        self._groups = math.ceil(self.depth / GROUP)

        panels = count * len(parts) * self.strips
        plane_bytes = panels * self._groups * geometry.plane_bytes
        factor_bytes = [panels * self._spans(factor.span) * span_bytes(factor) for factor in self.storage.factors]
        sizes = [_TABLE_BYTES, geometry.planes * plane_bytes, *factor_bytes]
        starts = list(accumulate((size + -size % CACHE_LINE for size in sizes), initial=0))
        memory = torch.from_numpy(arena.take(starts[-1]))
        table, codes, *factors = (memory[start : start + size] for start, size in zip(starts, sizes, strict=False))
        table.view(torch.int64)[: len(sizes)] = torch.tensor([plane_bytes, *starts[1:-1]])
        self.address = memory.data_ptr()
        self._codes = codes.view(geometry.planes, panels, -1)
        self._factors = [factor.view(panels, -1) for factor in factors]

    def fill(self, index: int, parts: Sequence[Quantized]) -> None:
        """Copy in matrix number `index`, padded with zeros to whole panels and groups."""
        for part, weight in enumerate(parts):
            assert weight.shape == (self.width, self.depth) and for_any_depth(weight.layout, self.depth) == self.storage
            for first, (codes, factors) in weight.pieces(LANES):
                first_panel = (index * len(parts) + part) * self.strips + first // LANES
                self._fill_factors(first_panel, factors)
                self._fill_codes(first_panel, codes)
        if parts[0].inputs is not None:
            if self.inputs is None:
                self.inputs = torch.arange(self.depth, dtype=torch.int32).repeat(self._count, 1)
            self.inputs[index] = parts[0].inputs

    def new_records(self, rows: int, empty: Callable[..., Tensor]) -> tuple[Tensor, int]:
        """Room for the rounded activations, and its stride. That is odd, so that groups spread over a cache's sets."""
        stride = rows | 1
        return empty(self._groups * stride * self._geometry.record_words), stride

    def _spans(self, span: int) -> int:
        return math.ceil(self._groups * GROUP / span)

    def _fill_factors(self, first_panel: int, factors: Sequence[Tensor]) -> None:
        for values, factor, array in zip(factors, self.storage.factors, self._factors, strict=True):
            assert values.dtype == getattr(torch, factor.dtype)
            bits = _padded(values.view(_WORD_TYPES[values.itemsize]), self._spans(factor.span))
            panels = bits.unflatten(0, (-1, LANES)).mT
            array[first_panel : first_panel + len(panels)].view(bits.dtype).view(panels.shape).copy_(panels)

    def _fill_codes(self, first_panel: int, codes: Tensor) -> None:
        geometry = self._geometry
        word_type = _WORD_TYPES[geometry.dot.depths]
        words = _padded(codes, self._groups * GROUP).view(word_type)
        steps = words.view(-1, LANES, self._groups, geometry.steps).permute(3, 0, 2, 1).contiguous()

        # The first steps stay where they are, and the others move into their spare bits.
        num_vectors = geometry.planes * geometry.plane_vectors
        step_bytes = steps.view(torch.uint8)
        for step, fields in zip(step_bytes[num_vectors:], geometry.fields[num_vectors:], strict=True):
            for field in fields:
                bits = (step >> field.first_bit_in_code) & (2**field.num_bits - 1)
                step_bytes[field.vector] |= bits << field.first_bit

        planes = steps[:num_vectors].unflatten(0, (geometry.planes, -1)).permute(0, 2, 3, 1, 4)
        self._codes[:, first_panel : first_panel + planes.shape[1]].view(word_type).view(planes.shape).copy_(planes)


def _padded(rows: Tensor, columns: int) -> Tensor:
    padding = 0, columns - rows.shape[1], 0, -len(rows) % LANES
    return (functional.pad(rows, padding) if any(padding) else rows).contiguous()


@inline
def multiply_strip(
    out: Floats,
    out_stride: int,
    sums: Floats,
    tokens: Tokens,
    matrices: tuple[Stored, Floats, int, int],
    index: int,
    strip: int,
    activation: int,
    limit: float = 0.0,
    alpha: float = 0.0,
) -> None:
    """Write one strip's columns of the product with matrix number `index`, from the first row of `out` on."""
    panels, biases, depth, width = matrices
    _, _, rows, _ = tokens
    first_panel = index * count_panels(width, activation)
    biases = biases + first_panel * LANES
    # The product is not a function of its own, because Numba would compile it again for each function around it.
    for part in range(1 if activation == UNGATED else 2):
        panel = first_panel + part * ceil_div(width, LANES) + strip
        multiply(sums + part * rows * LANES, tokens, panels, panel, ceil_div(depth, GROUP))
    if activation == UNGATED:
        store_plain(out, out_stride, sums, biases, rows, strip * LANES, width)
    else:
        store_gated(out, sums, biases, rows, strip * LANES, width, activation, limit, alpha)
