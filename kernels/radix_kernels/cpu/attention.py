"""Attention through the slot table: one kernel for prefill, decode, shared prefixes and windows.

Keys are cut into blocks of BLOCK at absolute positions. For a query, each block gives a *partial*: the largest score,
the sum of the weights under it, and the weighted sum of the values. The result is these partials folded from left to
right. Neither a partial nor the order of the folds depends on which other queries came along, or on which thread
computed what, so the planner is free to cut the work in any way.

A key that a query does not see has a weight of exactly zero, so a tile of queries may take it along or leave it out.
A key that no query of a sweep sees is never read.

A partial is [the weighted values, padded to whole vectors | LANES sums of weights | LANES times the largest score].
"""

from __future__ import annotations

import math

import numpy as np

from radix_kernels.cpu.compiler import Floats, Ints, Stored, address_of, as_ints, ceil_div, inline, subroutine
from radix_kernels.cpu.int8_kv import is_int8, scale_of
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.tile import PLANES, multiply, prefetch, transpose
from radix_kernels.cpu.vector import (
    LOG2_E,
    Vector,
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
_SWEEP_FIELDS = 5
_TABLE_ROW, _FIRST_QUERY, _NUM_QUERIES, _FIRST_BLOCK, _END_BLOCK = range(_SWEEP_FIELDS)

# A query sees the keys from its first key to its last key. Its blocks before `_LEADING_END` are in one sweep, which
# folds them into the query's first partial as it goes. Each later block has a partial of its own, for any thread.
_QUERY_FIELDS = 5
_TOKEN, _FIRST_KEY, _LAST_KEY, _FIRST_PARTIAL, _LEADING_END = range(_QUERY_FIELDS)

_PREFETCH_DISTANCE = 16  # in keys
_CACHE_WAYS = 8  # the lines that one set of a first-level cache holds


def partial_floats(size: int) -> int:
    """The length of a partial, for heads of `size`."""
    return math.ceil(size / LANES) * LANES + 2 * LANES


def scratch_floats(size: int, rows: int) -> int:
    """Enough for what `sweep` keeps in its scratch memory."""
    return (2 * BLOCK + 1 + LANES + TILE_ROWS + rows) * partial_floats(size) + TILE_ROWS * BLOCK


@inline
def _padded(size: int) -> int:
    return ceil_div(size, LANES) * LANES


@inline
def _floored(index: int) -> int:
    return index // LANES * LANES


@inline
def _value_rows(size: int) -> int:
    """Those of a panel of values. A value goes into every panel, and without a spare row, into one set of the cache."""
    return BLOCK + 1 if size > _CACHE_WAYS * LANES else BLOCK


@inline
def _factor(vector: Stored, scale_distance: int) -> Vector:
    """What a key or a value is multiplied by as it is read. The compiler drops a factor of 1."""
    return splat(scale_of(vector, scale_distance)[0]) if is_int8(vector) else splat(1.0)


@subroutine
def _gather(
    key_panels: Floats,
    value_panels: Floats,
    spare: Floats,
    keys: Stored,
    values: Stored,
    scale_distances: tuple[int, int],
    slot_stride: int,
    slots: Ints,
    skipped: int,
    valid_slots: int,
    size: int,
) -> None:
    """Copy a block from the pool into float32 panels, with a key in each lane and a value in each row."""
    padded = _padded(size)
    value_rows = _value_rows(size)
    count = min(valid_slots, BLOCK)
    key_scale_distance, value_scale_distance = scale_distances
    for first in range(_floored(skipped), count, LANES):
        for key in range(max(first, skipped), min(first + LANES, count)):
            row = slots[key] * slot_stride
            ahead = slots[min(key + _PREFETCH_DISTANCE, valid_slots - 1)] * slot_stride
            key_factor = _factor(keys + row, key_scale_distance)
            value_factor = _factor(values + row, value_scale_distance)
            if is_int8(keys):
                prefetch(keys + ahead + key_scale_distance)
                prefetch(values + ahead + value_scale_distance)
            for i in range(0, size, LANES):
                prefetch(keys + ahead + i)
                prefetch(values + ahead + i)
                store(spare + (i + key - first) * LANES, load_some(keys + row + i, size - i) * key_factor)
                store(value_panels + i * value_rows + key * LANES, load_some(values + row + i, size - i) * value_factor)
        for i in range(0, size, LANES):
            for quad in range(0, LANES, 4):
                transpose(key_panels + first * padded + (i + quad) * LANES, spare + i * LANES + quad)


@inline
def _multiply(rows: int, out: Floats, out_stride: int, x: Floats, x_stride: int, depth: int, panel: Floats) -> None:
    """`tile.multiply`, for a panel whose rows lie one after the other."""
    multiply(rows, (out, out_stride, x, x_stride, 0, depth, panel, LANES, PLANES * LANES))


@inline
def _hide(scores: Floats, first_visible: int, visible_end: int, count: int) -> None:
    """Of `count` scores, lower all but the visible ones to minus infinity."""
    hidden = splat(-np.inf)
    for i in range(0, min(first_visible, count), LANES):
        store(scores + i, keep_first(first_visible - i, hidden, load(scores + i)))
    for i in range(_floored(max(visible_end, 0)), count, LANES):
        store(scores + i, keep_first(visible_end - i, load(scores + i), hidden))


@inline
def _weigh(scores: Floats, count: int, statistics: Floats) -> None:
    """Turn `count` scores into weights. Store their sums and the largest score."""
    largest = splat(-np.inf)
    for i in range(0, count, LANES):
        largest = maximum(largest, load(scores + i))
    largest = splat(lane_max(largest))
    total = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp2(load(scores + i) - largest)
        store(scores + i, weights)
        total = total + weights
    store(statistics, total)
    store(statistics + LANES, largest)


@inline
def _fold(total: Floats, partial: Floats, padded: int) -> None:
    """Add `partial` to `total`, with both rescaled to the larger of their largest scores."""
    old_largest = load(total + padded + LANES)
    new_largest = load(partial + padded + LANES)
    largest = maximum(old_largest, new_largest)
    old_factor = exp2(old_largest - largest)
    new_factor = exp2(new_largest - largest)
    for i in range(0, padded + LANES, LANES):
        store(total + i, fma(load(partial + i), new_factor, load(total + i) * old_factor))
    store(total + padded + LANES, largest)


@inline
def _partial_of_block(query: Ints, block: int) -> int:
    """Which of a query's partials a block goes into."""
    return max(block - query[_LEADING_END] + 1, 0)


@inline
def _keep(partials: Floats, partial: Floats, query: Ints, start: int, num_query: int, padded: int) -> None:
    """Save a query's partial for the block at position `start`, unless the query sees no key of that block."""
    if query[_LAST_KEY] < start or query[_FIRST_KEY] >= start + BLOCK:
        return
    stride = padded + 2 * LANES
    number = _partial_of_block(query, start // BLOCK)
    place = partials + (query[_FIRST_PARTIAL] + number * num_query) * stride
    if number == 0 and start > query[_FIRST_KEY]:
        _fold(place, partial, padded)
    else:
        for i in range(0, stride, LANES):
            store(place + i, load(partial + i))


@inline
def _copy_queries(
    q_rows: Floats,
    row_fields: Ints,
    q: Floats,
    queries: Ints,
    rows: int,
    kv_head: int,
    group: int,
    heads: int,
    size: int,
) -> None:
    """Give each query a row for each of the `group` heads that share `kv_head`: its vector, and its fields."""
    padded = _padded(size)
    for row in range(rows):
        query = queries + row // group * _QUERY_FIELDS
        head = kv_head * group + row % group
        fields = row_fields + row * _QUERY_FIELDS
        fields[_FIRST_KEY] = query[_FIRST_KEY]
        fields[_LAST_KEY] = query[_LAST_KEY]
        fields[_LEADING_END] = query[_LEADING_END]
        fields[_FIRST_PARTIAL] = query[_FIRST_PARTIAL] * heads + head
        vector = q + (query[_TOKEN] * heads + head) * size
        for i in range(0, size, LANES):
            store(q_rows + row * padded + i, load_some(vector + i, size - i))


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
    slot_stride: int,
    first_head: int,
    heads_per_slot: int,
    key_scale_distance: int,
    value_scale_distance: int,
    table: Ints,
    table_stride: int,
    ring: int,
    sweeps: Ints,
    num_sweeps: int,
    num_kv: int,
) -> None:
    """An item is one sweep for one KV head. Its rows are the sweep's queries times the heads that share this one.

    The table is [rows, slots of a token, ring]. The ordinary one is a ring that is too long to wrap around.
    """
    job = sweeps + item % num_sweeps * _SWEEP_FIELDS
    kv_head = item // num_sweeps
    slot_number, head_in_slot = divmod(first_head + kv_head, heads_per_slot)
    keys = keys + head_in_slot * head_stride
    values = values + head_in_slot * head_stride
    distances = key_scale_distance, value_scale_distance
    slots = table + job[_TABLE_ROW] * table_stride + slot_number * ring
    group = num_query // num_kv
    rows = job[_NUM_QUERIES] * group
    tiles = ceil_div(rows, TILE_ROWS)
    padded = _padded(size)
    stride = padded + 2 * LANES

    value_rows = _value_rows(size)
    key_panels = scratch
    value_panels = key_panels + BLOCK * padded
    scores = value_panels + value_rows * padded
    tile_partials = scores + TILE_ROWS * BLOCK
    spare = tile_partials + TILE_ROWS * stride
    q_rows = spare + LANES * padded
    row_fields = as_ints(q_rows + rows * padded)

    own_queries = queries + job[_FIRST_QUERY] * _QUERY_FIELDS
    _copy_queries(q_rows, row_fields, q, own_queries, rows, kv_head, group, num_query, size)
    end = row_fields[(rows - 1) * _QUERY_FIELDS + _LAST_KEY] + 1  # the last query sees the most keys

    for start in range(job[_FIRST_BLOCK] * BLOCK, min(end, job[_END_BLOCK] * BLOCK), BLOCK):
        place = start % ring
        unseen = max(row_fields[_FIRST_KEY] - start, 0)
        valid_slots = min(end - start, ring - place)
        block = slots + place
        _gather(key_panels, value_panels, spare, keys, values, distances, slot_stride, block, unseen, valid_slots, size)
        last = 0
        for tile in range(tiles):
            first = last
            last = rows * (tile + 1) // tiles
            height = last - first
            fields = row_fields + first * _QUERY_FIELDS
            # Between them, the tile's queries see the block's keys from `skipped` up to `count`.
            skipped = max(fields[_FIRST_KEY] - start, 0)
            count = min(fields[(height - 1) * _QUERY_FIELDS + _LAST_KEY] + 1 - start, BLOCK)
            if count <= skipped:
                continue
            for key in range(_floored(skipped), count, LANES):
                _multiply(height, scores + key, BLOCK, q_rows + first * padded, padded, size, key_panels + key * padded)
            for row in range(height):
                query = fields + row * _QUERY_FIELDS
                _hide(scores + row * BLOCK, query[_FIRST_KEY] - start, query[_LAST_KEY] + 1 - start, count)
                _weigh(scores + row * BLOCK, count, tile_partials + row * stride + padded)
            for i in range(0, size, LANES):
                seen_values = value_panels + i * value_rows + skipped * LANES
                _multiply(height, tile_partials + i, stride, scores + skipped, BLOCK, count - skipped, seen_values)
            for row in range(height):
                _keep(partials, tile_partials + row * stride, fields + row * _QUERY_FIELDS, start, num_query, padded)


@inline
def _scale_beside_sink(weights: float, largest_score: Vector, sink: float) -> Vector:
    """What takes the place of 1 / weights, if a sink has its share of the softmax."""
    sink_score = splat(sink * LOG2_E)
    largest = maximum(largest_score, sink_score)
    factor = exp2(largest_score - largest)
    return factor / fma(splat(weights), factor, exp2(sink_score - largest))


def finish(
    item: int, _: Floats, partials: Floats, queries: Ints, num_query: int, size: int, out: Floats, sinks: Floats
) -> None:
    """An item is one query. Fold the partials that the sweeps left apart, and divide by the sum of the weights."""
    padded = _padded(size)
    stride = padded + 2 * LANES
    query = queries + item * _QUERY_FIELDS
    last_partial = _partial_of_block(query, query[_LAST_KEY] // BLOCK)
    for head in range(num_query):
        total = partials + (query[_FIRST_PARTIAL] * num_query + head) * stride
        for number in range(1, last_partial + 1):
            _fold(total, total + number * num_query * stride, padded)
        weights = lane_sum(load(total + padded))
        scale = splat(1 / weights)
        if address_of(sinks):
            scale = _scale_beside_sink(weights, load(total + padded + LANES), sinks[head])
        result = out + (query[_TOKEN] * num_query + head) * size
        for i in range(0, size, LANES):
            store_some(result + i, load(total + i) * scale, size - i)
