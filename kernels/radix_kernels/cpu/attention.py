"""Attention through the slot table: one kernel for prefill, decode and shared prefixes.

Keys are cut into blocks of BLOCK at absolute positions. For a query, each block gives a *partial*: the largest score,
the sum of the weights under it, and the weighted sum of the values. The result is these partials folded from left to
right. Neither a partial nor the order of the folds depends on which other queries came along, or on which thread
computed what, so the planner is free to cut the work in any way.

A partial is [the weighted values, padded to whole vectors | LANES sums of weights | LANES times the largest score].
"""

from __future__ import annotations

import numpy as np

from radix_kernels.cpu.compiler import Floats, Ints, Stored, inline, subroutine
from radix_kernels.cpu.rowwise import TOKENS_PER_ITEM
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.tile import multiply, prefetch, transpose
from radix_kernels.cpu.vector import (
    exp2,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
)

BLOCK = 128

# A sweep takes a run of queries over a run of blocks, all through one row of the slot table.
SWEEP_FIELDS = 5
_TABLE_ROW, _FIRST_QUERY, _NUM_QUERIES, _FIRST_BLOCK, _END_BLOCK = range(SWEEP_FIELDS)

# A query's first `lead` blocks are in one sweep, which folds them into its first partial as it goes.
# Each later block has a partial of its own, so any thread may take it.
QUERY_FIELDS = 4
_TOKEN, _POSITION, _FIRST_PARTIAL, _LEAD = range(QUERY_FIELDS)

_KEYS_AHEAD = 16


