"""Emits the code that reads a group of a panel: its codes as a dot takes them, its scales and its offsets."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.integer.dots import PAIRS, every, look_up
from radix_kernels.cpu.integer.geometry import (
    FIRST_FACTOR,
    FIRST_PLANE,
    FP4_CODES,
    PLANE_STRIDE,
    Geometry,
    geometry_of,
    span_bytes,
)
from radix_kernels.cpu.memory import CACHE_LINE
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.tile import emit_prefetch
from radix_kernels.cpu.vector import FLOATS, I64, INTS, SHORTS, emit_load, emit_widen
from radix_kernels.layouts import GROUP, Factor

_PREFETCH_BYTES = 384  # much further ahead, it would disturb the CPU's own prefetcher
_EACH_BYTE = 0x01010101


def load_as(builder: Any, kind: Any, pointer: Any, offset: Any) -> Any:
    """`offset` counts the pointer's own elements."""
    place = builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1)


def _ceil_div(builder: Any, value: Any, divisor: int) -> Any:
    return builder.udiv(builder.add(value, I64(divisor - 1)), I64(divisor))


def _widen_e4m3(builder: Any, codes: Any) -> Any:
    """Move the fields to their places in a float16. That gives 1 / 256 of each value, the subnormal ones too."""
    moved = builder.shl(builder.sext(codes, SHORTS), every(SHORTS, 7))
    return emit_widen(builder, builder.and_(moved, every(SHORTS, 0xBFFF)), "float16")


