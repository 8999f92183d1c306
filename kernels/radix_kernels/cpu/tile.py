"""The one matrix product, which serves the layers' weights and both products of attention.

Each output is a single chain of multiply-adds, from zero and in the order of the depth. Lanes and rows only hold
different outputs side by side, so an output's bits do not depend on the tile that it falls into.

A *panel* is a [depth, LANES] slice of the right-hand matrix. Its rows may be dealt out to PLANES distant places,
because a core reads several streams from memory faster than one.
"""

from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.target import LANES, PAIRED_ROWS, TILE_ROWS
from radix_kernels.cpu.vector import F32, FLOATS, HIGH_HALF, I32, I64, call, emit_fma, emit_load, emit_splat, shuffle

PLANES = 4

_PANEL = 6  # its place among the operands of `multiply`
_BYTES = ir.IntType(8).as_pointer()


def emit_prefetch(builder: Any, pointer: Any) -> None:
    hints = I32(0), I32(3), I32(1)  # for a read, into every level of cache, of data
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, _BYTES), *hints)


@instruction
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask the CPU to bring memory into its cache. It is only a hint, and harmless at any address."""
    return types.void(pointer), lambda _c, builder, _s, args: emit_prefetch(builder, args[0])


def emit_opaque(builder: Any, value: Any) -> Any:
    """Hide a value from the optimizer, by passing it through an empty piece of assembly.

    Otherwise LLVM gives each unrolled step pointers of its own, and runs out of registers.
    """
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def _emit_row_number(builder: Any, x_rows: Any, row: int) -> Any:
    if isinstance(x_rows.type, ir.PointerType):
        return builder.sext(builder.load(builder.gep(x_rows, [I64(row)])), I64)
    return builder.add(x_rows, I64(row))


class _PanelCursor:
    """Emits a pointer that walks over a panel's rows, from plane to plane."""

    def __init__(self, builder: Any, first: Any, plane_stride: Any, stride: Any) -> None:
        self._builder = builder
        self._pointer = cgutils.alloca_once_value(builder, first)
        self._to_next_plane = plane_stride
        self._to_first_plane = builder.sub(stride, builder.mul(plane_stride, I64(PLANES - 1)))

    def take(self, plane: int) -> Any:
        """Return the address of the present row, which lies in `plane`, and move to the next row."""
        builder = self._builder
        here = builder.load(self._pointer)
        distance = self._to_next_plane if plane < PLANES - 1 else self._to_first_plane
        builder.store(emit_opaque(builder, builder.gep(here, [distance])), self._pointer)
        return here


def _emit_tile(builder: Any, rows: int, storage: str, args: Any, offsets: list[Any]) -> None:
    """The loop for exactly `rows` rows and a panel at each of `offsets`, unrolled over the planes."""
    out, out_stride, x, x_stride, x_rows, depth, panel, plane_stride, stride, *prefetching = args
    weights = _PanelCursor(builder, panel, plane_stride, stride)
    ahead = None
    if prefetching:
        first_ahead, ahead_stride = prefetching
        ahead = _PanelCursor(builder, first_ahead, plane_stride, ahead_stride)
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows)] for _ in offsets]

    # One counter runs from -depth up to zero, and indexes every row of x from its end.
    counter = cgutils.alloca_once_value(builder, builder.neg(depth))
    x_ends = []
    for row in range(rows):
        start = builder.mul(_emit_row_number(builder, x_rows, row), x_stride)
        x_ends.append(emit_opaque(builder, builder.gep(x, [builder.add(start, depth)])))

    # LLVM turns a mask that it knows into a blend, which on some CPUs takes the place of a multiply-add.
    high_half = emit_opaque(builder, HIGH_HALF)

    # Each step is a basic block that may end the loop. In one block, LLVM would hoist the loads until the sums spill.
    steps = [builder.append_basic_block() for _ in range(PLANES)]
    done = builder.append_basic_block()
    builder.branch(steps[0])
    for plane, step in enumerate(steps):
        builder.position_at_end(step)
        if ahead:
            wanted = ahead.take(plane)
            for offset in offsets:
                emit_prefetch(builder, builder.gep(wanted, [offset]))
        k = builder.load(counter)
        panel_row = weights.take(plane)
        for offset, panel_sums in zip(offsets, sums, strict=True):
            right = emit_load(builder, builder.gep(panel_row, [offset]), storage, high_half)
            for x_end, total in zip(x_ends, panel_sums, strict=True):
                left = emit_splat(builder, builder.load(builder.gep(x_end, [k])))
                builder.store(emit_fma(builder, left, right, builder.load(total)), total)
        k = builder.add(emit_opaque(builder, k), I64(1))
        builder.store(k, counter)
        goes_on = builder.icmp_signed("!=", k, I64(0))
        branch = builder.cbranch(goes_on, steps[(plane + 1) % PLANES], done)
        branch.set_weights([99, 1])

    builder.position_at_end(done)
    for row, total in enumerate(chain.from_iterable(sums)):
        place = builder.gep(out, [builder.mul(I64(row), out_stride)])
        builder.store(builder.load(total), builder.bitcast(place, FLOATS.as_pointer()), align=4)