def partial_floats(size: int) -> int:
    return -(-size // LANES) * LANES + 2 * LANES


def scratch_floats(size: int, rows: int) -> int:
    return (2 * BLOCK + LANES + TILE_ROWS + rows) * partial_floats(size) + TILE_ROWS * BLOCK


@inline
def _padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@subroutine
def _gather(
    out: Floats, key_stride: int, lane_stride: int, pool: Stored, slots: Ints, count: int, known: int, size: int
) -> None:
    """Widen `count` rows of the pool. The first `known` slots are valid, and may be prefetched."""
    for key in range(count):
        row, ahead = pool + slots[key] * size, pool + slots[min(key + _KEYS_AHEAD, known - 1)] * size
        for i in range(0, size, LANES):
            prefetch(ahead + i)
            store(out + key * key_stride + i * lane_stride, load_some(row + i, size - i))


@inline
def _weigh(scores: Floats, visible: int, count: int, statistics: Floats) -> None:
    """Turn `count` scores into weights, which are exactly zero from `visible` on."""
    hidden = splat(-np.inf)
    for i in range(visible // LANES * LANES, count, LANES):
        store(scores + i, keep_first(visible - i, load(scores + i), hidden))
    largest = hidden
    for i in range(0, count, LANES):
        largest = maximum(largest, load(scores + i))
    largest, total = splat(lane_max(largest)), splat(0.0)
    for i in range(0, count, LANES):
        weights = exp2(load(scores + i) - largest)
        store(scores + i, weights)
        total = total + weights
    store(statistics, total)
    store(statistics + LANES, largest)


@inline
def _fold(total: Floats, partial: Floats, padded: int) -> None:
    old, new = load(total + padded + LANES), load(partial + padded + LANES)
    largest = maximum(old, new)
    old, new = exp2(old - largest), exp2(new - largest)
    for i in range(0, padded + LANES, LANES):
        store(total + i, fma(load(partial + i), new, load(total + i) * old))
    store(total + padded + LANES, largest)


def sweep(
    item: int,
    scratch: Floats,
    partials: Floats,
    all_queries: Ints,
    num_query: int,
    size: int,
    q: Floats,
    keys: Stored,
    values: Stored,
    head_stride: int,
    table: Ints,
    table_stride: int,
    sweeps: Ints,
    num_sweeps: int,
    num_kv: int,
) -> None:
    """An item is one sweep for one KV head. Its rows are the sweep's queries times the heads that share this one."""
    job, kv_head = sweeps + item % num_sweeps * SWEEP_FIELDS, item // num_sweeps
    queries, group = all_queries + job[_FIRST_QUERY] * QUERY_FIELDS, num_query // num_kv
    padded, rows = _padded(size), job[_NUM_QUERIES] * group
    stride = padded + 2 * LANES
    key_panels, value_panels, key_rows = scratch, scratch + BLOCK * padded, scratch + 2 * BLOCK * padded
    scores = key_rows + LANES * padded
    fresh = scores + TILE_ROWS * BLOCK
    q_rows = fresh + TILE_ROWS * stride
    end = 0
    for index in range(job[_NUM_QUERIES]):
        query = queries + index * QUERY_FIELDS
        end = max(end, query[_POSITION] + 1)
        source = q + (query[_TOKEN] * num_query + kv_head * group) * size
        for i in range(0, group * size, LANES):
            store(q_rows + index * group * size + i, load_some(source + i, group * size - i))
    end = min(end, job[_END_BLOCK] * BLOCK)
    keys, values = keys + kv_head * head_stride, values + kv_head * head_stride
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS

    for start in range(job[_FIRST_BLOCK] * BLOCK, end, BLOCK):
        slots, known = table + job[_TABLE_ROW] * table_stride + start, end - start
        for key in range(0, min(known, BLOCK), LANES):
            _gather(key_rows, padded, 1, keys, slots + key, min(known - key, LANES), known - key, size)
            for i in range(0, size, 4):
                transpose(key_panels + key * padded + i * LANES, key_rows + i, padded)
        _gather(value_panels, LANES, BLOCK, values, slots, min(known, BLOCK), known, size)

        for tile in range(tiles):
            first = rows * tile // tiles
            height = rows * (tile + 1) // tiles - first
            count = min(queries[(first + height - 1) // group * QUERY_FIELDS + _POSITION] + 1 - start, BLOCK)
            if count <= 0:
                continue
            for key in range(0, count, LANES):
                panel = key_panels + key * padded
                multiply(height, scores + key, BLOCK, q_rows + first * size, size, panel, size, panel + 256, LANES)
            for row in range(height):
                visible = max(queries[(first + row) // group * QUERY_FIELDS + _POSITION] + 1 - start, 0)
                _weigh(scores + row * BLOCK, visible, count, fresh + row * stride + padded)
            for i in range(0, size, LANES):
                panel = value_panels + i * BLOCK
                multiply(height, fresh + i, stride, scores, BLOCK, panel, count, panel + 256, LANES)
            for row in range(height):
                query, head = queries + (first + row) // group * QUERY_FIELDS, kv_head * group + (first + row) % group
                if query[_POSITION] < start:
                    continue
                own = max(start // BLOCK - query[_LEAD] + 1, 0)
                total = partials + ((query[_FIRST_PARTIAL] + own) * num_query + head) * stride
                if own or not start:
                    for i in range(0, stride, LANES):
                        store(total + i, load(fresh + row * stride + i))
                else:
                    _fold(total, fresh + row * stride, padded)


def finish(
    item: int, _: Floats, partials: Floats, queries: Ints, num_query: int, size: int, out: Floats, tokens: int
) -> None:
    """Fold what the sweeps left apart, and divide by the sum of the weights."""
    padded = _padded(size)
    stride = padded + 2 * LANES
    for index in range(item * TOKENS_PER_ITEM, min((item + 1) * TOKENS_PER_ITEM, tokens)):
        query = queries + index * QUERY_FIELDS
        for head in range(num_query):
            total = partials + (query[_FIRST_PARTIAL] * num_query + head) * stride
            for own in range(1, query[_POSITION] // BLOCK - query[_LEAD] + 2):
                _fold(total, total + own * num_query * stride, padded)
            scale = splat(1 / lane_sum(load(total + padded)))
            for i in range(0, size, LANES):
                store_some(out + (query[_TOKEN] * num_query + head) * size + i, load(total + i) * scale, size - i)
