"""A vector of LANES floats, as a Numba type with arithmetic, loads and stores.

Nothing here lets LLVM reorder arithmetic: an expression has the same bits wherever it is inlined.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.target import CONVERTS_FLOAT16, LANES

Vector: TypeAlias = Any

F32 = ir.FloatType()
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(F32, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
BYTES = ir.VectorType(ir.IntType(8), LANES)

LOG2_E = 1.4426950408889634
HIGH_HALF = I32(-1 << 16)  # the mask of a word's second bfloat16

_FLOAT32_INFINITY = 0x7F800000
_FLOAT16_INFINITY = 0x7C00
_NAN_16 = 0x7FFF  # in both 16-bit formats
_BIAS_DIFFERENCE = 127 - 15  # between the exponents of float32 and float16


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)  # fused on every CPU that can


def _all(kind: Any, value: float) -> Any:
    return kind([value] * LANES)


def _lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _widen_float16_by_bits(builder: Any, bits: Any) -> Any:
    """For a CPU with no instruction for it: move the fields into place, and correct the exponent's bias."""
    high = builder.shl(builder.zext(bits, INTS), _all(INTS, 16))
    moved = builder.and_(builder.ashr(high, _all(INTS, 3)), _all(INTS, 0x8FFFE000))
    finite = builder.fmul(builder.bitcast(moved, FLOATS), _all(FLOATS, 2.0**_BIAS_DIFFERENCE))
    not_finite = builder.bitcast(builder.or_(moved, _all(INTS, _FLOAT32_INFINITY)), FLOATS)
    exponent = builder.and_(bits, _all(SHORTS, _FLOAT16_INFINITY))
    return builder.select(builder.icmp_unsigned("==", exponent, _all(SHORTS, _FLOAT16_INFINITY)), not_finite, finite)


def emit_widen(builder: Any, bits: Any, storage: str) -> Any:
    """Convert 16-bit floats, or int8, to float32."""
    if storage == "int8":
        return builder.sitofp(builder.sext(bits, INTS), FLOATS)
    if storage == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(bits, INTS), _all(INTS, 16)), FLOATS)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, HALVES), FLOATS)
    return _widen_float16_by_bits(builder, bits)


def _widen_pairs(builder: Any, bits: Any, high_half: Any) -> Any:
    """Convert packed bfloat16 weights to float32.

    Each 32-bit word holds lanes i and i + LANES / 2, so that one shift or one mask widens half a vector.
    """
    kind = ir.VectorType(I32, LANES // 2)
    words = builder.bitcast(bits, kind)
    low = builder.shl(words, kind([16] * kind.count))
    masks = emit_splat(builder, high_half)
    high = builder.and_(words, shuffle(builder, masks, masks, range(kind.count)))
    return builder.bitcast(shuffle(builder, low, high, range(LANES)), FLOATS)


def _round_off(builder: Any, bits: Any, places: int) -> Any:
    """Shift right, rounding to the nearest and ties to even."""
    is_odd = builder.and_(builder.lshr(bits, _all(INTS, places)), _all(INTS, 1))
    nearly_half = _all(INTS, (1 << (places - 1)) - 1)
    return builder.lshr(builder.add(builder.add(bits, is_odd), nearly_half), _all(INTS, places))


def _narrow_to_float16_by_bits(builder: Any, value: Any) -> Any:
    """For a CPU with no instruction for it. The result is in the low half of each 32-bit lane."""
    size = call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)
    rebiased = builder.sub(builder.bitcast(size, INTS), _all(INTS, _BIAS_DIFFERENCE << 23))
    normal = _round_off(builder, rebiased, 13)
    subnormal = builder.bitcast(builder.fadd(size, _all(FLOATS, 0.5)), INTS)  # the addition rounds to 2 ** -24
    is_subnormal = builder.fcmp_ordered("<", size, _all(FLOATS, 2.0**-14))
    is_finite = builder.fcmp_ordered("<", size, _all(FLOATS, 65520.0))
    rounded = builder.select(is_subnormal, subnormal, normal)
    rounded = builder.select(is_finite, rounded, _all(INTS, _FLOAT16_INFINITY))
    sign = builder.and_(builder.lshr(builder.bitcast(value, INTS), _all(INTS, 16)), _all(INTS, 0x8000))
    return builder.or_(rounded, sign)


def _narrow(builder: Any, value: Any, storage: str) -> Any:
    """Convert float32 to 16-bit floats, rounding as torch does, or to the nearest int8."""
    if storage == "int8":
        whole = builder.fadd(value, _all(FLOATS, 1.5 * 2**23))  # this leaves the integer in the lowest bits
        return builder.trunc(builder.bitcast(whole, INTS), BYTES)
    if storage == "bfloat16":
        rounded = _round_off(builder, builder.bitcast(value, INTS), 16)
    elif CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, HALVES), SHORTS)
    else:
        rounded = _narrow_to_float16_by_bits(builder, value)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, _all(SHORTS, _NAN_16), builder.trunc(rounded, SHORTS))


def _stored_type(storage: str) -> Any:
    return {"float32": FLOATS, "int8": BYTES}.get(storage, SHORTS)


def emit_load(builder: Any, pointer: Any, storage: str, high_half: Any = HIGH_HALF) -> Any:
    if storage == "float32":
        return builder.load(builder.bitcast(pointer, FLOATS.as_pointer()), align=4)
    bits = builder.load(builder.bitcast(pointer, _stored_type(storage).as_pointer()), align=2)
    return _widen_pairs(builder, bits, high_half) if storage == "bfloat16_pairs" else emit_widen(builder, bits, storage)


