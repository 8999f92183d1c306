"""The few layouts onto which every quantized format maps without a second rounding. It does not import torch.

    weight[row, column] = scale * (level of the code - zero) - offset

The scale and the offset are each a product of one or two *factors*. A factor has one number for each row and each
`span` of columns. So GGUF's Q4_K has 4-bit codes, a scale of (float16 for 256 columns) * (int8 for 32), and such an
offset too. AWQ's (q - z) * s has the scale (s) and the offset (s) * (z).
"""

from typing import Literal, NamedTuple, TypeAlias

# The level of a `uint` code is the code. An `int8` one is read as signed, `fp4` as E2M1, and `fp8` as E4M3.
Coding: TypeAlias = Literal["uint4", "uint5", "uint6", "int8", "fp4", "fp8"]
FactorType: TypeAlias = Literal["float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e8m0fnu"]

GROUP = 32  # columns. A span is half a group, or whole groups; a row's last span may be cut short

CODE_BITS: dict[Coding, int] = {"uint4": 4, "uint5": 5, "uint6": 6, "int8": 8, "fp4": 4, "fp8": 8}
FACTOR_BYTES: dict[FactorType, int] = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "float8_e4m3fn": 1,
    "float8_e8m0fnu": 1,
}
FP4_LEVELS = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0


class Factor(NamedTuple):
    dtype: FactorType  # as torch names it
    span: int


class Layout(NamedTuple):
    coding: Coding
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()
    zero: int = 0  # or the middle of a `uint` coding: 8, 16 or 32

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    @property
    def bits_per_weight(self) -> float:
        """As the kernels keep it."""
        factor_bits = sum(8 * FACTOR_BYTES[factor.dtype] / factor.span for factor in self.factors)
        return CODE_BITS[self.coding] + factor_bits


_WIDE_FACTORS = (Factor("float32", GROUP // 2),)
WIDENED = Layout("int8", _WIDE_FACTORS, _WIDE_FACTORS)  # holds the values of any other layout but `fp8`, in 12 bits


def is_span(columns: int) -> bool:
    return columns == GROUP // 2 or (columns > 0 and columns % GROUP == 0)


def whole_row(depth: int) -> int:
    """The span of a factor that has one number for each row."""
    return depth + -depth % GROUP
