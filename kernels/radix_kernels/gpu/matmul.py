"""A batch-invariant matrix product: a row's result depends neither on the other rows nor on their number.

Every output is one running sum along K, so the tile sizes change only the speed. The one exception is a quantized
matrix outside deterministic mode, whose K may be split among programs.
The products of the experts are built from the same parts.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs, prefetch
from radix_kernels.gpu.layers import apply_gate
from radix_kernels.gpu.unpacking import PANEL_ROWS, locate_panels, prefetch_panels, unpack_tile

BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find each other's weights in the L2 cache


@triton.jit
def locate_tile(num_row_tiles, N: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's row tile and first column. Programs go down a band of row tiles first, then across it."""
    programs_per_band = BAND * tl.cdiv(N, BLOCK_N)
    band = tl.program_id(0) // programs_per_band
    within_band = tl.program_id(0) % programs_per_band
    band_height = tl.minimum(num_row_tiles - band * BAND, BAND)
    return band * BAND + within_band % band_height, within_band // band_height * BLOCK_N


@triton.jit
def tile_columns(first_column, N: tl.constexpr, BLOCK_N: tl.constexpr):
    """The last tile wraps around, so that weights load without a mask. `store_tile` drops the extra columns."""
    return (first_column + tl.arange(0, BLOCK_N)) % N


@triton.jit
def locate_weights(
    weight, number, first_column, N: tl.constexpr, K: tl.constexpr, PACKING: tl.constexpr, BLOCK_N: tl.constexpr
):
    """What `multiply_tile` reads for these outputs, in the matrix with this number among several."""
    if PACKING is None:
        pointers = weight + (number * N + tile_columns(first_column, N, BLOCK_N).to(tl.int64)) * K
    else:
        pointers = locate_panels(weight, number, first_column, N, PACKING, BLOCK_N)
    return pointers


@triton.jit
def multiply_tile(
    x_rows, real_rows, weights, start, end, K: tl.constexpr, PACKING: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Pointers to [M, 1] rows of the input, and those of `locate_weights` -> their [M, N] products in float32.

    Only the inputs from `start` to `end` count, in units of BLOCK_K. A plain weight always takes them all.
    """
    if PACKING is None:
        total = _multiply_plain(x_rows, real_rows, weights, K, BLOCK_K)
    else:
        total = _multiply_packed(x_rows, real_rows, weights, start, end, K, PACKING, BLOCK_K)
    return total


@triton.jit
def _multiply_plain(x_rows, real_rows, weight_rows, K: tl.constexpr, BLOCK_K: tl.constexpr):
    depth = tl.arange(0, BLOCK_K)
    x_tile = x_rows + depth
    weight_tile = weight_rows + depth[:, None]
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            inputs = tl.load(x_tile, real_rows, 0.0)
            weights = tl.load(weight_tile)
        else:
            inputs = tl.load(x_tile, real_rows & (depth < K - k), 0.0)
            weights = tl.load(weight_tile, depth[:, None] < K - k, 0.0)
        total = tl.dot(inputs.to(weights.dtype), weights, total, input_precision="ieee")
        x_tile += BLOCK_K
        weight_tile += BLOCK_K
    return total


@triton.jit
def _multiply_packed(
    x_rows, real_rows, panels, start, end, K: tl.constexpr, PACKING: tl.constexpr, BLOCK_K: tl.constexpr
):
    """The weights are the left operand, because Hopper's tensor cores take only that one from registers."""
    depth = tl.arange(0, BLOCK_K)
    total = tl.zeros((panels.shape[0] * PANEL_ROWS, x_rows.shape[0]), tl.float32)
    for step in range(start, end):
        k = step * BLOCK_K
        is_real = real_rows if K % BLOCK_K == 0 else real_rows & (depth < K - k)
        inputs = tl.load(x_rows + k + depth, is_real, 0.0)
        weights = unpack_tile(panels, k, PACKING, inputs.dtype, K, BLOCK_K)
        total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
    return tl.trans(total)


@triton.jit
def store_tile(
    out_rows, real_rows, first_column, total,
    N: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr = None, ALPHA: tl.constexpr = None,
):  # fmt: skip
    """With an activation, each pair of gate and up becomes one output: see `apply_gate`."""
    if ACTIVATION is not None:
        halves = first_column // 2 + tl.arange(0, total.shape[1] // 2)[None, :]
        tl.store(out_rows + halves, apply_gate(total, ACTIVATION, LIMIT, ALPHA), real_rows & (halves < N // 2))
    else:
        columns = first_column + tl.arange(0, total.shape[1])[None, :]
        tl.store(out_rows + columns, total, real_rows & (columns < N))


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x,  # [num_rows, K]
    weight,  # [N, K], or packed; with an activation, the rows of gate and up are interleaved
    bias,  # [N] or None
    out,  # [splits, num_rows, N], or half as wide with an activation
    num_rows,
    N: tl.constexpr,
    K: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PACKING: tl.constexpr,  # None for a plain weight
    ACTIVATION: tl.constexpr,  # None for a plain product
    SPLIT_STEPS: tl.constexpr,  # how many times BLOCK_K inputs one program takes
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,  # weights of each row to fetch while the input is still being computed
    CHAINED: tl.constexpr,
):
    row_tile, first_column = locate_tile(tl.cdiv(num_rows, BLOCK_M), N, BLOCK_N)
    rows = row_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    split = tl.program_id(1) if SPLIT_STEPS * BLOCK_K < K else 0
    start = split * SPLIT_STEPS
    weights = locate_weights(weight, 0, first_column, N, K, PACKING, BLOCK_N)
    if PREFETCH and PACKING is None:
        QUARTER: tl.constexpr = PREFETCH // 4
        prefetch(weights[:, None] + tl.arange(0, 4) * QUARTER, 2 * QUARTER)
    elif PREFETCH:
        prefetch_panels(weights, start * BLOCK_K, PACKING, PREFETCH)
    await_inputs(CHAINED)

    end = tl.minimum(start + SPLIT_STEPS, tl.cdiv(K, BLOCK_K))
    total = multiply_tile(x + rows * K, rows < num_rows, weights, start, end, K, PACKING, BLOCK_K)
    if bias is not None:
        total += tl.load(bias + tile_columns(first_column, N, BLOCK_N)).to(tl.float32)
    store_tile(out + (split * num_rows + rows) * OUT_STRIDE, rows < num_rows, first_column, total, N, ACTIVATION)


@triton.jit
def sum_splits(
    parts,  # [SPLITS, rows, SIZE] float32
    bias,
    out,
    OUT_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Finishes a product that was split along K."""
    row = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((1, BLOCK), tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, columns < SIZE, 0.0).to(tl.float32)
    await_inputs(CHAINED)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tl.num_programs(0) + row) * SIZE + columns, columns < SIZE, 0.0)
    store_tile(out + row * OUT_STRIDE, True, first_column, total, SIZE, ACTIVATION)


@triton.jit
def gather_inputs(
    x,  # [rows / REPEATS, SIZE]
    inputs,  # [matrices, SIZE] int32: see `Quantized.inputs`
    owners,  # [rows] int32, the matrix that each row is for, or None if there is only one
    out,  # [rows, SIZE]
    REPEATS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Puts each row into the order of its matrix's columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    if owners is not None:
        inputs += tl.load(owners + row) * SIZE
    sources = tl.load(inputs + columns, columns < SIZE, 0)
    tl.store(out + row * SIZE + columns, tl.load(x + row // REPEATS * SIZE + sources), columns < SIZE)
