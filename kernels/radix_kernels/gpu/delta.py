"""The gated delta rule, as four kernels. Only `recur` goes through an entry's tokens one by one.

    convolve      the convolution, SiLU, the norms of q and k, and the two gates
    keep_inputs   writes the convolution's last inputs to the states
    recur         the recurrence; it writes the matrices to the states
    gated_norm    the norm of each head's output, times SiLU(z)

- Every step runs the same compiled code for every token, and a matrix is stored as the float32 that it is in the
  registers. So no bit depends on the batch or on where a chunk ended.
- An entry usually overwrites the state that it starts from. Several programs of `convolve` read the same old inputs,
  so that kernel writes no state. In the two that do, a program reads only what it alone writes.
- Only the cells of an entry's own source are loaded, so a NaN in any other slot cannot reach a result.

`recurrence` describes the plan, and launches the kernels.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs
from radix_kernels.gpu.layers import inverse_rms

HEADER_FIELDS = tl.constexpr(4)
TOKEN_FIELDS = tl.constexpr(2)
ENTRY_FIELDS = tl.constexpr(4)
STOP_FIELDS = tl.constexpr(2)


@triton.jit
def _locate(table, rows, first_cell, elements, mask, plane_stride, S: tl.constexpr, CELL: tl.constexpr):
    """The offsets in the pool of some elements of the states in `rows`, counted from `first_cell`."""
    cells = first_cell + elements // CELL
    slots = tl.load(table + rows.to(tl.int64) * S + cells % S, mask, 0)
    return (cells // S).to(tl.int64) * plane_stride + slots.to(tl.int64) * CELL + elements % CELL


@triton.jit
def _load_entry(plan, index):
    """Its first token, the row that it starts from, and the range of its stops."""
    entry = plan + tl.load(plan + 2) + index * ENTRY_FIELDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _load_stop(plan, index):
    """The token before which a state is stored, and the row that gets it."""
    stop = plan + tl.load(plan + 3) + index * STOP_FIELDS
    return tl.load(stop), tl.load(stop + 1)


@triton.jit
def _load_inputs(
    projected, pool, table, first_cell, plane_stride, tokens, firsts, sources, channels, mask,
    ROW_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, S: tl.constexpr, CELL: tl.constexpr,
):  # fmt: skip
    """The convolution's inputs, in the pool's type. Those from before an entry's first token are in its source."""
    in_step = tokens >= firsts
    new = tl.load(projected + tokens.to(tl.int64) * ROW_STRIDE + channels, mask & in_step, 0.0)
    rows = tl.where(in_step, -1, sources)
    in_state = mask & (rows >= 0)
    elements = (WIDTH - 1 + tokens - firsts) * CHANNELS + channels
    offsets = _locate(table, rows, first_cell, elements, in_state, plane_stride, S, CELL)
    old = tl.load(pool + offsets, in_state, 0.0)
    return tl.where(in_step, new.to(old.dtype), old)


@triton.jit
def _softplus(x):
    """log(1 + exp(x)). A head with a long memory has a tiny result, whose digits the sum with 1 would lose."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1.0 + small) * (small / rounded))


@triton.jit(do_not_specialize=["first_cell"])
def convolve(
    projected,  # [T, ROW_STRIDE]: q, k, v, z, b, a
    weights,  # [WIDTH, CHANNELS]
    decay_rate,
    decay_bias,
    qkv,  # [T, CHANNELS] float32
    gates,  # [T, NUM_VALUE, 2] float32: alpha and beta
    plan,
    pool,  # [planes, slots, CELL]
    table,  # [rows, S]
    first_cell,
    plane_stride: tl.int64,
    S: tl.constexpr,
    CELL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_KEY: tl.constexpr,
    NUM_VALUE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes one head of q, k or v, for BLOCK_TOKENS tokens of any entries."""
    CHANNELS: tl.constexpr = 2 * NUM_KEY * KEY_SIZE + NUM_VALUE * VALUE_SIZE
    head = tl.program_id(1)
    value_head = head - 2 * NUM_KEY
    is_value = value_head >= 0
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    channels = tl.minimum(head, 2 * NUM_KEY) * KEY_SIZE + tl.maximum(value_head, 0) * VALUE_SIZE + columns
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    real = tokens < tl.load(plan)
    firsts = tl.load(plan + HEADER_FIELDS + tokens * TOKEN_FIELDS, real, 0)
    sources = tl.load(plan + HEADER_FIELDS + tokens * TOKEN_FIELDS + 1, real, -1)
    inside = real & (columns < tl.where(is_value, VALUE_SIZE, KEY_SIZE))
    await_inputs(CHAINED)

    total = tl.zeros((BLOCK_TOKENS, BLOCK_SIZE), tl.float32)
    for tap in tl.static_range(WIDTH):
        inputs = _load_inputs(
            projected, pool, table, first_cell, plane_stride,
            tokens - (WIDTH - 1 - tap), firsts, sources, channels, inside,
            ROW_STRIDE, CHANNELS, WIDTH, S, CELL,
        )  # fmt: skip
        total += inputs.to(tl.float32) * tl.load(weights + tap * CHANNELS + channels, inside, 0.0)
    x = total * tl.sigmoid(total)

    tokens = tokens.to(tl.int64)
    if is_value:
        to_b = projected + tokens * ROW_STRIDE + CHANNELS + NUM_VALUE * VALUE_SIZE + value_head
        b = tl.load(to_b, real, 0.0).to(tl.float32)
        a = tl.load(to_b + NUM_VALUE, real, 0.0).to(tl.float32)
        decay = tl.load(decay_rate + value_head) * _softplus(a + tl.load(decay_bias + value_head))
        to_gates = gates + (tokens * NUM_VALUE + value_head) * 2
        tl.store(to_gates, tl.exp(-decay), real)
        tl.store(to_gates + 1, tl.sigmoid(b), real)
    else:
        x *= inverse_rms(tl.sum(x * x, 1, keep_dims=True), 1e-6, 1) * tl.where(head < NUM_KEY, KEY_SIZE**-0.5, 1.0)
    tl.store(qkv + tokens * CHANNELS + channels, x, inside)


