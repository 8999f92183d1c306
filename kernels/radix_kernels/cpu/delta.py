"""The gated delta rule, as two tasks: the convolution, and then the recurrence with its norm.

An item is one head, for all the step's runs (see `states`), so the items are equally long in any batch. It copies its
share of a state into scratch memory, takes it through the tokens one by one, and copies it back. Every sum is a single
chain in a fixed order, so no bit depends on where a run ends.

Between the tasks, q, k and v lie head by head: the head whose first column is c starts at `mixed + c * tokens`.
"""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from radix_kernels.cpu.activations import silu
from radix_kernels.cpu.compiler import Floats, Ints, Stored, ceil_div, inline, native, subroutine
from radix_kernels.cpu.memory import address
from radix_kernels.cpu.plan import StateWords
from radix_kernels.cpu.rowwise import float_bits, normalize, scale_row, sum_of_squares
from radix_kernels.cpu.states import (
    END_TOKEN,
    FIRST_TOKEN,
    RUN_FIELDS,
    SOURCE,
    TARGET,
    continues,
    read_state,
    write_state,
)
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.tile import prefetch
from radix_kernels.cpu.vector import fma, load, load_some, rounded_for, splat, store, store_some
from radix_kernels.interface import DeltaHeads, DeltaRule

_BLOCK_TOKENS = 64  # they pass through a strip of the matrix while it is in the first-level cache
_PREFETCH_DISTANCE = 4  # in tokens
_L2_EPS = 1e-6


def scratch_floats(heads: DeltaHeads) -> int:
    window = heads.conv_width * (max(heads.key_size, heads.value_size) + LANES)
    matrix = heads.key_size * (heads.value_size + 2 * LANES)
    return max(window, matrix + 2 * _BLOCK_TOKENS)


@inline
def _convolve_token(
    out: Floats, x: Floats, window: Floats, weights: Floats, width: int, channels: int, size: int, pool: Stored
) -> None:
    """Add `x` to the window as its last row, convolve, and move the window on."""
    stride = ceil_div(size, LANES) * LANES
    for i in range(0, size, LANES):
        store(window + (width - 1) * stride + i, rounded_for(pool, load_some(x + i, size - i)))
        total = load(window + i) * load_some(weights + i, size - i)
        for tap in range(1, width):
            value = load(window + tap * stride + i)
            total = fma(value, load_some(weights + tap * channels + i, size - i), total)
            store(window + (tap - 1) * stride + i, value)
        store_some(out + i, silu(total), size - i)


@inline
def _set_length(x: Floats, size: int, length: float) -> None:
    squares = sum_of_squares(x, size) + _L2_EPS
    factor = length / math.sqrt(squares) if squares < math.inf else math.nan  # 0 would hide an overflow
    scale_row(x, splat(factor), size)


def _convolve(
    head: int,
    window: Floats,
    mixed: Floats,
    projected: Floats,
    tokens: int,
    num_key: int,
    num_value: int,
    key_size: int,
    value_size: int,
    runs: Ints,
    num_runs: int,
    pool: Stored,
    plane_stride: int,
    cell_size: int,
    first_cell: int,
    table: Ints,
    state_slots: int,
    weights: Floats,
    width: int,
) -> None:
    """An item is one head of q, of k or of v."""
    part = pool, plane_stride, cell_size, first_cell, table, state_slots
    channels = 2 * num_key * key_size + num_value * value_size
    columns = channels + num_value * (value_size + 2)
    is_value = head >= 2 * num_key
    size = value_size if is_value else key_size
    column = min(head, 2 * num_key) * key_size + max(head - 2 * num_key, 0) * value_size
    length = 1 / math.sqrt(key_size) if head < num_key else 1.0
    stride = ceil_div(size, LANES) * LANES

    for number in range(num_runs):
        run = runs + number * RUN_FIELDS
        if not continues(runs, number):
            for tap in range(width - 1):
                read_state(window + tap * stride, (1, size, stride), part, run[SOURCE], tap * channels + column)
        for token in range(run[FIRST_TOKEN], run[END_TOKEN]):
            x = projected + token * columns + column
            for i in range(0, size, LANES):
                prefetch(x + _PREFETCH_DISTANCE * columns + i)
            out = mixed + column * tokens + token * size
            _convolve_token(out, x, window, weights + column, width, channels, size, pool)
            if not is_value:
                _set_length(out, size, length)
        for tap in range(width - 1):
            write_state(window + tap * stride, (1, size, stride), part, run[TARGET], tap * channels + column)


@inline
def _softplus(x: float) -> float:
    return x if x > 40 else math.log1p(math.exp(x))


