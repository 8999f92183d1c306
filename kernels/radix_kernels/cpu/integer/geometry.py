"""Where the bytes of a layout's weights lie, and those of the activations that are rounded for it.

A *panel* has LANES columns of the product, which are rows of the stored matrix. The panels of a matrix share arrays:

    each factor: [panels, spans, LANES]
    the codes:   [planes, panels, groups, a plane's share of the vectors, LANES, depths of a word]

A group takes some *steps* of a dot (see `dots`). It is stored in *vectors*, which have a byte for each code of a step;
with codes under 8 bits there are fewer vectors than steps.

The planes lie far apart, because a core reads several streams from memory faster than one. A matrix begins with a
table of words that says where its arrays are: the distance between planes, the first plane, and then each factor.

A *record* has one group of one token's activations, in 32-bit words:

    [the values, a word for each step] [their scale] [where each part's sums start] [each part's scaled sum, negated]

A *part* is a group, or a half of one: where the scale changes within a group, or 6-bit codes would overflow a sum.
"""

from functools import cache
from typing import NamedTuple

from radix_kernels.cpu.integer.dots import choose_dot
from radix_kernels.cpu.target import LANES
from radix_kernels.layouts import CODE_BITS, FACTOR_BYTES, FP4_LEVELS, GROUP, Factor, Layout

PLANE_STRIDE, FIRST_PLANE, FIRST_FACTOR = range(3)  # in a matrix's table
MAX_ACTIVATION = 127
WHOLE_ROW = GROUP << 20  # stands for any span that covers a row, so that all depths share a compiled kernel

_FP4_ZERO = 12
FP4_CODES = [int(2 * level) + _FP4_ZERO for level in FP4_LEVELS]  # doubled, the levels are whole numbers
_LEVEL_UNITS = {"fp4": 0.5, "fp8": 256.0}  # FP8's bits are read as those of a float16, whose exponent has another bias


class Field(NamedTuple):
    """Some bits of a step's codes, and where they lie in each byte of one of the group's vectors."""

    vector: int
    first_bit: int
    num_bits: int
    first_bit_in_code: int


def _fields(bits: int, steps: int) -> list[list[Field]]:
    """For each step. The first steps have the low bits of a vector each, and the others share what is left of those."""
    vectors = steps * bits // 8
    fields = [[Field(vector, 0, bits, 0)] for vector in range(vectors)]
    spare = 8 - bits
    taken = 0  # of all vectors' spare bits
    for _ in range(vectors, steps):
        fields.append([])
        found = 0
        while found < bits:
            vector, used = divmod(taken, spare)
            count = min(bits - found, spare - used)
            fields[-1].append(Field(vector, bits + used, count, found))
            found += count
            taken += count
    return fields


class Geometry:
    """The sizes that follow from a layout, and from this CPU's dot for it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dot = dot = choose_dot(layout.coding)
        bits = CODE_BITS[layout.coding]
        self.steps = GROUP // dot.depths
        self.fields = _fields(bits, self.steps)
        self.vector_bytes = LANES * dot.depths
        self.planes = 4 if bits == 8 else bits
        self.plane_vectors = self.steps * bits // 8 // self.planes  # of each group
        self.plane_bytes = self.plane_vectors * self.vector_bytes
        self.level_unit = _LEVEL_UNITS.get(layout.coding, 1.0)

        # The dot takes unsigned codes as they are. Its sums start at -zero times the sum of the activations.
        self.zero = layout.zero
        if layout.coding == "fp4":
            self.zero = _FP4_ZERO
        elif layout.coding == "int8" and not dot.takes_signed_codes:
            self.zero = 128

        has_halves = bits == 6 or any(factor.span < GROUP for factor in layout.factors)
        self.parts = 2 if has_halves else 1
        self.part_steps = self.steps // self.parts

        # A sum of 16 bits may wrap around on its way, but must end in range. That decides how many steps it can take.
        self.chain_steps = self.part_steps
        if dot.sum_bits == 16:
            largest_level = self.zero or 2**bits - 1
            self.chain_steps = min(self.part_steps, (2**15 - 1) // (2 * MAX_ACTIVATION * largest_level))
        assert not self.zero or self.chain_steps == self.part_steps

        self.scale_word = self.steps
        self.first_start_word = self.scale_word + 1
        self.first_sum_word = self.first_start_word + (self.parts if self.zero else 0)
        self.record_words = self.first_sum_word + (self.parts if layout.offsets else 0)


geometry_of = cache(Geometry)


def span_bytes(factor: Factor) -> int:
    """Those of one span of a panel."""
    return LANES * FACTOR_BYTES[factor.dtype]


def for_any_depth(layout: Layout, depth: int) -> Layout:
    """The same layout, in a form that does not name the depth."""

    def general(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return tuple(factor._replace(span=WHOLE_ROW) if factor.span >= depth else factor for factor in factors)

    return layout._replace(scales=general(layout.scales), offsets=general(layout.offsets))
