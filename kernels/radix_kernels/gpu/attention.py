"""Attention over slots: one kernel for extend, split-KV decode and shared-prefix decode, and one that merges parts.

A program takes an *item* (see `planning`): a tile of queries against a range of one table row, for one KV head.
The query heads of that KV head are rows of the same tile, so keys and values are read once for all of them.

- Slots that an item does not own are never loaded, so whatever they hold cannot spread.
- Every offset into the pool, the table and the queries is widened to 64 bits before it is multiplied.
- In deterministic mode, a softmax restarts at fixed positions and the pieces are folded left to right by `_fold`,
  whether one program holds them all or `merge` collects them. A key that a query cannot see adds an exact zero.
"""

import triton
import triton.language as tl

from radix_kernels.gpu import planning
from radix_kernels.gpu.chain import await_inputs

NO_SCORE = tl.constexpr(-1e30)  # finite, so that two empty softmaxes fold without a NaN
ITEM_FIELDS = tl.constexpr(planning.ITEM_FIELDS)
QUERY_FIELDS = tl.constexpr(planning.QUERY_FIELDS)
MERGE_FIELDS = tl.constexpr(planning.MERGE_FIELDS)
FIRST_PIECE = tl.constexpr(planning.FIRST_PIECE)
PIECES_PER_DOUBLING = tl.constexpr(planning.PIECES_PER_DOUBLING)


@triton.jit
def _fold(peak, mass, total, next_peak, next_mass, next_total):
    """Join two softmaxes. The multiply-adds are spelled out, so that every caller rounds alike."""
    joint = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - joint), tl.exp2(next_peak - joint)
    return joint, tl.fma(next_mass, new, mass * old), tl.fma(next_total, new[:, None], total * old[:, None])


@triton.jit
def _normalize(mass, total):
    return total * (1.0 / tl.where(mass == 0, 1.0, mass))[:, None]  # an unused row of a tile has no mass


@triton.jit
def _empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _next_cut(position):
    """The first of `planning.CUTS` after `position`, which is one of them."""
    piece = tl.full((), FIRST_PIECE, tl.int32)
    while position >= 2 * PIECES_PER_DOUBLING * piece:
        piece *= 2
    return position + piece


@triton.jit
def _tile_rows(item, query_list, field, H: tl.constexpr, G: tl.constexpr, BLOCK_M: tl.constexpr):
    """For each row of an item's tile: (a field of its query) * H + its head, and whether the row is in use."""
    GROUP: tl.constexpr = H // G
    members = tl.arange(0, BLOCK_M) // GROUP
    real = members < tl.load(item + 1)
    listed = tl.load(query_list + QUERY_FIELDS * (tl.load(item) + members) + field, real, 0)
    return listed.to(tl.int64) * H + tl.program_id(0) * GROUP + tl.arange(0, BLOCK_M) % GROUP, real


