"""Attention through the slot table: one kernel for prefill, decode and shared prefixes.

Keys are cut into blocks of BLOCK at absolute positions. For a query, each block gives a *partial*: the largest score,
the sum of the weights under it, and the weighted sum of the values. The result is these partials folded from left to
right. Neither a partial nor the order of the folds depends on which other queries came along, or on which thread
computed what, so the planner is free to cut the work in any way.

A partial is [the weighted values, padded to whole vectors | LANES sums of weights | LANES times the largest score].
"""

from __future__ import annotations

import numpy as np

from radix_kernels.cpu.compiler import Floats, Ints, Stored, as_ints, inline, subroutine
from radix_kernels.cpu.rowwise import tokens_of
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.tile import PLANES, multiply, prefetch, transpose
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
def _gather(panels: Floats, spare: Floats, keys: Stored, values: Stored, slots: Ints, known: int, size: int) -> None:
    """Widen a block into panels: first the keys', with a key in each lane, then the values', with a value in each row.

    Only the first `known` slots are valid.
    """
    padded, count = _padded(size), min(known, BLOCK)
    for first in range(0, count, LANES):
        for key in range(first, min(first + LANES, count)):
            row, ahead = slots[key] * size, slots[min(key + _KEYS_AHEAD, known - 1)] * size
            for i in range(0, size, LANES):
                prefetch(keys + ahead + i)
                prefetch(values + ahead + i)
                store(spare + (i + key - first) * LANES, load_some(keys + row + i, size - i))
                store(panels + (padded + i) * BLOCK + key * LANES, load_some(values + row + i, size - i))
        for i in range(0, size, LANES):
            for quad in range(0, LANES, 4):
                transpose(panels + first * padded + (i + quad) * LANES, spare + i * LANES + quad)


@inline
def _multiply(rows: int, out: Floats, out_stride: int, x: Floats, x_stride: int, depth: int, panel: Floats) -> None:
    multiply(rows, (out, out_stride, x, x_stride, 0, depth, panel, LANES, PLANES * LANES))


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


@inline
def _keep(partials: Floats, partial: Floats, query: Ints, start: int, num_query: int, padded: int) -> None:
    if query[_POSITION] < start:
        return
    stride, later = padded + 2 * LANES, max(start // BLOCK - query[_LEAD] + 1, 0)
    place = partials + (query[_FIRST_PARTIAL] + later * num_query) * stride
    if later or not start:
        for i in range(0, stride, LANES):
            store(place + i, load(partial + i))
    else:
        _fold(place, partial, padded)


def sweep(
    item: int,
    scratch: Floats,
    partials: Floats,
    queries: Ints,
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
    job, kv_head, group = sweeps + item % num_sweeps * SWEEP_FIELDS, item // num_sweeps, num_query // num_kv
    padded, rows = _padded(size), job[_NUM_QUERIES] * group
    stride = padded + 2 * LANES
    key_panels, value_panels, scores = scratch, scratch + BLOCK * padded, scratch + 2 * BLOCK * padded
    fresh = scores + TILE_ROWS * BLOCK
    spare = fresh + TILE_ROWS * stride
    q_rows = spare + LANES * padded
    about = as_ints(q_rows + rows * padded)  # each row's query, with the index of its own head's first partial
    for row in range(rows):
        query, head = queries + (job[_FIRST_QUERY] + row // group) * QUERY_FIELDS, kv_head * group + row % group
        own = about + row * QUERY_FIELDS
        own[_POSITION], own[_LEAD] = query[_POSITION], query[_LEAD]
        own[_FIRST_PARTIAL] = query[_FIRST_PARTIAL] * num_query + head
        for i in range(0, size, LANES):
            store(q_rows + row * padded + i, load_some(q + (query[_TOKEN] * num_query + head) * size + i, size - i))
    end = about[(rows - 1) * QUERY_FIELDS + _POSITION] + 1
    keys, values = keys + kv_head * head_stride, values + kv_head * head_stride
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS

    for start in range(job[_FIRST_BLOCK] * BLOCK, min(end, job[_END_BLOCK] * BLOCK), BLOCK):
        slots = table + job[_TABLE_ROW] * table_stride + start
        _gather(key_panels, spare, keys, values, slots, end - start, size)
        last = 0
        for tile in range(tiles):
            first, last = last, rows * (tile + 1) // tiles
            height, own = last - first, about + first * QUERY_FIELDS
            count = min(own[(height - 1) * QUERY_FIELDS + _POSITION] + 1 - start, BLOCK)
            if count <= 0:
                continue
            for key in range(0, count, LANES):
                _multiply(height, scores + key, BLOCK, q_rows + first * padded, padded, size, key_panels + key * padded)
            for row in range(height):
                visible = max(own[row * QUERY_FIELDS + _POSITION] + 1 - start, 0)
                _weigh(scores + row * BLOCK, visible, count, fresh + row * stride + padded)
            for i in range(0, size, LANES):
                _multiply(height, fresh + i, stride, scores, BLOCK, count, value_panels + i * BLOCK)
            for row in range(height):
                _keep(partials, fresh + row * stride, own + row * QUERY_FIELDS, start, num_query, padded)


def finish(
    item: int, _: Floats, partials: Floats, queries: Ints, num_query: int, size: int, out: Floats, tokens: int
) -> None:
    """Fold what the sweeps left apart, and divide by the sum of the weights."""
    padded = _padded(size)
    stride = padded + 2 * LANES
    for index in tokens_of(item, tokens):
        query = queries + index * QUERY_FIELDS
        for head in range(num_query):
            total = partials + (query[_FIRST_PARTIAL] * num_query + head) * stride
            for own in range(1, query[_POSITION] // BLOCK - query[_LEAD] + 2):
                _fold(total, total + own * num_query * stride, padded)
            scale = splat(1 / lane_sum(load(total + padded)))
            for i in range(0, size, LANES):
                store_some(out + (query[_TOKEN] * num_query + head) * size + i, load(total + i) * scale, size - i)
