"""The instructions that multiply codes with activations, and which of them serves a layout on this CPU.

Each works in *steps*. A step takes a vector with a 32-bit word for each of LANES columns, and a word of one token's
activations. A word holds the values of one, two or four neighbouring depths.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from radix_kernels.cpu import target
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import FLOATS, INTS, call, emit_fma, shuffle
from radix_kernels.layouts import Coding

BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)


def every(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _in_registers(builder: Any, register_bits: int, operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply an operation to each register's share of the operands."""
    count = 32 * LANES // register_bits

    def share(value: Any, index: int) -> Any:
        size = value.type.count // count
        return shuffle(builder, value, value, range(index * size, (index + 1) * size))

    parts = [operation(*(share(operand, index) for operand in operands)) for index in range(count)]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
    return parts[0]


def _intrinsic(builder: Any, name: str, register_bits: int, result: Any, *operands: Any) -> Any:
    """LLVM splits a wide vector into registers for its own operations, but not for those of one CPU."""
    kind = ir.VectorType(result.element, register_bits // result.element.width)
    return _in_registers(builder, register_bits, partial(call, builder, name, kind), *operands)


def _pinned(builder: Any, sums: Any, register_bits: int = 256, register_class: str = "v") -> Any:
    """Pass sums through empty assembly. Otherwise LLVM regroups or delays their steps, and runs out of registers."""

    def pin(share: Any) -> Any:
        kind = ir.FunctionType(share.type, [share.type])
        return builder.asm(kind, "", f"={register_class},0", [share], side_effect=True)

    return _in_registers(builder, register_bits, pin, sums)


def _multiply_pairs(builder: Any, left: Any, right: Any) -> Any:
    """vpmaddwd: in each word, the sum of two products of int16."""
    operands = builder.bitcast(left, PAIRS), builder.bitcast(right, PAIRS)
    return _intrinsic(builder, "llvm.x86.avx2.pmadd.wd", 256, INTS, *operands)


def _signed_halves(builder: Any, value: Any) -> tuple[Any, Any]:
    """The low and the high half of each element, each as wide as the element."""
    half = every(value.type, value.type.element.width // 2)
    return builder.ashr(builder.shl(value, half), half), builder.ashr(value, half)


class Dot:
    """Unsigned bytes times signed bytes, four in a word, in operations that every CPU has. The others replace them."""

    depths = 4  # in a word
    takes_signed_codes = False
    sum_bits = 32  # with 16, a word holds two sums: that of its first two depths, and that of its last two

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        """All are INTS."""
        pairs = builder.bitcast(codes, PAIRS)
        code_halves = builder.and_(pairs, every(PAIRS, 0xFF)), builder.lshr(pairs, every(PAIRS, 8))
        activation_halves = _signed_halves(builder, builder.bitcast(activations, PAIRS))
        for left, right in zip(code_halves, activation_halves, strict=True):
            for products in _signed_halves(builder, builder.bitcast(builder.mul(left, right), INTS)):
                sums = builder.add(sums, products)
        return sums

    def as_int32(self, builder: Any, sums: Any) -> Any:
        return sums

    def as_floats(self, builder: Any, sums: Any) -> Any:
        return builder.sitofp(sums, FLOATS)


class Vnni(Dot):
    """vpdpbusd, of AVX-512 VNNI or of AVX-VNNI."""

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        # Newer LLVMs declare its operands as bytes, and convert this older form themselves.
        bits = 512 if target.TILE_NAME == "avx512" and "avx512vnni" in target.FEATURES else 256
        sums = _intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", bits, INTS, sums, codes, activations)
        return _pinned(builder, sums, bits)


class Neon(Dot):
    """sdot"""

    takes_signed_codes = True

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        operands = builder.bitcast(codes, BYTES), builder.bitcast(activations, BYTES)
        sums = _intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 128, INTS, sums, *operands)
        return _pinned(builder, sums, 128, "w")


class Avx2Bytes(Dot):
    """vpmaddubsw, for codes of at most 6 bits. The sums stay in 16 bits for as long as they fit."""

    sum_bits = 16

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        operands = builder.bitcast(codes, BYTES), builder.bitcast(activations, BYTES)
        products = _intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", 256, PAIRS, *operands)
        return _pinned(builder, builder.bitcast(builder.add(builder.bitcast(sums, PAIRS), products), INTS))

    def as_int32(self, builder: Any, sums: Any) -> Any:
        return _multiply_pairs(builder, sums, every(PAIRS, 1))


class Avx2Pairs(Dot):
    """vpmaddwd on values widened to int16, for codes of 8 bits. With those, vpmaddubsw would saturate."""

    depths = 2
    takes_signed_codes = True

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        return _pinned(builder, builder.add(sums, _multiply_pairs(builder, codes, activations)))


class Floating(Dot):
    """For FP8, whose levels fit no small integer. A word is a float32, and the activations are not rounded."""

    depths = 1
    takes_signed_codes = True

    def step(self, builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
        operands = (builder.bitcast(operand, FLOATS) for operand in (codes, activations, sums))
        return builder.bitcast(emit_fma(builder, *operands), INTS)

    def as_floats(self, builder: Any, sums: Any) -> Any:
        return builder.bitcast(sums, FLOATS)


def choose_dot(coding: Coding) -> Dot:
    if coding == "fp8":
        return Floating()
    if target.DOT_NAME == "avx2":
        return Avx2Pairs() if coding == "int8" else Avx2Bytes()
    return {"vnni": Vnni, "neon": Neon, "generic": Dot}[target.DOT_NAME]()


def look_up(builder: Any, table: list[int], codes: Any) -> Any:
    """Replace each byte, which is below 16, by that entry of the table."""
    indices = builder.bitcast(codes, BYTES)
    tables = BYTES(table * (BYTES.count // len(table)))
    if target.DOT_NAME == "neon":
        found = _intrinsic(builder, "llvm.aarch64.neon.tbl1.v16i8", 128, BYTES, tables, indices)
    elif target.DOT_NAME != "generic":
        found = _intrinsic(builder, "llvm.x86.avx2.pshuf.b", 256, BYTES, tables, indices)
    else:
        found = BYTES(None)
        for index, entry in enumerate(table):
            is_this = builder.icmp_unsigned("==", indices, every(BYTES, index))
            found = builder.select(is_this, every(BYTES, entry), found)
    return builder.bitcast(found, INTS)
