"""The one matrix product, which serves the layers' weights and both products of attention.

Each output is a single chain of multiply-adds, from zero and in the order of the depth. Lanes and rows only hold
different outputs side by side, so an output's bits do not depend on the tile that it falls into.

A *panel* is a [depth, LANES] slice of the right-hand matrix. Its rows may be dealt out in turn to PLANES distant places,
because a core reads several streams from memory faster than one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.vector import F32, FLOATS, I32, I64, call, emit_fma, emit_load, emit_splat, shuffle

PLANES = 4

_BYTES = ir.IntType(8).as_pointer()


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, _BYTES), read, keep, data)


@instruction
def prefetch(_: Any, pointer: Any) -> Any:
    """A hint, which is harmless at any address."""
    return types.void(pointer), lambda _c, builder, _s, args: _emit_prefetch(builder, args[0])


def _emit_opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, from an empty piece of assembly that LLVM can neither see through nor move a load across.

    Otherwise it gives each unrolled step pointers of its own, and hoists their loads, until the sums spill.
    """
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0,~{memory}", [pointer], side_effect=True)


def _emit_advance(builder: Any, cursor: Any, count: Any) -> Any:
    pointer = builder.load(cursor)
    builder.store(_emit_opaque(builder, builder.gep(pointer, [count])), cursor)
    return pointer


def _emit_tile(builder: Any, rows: int, storage: str, args: Any) -> None:
    out, out_stride, x, x_stride, depth, first_row, plane_stride, stride, *prefetching = args

    def element(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows)]
    x_rows = [_emit_opaque(builder, element(x, I64(row), x_stride)) for row in range(rows)]
    panel = cgutils.alloca_once_value(builder, first_row)
    ahead = cgutils.alloca_once_value(builder, prefetching[0]) if prefetching else None

    def step(k: Any, onward: Any) -> None:
        weights = emit_load(builder, _emit_advance(builder, panel, onward), storage)
        for x_row, total in zip(x_rows, sums, strict=True):
            value = emit_splat(builder, builder.load(builder.gep(x_row, [k])))
            builder.store(emit_fma(builder, value, weights, builder.load(total)), total)

    def distance(plane: int, turn: Any) -> Any:
        return plane_stride if plane < PLANES - 1 else builder.sub(turn, builder.mul(plane_stride, I64(plane)))

    whole = builder.and_(depth, I64(-PLANES))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(PLANES)) as (k, _):
        for plane in range(PLANES):
            if prefetching:
                _emit_prefetch(builder, _emit_advance(builder, ahead, distance(plane, prefetching[1])))
            step(builder.add(k, I64(plane)), distance(plane, stride))
    with cgutils.for_range_slice(builder, whole, depth, I64(1)) as (k, _):
        step(k, plane_stride)
    for row, total in enumerate(sums):
        place = builder.bitcast(element(out, I64(row), out_stride), FLOATS.as_pointer())
        builder.store(builder.load(total), place, align=4)


@instruction
def multiply(_: Any, rows: Any, operands: Any) -> Any:
    """out[:rows, :LANES] = x[:rows, :depth] @ panel, for at most TILE_ROWS rows.

    The operands are (out, out_stride, x, x_stride, depth, panel, plane_stride, stride). Row k of the panel is at
    `panel + k % PLANES * plane_stride + k // PLANES * stride`. Two more operands, which stand for `panel` and `stride`,
    give addresses to prefetch meanwhile.
    """

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        for height in range(1, TILE_ROWS + 1):  # a loop for each, so that the sums are registers
            with builder.if_then(builder.icmp_signed("==", args[0], I64(height))):
                _emit_tile(builder, height, operands[5].storage, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, types.unliteral(operands)), emit


@instruction
def transpose(_: Any, panel: Any, source: Any) -> Any:
    """panel[:4] = source[:LANES, :4].T, both LANES wide. The shuffles stay inside 128 bits, which is fast anywhere."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        def gather(first: int) -> Any:
            rows = [builder.gep(args[1], [I64(row * LANES)]) for row in range(first, LANES, 4)]
            parts = [builder.load(builder.bitcast(row, ir.VectorType(F32, 4).as_pointer()), align=4) for row in rows]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
            return parts[0]

        def mix(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
            return shuffle(builder, a, b, [quad + lane for quad in range(0, LANES, 4) for lane in pattern])

        a, b, c, d = map(gather, range(4))
        for half in (0, 2):
            weave = half, LANES + half, half + 1, LANES + half + 1
            upper, lower = mix(a, b, weave), mix(c, d, weave)
            for odd in (0, 1):
                column = mix(upper, lower, (2 * odd, 2 * odd + 1, LANES + 2 * odd, LANES + 2 * odd + 1))
                place = builder.gep(args[0], [I64((half + odd) * LANES)])
                builder.store(column, builder.bitcast(place, FLOATS.as_pointer()), align=4)

    return types.void(panel, source), emit
