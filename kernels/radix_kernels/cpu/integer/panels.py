"""Quantized matrices as runs of panels (see `geometry`), and the product of some tokens with one strip of them.

A *strip* is the unit of work: one panel, or in a gated matrix the gate's panel and then up's for the same columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cpu.activations import UNGATED
from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, inline, subroutine
from radix_kernels.cpu.integer.geometry import for_any_depth, geometry_of, span_bytes
from radix_kernels.cpu.integer.tile import multiply
from radix_kernels.cpu.integer.unpacking import CACHE_LINE
from radix_kernels.cpu.memory import Arena
from radix_kernels.cpu.outputs import Biases, store_gated, store_plain
from radix_kernels.cpu.panels import MAX_BLOCK_ROWS
from radix_kernels.cpu.target import LANES
from radix_kernels.layouts import GROUP
from radix_kernels.quantized import Quantized

_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedPanels:
    """Room for `count` matrices, each like `parts`: one [width, depth] weight, or a gate and an up weight."""

    block_rows = MAX_BLOCK_ROWS

    def __init__(self, arena: Arena, parts: Sequence[Quantized], count: int = 1) -> None:
        self.width, self.depth = parts[0].shape
        self.storage = for_any_depth(parts[0].layout, self.depth)
        self._geometry = geometry_of(self.storage)
        self._groups = math.ceil(self.depth / GROUP)
        self.strips = math.ceil(self.width / LANES)

        self._factor_bytes = [self._spans(factor.span) * span_bytes(factor) for factor in self.storage.factors]
        self._codes_start = math.ceil(sum(self._factor_bytes) / CACHE_LINE) * CACHE_LINE
        self.panel_bytes = self._codes_start + self._groups * self._geometry.group_bytes
        shape = count, self.strips, len(parts), self.panel_bytes
        self._panels = torch.from_numpy(arena.take(math.prod(shape))).view(shape)
        self.address = self._panels.data_ptr()
        self.biases = Biases(count, len(parts), self.width)
        self.inputs: Tensor | None = None  # [count, depth]

    def fill(self, index: int, parts: Sequence[Quantized]) -> None:
        """Copy in matrix number `index`, padded with zeros to whole panels and groups."""
        for part, weight in enumerate(parts):
            assert weight.shape == (self.width, self.depth) and for_any_depth(weight.layout, self.depth) == self.storage
            for first, (codes, factors) in weight.pieces(LANES):
                panels = self._panels[index, first // LANES : math.ceil((first + len(codes)) / LANES), part]
                self._fill_factors(panels, factors)
                self._fill_codes(panels[:, self._codes_start :], codes)
        if parts[0].inputs is not None:
            if self.inputs is None:
                self.inputs = torch.arange(self.depth, dtype=torch.int32).repeat(len(self._panels), 1)
            self.inputs[index] = parts[0].inputs

    def new_records(self, rows: int, empty: Callable[..., Tensor]) -> tuple[Tensor, int]:
        """Room for the rounded activations, and its stride. That is odd, so that groups spread over a cache's sets."""
        stride = rows | 1
        return empty(self._groups * stride * self._geometry.record_words), stride

    def _spans(self, span: int) -> int:
        return math.ceil(self._groups * GROUP / span)

    def _fill_factors(self, panels: Tensor, factors: Sequence[Tensor]) -> None:
        places = panels[:, : sum(self._factor_bytes)].split(self._factor_bytes, 1)
        for values, factor, place in zip(factors, self.storage.factors, places, strict=True):
            assert values.dtype == getattr(torch, factor.dtype)
            bits = _padded(values.view(_WORD_TYPES[values.itemsize]), self._spans(factor.span))
            place.view(bits.dtype).unflatten(1, (-1, LANES)).copy_(bits.unflatten(0, (-1, LANES)).mT)

    def _fill_codes(self, panels: Tensor, codes: Tensor) -> None:
        geometry = self._geometry
        words = _padded(codes, self._groups * GROUP).view(_WORD_TYPES[geometry.dot.depths])
        steps = words.view(-1, LANES, self._groups, geometry.steps).permute(3, 0, 2, 1)
        vectors = panels.view(words.dtype).unflatten(1, (self._groups, -1, LANES)).movedim(2, 0)
        if len(vectors) == len(steps):
            vectors.copy_(steps)
            return
        steps = steps.contiguous().view(torch.uint8)
        for step, fields in zip(steps[len(vectors) :], geometry.fields[len(vectors) :], strict=True):
            for field in fields:
                bits = step >> field.first_bit_in_code & 2**field.num_bits - 1
                steps[field.vector] |= bits << field.first_bit
        vectors.copy_(steps[: len(vectors)].view(words.dtype))


def _padded(rows: Tensor, columns: int) -> Tensor:
    padding = 0, columns - rows.shape[1], 0, -len(rows) % LANES
    return (functional.pad(rows, padding) if any(padding) else rows).contiguous()


@subroutine
def _multiply_panel(sums: Floats, records: Ints, first: int, rows: int, stride: int, panel: Stored, depth: int) -> None:
    multiply(sums, records, first, rows, stride, panel, ceil_div(depth, GROUP))


@inline
def multiply_strip(
    out: Floats,
    out_stride: int,
    sums: Floats,
    source: tuple[Ints, int, int, int],
    matrix: tuple[Stored, int, Floats, int, int],
    strip: int,
    activation: int,
    limit: float = 0.0,
    alpha: float = 0.0,
) -> None:
    """Write one strip's columns of out[:rows], for the records' rows from `first` on."""
    records, first, rows, stride = source
    panels, panel_bytes, biases, depth, width = matrix
    parts = 1 if activation == UNGATED else 2
    for part in range(parts):
        panel = panels + (strip * parts + part) * panel_bytes
        _multiply_panel(sums + part * rows * LANES, records, first, rows, stride, panel, depth)
    if activation == UNGATED:
        store_plain(out, out_stride, sums, biases, rows, strip * LANES, width)
    else:
        store_gated(out, sums, biases, rows, strip * LANES, width, activation, limit, alpha)