@instruction
def load(_: Any, pointer: Any) -> Any:
    return _VECTOR(pointer), lambda _c, builder, _s, args: emit_load(builder, args[0], pointer.storage)


def _emit_stored(builder: Any, pointer: Any, value: Any, storage: str) -> tuple[Any, Any]:
    """The value in its storage format, and the pointer as one to that type."""
    data = value if storage == "float32" else _narrow(builder, value, storage)
    return data, builder.bitcast(pointer, data.type.as_pointer())


@instruction
def store(_: Any, pointer: Any, value: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        builder.store(*_emit_stored(builder, args[0], args[1], pointer.storage), align=2)

    return types.void(pointer, _VECTOR), emit


@instruction
def rounded_for(_: Any, pointer: Any, value: Any) -> Any:
    """The value as `load` would return it after a `store` through this pointer."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        if pointer.storage == "float32":
            return args[1]
        return emit_widen(builder, _narrow(builder, args[1], pointer.storage), pointer.storage)

    return _VECTOR(pointer, _VECTOR), emit


def _whole_or_masked(builder: Any, count: Any) -> Any:
    """Branch on whether `count` fills a vector. Only a partial one needs a mask, which is slow on some CPUs."""
    return builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True)


def _masked_intrinsic(operation: str, storage: str) -> str:
    element = _stored_type(storage).element.intrinsic_name
    return f"llvm.masked.{operation}.v{LANES}{element}.p0"


@instruction
def load_some(_: Any, pointer: Any, count: Any) -> Any:
    """Read no more than `count` elements; the other lanes are zero."""
    kind = _stored_type(pointer.storage)
    name = _masked_intrinsic("load", pointer.storage)

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        place = builder.bitcast(args[0], kind.as_pointer())
        data = cgutils.alloca_once(builder, kind)
        with _whole_or_masked(builder, args[1]) as (whole, masked):
            with whole:
                builder.store(builder.load(place, align=2), data)
            with masked:
                operands = place, I32(2), _lanes_below(builder, args[1]), kind(None)
                builder.store(call(builder, name, kind, *operands), data)
        return builder.load(data) if kind is FLOATS else emit_widen(builder, builder.load(data), pointer.storage)

    return _VECTOR(pointer, types.int64), emit


@instruction
def store_some(_: Any, pointer: Any, value: Any, count: Any) -> Any:
    """Write no more than `count` elements."""
    name = _masked_intrinsic("store", pointer.storage)

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        data, place = _emit_stored(builder, args[0], args[1], pointer.storage)
        with _whole_or_masked(builder, args[2]) as (whole, masked):
            with whole:
                builder.store(data, place, align=2)
            with masked:
                call(builder, name, ir.VoidType(), data, place, I32(2), _lanes_below(builder, args[2]))

    return types.void(pointer, _VECTOR, types.int64), emit


@instruction
def splat(_: Any, scalar: Any) -> Any:
    """A vector with the scalar in every lane."""
    return _VECTOR(types.float32), lambda _c, builder, _s, args: emit_splat(builder, args[0])


@instruction
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return _VECTOR(a, b, c), lambda _c, builder, _s, args: emit_fma(builder, *args)


@instruction
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _VECTOR(a, b), lambda _c, builder, _s, args: _larger(builder, *args)


@instruction
def keep_first(_: Any, count: Any, value: Any, filler: Any) -> Any:
    """The first `count` lanes of `value`, and the other lanes of `filler`."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.select(_lanes_below(builder, args[0]), args[1], args[2])

    return _VECTOR(types.int64, value, filler), emit


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """An operation that combines the two halves of a vector again and again, until one lane is left."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        value = args[0]
        while half := value.type.count // 2:
            low = shuffle(builder, value, value, range(half))
            high = shuffle(builder, value, value, range(half, 2 * half))
            value = combine(builder, low, high)
        return builder.extract_element(value, I32(0))

    return instruction(lambda _, value: (types.float32(value), emit))


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_larger)

# 2 ** x on [-0.5, 0.5] within 2e-7, highest power first.
_EXP2_SERIES = (1.3264727e-3, 9.6715129e-3, 5.5507337e-2, 2.4022242e-1, 6.9314698e-1, 1.0)


@instruction
def exp2(_: Any, x: Any) -> Any:
    """2 ** x, for x up to 128, which gives infinity. It is exactly 1 at 0, and exactly 0 from -127 down."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        x = _larger(builder, _all(FLOATS, -127.0), args[0])
        rounder = _all(FLOATS, 1.5 * 2**23 + 127)  # adding it leaves the biased exponent in the lowest bits
        whole = builder.fadd(x, rounder)
        fraction = builder.fsub(x, builder.fsub(whole, rounder))
        series = _all(FLOATS, _EXP2_SERIES[0])
        for coefficient in _EXP2_SERIES[1:]:
            series = emit_fma(builder, series, fraction, _all(FLOATS, coefficient))
        power = builder.shl(builder.bitcast(whole, INTS), _all(INTS, 23))
        return builder.fmul(series, builder.bitcast(power, FLOATS))

    return _VECTOR(x), emit


def _define_operator(python_operator: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    """Teach Numba an arithmetic operator on two vectors."""

    @instruction
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _VECTOR(a, b), lambda _c, builder, _s, args: build(builder, *args)

    @overload(python_operator, strict=False)
    def on_vectors(a: Any, b: Any) -> Any:
        if a == b == _VECTOR:
            return lambda a, b: apply(a, b)
        return None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
