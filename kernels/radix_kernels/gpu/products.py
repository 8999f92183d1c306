"""Packs a dense matrix, plain or quantized, and launches `matmul` on it."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from triton import cdiv

from radix_kernels.gpu import layers, matmul, packing, tiles, unpacking
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.gpu.packing import Packed, Packing
from radix_kernels.interface import Activation, ClampedGate
from radix_kernels.quantized import HostMatrix, Quantized, stack

Weight: TypeAlias = Tensor | Packed


class Matrix(NamedTuple):
    weight: Weight
    bias: Tensor | None
    activation: Activation | None = None  # with one, the rows of gate and up are interleaved

    @property
    def num_outputs(self) -> int:
        return self.weight.shape[0] // (2 if self.activation else 1)


class GateAndUp(NamedTuple):
    """A gate and an up weight of different types, which take a product each."""

    gate: Matrix
    up: Matrix
    activation: Activation


def activation_constants(activation: Activation | ClampedGate | None) -> dict[str, object]:
    if isinstance(activation, ClampedGate):
        return {"ACTIVATION": "clamped", "LIMIT": float(activation.limit), "ALPHA": float(activation.alpha)}
    return {"ACTIVATION": activation, "LIMIT": None, "ALPHA": None}


def activate(launcher: Launcher, pairs: Tensor, activation: Activation | ClampedGate | None) -> Tensor:
    """`pairs` has each row's results of gate and up in turns."""
    out = launcher.empty(len(pairs), pairs.shape[1:].numel() // 2)
    constants = activation_constants(activation).values()
    launcher.launch_elementwise(layers.activate_multiply, out.shape, pairs, out, *constants)
    return out


def place(launcher: Launcher, weight: HostMatrix) -> Weight:
    return packing.pack(launcher, weight) if isinstance(weight, Quantized) else launcher.place(weight)


def interleave(launcher: Launcher, gate: Tensor, up: Tensor) -> Tensor:
    """Alternate the rows of gate and up, so that each pair of results ends up in one tile."""
    return torch.stack([launcher.place(gate), launcher.place(up)], 1).flatten(0, 1)


def place_gated(launcher: Launcher, gate: HostMatrix, up: HostMatrix) -> Weight:
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return interleave(launcher, gate, up)
    assert isinstance(gate, Quantized) and isinstance(up, Quantized)
    alternating = torch.arange(2 * gate.shape[0]).view(2, -1).T.flatten()
    return packing.pack(launcher, stack([gate, up]).take_rows(alternating))


def operands(weight: Weight) -> tuple[Tensor, Packing | None]:
    """A kernel's `weight` and PACKING."""
    return (weight, None) if isinstance(weight, Tensor) else (weight.words, weight.packing)


def gather_inputs(launcher: Launcher, x: Tensor, inputs: Tensor, owners: Tensor | None = None) -> Tensor:
    """With more owners than rows, each row serves several in turn."""
    out = launcher.empty(len(x if owners is None else owners), x.shape[1])
    launcher.launch_elementwise(matmul.gather_inputs, out.shape, x, inputs, owners, out, len(out) // len(x))
    return out


def multiply(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, tile: tiles.ProductTile) -> None:
    """`out` may be some columns of a wider tensor."""
    columns, depth = matrix.weight.shape
    x = x.contiguous()
    if isinstance(matrix.weight, Packed) and matrix.weight.inputs is not None:
        x = gather_inputs(launcher, x, matrix.weight.inputs)
    split_steps = cdiv(depth, tile.depth * tile.splits)
    num_splits = cdiv(depth, tile.depth * split_steps)
    if num_splits == 1:
        _launch(launcher, x, matrix, out.unsqueeze(0), tile, split_steps)
        return
    parts = launcher.empty(num_splits, len(x), columns, dtype=torch.float32)
    _launch(launcher, x, Matrix(matrix.weight, None), parts, tile, split_steps)
    arguments = parts, matrix.bias, out, out.stride(0), num_splits, matrix.activation
    launcher.launch_elementwise(matmul.sum_splits, parts.shape[1:], *arguments)


def _launch(launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, tile: tiles.ProductTile, steps: int) -> None:
    columns, depth = matrix.weight.shape
    weight, weight_packing = operands(matrix.weight)
    can_prefetch = weight_packing or depth % 32 == 0  # each quarter of a row must start on a multiple of 16 bytes
    launcher.launch_product(
        matmul.matmul,
        (cdiv(len(x), tile.rows) * cdiv(columns, tile.columns), len(out)),
        tile,
        *(x, weight, matrix.bias, out, len(x)),
        N=columns,
        K=depth,
        OUT_STRIDE=out.stride(1),
        PACKING=weight_packing,
        ACTIVATION=matrix.activation,
        SPLIT_STEPS=steps,
        PREFETCH=min(tile.prefetch, depth, steps * tile.depth) if can_prefetch else 0,
    )


def look_up(launcher: Launcher, matrix: Packed, tokens: Tensor) -> Tensor:
    count, depth = matrix.shape
    out = launcher.empty(len(tokens), depth)
    block = 256
    arguments = tokens.contiguous(), matrix.words, matrix.inputs, out, count, matrix.packing
    launcher.launch(unpacking.look_up, (len(tokens), cdiv(depth, block)), *arguments, SIZE=depth, BLOCK=block)
    return out