def _emit_tiles(builder: Any, most_rows: int, storage: str, rows: Any, operands: Any, offsets: list[Any]) -> None:
    """Each number of rows gets a loop of its own, so that its sums can stay in registers."""
    for height in range(1, most_rows + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            _emit_tile(builder, height, storage, cgutils.unpack_tuple(builder, operands), offsets)


@instruction
def multiply(_: Any, rows: Any, operands: Any) -> Any:
    """out[:rows, :LANES] = x[x_rows, :depth] @ panel, for at most TILE_ROWS rows and a depth of at least 1.

    The operands are (out, out_stride, x, x_stride, x_rows, depth, panel, plane_stride, stride).
    `x_rows` points to a list of row numbers, or is the number of the first of consecutive rows.
    Row k of the panel is at `panel + k % PLANES * plane_stride + k // PLANES * stride`.
    Two more operands, which stand for `panel` and `stride`, give addresses to prefetch meanwhile.
    """

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        _emit_tiles(builder, TILE_ROWS, operands[_PANEL].storage, args[0], args[1], [I64(0)])

    return types.void(types.int64, types.unliteral(operands)), emit


@instruction
def multiply_pair(_: Any, rows: Any, operands: Any, distance: Any) -> Any:
    """`multiply` for at most PAIRED_ROWS rows, with a second panel at `panel + distance`, whose results follow."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        _emit_tiles(builder, PAIRED_ROWS, operands[_PANEL].storage, args[0], args[1], [I64(0), args[2]])

    return types.void(types.int64, types.unliteral(operands), types.int64), emit


@instruction
def transpose(_: Any, panel: Any, source: Any) -> Any:
    """panel[:4] = source[:LANES, :4].T, both LANES wide. The shuffles stay inside 128 bits, which is fast anywhere."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        def gather(first: int) -> Any:
            """The four floats of every fourth row, side by side in one vector."""
            rows = [builder.gep(args[1], [I64(row * LANES)]) for row in range(first, LANES, 4)]
            parts = [builder.load(builder.bitcast(row, ir.VectorType(F32, 4).as_pointer()), align=4) for row in rows]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
            return parts[0]

        def mix(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
            """Shuffle every four lanes by the same pattern."""
            return shuffle(builder, a, b, [quad + lane for quad in range(0, LANES, 4) for lane in pattern])

        a, b, c, d = map(gather, range(4))
        for half in (0, 2):
            weave = half, LANES + half, half + 1, LANES + half + 1
            upper = mix(a, b, weave)
            lower = mix(c, d, weave)
            for odd in (0, 1):
                column = mix(upper, lower, (2 * odd, 2 * odd + 1, LANES + 2 * odd, LANES + 2 * odd + 1))
                place = builder.gep(args[0], [I64((half + odd) * LANES)])
                builder.store(column, builder.bitcast(place, FLOATS.as_pointer()), align=4)

    return types.void(panel, source), emit
