"""Linear layers, gated or plain, and the embedding lookup in the same packed weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.activations import UNGATED
from radix_kernels.cpu.compiler import Floats, Ints, Stored, native
from radix_kernels.cpu.integer.linear import PackedMatrix
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.outputs import gate_task
from radix_kernels.cpu.panels import Panels, multiply_strip, panel_size
from radix_kernels.cpu.target import LANES, PAIRED_ROWS, TILE_ROWS
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.tile import PLANES
from radix_kernels.cpu.vector import load, splat, store
from radix_kernels.quantized import HostMatrix, Quantized


def _linear(
    item: int,
    sums: Floats,
    out: Floats,
    out_stride: int,
    x: Floats,
    panels: Stored,
    plane_stride: int,
    biases: Floats,
    tokens: int,
    depth: int,
    width: int,
    block_rows: int,
    strips: int,
    activation: int,
) -> None:
    """An item is one strip for one block of tokens."""
    strip = item % strips
    first = item // strips * block_rows
    rows = min(block_rows, tokens - first)
    out = out + first * out_stride
    multiply_strip(
        out, out_stride, sums, x, first, rows, panels, plane_stride, biases, depth, width, strip, strips, activation
    )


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


class FloatMatrix:
    """One [width, depth] weight, or a gate and an up weight with the code of their activation."""

    def __init__(self, arena: Arena, parts: Sequence[Tensor], biases: Sequence[Tensor], activation: int) -> None:
        self.width, self.depth = parts[0].shape
        self._activation = activation
        self._panels = Panels(arena, parts)
        self._panels.fill(0, parts)
        self._panels.biases.fill(biases)

    def embed(self, out: Tensor, tokens: Tensor) -> Task:
        panels = self._panels
        kernel = native(_embed, panels.storage).address
        operands = address(out), address(tokens, torch.int32), panels.address, panels.plane_stride
        return kernel, len(tokens), *operands, self.depth, self.width

    def multiply(self, out: Tensor, x: Tensor, _: Callable[..., Tensor], run: Callable[..., None]) -> None:
        tokens, depth = x.shape
        assert depth == self.depth
        panels = self._panels
        # Cut the tokens into even blocks of whole tiles.
        blocks = max(math.ceil(tokens / panels.block_rows), 1)
        block_rows = max(math.ceil(tokens / (blocks * TILE_ROWS)), 1) * TILE_ROWS
        # Threads share strips of one panel more evenly, so panels are paired only where that is faster.
        strips = panels.paired_strips if tokens <= PAIRED_ROWS else panels.part_panels
        items = math.ceil(tokens / block_rows) * strips
        kernel = native(_linear, panels.storage).address
        operands = out.data_ptr(), out.stride(0), address(x), panels.address, panels.plane_stride, panels.biases.address
        run((kernel, items, *operands, tokens, depth, self.width, block_rows, strips, self._activation))


class JoinedMatrix:
    """A weight whose rows are in parts of different types. Each writes its own columns of the product."""

    def __init__(self, arena: Arena, parts: Sequence[HostMatrix], bias: Tensor | None) -> None:
        self._widths = [part.shape[0] for part in parts]
        self.width = sum(self._widths)
        biases = [[]] * len(parts) if bias is None else [[each] for each in bias.split(self._widths)]
        self._parts = [new_matrix(arena, [part], own) for part, own in zip(parts, biases, strict=True)]

    def multiply(self, out: Tensor, x: Tensor, empty: Callable[..., Tensor], run: Callable[..., None]) -> None:
        for part, columns in zip(self._parts, out.split(self._widths, 1), strict=True):
            part.multiply(columns, x, empty, run)


class GateAndUp:
    """A gate and an up weight of different types."""

    def __init__(self, arena: Arena, parts: Sequence[HostMatrix], biases: Sequence[Tensor], activation: int) -> None:
        self.width = parts[0].shape[0]
        self._activation = activation
        self._gate = new_matrix(arena, parts[:1], biases[:1])
        self._up = new_matrix(arena, parts[1:], biases[1:])

    def multiply(self, out: Tensor, x: Tensor, empty: Callable[..., Tensor], run: Callable[..., None]) -> None:
        up = empty(*out.shape)
        self._gate.multiply(out, x, empty, run)
        self._up.multiply(up, x, empty, run)
        run(gate_task(out, up, self._activation))


Matrix: TypeAlias = FloatMatrix | PackedMatrix


def new_matrix(
    arena: Arena, parts: Sequence[HostMatrix], biases: Sequence[Tensor] = (), activation: int = UNGATED
) -> Matrix:
    if isinstance(parts[0], Quantized):
        return PackedMatrix(arena, cast(Sequence[Quantized], parts), biases, activation)
    return FloatMatrix(arena, cast(Sequence[Tensor], parts), biases, activation)
