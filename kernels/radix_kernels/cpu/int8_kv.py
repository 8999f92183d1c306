"""What the kernels of attention do only for a pool of int8. `interface.AttentionLayer` defines it.

A vector's scale is found by its distance from the codes, in bytes, which is the same for all keys of a layer, and for
all its values.
"""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir
from numba import types

from radix_kernels import cells
from radix_kernels.cpu.compiler import Floats, Pointer, Stored, inline, instruction, subroutine
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import (
    F32,
    FLOATS,
    I64,
    emit_fma,
    fma,
    lane_max,
    lane_sum,
    load_some,
    maximum,
    shuffle,
    splat,
    store_some,
)

_hadamard_order = inline(cells.hadamard_order)


@instruction
def is_int8(_: Any, pointer: Any) -> Any:
    """A constant, so that the kernel for one type of pool has none of the other's code."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.storage == "int8")


@instruction
def scale_of(_: Any, codes: Any, distance: Any) -> Any:
    """A pointer to the scale."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.bitcast(builder.gep(args[0], [args[1]]), F32.as_pointer())

    return Pointer("float32")(codes, types.int64), emit


@instruction
def _mix_lanes(_: Any, vector: Any, run: Any) -> Any:
    """Those steps of `hadamard` whose pairs lie within a vector."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        x = args[0]
        for power in range(LANES.bit_length() - 1):
            distance = 1 << power
            partners = shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)])
            signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            is_needed = builder.icmp_signed("<", I64(distance), args[1])
            x = builder.select(is_needed, emit_fma(builder, x, signs, partners), x)
        return x

    return vector(vector, types.int64), emit


@inline
def _mix_pairs(x: Floats, size: int, distance: int, factor: float) -> None:
    """Replace each pair of columns that lie so far apart by their sum and their difference."""
    for first in range(0, size, 2 * distance):
        for i in range(first, first + distance, LANES):
            left = first + distance - i
            low = load_some(x + i, left)
            high = load_some(x + distance + i, left)
            store_some(x + i, (low + high) * splat(factor), left)
            store_some(x + distance + i, (low - high) * splat(factor), left)


@subroutine
def hadamard(x: Floats, size: int) -> None:
    """Transform a head in place."""
    order = _hadamard_order(size)
    run = order // 2
    for i in range(0, size, LANES):
        store_some(x + i, _mix_lanes(load_some(x + i, size - i), run), size - i)
    distance = LANES
    while distance < run:
        _mix_pairs(x, size, distance, 1.0)
        distance *= 2
    _mix_pairs(x, size, size // 2, 1 / math.sqrt(order))


@subroutine
def quantize(codes: Stored, scale_distance: int, x: Floats, size: int) -> None:
    zeros = splat(0.0)
    largest = zeros
    zeros_or_nan = zeros
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        largest = maximum(largest, maximum(value, zeros - value))
        zeros_or_nan = fma(value, zeros, zeros_or_nan)  # 0 * inf is NaN too
    scale = max(lane_max(largest) / cells.LARGEST_CODE, cells.LEAST_SCALE)
    for i in range(0, size, LANES):
        store_some(codes + i, load_some(x + i, size - i) / splat(scale), size - i)
    scale_of(codes, scale_distance)[0] = scale + lane_sum(zeros_or_nan)