@triton.jit
def _softmax(
    queries, keys, values, row, start, end, first_position,
    SLOT_STRIDE: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Positions start .. end of a table row -> the peak score (in base 2), the sum of weights, the weighted values."""
    SCALE: tl.constexpr = 1.4426950408889634 / SIZE**0.5
    columns = tl.arange(0, queries.shape[1])[None, :]
    peak, mass, total = _empty(queries.shape[0], queries.shape[1])
    for first in tl.range(start, end, BLOCK_N, disable_licm=True):
        seen = first + tl.arange(0, BLOCK_N)
        at = tl.load(row + seen, seen < end, 0).to(tl.uint32).to(tl.int64)[:, None] * SLOT_STRIDE + columns
        present = (seen < end)[:, None] & (columns < SIZE)
        k = tl.load(keys + at, present, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if first + BLOCK_N > tl.minimum(first_position + 1, end):
            last_seen = tl.minimum(first_position + tl.arange(0, queries.shape[0]) // GROUP, end - 1)
            scores = tl.where(seen[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        v = tl.load(values + at, present, 0.0).to(queries.dtype)
        total = tl.dot(weights.to(queries.dtype), v, total * decay[:, None], input_precision="ieee")
    return peak, mass, total


@triton.jit
def attend(
    q,  # [T, H, SIZE]
    pool,  # [2, G, slots, SIZE]
    table,
    plan,
    out,  # [T, H, SIZE]
    part_totals,  # [parts, H, SIZE] float32
    part_scales,  # [parts, H, 2] float32: peak and mass
    value_stride: tl.int64,
    head_stride: tl.int64,
    row_stride,
    SLOT_STRIDE: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    CHAINED: tl.constexpr,
):
    keys = pool + tl.program_id(0) * head_stride
    values = keys + value_stride
    num_items, items, query_list = tl.load(plan), plan + tl.load(plan + 1), plan + tl.load(plan + 2)
    await_inputs(CHAINED)

    for index in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        item = items + index * ITEM_FIELDS
        position, row = tl.load(item + 2), table + tl.load(item + 3).to(tl.int64) * row_stride
        start, end, part = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        columns = tl.arange(0, BLOCK_D)[None, :]
        at, real = _tile_rows(item, query_list, 0, H, G, BLOCK_M)
        queries = tl.load(q + at[:, None] * SIZE + columns, real[:, None] & (columns < SIZE), 0.0)

        if DETERMINISTIC:
            peak, mass, total = _empty(BLOCK_M, BLOCK_D)
            while tl.condition(start < end, disable_licm=True):
                cut = tl.minimum(_next_cut(start), end)
                next_peak, next_mass, next_total = _softmax(
                    queries, keys, values, row, start, cut, position, SLOT_STRIDE, H // G, SIZE, BLOCK_N
                )
                peak, mass, total = _fold(peak, mass, total, next_peak, next_mass, next_total)
                start = cut
        else:
            peak, mass, total = _softmax(
                queries, keys, values, row, start, end, position, SLOT_STRIDE, H // G, SIZE, BLOCK_N
            )

        # Found again, so that nothing about the rows takes up registers during the softmax.
        at, real = _tile_rows(item, query_list, (part >= 0).to(tl.int32), H, G, BLOCK_M)
        inside = real[:, None] & (columns < SIZE)
        if part < 0:
            tl.store(out + at[:, None] * SIZE + columns, _normalize(mass, total), inside)
        else:
            at += part * H
            tl.store(part_totals + at[:, None] * SIZE + columns, total, inside)
            tl.store(part_scales + 2 * at, peak, real)
            tl.store(part_scales + 2 * at + 1, mass, real)


@triton.jit
def merge(
    plan,
    out,
    part_totals,
    part_scales,
    H: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    UNROLL: tl.constexpr = 8  # parts whose loads are in flight together
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    columns = tl.arange(0, BLOCK_D)[None, :]
    num_merges, merges = tl.load(plan + 3), plan + tl.load(plan + 4)
    await_inputs(CHAINED)

    for index in range(tl.program_id(1), num_merges, tl.num_programs(1)):
        fields = merges + index * MERGE_FIELDS
        token, first_part, end_part = tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)
        peak, mass, total = _empty(BLOCK_HEADS, BLOCK_D)
        for part in range(first_part, end_part, UNROLL):
            loaded = ()
            for i in tl.static_range(UNROLL):
                at = (part + i) * H + heads
                real = (heads < H) & (at < end_part * H)
                next_peak = tl.load(part_scales + 2 * at, real, NO_SCORE)
                next_mass = tl.load(part_scales + 2 * at + 1, real, 0.0)
                next_total = tl.load(part_totals + at[:, None] * SIZE + columns, real[:, None] & (columns < SIZE), 0.0)
                loaded += ((next_peak, next_mass, next_total),)  # type: ignore[assignment]
            for i in tl.static_range(UNROLL):
                peak, mass, total = _fold(peak, mass, total, *loaded[i])
        inside = (heads < H)[:, None] & (columns < SIZE)
        tl.store(out + (token * H + heads)[:, None] * SIZE + columns, _normalize(mass, total), inside)
