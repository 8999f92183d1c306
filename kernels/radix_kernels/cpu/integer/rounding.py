"""Rounds activations to int8, into the records that `geometry` describes.

The records of a step are [groups, rows, words], so that a product walks through those of one group in a line.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from radix_kernels.cpu.compiler import Floats, Ints, Stored, address_of, ceil_div, instruction, subroutine
from radix_kernels.cpu.integer.dots import every
from radix_kernels.cpu.integer.geometry import MAX_ACTIVATION, Geometry, geometry_of
from radix_kernels.cpu.integer.unpacking import load_as
from radix_kernels.cpu.vector import F32, I32, I64, shuffle
from radix_kernels.layouts import GROUP

_GROUP_FLOATS = ir.VectorType(F32, GROUP)
_GROUP_INTS = ir.VectorType(I32, GROUP)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the lowest bits
_ROUNDER_BITS = 0x4B400000
_LEAST_SIZE = 1e-20  # of a group's largest value, so that no scale is infinite, or slow for being subnormal


def _lanes(builder: Any, value: Any, first: int, count: int) -> Any:
    return shuffle(builder, value, value, range(first, first + count))


def _folded(builder: Any, value: Any, combine: Callable[[Any, Any], Any], count: int) -> Any:
    """Combine the two halves of a vector again and again, until `count` lanes are left."""
    while (half := value.type.count // 2) >= count:
        value = combine(_lanes(builder, value, 0, half), _lanes(builder, value, half, half))
    return value


def _spread(builder: Any, single: Any) -> Any:
    return shuffle(builder, single, single, [0] * GROUP)


def _round(builder: Any, values: Any) -> tuple[Any, Any]:
    """The whole numbers, and their scale as a vector of one lane. It is not finite if any of the values is not."""

    def larger(a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    # As integers, the bits of sizes are in the order of the sizes, and NaN is the largest.
    sizes = builder.and_(builder.bitcast(values, _GROUP_INTS), every(_GROUP_INTS, 0x7FFFFFFF))
    least = builder.bitcast(every(ir.VectorType(F32, 1), _LEAST_SIZE), ir.VectorType(I32, 1))
    largest = builder.bitcast(larger(_folded(builder, sizes, larger, 1), least), ir.VectorType(F32, 1))
    inverse = builder.fdiv(every(largest.type, MAX_ACTIVATION), largest)
    shifted = builder.fadd(builder.fmul(values, _spread(builder, inverse)), every(_GROUP_FLOATS, _ROUNDER))
    whole = builder.sub(builder.bitcast(shifted, _GROUP_INTS), every(_GROUP_INTS, _ROUNDER_BITS))
    return whole, builder.fmul(largest, every(largest.type, 1 / MAX_ACTIVATION))


def _emit_record(builder: Any, geometry: Geometry, record: Any, values: Any) -> None:
    def put(word: int, value: Any) -> None:
        builder.store(value, builder.bitcast(builder.gep(record, [I64(word)]), value.type.as_pointer()), align=4)

    dot = geometry.dot
    if dot.depths == 1:
        numbers = values
        scale = every(ir.VectorType(F32, 1), 1.0)
        put(0, values)
    else:
        numbers, scale = _round(builder, values)
        put(0, builder.trunc(numbers, ir.VectorType(ir.IntType(32 // dot.depths), GROUP)))
    put(geometry.scale_word, scale)

    add = builder.fadd if dot.depths == 1 else builder.add
    size = GROUP // geometry.parts
    for part in range(geometry.parts):
        by_depth = _folded(builder, _lanes(builder, numbers, part * size, size), add, 4)
        halves = add(shuffle(builder, by_depth, by_depth, [0, 2]), shuffle(builder, by_depth, by_depth, [1, 3]))
        total = _folded(builder, halves, add, 1)
        if geometry.zero:
            sums = builder.trunc(halves, ir.VectorType(ir.IntType(16), 2)) if dot.sum_bits == 16 else total
            put(geometry.first_start_word + part, builder.mul(sums, every(sums.type, -geometry.zero)))
        if geometry.layout.offsets:
            as_float = total if dot.depths == 1 else builder.sitofp(total, scale.type)
            put(geometry.first_sum_word + part, builder.fneg(builder.fmul(as_float, scale)))


@instruction
def _round_group(_: Any, records: Any, index: Any, values: Any, weights: Any) -> Any:
    """Write record number `index`. `weights` only tells the layout."""
    geometry = geometry_of(weights.storage)

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        record = builder.gep(args[0], [builder.mul(args[1], I64(geometry.record_words))])
        _emit_record(builder, geometry, record, load_as(builder, _GROUP_FLOATS, args[2], 0))

    return types.void(records, types.int64, values, weights), emit


@subroutine
def round_row(
    records: Ints, row: int, stride: int, x: Floats, depth: int, inputs: Ints, spare: Floats, weights: Stored
) -> None:
    """`stride` records lie between those of two groups. `inputs` may be null; `spare` has room for a group."""
    for group in range(ceil_div(depth, GROUP)):
        first = group * GROUP
        values = x + first
        if address_of(inputs) or first + GROUP > depth:
            values = spare
            for i in range(GROUP):
                values[i] = 0
            for i in range(min(GROUP, depth - first)):
                values[i] = x[inputs[first + i] if address_of(inputs) else first + i]
        _round_group(records, group * stride + row, values, weights)
