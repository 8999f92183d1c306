"""The fused operations between a layer's products.

Each program works on one token, in float32, so a token's result never depends on its batch.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs


@triton.jit
def add_norm(residual, update, weight, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(CHAINED)
    x = tl.load(residual + at, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + eps) * gain, inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rope_store(
    qkv,  # [T, H + 2G, SIZE]
    rope,  # [context, 2, SIZE / 2]
    qk_norm,  # [2, SIZE] or None
    positions,
    slots,
    q,  # [T, H, SIZE]
    pool,  # [2, G, slots, SIZE]
    value_stride: tl.int64,
    head_stride: tl.int64,
    slot_stride,
    eps,
    H: tl.constexpr,
    G: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
):
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < H + 2 * G) & (columns < HALF)
    is_query, is_value = heads < H, heads >= H + G
    angles = rope + tl.load(positions + token).to(tl.int64) * SIZE + columns
    cos, sin = tl.load(angles, columns < HALF, 0.0), tl.load(angles + HALF, columns < HALF, 0.0)
    slot = tl.load(slots + token).to(tl.int64)
    await_inputs(CHAINED)

    source = qkv + (token * (H + 2 * G) + heads) * SIZE + columns
    raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        gain = qk_norm + tl.where(is_query, 0, SIZE) + columns
        low *= scale * tl.load(gain, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(gain + HALF, inside, 0.0).to(tl.float32)
    new_low = tl.where(is_value, raw_low, (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, raw_high, (high * cos + low * sin).to(raw_low.dtype))

    to_q = q + (token * H + heads) * SIZE + columns
    tl.store(to_q, new_low, inside & is_query)
    tl.store(to_q + HALF, new_high, inside & is_query)
    # H is a multiple of G, so `heads % G` is the KV head of a key and of a value alike.
    to_pool = pool + is_value.to(tl.int64) * value_stride + heads % G * head_stride + slot * slot_stride + columns
    tl.store(to_pool, new_low, inside & (heads >= H))
    tl.store(to_pool + HALF, new_high, inside & (heads >= H))


@triton.jit
def gated(pairs):
    """[M, 2N] float32, gate and up taking turns -> [M, N] silu(gate) * up"""
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def silu_multiply(pairs, out, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    await_inputs(CHAINED)
    sources = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    x = tl.load(pairs + token * 2 * SIZE + sources, sources < 2 * SIZE, 0.0)
    columns = first + tl.arange(0, BLOCK)[None, :]
    tl.store(out + token * SIZE + columns, gated(x.to(tl.float32)), columns < SIZE)
