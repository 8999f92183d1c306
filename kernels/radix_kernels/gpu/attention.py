"""Attention over slots: one kernel for extend, split-KV decode and shared-prefix decode, and one that merges parts.

A program takes an *item* (see `planning`): a tile of queries against a range of one table row, for one KV head.
The query heads of that KV head are rows of the same tile, so keys and values are read once for all of them.

The softmax is the online one of FlashAttention. For each query it keeps the highest score so far (`peak`, in base 2),
the sum of the weights (`mass`), and the weighted sum of the values (`total`).

- Only an item's own slots are loaded, and of those none before its first query's window. So a NaN in any other slot
  cannot reach a result.
- Every offset into the pool, the table and the queries is widened to 64 bits before it is multiplied.
- Codes of int8 enter the products as they are, which is exact. Their scales go onto the scores and the weights.
- In deterministic mode, the softmax restarts at fixed positions, and `_fold` joins the pieces from left to right,
  whether one program holds them all or `merge` collects them. A key that a query cannot see adds an exact zero.
"""

import triton
import triton.language as tl

from radix_kernels.gpu import planning
from radix_kernels.gpu.chain import await_inputs

NO_SCORE = tl.constexpr(-1e30)  # finite, so that two empty softmaxes fold without a NaN
LOG2_E = tl.constexpr(1.4426950408889634)
SCALE_BOOST = tl.constexpr(128.0)  # in float16, a small weight times the scale of a value would underflow
ITEM_FIELDS = tl.constexpr(planning.ITEM_FIELDS)
QUERY_FIELDS = tl.constexpr(planning.QUERY_FIELDS)
MERGE_FIELDS = tl.constexpr(planning.MERGE_FIELDS)
FIRST_PIECE = tl.constexpr(planning.FIRST_PIECE)
PIECES_PER_DOUBLING = tl.constexpr(planning.PIECES_PER_DOUBLING)


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    return peak, mass, total


@triton.jit
def _fold(peak, mass, total, next_peak, next_mass, next_total):
    """Join two softmaxes. The multiply-adds are explicit, so that the compiler rounds alike in every caller."""
    joint_peak = tl.maximum(peak, next_peak)
    factor = tl.exp2(peak - joint_peak)
    next_factor = tl.exp2(next_peak - joint_peak)
    joint_mass = tl.fma(next_mass, next_factor, mass * factor)
    joint_total = tl.fma(next_total, next_factor[:, None], total * factor[:, None])
    return joint_peak, joint_mass, joint_total


@triton.jit
def _normalize(peak, mass, total, sinks, heads):
    """A row without mass is unused, or all its scores overflowed to -inf. That must not pass for a result.

    A sink joins only here, so that it counts once however the keys were split.
    """
    mass = tl.where(mass == 0, float("nan"), mass)
    if sinks is not None:
        mass += tl.exp2(tl.fma(tl.load(sinks + heads), LOG2_E, -peak))
    return total * (1.0 / mass)[:, None]


@triton.jit
def _next_cut(position, WINDOW: tl.constexpr):
    """The first entry of `planning.CUTS` beyond `position`."""
    piece = tl.full((), FIRST_PIECE, tl.int32)
    while position >= piece * (2 * PIECES_PER_DOUBLING):  # the interpreter of Triton 3.7 needs the tensor first
        piece *= 2
    if WINDOW is not None:  # any other item starts at a cut
        position -= position % piece
    return position + piece


@triton.jit
def _tile_rows(item, query_list, field, H: tl.constexpr, G: tl.constexpr, BLOCK_M: tl.constexpr):
    """Where each row of an item's tile lies in a [_, H, SIZE] tensor, and whether the row is in use.

    With `field` 0 the tensor has an entry for each token, and with 1 for each part.
    """
    GROUP: tl.constexpr = H // G
    members = tl.arange(0, BLOCK_M) // GROUP
    num_queries = tl.load(item + 1)
    real = members < num_queries
    first_query = tl.load(item)
    entries = tl.load(query_list + QUERY_FIELDS * (first_query + members) + field, real, 0)
    first_heads = entries.to(tl.int64) * H + tl.program_id(0) * GROUP
    return first_heads + tl.arange(0, BLOCK_M) % GROUP, real