class PanelReader:
    def __init__(self, builder: Any, geometry: Geometry, matrix: Any, panel: Any, groups: Any) -> None:
        self._builder = builder
        self._geometry = geometry
        self._first_group = builder.mul(panel, groups)

        def word(index: int) -> Any:
            return load_as(builder, I64, matrix, 8 * index)

        self._plane_stride = word(PLANE_STRIDE)
        self._first_plane = builder.gep(matrix, [word(FIRST_PLANE)])
        self._held: dict[int, Any] = {}  # by a factor's number, where its present value is kept
        self._factors = []
        for index, factor in enumerate(geometry.layout.factors, FIRST_FACTOR):
            spans = _ceil_div(builder, builder.mul(groups, I64(GROUP)), factor.span)
            before = builder.mul(builder.mul(panel, spans), I64(span_bytes(factor)))
            self._factors.append((factor, builder.gep(matrix, [builder.add(word(index), before)])))

    def advance_to(self, group: Any) -> None:
        """For a loop over all the groups: ask for the codes ahead, and widen a factor only where its span begins."""
        builder = self._builder
        for index, (factor, first) in enumerate(self._factors):
            if factor.span > GROUP:
                self._held[index] = cgutils.alloca_once(builder, FLOATS)
                within_span = builder.urem(group, I64(factor.span // GROUP))
                with builder.if_then(builder.icmp_unsigned("==", within_span, I64(0))):
                    builder.store(self._widened(factor, self._span_of(factor, first, group, 0)), self._held[index])
        for plane in range(self._geometry.planes):
            place = self._codes_of(group, plane)
            for line in range(0, self._geometry.plane_bytes, CACHE_LINE):
                emit_prefetch(builder, builder.gep(place, [I64(_PREFETCH_BYTES + line)]))

    def _codes_of(self, group: Any, plane: int) -> Any:
        builder = self._builder
        start = builder.gep(self._first_plane, [builder.mul(I64(plane), self._plane_stride)])
        return builder.gep(start, [builder.mul(builder.add(self._first_group, group), I64(self._geometry.plane_bytes))])

    def _vector(self, kind: Any, group: Any, number: int) -> Any:
        plane, within = divmod(number, self._geometry.plane_vectors)
        return load_as(self._builder, kind, self._codes_of(group, plane), within * self._geometry.vector_bytes)

    def _span_of(self, factor: Factor, first: Any, group: Any, part: int) -> Any:
        builder = self._builder
        if factor.span < GROUP:
            span = builder.add(builder.mul(group, I64(2)), I64(part))
        else:
            span = builder.udiv(group, I64(factor.span // GROUP))
        return builder.gep(first, [builder.mul(span, I64(span_bytes(factor)))])

    def codes(self, group: Any, step: int) -> Any:
        """INTS"""
        builder = self._builder
        geometry = self._geometry
        coding = geometry.layout.coding
        if geometry.dot.depths < 4:
            narrow = ir.VectorType(ir.IntType(8), geometry.vector_bytes)
            stored = self._vector(narrow, group, step)
            wide = _widen_e4m3(builder, stored) if coding == "fp8" else builder.sext(stored, PAIRS)
            return builder.bitcast(wide, INTS)

        found = []
        for field in geometry.fields[step]:
            words = self._vector(INTS, group, field.vector)
            moved = builder.lshr(words, every(INTS, field.first_bit - field.first_bit_in_code))
            mask = (2**field.num_bits - 1) << field.first_bit_in_code
            found.append(builder.and_(moved, every(INTS, mask * _EACH_BYTE)))
        codes = reduce(builder.or_, found)
        if coding == "fp4":
            return look_up(builder, FP4_CODES, codes)
        if coding == "int8" and geometry.zero:
            return builder.xor(codes, every(INTS, geometry.zero * _EACH_BYTE))
        return codes

    def scale_and_offset(self, group: Any, part: int) -> tuple[Any, Any]:
        """FLOATS. The offset is None if the layout has none."""
        builder = self._builder
        geometry = self._geometry
        layout = geometry.layout
        values = [self._value(index, group, part) for index in range(len(self._factors))]
        scale = reduce(builder.fmul, values[: len(layout.scales)])
        if geometry.level_unit != 1:
            scale = builder.fmul(scale, every(FLOATS, geometry.level_unit))
        return scale, reduce(builder.fmul, values[len(layout.scales) :]) if layout.offsets else None

    def _value(self, index: int, group: Any, part: int) -> Any:
        if index in self._held:
            return self._builder.load(self._held[index])
        factor, first = self._factors[index]
        return self._widened(factor, self._span_of(factor, first, group, part))

    def _widened(self, factor: Factor, place: Any) -> Any:
        builder = self._builder
        if span_bytes(factor) > LANES:
            return emit_load(builder, place, factor.dtype)
        stored = load_as(builder, ir.VectorType(ir.IntType(8), LANES), place, 0)
        if factor.dtype == "int8":
            return builder.sitofp(stored, FLOATS)
        if factor.dtype == "float8_e4m3fn":
            return builder.fmul(_widen_e4m3(builder, stored), every(FLOATS, 256.0))
        return builder.bitcast(builder.shl(builder.zext(stored, INTS), every(INTS, 23)), FLOATS)  # only an exponent


def _level(builder: Any, geometry: Geometry, codes: Any, depth: int) -> Any:
    """The level at one of a word's depths, as FLOATS."""
    dot = geometry.dot
    if dot.depths == 1:
        return builder.bitcast(codes, FLOATS)
    bits = 32 // dot.depths
    at_top = builder.shl(codes, every(INTS, 32 - (depth + 1) * bits))
    shift_down = builder.ashr if dot.takes_signed_codes else builder.lshr
    code = shift_down(at_top, every(INTS, 32 - bits))
    return builder.sitofp(builder.sub(code, every(INTS, geometry.zero)), FLOATS)


@instruction
def dequantize_group(_: Any, out: Any, matrix: Any, panel: Any, groups: Any, group: Any) -> Any:
    """out[:GROUP, :LANES] = the weights of one of a panel's groups."""
    geometry = geometry_of(matrix.storage)

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        reader = PanelReader(builder, geometry, *args[1:4])
        vectors = builder.bitcast(args[0], FLOATS.as_pointer())
        for step in range(geometry.steps):
            codes = reader.codes(args[4], step)
            scale, offset = reader.scale_and_offset(args[4], step // geometry.part_steps)
            for depth in range(geometry.dot.depths):
                weights = builder.fmul(scale, _level(builder, geometry, codes, depth))
                if offset is not None:
                    weights = builder.fsub(weights, offset)
                builder.store(weights, builder.gep(vectors, [I64(step * geometry.dot.depths + depth)]), align=4)

    return types.void(out, matrix, types.int64, types.int64, types.int64), emit
