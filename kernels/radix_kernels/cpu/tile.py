"""The one matrix product, which serves the layers' weights and both products of attention.

Each output is a single chain of multiply-adds, from zero and in the order of the depth. Lanes and rows only hold
different outputs side by side, so an output's bits do not depend on the tile that it falls into.

A *panel* is a [depth, LANES] slice of the right-hand matrix, contiguous in memory.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import Floats, Stored, instruction, subroutine
from radix_kernels.cpu.target import LANES, TILE_ROWS
from radix_kernels.cpu.vector import F32, FLOATS, I32, I64, call, emit_fma, emit_load, emit_splat, shuffle

_BYTES = ir.IntType(8).as_pointer()


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, _BYTES), read, keep, data)


@instruction
def prefetch(_: Any, pointer: Any) -> Any:
    """A hint, which is harmless at any address."""
    return types.void(pointer), lambda _c, builder, _s, args: _emit_prefetch(builder, args[0])


def _emit_tile(builder: Any, rows: int, storage: str, args: Any) -> None:
    out, out_stride, x, x_stride, panel, depth, ahead, ahead_stride = args

    def element(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    sums = [cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in range(rows)]
    x_rows = [element(x, I64(row), x_stride) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        _emit_prefetch(builder, element(ahead, loop.index, ahead_stride))
        weights = emit_load(builder, element(panel, loop.index, I64(LANES)), storage)
        for x_row, total in zip(x_rows, sums, strict=True):
            value = emit_splat(builder, builder.load(builder.gep(x_row, [loop.index])))
            builder.store(emit_fma(builder, value, weights, builder.load(total)), total)
    for row, total in enumerate(sums):
        place = builder.bitcast(element(out, I64(row), out_stride), FLOATS.as_pointer())
        builder.store(builder.load(total), place, align=4)


@instruction
def _tiles(_: Any, rows: Any, operands: Any) -> Any:
    """One loop for each height, so that the sums are registers."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(height))):
                _emit_tile(builder, height, operands[4].storage, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, operands), emit


@subroutine
def multiply(
    rows: int,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    panel: Stored,
    depth: int,
    ahead: Stored,
    ahead_stride: int,
) -> None:
    """out[:rows, :LANES] = x[:rows, :depth] @ panel, for at most TILE_ROWS rows. Step k prefetches `ahead[k]`."""
    _tiles(rows, (out, out_stride, x, x_stride, panel, depth, ahead, ahead_stride))


@instruction
def transpose(_: Any, panel: Any, source: Any, stride: Any) -> Any:
    """panel[:4, :LANES] = source[:LANES, :4].T, with shuffles that stay inside 128 bits, which all CPUs do fast."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        def gather(first: int) -> Any:
            rows = [builder.gep(args[1], [builder.mul(I64(row), args[2])]) for row in range(first, LANES, 4)]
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

    return types.void(panel, source, types.int64), emit