@triton.jit
def _softmax(
    queries, keys, values, scales, value_scale_stride, table_row, start, end, first_position, horizon,
    SLOT_STRIDE: tl.constexpr, WINDOW: tl.constexpr, RING: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The softmax of a tile of queries over the positions from `start` to `end` of a table row.

    `horizon` is None for causal heads, whose machine code then has no trace of it.
    """
    SCALE: tl.constexpr = LOG2_E / SIZE**0.5
    columns = tl.arange(0, queries.shape[1])[None, :]
    peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    for first in tl.range(start, end, BLOCK_N, disable_licm=True):
        positions = first + tl.arange(0, BLOCK_N)
        entries = table_row + (positions if RING is None else first % RING + tl.arange(0, BLOCK_N))  # no tile wraps
        is_read = positions < end
        if WINDOW is not None:
            is_read &= positions > first_position - WINDOW
        slots = tl.load(entries, is_read, 0)
        offsets = slots.to(tl.uint32).to(tl.int64)[:, None] * SLOT_STRIDE + columns
        present = is_read[:, None] & (columns < SIZE)
        k = tl.load(keys + offsets, present, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if scales is not None:
            key_scales = scales + slots.to(tl.uint32).to(tl.int64) * (SLOT_STRIDE // 4)
            scores *= tl.load(key_scales, is_read, 0.0)[None, :]
        seen_by_all = first_position if horizon is None else horizon
        if first + BLOCK_N > tl.minimum(seen_by_all + 1, end):  # only the last tiles of keys need a mask
            last_visible = first_position + tl.arange(0, queries.shape[0]) // GROUP
            if horizon is not None:
                last_visible = tl.maximum(last_visible, horizon)
            last_visible = tl.minimum(last_visible, end - 1)
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, float("-inf"))
        if WINDOW is not None:  # noqa: SIM102 - Triton settles this test as it compiles, and the next as it runs
            if first + WINDOW <= first_position + (queries.shape[0] - 1) // GROUP:  # and the first tiles of a window
                last_hidden = first_position - WINDOW + tl.arange(0, queries.shape[0]) // GROUP
                scores = tl.where(positions[None, :] > last_hidden[:, None], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)
        if scales is not None:
            weights *= (tl.load(key_scales + value_scale_stride, is_read, 0.0) * SCALE_BOOST)[None, :]
        v = tl.load(values + offsets, present, 0.0).to(queries.dtype)
        total = tl.dot(weights.to(queries.dtype), v, total * decay[:, None], input_precision="ieee")
    if scales is not None:
        total *= 1 / SCALE_BOOST
    return peak, mass, total


@triton.jit(do_not_specialize=["first_head"])
def attend(
    q,  # [T, H, SIZE]
    pool,  # [2, HEADS_PER_SLOT, slots, SIZE]
    table,  # [rows, context], or with `first_head` [rows, window slots of a token, RING]
    sinks,  # [H] float32, or None
    plan,  # as `planning` packs it
    out,  # [T, H, SIZE]
    part_totals,  # [parts, H, SIZE] float32
    part_scales,  # [parts, H, 2] float32: peak and mass
    first_head,  # None for a layer whose KV is in the tokens' own slots
    scales,  # [2, HEADS_PER_SLOT, slots] float32 among the codes of an int8 pool, or None
    value_scale_stride: tl.int64,
    value_stride: tl.int64,
    head_stride: tl.int64,
    row_stride,
    HEADS_PER_SLOT: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,  # or None
    RING: tl.constexpr,  # or None
    SEES_AHEAD: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The first axis of the launch is the KV head. The programs on the second axis share the items."""
    GROUP: tl.constexpr = H // G
    kv_head = tl.program_id(0)
    if first_head is not None:
        table += (first_head + kv_head) // HEADS_PER_SLOT * RING
        kv_head = (first_head + kv_head) % HEADS_PER_SLOT
    keys = pool + kv_head * head_stride
    values = keys + value_stride
    if scales is not None:
        scales += kv_head * (head_stride // 4)
    num_items = tl.load(plan)
    items = plan + tl.load(plan + 1)
    query_list = plan + tl.load(plan + 2)
    await_inputs(CHAINED)

    for index in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        item = items + index * ITEM_FIELDS
        first_position = tl.load(item + 2)
        table_row = table + tl.load(item + 3).to(tl.int64) * row_stride
        start = tl.load(item + 4)
        end = tl.load(item + 5)
        part = tl.load(item + 6)
        horizon = tl.load(item + 7) if SEES_AHEAD else None
        columns = tl.arange(0, BLOCK_D)[None, :]
        rows, real = _tile_rows(item, query_list, 0, H, G, BLOCK_M)
        queries = tl.load(q + rows[:, None] * SIZE + columns, real[:, None] & (columns < SIZE), 0.0)

        if DETERMINISTIC:
            peak, mass, total = _empty_softmax(BLOCK_M, BLOCK_D)
            while start < end:
                cut = tl.minimum(_next_cut(start, WINDOW), end)
                next_peak, next_mass, next_total = _softmax(
                    queries, keys, values, scales, value_scale_stride, table_row, start, cut, first_position, horizon,
                    SLOT_STRIDE, WINDOW, RING, GROUP, SIZE, BLOCK_N,
                )  # fmt: skip
                peak, mass, total = _fold(peak, mass, total, next_peak, next_mass, next_total)
                start = cut
        else:
            peak, mass, total = _softmax(
                queries, keys, values, scales, value_scale_stride, table_row, start, end, first_position, horizon,
                SLOT_STRIDE, WINDOW, RING, GROUP, SIZE, BLOCK_N,
            )  # fmt: skip

        # The rows are looked up again here, so that they take up no registers during the softmax.
        is_part = part >= 0
        rows, real = _tile_rows(item, query_list, is_part.to(tl.int32), H, G, BLOCK_M)
        inside = real[:, None] & (columns < SIZE)
        if part < 0:
            heads = tl.program_id(0) * GROUP + tl.arange(0, BLOCK_M) % GROUP
            tl.store(out + rows[:, None] * SIZE + columns, _normalize(peak, mass, total, sinks, heads), inside)
        else:
            rows += part * H
            tl.store(part_totals + rows[:, None] * SIZE + columns, total, inside)
            tl.store(part_scales + 2 * rows, peak, real)
            tl.store(part_scales + 2 * rows + 1, mass, real)


@triton.jit
def merge(
    sinks,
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
    """Fold the parts of each token whose keys were split over several items, and write its result."""
    UNROLL: tl.constexpr = 8  # so many parts are loaded before any is folded, so that their loads overlap
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    columns = tl.arange(0, BLOCK_D)[None, :]
    num_merges = tl.load(plan + 3)
    merges = plan + tl.load(plan + 4)
    await_inputs(CHAINED)

    for index in range(tl.program_id(1), num_merges, tl.num_programs(1)):
        fields = merges + index * MERGE_FIELDS
        token = tl.load(fields).to(tl.int64)
        first_part = tl.load(fields + 1)
        end_part = tl.load(fields + 2)
        peak, mass, total = _empty_softmax(BLOCK_HEADS, BLOCK_D)
        for part in range(first_part, end_part, UNROLL):
            loaded = ()
            for i in tl.static_range(UNROLL):
                rows = (part + i) * H + heads
                real = (heads < H) & (rows < end_part * H)
                next_peak = tl.load(part_scales + 2 * rows, real, NO_SCORE)
                next_mass = tl.load(part_scales + 2 * rows + 1, real, 0.0)
                totals = part_totals + rows[:, None] * SIZE + columns
                next_total = tl.load(totals, real[:, None] & (columns < SIZE), 0.0)
                loaded += ((next_peak, next_mass, next_total),)  # type: ignore[assignment]
            for i in tl.static_range(UNROLL):
                peak, mass, total = _fold(peak, mass, total, *loaded[i])
        inside = (heads < H)[:, None] & (columns < SIZE)
        targets = out + (token * H + heads)[:, None] * SIZE + columns
        tl.store(targets, _normalize(peak, mass, total, sinks, heads % H), inside)
