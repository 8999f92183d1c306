"""The kernels that take each token by itself: sums, scales, norms, and RoPE with the KV store."""

from __future__ import annotations

import math
import struct

import numpy as np

from radix_kernels.cpu.activations import gelu_tanh, sigmoid, tanh
from radix_kernels.cpu.compiler import Floats, Ints, Stored, address_of, inline, subroutine
from radix_kernels.cpu.int8_kv import hadamard, is_int8, quantize
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import LOG2_E, Vector, fma, lane_sum, load_some, splat, store_some

_TOKENS_PER_ITEM = 8


def token_items(tokens: int) -> int:
    """The number of items of a task whose kernel loops over `tokens_of`."""
    return math.ceil(tokens / _TOKENS_PER_ITEM)


@inline
def tokens_of(item: int, tokens: int) -> range:
    return range(item * _TOKENS_PER_ITEM, min((item + 1) * _TOKENS_PER_ITEM, tokens))


def float_bits(value: float) -> int:
    """A task's arguments are all integers, so a float travels as its bits."""
    return struct.unpack("q", struct.pack("d", value))[0]


@inline
def float_from_bits(bits: int) -> np.float64:
    return np.int64(bits).view(np.float64)


@inline
def _add_row(row: Floats, update: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        store_some(row + i, load_some(row + i, size - i) + load_some(update + i, size - i), size - i)


@inline
def scale_row(row: Floats, factor: Vector, size: int) -> None:
    for i in range(0, size, LANES):
        store_some(row + i, load_some(row + i, size - i) * factor, size - i)


@inline
def sum_of_squares(x: Floats, size: int) -> float:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares = fma(value, value, squares)
    return lane_sum(squares)


@inline
def _inverse_rms(x: Floats, size: int, eps_bits: int) -> Vector:
    mean = sum_of_squares(x, size) / size + float_from_bits(eps_bits)
    return splat(1 / math.sqrt(mean) if mean < math.inf else math.nan)  # 0 would hide that the squares overflowed


@subroutine
def normalize(out: Floats, x: Floats, weight: Floats, size: int, eps_bits: int) -> None:
    factor = _inverse_rms(x, size, eps_bits)
    for i in range(0, size, LANES):
        store_some(out + i, load_some(x + i, size - i) * factor * load_some(weight + i, size - i), size - i)


def add(item: int, _: Floats, x: Floats, update: Floats, tokens: int, size: int) -> None:
    for token in tokens_of(item, tokens):
        _add_row(x + token * size, update + token * size, size)


def scale(item: int, _: Floats, x: Floats, factor_bits: int, tokens: int, size: int) -> None:
    for token in tokens_of(item, tokens):
        scale_row(x + token * size, splat(float_from_bits(factor_bits)), size)


def sigmoid_gate(item: int, _: Floats, x: Floats, gate: Floats, tokens: int, size: int) -> None:
    for token in tokens_of(item, tokens):
        scale_row(x + token * size, sigmoid(splat(gate[token])), size)


def sigmoid_gate_columns(item: int, _: Floats, x: Floats, gate: Floats, tokens: int, size: int) -> None:
    for token in tokens_of(item, tokens):
        end = (token + 1) * size
        for i in range(token * size, end, LANES):
            store_some(x + i, load_some(x + i, end - i) * sigmoid(load_some(gate + i, end - i)), end - i)


def gelu_gate(item: int, _: Floats, x: Floats, gate: Floats, tokens: int, size: int) -> None:
    for token in tokens_of(item, tokens):
        end = (token + 1) * size
        for i in range(token * size, end, LANES):
            store_some(x + i, load_some(x + i, end - i) * gelu_tanh(load_some(gate + i, end - i)), end - i)


def soft_cap(item: int, _: Floats, x: Floats, cap_bits: int, tokens: int, size: int) -> None:
    cap = float_from_bits(cap_bits)
    for token in tokens_of(item, tokens):
        end = (token + 1) * size
        for i in range(token * size, end, LANES):
            store_some(x + i, tanh(load_some(x + i, end - i) * splat(1 / cap)) * splat(cap), end - i)


def norm_columns(
    item: int, _: Floats, x: Floats, first: int, weight: Floats, columns: int, eps_bits: int, tokens: int, size: int
) -> None:
    for token in tokens_of(item, tokens):
        part = x + token * size + first
        normalize(part, part, weight, columns, eps_bits)


def add_norm(
    item: int,
    _: Floats,
    residual: Floats,
    update: Floats,
    out: Floats,
    weight: Floats,
    eps_bits: int,
    tokens: int,
    size: int,
) -> None:
    for token in tokens_of(item, tokens):
        row = residual + token * size
        if address_of(update):
            _add_row(row, update + token * size, size)
        normalize(out + token * size, row, weight, size, eps_bits)


@subroutine
def _rotate(out: Stored, x: Floats, angles: Floats, half: int, factor: float) -> None:
    for i in range(0, half, LANES):
        left = half - i
        cos = load_some(angles + i, left)
        sin = load_some(angles + half + i, left)
        low = load_some(x + i, left)
        high = load_some(x + half + i, left)
        store_some(out + i, (low * cos - high * sin) * splat(factor), left)
        store_some(out + half + i, (high * cos + low * sin) * splat(factor), left)


@inline
def _replace_infinities(key: Stored, size: int) -> None:
    """Turn them into NaN. An infinite key may score -inf, and would then be ignored without a trace."""
    for i in range(0, size, LANES):
        stored = load_some(key + i, size - i)
        store_some(key + i, fma(stored, splat(0.0), stored), size - i)  # 0 * inf is NaN


@inline
def _store_scaled(out: Stored, x: Floats, factor: Vector, size: int) -> None:
    for i in range(0, size, LANES):
        store_some(out + i, load_some(x + i, size - i) * factor, size - i)


def rope_store(
    item: int,
    scratch: Floats,
    q: Floats,
    qkv: Floats,
    rope: Floats,
    query_scales: Floats,
    qk_norm: Floats,
    norms_values: int,
    eps_bits: int,
    keys: Stored,
    values: Stored,
    head_stride: int,
    slot_stride: int,
    first_head: int,
    heads_per_slot: int,
    key_scale_distance: int,
    value_scale_distance: int,
    positions: Ints,
    slots: Ints,
    slots_per_token: int,
    tokens: int,
    num_query: int,
    num_kv: int,
    size: int,
) -> None:
    """q comes out scaled, so that its product with a key is the base-2 logarithm of that key's weight."""
    for token in tokens_of(item, tokens):
        angles = rope + positions[token] * size
        q_factor = LOG2_E / math.sqrt(size)
        if address_of(query_scales):
            q_factor *= query_scales[positions[token]]
        for head in range(num_query + num_kv):
            is_query = head < num_query
            source = qkv + (token * (num_query + 2 * num_kv) + head) * size
            x = source
            if address_of(qk_norm):
                x = scratch
                normalize(x, source, qk_norm if is_query else qk_norm + size, size, eps_bits)
            if is_query:
                query = q + (token * num_query + head) * size
                _rotate(query, x, angles, size // 2, q_factor)
                if is_int8(keys):
                    hadamard(query, size)
                continue
            slot_number, head_in_slot = divmod(first_head + head - num_query, heads_per_slot)
            place = head_in_slot * head_stride + slots[token * slots_per_token + slot_number] * slot_stride
            value = source + num_kv * size
            v_factor = _inverse_rms(value, size, eps_bits) if norms_values else splat(1.0)
            if is_int8(keys):
                _rotate(scratch, x, angles, size // 2, 1.0)
                hadamard(scratch, size)
                quantize(keys + place, key_scale_distance, scratch, size)
                _store_scaled(scratch, value, v_factor, size)
                quantize(values + place, value_scale_distance, scratch, size)
            else:
                _rotate(keys + place, x, angles, size // 2, 1.0)
                _replace_infinities(keys + place, size)
                _store_scaled(values + place, value, v_factor, size)
