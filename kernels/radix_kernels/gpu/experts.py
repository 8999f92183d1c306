"""The experts of a mixture-of-experts layer, as grouped matrix products that read only the chosen experts' weights.

A *choice* is one token's pick of one expert, and its number is `token * top_k + place`. A layer takes four launches:

1. `sort_choices` lists the choices by expert.
2. `expert_matmul` gathers their tokens and multiplies them by gate and up. The results stay in the sorted order.
3. `expert_matmul` multiplies those by down, and scatters the results back to the order of the choices.
4. `sum_choices` adds up each token's weighted results.

The host never learns the routing. It launches programs for the most tiles that any routing can need, and those that
find no tile end at once, so a CUDA graph can replay every step. There are no atomic adds, and a row's sums do not
depend on its place in a tile, so a token gets the same bits in every batch.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs
from radix_kernels.gpu.matmul import locate_tile, locate_weights, multiply_tile, store_tile, tile_columns


@triton.jit(do_not_specialize=["num_choices"])
def sort_choices(
    chosen,  # [num_choices] int32, the expert of each choice
    order,  # [num_choices] int32, the choices by expert
    bounds,  # [experts, 2] int32, where each expert's choices start and end in `order`
    num_choices,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A counting sort with one program for each expert."""
    expert = tl.program_id(0)
    await_inputs(CHAINED)

    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_choices, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + choices, choices < num_choices, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, num_choices, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + choices, choices < num_choices, -1) == expert
        own_so_far = tl.cumsum(is_own.to(tl.int32))
        tl.store(order + end + own_so_far - 1, choices, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(bounds + 2 * expert, start)
    tl.store(bounds + 2 * expert + 1, end)


@triton.jit
def _find_rows(bounds, row_tile, NUM_EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each expert's sorted choices are cut into tiles. Return the expert, first row and end row of one such tile.

    The range is empty for a tile beyond the last.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(bounds + 2 * experts, experts < NUM_EXPERTS, 0)
    ends = tl.load(bounds + 2 * experts + 1, experts < NUM_EXPERTS, 0)
    num_tiles = tl.cdiv(ends - starts, BLOCK_M)
    within_expert = row_tile - (tl.cumsum(num_tiles) - num_tiles)
    is_owner = (within_expert >= 0) & (within_expert < num_tiles)
    expert = tl.sum(tl.where(is_owner, experts, 0))
    first_row = tl.sum(tl.where(is_owner, starts + within_expert * BLOCK_M, 0))
    end_row = tl.sum(tl.where(is_owner, ends, 0))
    return expert, first_row, end_row


@triton.jit(do_not_specialize=["num_row_tiles"])
def expert_matmul(
    x,  # [T, K] for gate and up; [choices, K] in the sorted order for down
    weight,  # [NUM_EXPERTS, N, K], or packed
    bias,  # [NUM_EXPERTS, N] or None
    order,
    bounds,
    out,  # [choices, N], or half as wide with an activation; in the sorted order but for down
    num_row_tiles,
    N: tl.constexpr,
    K: tl.constexpr,
    PACKING: tl.constexpr,  # None for a plain weight
    IS_DOWN: tl.constexpr,
    ACTIVATION: tl.constexpr,  # None, unless the weight has both gate and up
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row_tile, first_column = locate_tile(num_row_tiles, N, BLOCK_N)
    await_inputs(CHAINED)
    expert, first_row, end_row = _find_rows(bounds, row_tile, NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if first_row >= end_row:
        return

    sorted_rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    real_rows = sorted_rows < end_row
    weights = locate_weights(weight, expert.to(tl.int64), first_column, N, K, PACKING, BLOCK_N)
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    if not IS_DOWN:
        tokens = tl.load(order + sorted_rows, real_rows, 0) // TOP_K
        total = multiply_tile(x + tokens.to(tl.int64) * K, real_rows, weights, 0, STEPS, K, PACKING, BLOCK_K)
        out_rows = sorted_rows
    else:
        total = multiply_tile(x + sorted_rows.to(tl.int64) * K, real_rows, weights, 0, STEPS, K, PACKING, BLOCK_K)
        out_rows = tl.load(order + sorted_rows, real_rows, 0)  # loaded late, to leave the registers to the product
    if bias is not None:
        total += tl.load(bias + expert * N + tile_columns(first_column, N, BLOCK_N)).to(tl.float32)
    WIDTH: tl.constexpr = N if ACTIVATION is None else N // 2
    store_tile(out + out_rows.to(tl.int64) * WIDTH, real_rows, first_column, total, N, ACTIVATION, LIMIT, ALPHA)


@triton.jit
def sum_choices(
    results,  # [T, TOP_K, SIZE]
    weights,  # [T, TOP_K] float32
    out,  # [T, SIZE]
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        choice = token * TOP_K + place
        result = tl.load(results + choice * SIZE + columns, columns < SIZE, 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * SIZE + columns, total, columns < SIZE)
