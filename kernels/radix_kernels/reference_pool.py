"""How the torch back end writes KV and recurrent states to the pool, and reads them back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from radix_kernels.cells import LARGEST_CODE, LEAST_SCALE, hadamard_order
from radix_kernels.interface import AttentionLayer, Batch, DeltaRule


class DeltaState(NamedTuple):
    """One recurrent layer's state of one sequence, in float32."""

    matrix: Tensor  # [num_value, key_size, value_size]
    recent: Tensor  # [conv_width - 1, conv_channels]


def for_attention(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert queries or KV. Infinities become NaN, because a score of -inf would be ignored without a trace."""
    converted = x.to(dtype)
    return converted.masked_fill(converted.to(x.dtype).isinf(), torch.nan)


def hadamard(x: Tensor) -> Tensor:
    """In float32, and as sums of two numbers, whose bits cannot depend on the batch as a matrix product's may."""
    size = x.shape[-1]
    order = hadamard_order(size)
    distances = [1 << power for power in range(order.bit_length() - 2)]
    x = x.float()
    for distance in *distances, size // 2:
        low, high = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x * order**-0.5


def _quantize(kv: Tensor) -> tuple[Tensor, Tensor]:
    """[..., d] float32 -> int8 codes, and [..., 1] scales"""
    scales = (kv.abs().amax(-1, keepdim=True) / LARGEST_CODE).clamp(min=LEAST_SCALE)
    codes = (kv / scales).nan_to_num().round().to(torch.int8)
    return codes, scales.masked_fill(scales.isinf(), torch.nan)


def _window_cells(layer: AttentionLayer, pool: Tensor, window_slots: Tensor) -> tuple[Tensor, Tensor]:
    """Where a window layer's KV heads lie in the second and third dimension of its pool. [R, T] -> [G, 1], [G, T]"""
    assert layer.first_head is not None
    numbers = layer.first_head + torch.arange(layer.heads.num_kv, device=pool.device)
    heads_per_slot = pool.shape[1]
    return numbers[:, None] % heads_per_slot, window_slots[numbers // heads_per_slot]


def write_kv(k: Tensor, v: Tensor, pool: Tensor, batch: Batch, layer: AttentionLayer) -> None:
    """k and v: [G, T, d]"""
    if layer.scales is None:
        _scatter(for_attention(torch.stack([k, v]), pool.dtype), pool, batch, layer)
    else:
        codes, scales = _quantize(torch.stack([hadamard(k), v.float()]))
        _scatter(codes, pool, batch, layer)
        _scatter(scales, layer.scales[..., None], batch, layer)


def read_kv(
    pool: Tensor, batch: Batch, layer: AttentionLayer, row: int, positions: Tensor, dtype: torch.dtype
) -> Tensor:
    """-> [2, G, positions, d]"""
    kv = _gather(pool, batch, layer, row, positions)
    if layer.scales is None:
        return kv.to(dtype)
    return for_attention(kv * _gather(layer.scales[..., None], batch, layer, row, positions), dtype)


def _scatter(kv: Tensor, pool: Tensor, batch: Batch, layer: AttentionLayer) -> None:
    if layer.first_head is None:
        pool[:, :, batch.slots] = kv
    else:
        assert batch.windows
        units, slots = _window_cells(layer, pool, batch.windows.slots.T)
        pool[:, units, slots] = kv


def _gather(pool: Tensor, batch: Batch, layer: AttentionLayer, row: int, positions: Tensor) -> Tensor:
    if layer.first_head is None:
        return pool[:, :, batch.table[row, positions]]
    assert batch.windows
    ring = batch.windows.table[row]
    units, slots = _window_cells(layer, pool, ring[:, positions % ring.shape[1]])
    return pool[:, units, slots]


def _cells(slots: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """The planes and the slots of some cells of the state that lies in `slots`."""
    cells = torch.arange(first, first + count, device=slots.device)
    return cells // len(slots), slots[cells % len(slots)]


def read_state(pool: Tensor, slots: Tensor | None, rule: DeltaRule) -> DeltaState:
    """Without slots, it is the state before the first token."""
    heads = rule.heads
    matrix_shape = heads.num_value, heads.key_size, heads.value_size
    recent_shape = heads.conv_width - 1, heads.conv_channels
    if slots is None:
        return DeltaState(rule.conv.new_zeros(matrix_shape), rule.conv.new_zeros(recent_shape))
    num_matrix_cells = heads.matrix_cells(pool[0, 0].nbytes)
    matrix = pool[_cells(slots, rule.first_cell, num_matrix_cells)].flatten().view(torch.float32)
    recent = pool[_cells(slots, rule.first_cell + num_matrix_cells, heads.conv_cells(pool.shape[2]))].flatten()
    return DeltaState(
        matrix[: math.prod(matrix_shape)].view(matrix_shape),
        recent[: math.prod(recent_shape)].view(recent_shape).float(),
    )


def write_state(pool: Tensor, slots: Tensor, rule: DeltaRule, state: DeltaState) -> None:
    cell_size = pool.shape[2]
    first = rule.first_cell
    for values in state.matrix.flatten().view(pool.dtype), state.recent.flatten().to(pool.dtype):
        cells = values.new_zeros(math.ceil(len(values) / cell_size), cell_size)
        cells.view(-1)[: len(values)] = values
        pool[_cells(slots, first, len(cells))] = cells
        first += len(cells)