@triton.jit(do_not_specialize=["first_cell"])
def keep_inputs(
    projected,
    plan,
    pool,
    table,
    first_cell,
    plane_stride: tl.int64,
    S: tl.constexpr,
    CELL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes a block of channels. The programs on the second axis share the entries."""
    taps = tl.arange(0, BLOCK_WIDTH)[:, None]
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (taps < WIDTH - 1) & (channels < CHANNELS)
    num_entries = tl.load(plan + 1)
    await_inputs(CHAINED)

    for index in range(tl.program_id(1), num_entries, tl.num_programs(1)):
        first, source, first_stop, end_stop = _load_entry(plan, index)
        for stop in range(first_stop, end_stop):
            end, row = _load_stop(plan, stop)
            inputs = _load_inputs(
                projected, pool, table, first_cell, plane_stride,
                end - (WIDTH - 1) + taps, first, source, channels, inside,
                ROW_STRIDE, CHANNELS, WIDTH, S, CELL,
            )  # fmt: skip
            offsets = _locate(table, row, first_cell, taps * CHANNELS + channels, inside, plane_stride, S, CELL)
            tl.debug_barrier()  # old inputs move up in place, so one thread overwrites what another reads
            tl.store(pool + offsets, inputs, inside)


@triton.jit(do_not_specialize=["first_cell"])
def recur(
    qkv,
    gates,
    out,  # [T, NUM_VALUE, VALUE_SIZE] float32
    plan,
    pool,  # seen as float32
    table,
    first_cell,
    plane_stride: tl.int64,
    S: tl.constexpr,
    CELL: tl.constexpr,
    NUM_KEY: tl.constexpr,
    NUM_VALUE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program keeps COLUMNS columns of one head's matrix in registers: no column's update needs another column.

    COLUMNS divides both VALUE_SIZE and CELL, so a row of the tile lies in one cell.
    The programs on the second axis share the entries.
    """
    KEY_CHANNELS: tl.constexpr = NUM_KEY * KEY_SIZE
    VALUE_CHANNELS: tl.constexpr = NUM_VALUE * VALUE_SIZE
    head = tl.program_id(0) // (VALUE_SIZE // COLUMNS)
    first_column = tl.program_id(0) % (VALUE_SIZE // COLUMNS) * COLUMNS
    keys = tl.arange(0, BLOCK_KEYS)
    inside = keys < KEY_SIZE
    columns = tl.arange(0, COLUMNS)
    key_channels = head // (NUM_VALUE // NUM_KEY) * KEY_SIZE + keys
    value_channels = head * VALUE_SIZE + first_column + columns
    row_starts = (head * KEY_SIZE + keys) * VALUE_SIZE + first_column
    num_entries = tl.load(plan + 1)
    await_inputs(CHAINED)

    for index in range(tl.program_id(1), num_entries, tl.num_programs(1)):
        start, source, first_stop, end_stop = _load_entry(plan, index)
        resumed = keys < tl.where(source >= 0, KEY_SIZE, 0)  # the interpreter of Triton 3.9 fails on `&` here
        offsets = _locate(table, source, first_cell, row_starts, resumed, plane_stride, S, CELL)
        matrix = tl.load(pool + offsets[:, None] + columns, resumed[:, None], 0.0)
        for stop in range(first_stop, end_stop):
            end, row = _load_stop(plan, stop)
            for token in tl.range(start.to(tl.int64), end, num_stages=STAGES):
                inputs = qkv + token * (2 * KEY_CHANNELS + VALUE_CHANNELS)
                q = tl.load(inputs + key_channels, inside, 0.0)[:, None]
                k = tl.load(inputs + KEY_CHANNELS + key_channels, inside, 0.0)[:, None]
                v = tl.load(inputs + 2 * KEY_CHANNELS + value_channels)
                alpha, beta = tl.split(tl.load(gates + (token * NUM_VALUE + head) * 2 + tl.arange(0, 2)))
                matrix *= alpha
                correction = beta * (v - tl.sum(matrix * k, 0))
                matrix = tl.fma(k, correction[None, :], matrix)
                tl.store(out + token * VALUE_CHANNELS + value_channels, tl.sum(matrix * q, 0))
            start = end
            offsets = _locate(table, row, first_cell, row_starts, inside, plane_stride, S, CELL)
            tl.store(pool + offsets[:, None] + columns, matrix, inside[:, None])


@triton.jit
def gated_norm(
    x,  # [T, NUM_VALUE, VALUE_SIZE] float32
    z,  # the same shape, in rows of ROW_STRIDE
    gain,
    out,
    eps,
    ROW_STRIDE: tl.constexpr,
    NUM_VALUE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes BLOCK_HEADS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (heads < NUM_VALUE) & (columns < VALUE_SIZE)
    channels = heads * VALUE_SIZE + columns
    offsets = token * (NUM_VALUE * VALUE_SIZE) + channels
    gains = tl.load(gain + columns, columns < VALUE_SIZE, 0.0)
    await_inputs(CHAINED)

    values = tl.load(x + offsets, inside, 0.0)
    gate = tl.load(z + token * ROW_STRIDE + channels, inside, 0.0).to(tl.float32)
    normed = values * inverse_rms(tl.sum(values * values, 1, keep_dims=True), eps, VALUE_SIZE) * gains
    tl.store(out + offsets, normed * gate * tl.sigmoid(gate), inside)
