"""The kernels that take each token by itself: the residual sum with its norm, and RoPE with the KV store."""

from __future__ import annotations

import math
import struct

import numpy as np

from radix_kernels.cpu.compiler import Floats, Ints, Stored, subroutine
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import LOG2_E, fma, lane_sum, load_some, splat, store_some

TOKENS_PER_ITEM = 8


def float_bits(value: float) -> int:
    """A task's arguments are all integers."""
    return struct.unpack("q", struct.pack("d", value))[0]


@subroutine
def _normalize(out: Floats, x: Floats, weight: Floats, size: int, eps_bits: int) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares = fma(value, value, squares)
    scale = splat(1 / math.sqrt(lane_sum(squares) / size + np.int64(eps_bits).view(np.float64)))
    for i in range(0, size, LANES):
        store_some(out + i, load_some(x + i, size - i) * scale * load_some(weight + i, size - i), size - i)


def add_norm(
    item: int,
    _: Floats,
    out: Floats,
    residual: Floats,
    weight: Floats,
    update: Floats,
    has_update: int,
    tokens: int,
    size: int,
    eps_bits: int,
) -> None:
    for token in range(item * TOKENS_PER_ITEM, min((item + 1) * TOKENS_PER_ITEM, tokens)):
        row = residual + token * size
        if has_update:
            for i in range(0, size, LANES):
                total = load_some(row + i, size - i) + load_some(update + token * size + i, size - i)
                store_some(row + i, total, size - i)
        _normalize(out + token * size, row, weight, size, eps_bits)


@subroutine
def _rotate(out: Stored, x: Floats, angles: Floats, half: int, scale: float) -> None:
    for i in range(0, half, LANES):
        left = half - i
        cos, sin = load_some(angles + i, left), load_some(angles + half + i, left)
        low, high = load_some(x + i, left), load_some(x + half + i, left)
        store_some(out + i, (low * cos - high * sin) * splat(scale), left)
        store_some(out + half + i, (high * cos + low * sin) * splat(scale), left)


def rope_store(
    item: int,
    normed: Floats,
    q: Floats,
    qkv: Floats,
    rope: Floats,
    qk_norm: Floats,
    has_norm: int,
    eps_bits: int,
    keys: Stored,
    values: Stored,
    head_stride: int,
    positions: Ints,
    slots: Ints,
    tokens: int,
    num_query: int,
    num_kv: int,
    size: int,
) -> None:
    """q comes out scaled, so that its product with a key is the base-2 logarithm of that key's weight."""
    for token in range(item * TOKENS_PER_ITEM, min((item + 1) * TOKENS_PER_ITEM, tokens)):
        angles = rope + positions[token] * size
        for head in range(num_query + num_kv):
            x = source = qkv + (token * (num_query + 2 * num_kv) + head) * size
            if has_norm:
                x = normed
                _normalize(x, source, qk_norm + (0 if head < num_query else size), size, eps_bits)
            if head < num_query:
                _rotate(q + (token * num_query + head) * size, x, angles, size // 2, LOG2_E / math.sqrt(size))
                continue
            place = (head - num_query) * head_stride + slots[token] * size
            _rotate(keys + place, x, angles, size // 2, 1.0)
            for i in range(0, size, LANES):
                store_some(values + place + i, load_some(source + num_kv * size + i, size - i), size - i)