@subroutine
def _advance_strip(
    out: Floats,
    out_stride: int,
    strip: Floats,
    stride: int,
    lanes: int,
    q: Floats,
    k: Floats,
    v: Floats,
    gates: Floats,
    count: int,
    key_size: int,
    value_size: int,
) -> None:
    """Take LANES columns of a head's matrix through `count` tokens. No column depends on another.

    One pass over the rows updates them, applies the token's query, and applies the next token's key.
    """
    recalled = splat(0.0)
    for row in range(key_size):
        recalled = fma(load(strip + row * stride), splat(k[row]), recalled)
    for token in range(count):
        alpha = splat(gates[2 * token])
        beta = splat(gates[2 * token + 1])
        change = beta * (load_some(v + token * value_size, lanes) - alpha * recalled)
        query = q + token * key_size
        key = k + token * key_size
        next_key = k + min(token + 1, count - 1) * key_size
        result = splat(0.0)
        recalled = splat(0.0)
        for row in range(key_size):
            updated = fma(load(strip + row * stride), alpha, splat(key[row]) * change)
            store(strip + row * stride, updated)
            result = fma(updated, splat(query[row]), result)
            recalled = fma(updated, splat(next_key[row]), recalled)
        store_some(out + token * out_stride, result, lanes)


@inline
def _norm_and_gate(x: Floats, z: Floats, gain: Floats, size: int, eps_bits: int) -> None:
    normalize(x, x, gain, size, eps_bits)
    for i in range(0, size, LANES):
        store_some(x + i, load_some(x + i, size - i) * silu(load_some(z + i, size - i)), size - i)


def _recur(
    head: int,
    matrix: Floats,
    mixed: Floats,
    projected: Floats,
    tokens: int,
    num_key: int,
    num_value: int,
    key_size: int,
    value_size: int,
    runs: Ints,
    num_runs: int,
    pool: Floats,
    plane_stride: int,
    cell_size: int,
    first_cell: int,
    table: Ints,
    state_slots: int,
    out: Floats,
    decay_rate: Floats,
    decay_bias: Floats,
    gain: Floats,
    eps_bits: int,
) -> None:
    """An item is one value head."""
    part = pool, plane_stride, cell_size, first_cell, table, state_slots
    key_width = num_key * key_size
    value_width = num_value * value_size
    columns = 2 * (key_width + value_width + num_value)
    queries = mixed + head // (num_value // num_key) * key_size * tokens
    keys = queries + key_width * tokens
    values = mixed + (2 * key_width + head * value_size) * tokens
    z = projected + 2 * key_width + value_width + head * value_size
    b = projected + 2 * (key_width + value_width) + head
    a = b + num_value
    out = out + head * value_size
    stride = (ceil_div(value_size, LANES) | 1) * LANES  # at an even one, a strip would fall into few sets of the cache
    shape = key_size, value_size, stride
    gates = matrix + key_size * stride

    for number in range(num_runs):
        run = runs + number * RUN_FIELDS
        if not continues(runs, number):
            read_state(matrix, shape, part, run[SOURCE], head * key_size * value_size)
        for first in range(run[FIRST_TOKEN], run[END_TOKEN], _BLOCK_TOKENS):
            end = min(first + _BLOCK_TOKENS, run[END_TOKEN])
            for token in range(first, end):
                step = _softplus(np.float64(a[token * columns]) + decay_bias[head])
                gates[2 * (token - first)] = math.exp(-decay_rate[head] * step)
                gates[2 * (token - first) + 1] = 1 / (1 + math.exp(-np.float64(b[token * columns])))
            q = queries + first * key_size
            k = keys + first * key_size
            for i in range(0, value_size, LANES):
                into = out + first * value_width + i
                v = values + first * value_size + i
                lanes = value_size - i
                _advance_strip(
                    into, value_width, matrix + i, stride, lanes, q, k, v, gates, end - first, key_size, value_size
                )
            for token in range(first, end):
                _norm_and_gate(out + token * value_width, z + token * columns, gain, value_size, eps_bits)
        write_state(matrix, shape, part, run[TARGET], head * key_size * value_size)


def tasks(
    out: Tensor, mixed: Tensor, projected: Tensor, rule: DeltaRule, pool: Tensor, storage: str, words: StateWords
) -> tuple[Task, Task]:
    """`mixed` is room for q, k and v, and `storage` the format of the pool."""
    heads = rule.heads
    tokens, columns = projected.shape
    assert columns == heads.conv_channels + heads.num_value * (heads.value_size + 2)
    plane_stride, cell_size, inner_stride = pool.stride()
    assert (cell_size, inner_stride) == (pool.shape[2], 1)
    cell_bytes = cell_size * pool.itemsize
    assert cell_bytes % 4 == 0

    sizes = tokens, heads.num_key, heads.num_value, heads.key_size, heads.value_size
    common = address(mixed), address(projected), *sizes, words.runs, words.num_runs, pool.data_ptr()
    table = words.table, words.state_slots
    windows = plane_stride, cell_size, rule.first_cell + heads.matrix_cells(cell_bytes), *table
    matrices = plane_stride * pool.itemsize // 4, cell_bytes // 4, rule.first_cell, *table
    conv = address(rule.conv), heads.conv_width
    weights = address(rule.decay_rate), address(rule.decay_bias), address(rule.gain), float_bits(rule.eps)
    return (
        (native(_convolve, storage).address, 2 * heads.num_key + heads.num_value, *common, *windows, *conv),
        (native(_recur).address, heads.num_value, *common, *matrices, address(out), *weights),
    )
