"""A matrix product whose rows do not depend on each other or on their number.

Every output is one running sum along K, which is never split, so the tile sizes change only the speed.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs, prefetch
from radix_kernels.gpu.layers import gated

BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find each other's weights in the L2 cache


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x,  # [num_rows, K]
    weight,  # [N, K]; if GATED, rows of gate and up take turns
    bias,  # [N] or None
    out,  # [num_rows, N], or half as wide if GATED
    num_rows,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,  # how much of each weight row to ask for while the inputs are still being computed
    CHAINED: tl.constexpr,
):
    per_band = BAND * tl.cdiv(N, BLOCK_N)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    band_height = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - band * BAND, BAND)
    rows = (band * BAND + within % band_height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first_column = within // band_height * BLOCK_N
    columns = (first_column + tl.arange(0, BLOCK_N)) % N  # the last tile wraps around, and drops the extra
    weight_rows = weight + columns.to(tl.int64) * K
    if PREFETCH:
        prefetch(weight_rows[:, None] + tl.arange(0, 4) * (PREFETCH // 4), PREFETCH // 2)
    await_inputs(CHAINED)

    depth = tl.arange(0, BLOCK_K)
    x_tile, weight_tile = x + rows * K + depth, weight_rows + depth[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(x_tile, rows < num_rows, 0.0), tl.load(weight_tile)
        else:
            a = tl.load(x_tile, (rows < num_rows) & (depth < K - k), 0.0)
            b = tl.load(weight_tile, depth[:, None] < K - k, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        x_tile += BLOCK_K
        weight_tile += BLOCK_K

    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)
    if GATED:
        halves = first_column // 2 + tl.arange(0, BLOCK_N // 2)
        tl.store(out + rows * (N // 2) + halves, gated(total), (rows < num_rows) & (halves < N // 2))
    else:
        kept = first_column + tl.arange(0, BLOCK_N)
        tl.store(out + rows * N + kept, total, (rows < num_rows) & (kept < N))
