"""The small kernels between a layer's matrix products: norms, RoPE with the KV store, activations and residual adds.

Each program works on one token, in float32, so a token's result never depends on its batch.
"""

import triton
import triton.language as tl

from radix_kernels import cells
from radix_kernels.gpu.chain import await_inputs

INFINITY = tl.constexpr(float("inf"))
LARGEST_CODE = tl.constexpr(cells.LARGEST_CODE)
LEAST_SCALE = tl.constexpr(cells.LEAST_SCALE)
SQRT_HALF = tl.constexpr(0.7071067811865476)
SQRT_2_OVER_PI = tl.constexpr(0.7978845608028654)


@triton.jit
def inverse_rms(sum_of_squares, eps, SIZE: tl.constexpr):
    """NaN if the squares overflowed, because a factor of 0 would hide that."""
    return tl.where(sum_of_squares < INFINITY, tl.rsqrt(sum_of_squares / SIZE + eps), float("nan"))


@triton.jit
def _rms_norm(x, gain, eps, SIZE: tl.constexpr):
    wide = x.to(tl.float32)
    return wide * inverse_rms(tl.sum(wide * wide), eps, SIZE) * gain


@triton.jit
def add_norm(residual, update, weight, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(CHAINED)
    x = tl.load(residual + offsets, inside, 0.0)
    if update is not None:
        addend = tl.load(update + offsets, inside, 0.0)
        x = (x.to(tl.float32) + addend.to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, _rms_norm(x, gain, eps, SIZE), inside)


@triton.jit
def norm_columns(x, row_stride, weight, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Normalize the first SIZE columns of each row in place."""
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    pointers = x + tl.program_id(0).to(tl.int64) * row_stride + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(CHAINED)
    tl.store(pointers, _rms_norm(tl.load(pointers, inside, 0.0), gain, eps, SIZE), inside)


@triton.jit
def _store_kv(pointers, x, mask):
    """What attention would read back as infinite is stored as NaN. Such a key may score -inf, and leave no trace."""
    read_back = x.to(pointers.dtype.element_ty).to(x.dtype).to(tl.float32)
    tl.store(pointers, tl.where(tl.abs(read_back) < INFINITY, x, float("nan")), mask)


@triton.jit
def _hadamard(low, high, STEPS: tl.constexpr):
    """The transform that `AttentionLayer` describes, of order 2 ** STEPS, on the float32 halves of some heads."""
    columns = tl.broadcast_to(tl.arange(0, low.shape[1])[None, :], low.shape)
    for power in tl.static_range(STEPS - 1):
        partners = columns ^ (1 << power)
        signs = tl.where(columns < partners, 1.0, -1.0)
        low = tl.gather(low, partners, 1) + low * signs
        high = tl.gather(high, partners, 1) + high * signs
    return (low + high) * SQRT_HALF**STEPS, (low - high) * SQRT_HALF**STEPS


@triton.jit
def _magnitude(x):
    """NaN counts as infinite, because `tl.max` would pass over it."""
    return tl.where(x == x, tl.abs(x), INFINITY)


@triton.jit
def _code(x):
    """The addition rounds to the nearest integer, and leaves that in the lowest bits."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _quantize(low, high):
    """The halves of some heads -> their codes, and a scale for each head"""
    largest = tl.max(tl.maximum(_magnitude(low), _magnitude(high)), 1, keep_dims=True)
    scale = tl.maximum(largest / LARGEST_CODE, LEAST_SCALE)
    return _code(low / scale), _code(high / scale), tl.where(largest < INFINITY, scale, float("nan"))


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"], do_not_specialize=["first_head"])
def rope_store(
    qkv,  # [T, H + 2G, SIZE]
    rope,  # [context, 2, SIZE / 2]
    qk_norm,  # [2, SIZE] or None
    query_scales,  # [context] or None
    positions,
    slots,  # [T, SLOTS_PER_TOKEN]
    q,  # [T, H, SIZE]
    pool,  # [2, HEADS_PER_SLOT, slots, SIZE]
    first_head,  # None for a layer whose KV is in the tokens' own slots
    scales,  # [2, HEADS_PER_SLOT, slots] float32 among the codes of an int8 pool, or None
    value_scale_stride: tl.int64,
    value_stride: tl.int64,
    head_stride: tl.int64,
    slot_stride,
    eps,
    HEADS_PER_SLOT: tl.constexpr,
    SLOTS_PER_TOKEN: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,  # 0 for a layer that stores no KV
    SIZE: tl.constexpr,
    HADAMARD_STEPS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes BLOCK_HEADS of one token's query, key and value heads, each as a low and a high half."""
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < H + 2 * G) & (columns < HALF)
    is_query = heads < H
    is_value = heads >= H + G
    position = tl.load(positions + token).to(tl.int64)
    if first_head is None:
        slot = tl.load(slots + token).to(tl.int64)
    elif G > 0:
        slot = tl.load(slots + token * SLOTS_PER_TOKEN + (first_head + heads % G) // HEADS_PER_SLOT).to(tl.int64)
    angles = rope + position * SIZE + columns
    cos = tl.load(angles, columns < HALF, 0.0)
    sin = tl.load(angles + HALF, columns < HALF, 0.0)
    if query_scales is not None:
        factors = tl.where(is_query, tl.load(query_scales + position), 1.0)
        cos = cos * factors
        sin = sin * factors
    await_inputs(CHAINED)

    source = qkv + (token * (H + 2 * G) + heads) * SIZE + columns
    raw_low = tl.load(source, inside, 0.0)
    raw_high = tl.load(source + HALF, inside, 0.0)
    low = raw_low.to(tl.float32)
    high = raw_high.to(tl.float32)
    if qk_norm is not None or NORMS_VALUES:
        factor = inverse_rms(tl.sum(low * low + high * high, 1, keep_dims=True), eps, SIZE)
    value_low = (low * factor).to(raw_low.dtype) if NORMS_VALUES else raw_low
    value_high = (high * factor).to(raw_low.dtype) if NORMS_VALUES else raw_high
    if qk_norm is not None:
        gain = qk_norm + tl.where(is_query, 0, SIZE) + columns
        low *= factor * tl.load(gain, inside, 0.0).to(tl.float32)
        high *= factor * tl.load(gain + HALF, inside, 0.0).to(tl.float32)
    new_low = tl.where(is_value, value_low, (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, value_high, (high * cos + low * sin).to(raw_low.dtype))
    if scales is not None:
        spread_low, spread_high = _hadamard(new_low.to(tl.float32), new_high.to(tl.float32), HADAMARD_STEPS)
        new_low = tl.where(is_value, new_low.to(tl.float32), spread_low)
        new_high = tl.where(is_value, new_high.to(tl.float32), spread_high)

    to_q = q + (token * H + heads) * SIZE + columns
    tl.store(to_q, new_low, inside & is_query)
    tl.store(to_q + HALF, new_high, inside & is_query)
    if G > 0:
        kv_heads = heads % G  # H is a multiple of G, so this holds for keys and values alike
        if first_head is not None:
            kv_heads = (first_head + kv_heads) % HEADS_PER_SLOT
        to_pool = pool + is_value.to(tl.int64) * value_stride + kv_heads * head_stride + slot * slot_stride + columns
        if scales is None:
            _store_kv(to_pool, new_low, inside & (heads >= H))
            _store_kv(to_pool + HALF, new_high, inside & (heads >= H))
        else:
            is_stored = (heads >= H) & (heads < H + 2 * G)
            low_codes, high_codes, head_scales = _quantize(new_low, new_high)
            tl.store(to_pool, low_codes, inside & is_stored)
            tl.store(to_pool + HALF, high_codes, inside & is_stored)
            cell = (kv_heads * head_stride + slot * slot_stride) // 4
            tl.store(scales + is_value.to(tl.int64) * value_scale_stride + cell, head_scales, is_stored)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * SQRT_HALF))
    elif ACTIVATION == "gelu_tanh":
        angle = (x + 0.044715 * x * x * x) * SQRT_2_OVER_PI
        y = x * tl.sigmoid(2.0 * angle)  # (1 + tanh(a)) / 2 equals sigmoid(2a)
    elif ACTIVATION == "relu":
        y = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        y = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) * x
    return y


@triton.jit
def _unless_overflowed(x, bounded):
    """A bound would otherwise turn infinity or NaN into a number like any other."""
    return tl.where(tl.abs(x) < INFINITY, bounded, x)


@triton.jit
def apply_gate(pairs, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr = None, ALPHA: tl.constexpr = None):
    """[M, 2N] float32, with gate and up interleaved -> [M, N] activation(gate) * up

    The activation "clamped" stands for `interface.ClampedGate(LIMIT, ALPHA)`.
    """
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    if ACTIVATION == "clamped":
        gate = _unless_overflowed(gate, tl.minimum(gate, LIMIT))
        up = _unless_overflowed(up, tl.minimum(tl.maximum(up, -LIMIT), LIMIT))
        gated = gate * tl.sigmoid(ALPHA * gate) * (up + 1.0)
    else:
        gated = _activate(gate, ACTIVATION) * up
    return gated


@triton.jit
def _row_block(SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The offsets of this program's block in a [T, SIZE] tensor, and which of them lie inside the row."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE


@triton.jit
def activate_multiply(
    pairs,  # [T, 2 * SIZE], with gate and up interleaved
    out,  # [T, SIZE]
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    sources, readable = _row_block(2 * SIZE, 2 * BLOCK)
    targets, writable = _row_block(SIZE, BLOCK)
    await_inputs(CHAINED)
    x = tl.load(pairs + sources[None, :], readable[None, :], 0.0)
    tl.store(out + targets[None, :], apply_gate(x.to(tl.float32), ACTIVATION, LIMIT, ALPHA), writable[None, :])


@triton.jit
def add(x, update, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    offsets, inside = _row_block(SIZE, BLOCK)
    await_inputs(CHAINED)
    addend = tl.load(update + offsets, inside).to(tl.float32)
    tl.store(x + offsets, tl.load(x + offsets, inside).to(tl.float32) + addend, inside)


@triton.jit
def scale(x, factor, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    offsets, inside = _row_block(SIZE, BLOCK)
    await_inputs(CHAINED)
    tl.store(x + offsets, tl.load(x + offsets, inside).to(tl.float32) * factor, inside)


@triton.jit
def soft_cap(x, cap, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    offsets, inside = _row_block(SIZE, BLOCK)
    await_inputs(CHAINED)
    logits = tl.load(x + offsets, inside).to(tl.float32)
    tanh = 2.0 * tl.sigmoid(logits * (2.0 / cap)) - 1.0
    tl.store(x + offsets, _unless_overflowed(logits, cap * tanh), inside)


@triton.jit
def multiply_by_gate(
    x,  # [T, SIZE]
    gate,  # [T, 1] or [T, SIZE], perhaps some columns of a wider tensor
    gate_stride,
    ACTIVATION: tl.constexpr,
    IS_WIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    offsets, inside = _row_block(SIZE, BLOCK)
    gate_row = gate + tl.program_id(0).to(tl.int64) * gate_stride
    await_inputs(CHAINED)
    logits = (
        tl.load(gate_row + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), inside) if IS_WIDE else tl.load(gate_row)
    )
    factor = _activate(logits.to(tl.float32), ACTIVATION)
    tl.store(x + offsets, tl.load(x + offsets, inside).to(tl.float32) * factor, inside)
