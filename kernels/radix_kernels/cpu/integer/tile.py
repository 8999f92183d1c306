"""The product of some tokens' records with one panel.

It goes through the panel once, group by group. The first TILE_ROWS tokens take the codes as they are unpacked, in
registers, so that the CPU unpacks while it multiplies. If there are more tokens, the unpacked group is also stored in
the cache, and serves the others from there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.integer.geometry import Geometry, geometry_of
from radix_kernels.cpu.integer.unpacking import PanelReader, load_as
from radix_kernels.cpu.tile import emit_opaque
from radix_kernels.cpu.vector import F32, FLOATS, I32, I64, INTS, emit_fma, emit_splat

TILE_ROWS = 4
_LATER_HEIGHTS = TILE_ROWS, 2, 1  # powers of two, which make up any number of rows in little code


class _Operands(NamedTuple):
    out: Any  # points to FLOATS, one for each row
    records: Any  # points to the first row's record of the first group
    stride: Any  # the words from there to that of the next group
    groups: Any


class _Tile:
    """Emits the arithmetic of one group."""

    def __init__(self, builder: Any, geometry: Geometry) -> None:
        self._builder = builder
        self.geometry = geometry

    def add_group(
        self,
        totals: Sequence[Any],
        records: Any,
        codes: Callable[[int], Any],
        factors: Callable[[int], tuple[Any, Any]],
    ) -> None:
        """`totals` points to each row's FLOATS, and `records` to the first row's record. The rest reads the weights."""
        builder = self._builder
        geometry = self.geometry
        for part in range(geometry.parts):
            sums = self._sums(len(totals), records, codes, part)
            scale, offset = factors(part)
            for row, place in enumerate(totals):
                total = builder.load(place, align=4)
                if offset is not None:
                    negated_sum = self._word(records, row, geometry.first_sum_word + part, F32)
                    total = emit_fma(builder, offset, negated_sum, total)
                both_scales = builder.fmul(scale, self._word(records, row, geometry.scale_word, F32))
                total = emit_fma(builder, geometry.dot.as_floats(builder, sums[row]), both_scales, total)
                builder.store(total, place, align=4)

    def _sums(self, rows: int, records: Any, codes: Callable[[int], Any], part: int) -> list[Any]:
        """Each row's int32 sums over one part."""
        builder = self._builder
        geometry = self.geometry
        sums = [INTS(None)] * rows
        for first in range(part * geometry.part_steps, (part + 1) * geometry.part_steps, geometry.chain_steps):
            chains = [INTS(None)] * rows
            if geometry.zero:
                chains = [self._word(records, row, geometry.first_start_word + part, I32) for row in range(rows)]
            for step in range(first, first + geometry.chain_steps):
                weights = codes(step)
                for row in range(rows):
                    chains[row] = geometry.dot.step(builder, chains[row], weights, self._word(records, row, step, I32))
            for row in range(rows):
                sums[row] = builder.add(sums[row], geometry.dot.as_int32(builder, chains[row]))
        return sums

    def _word(self, records: Any, row: int, word: int, kind: Any) -> Any:
        """A word of a row's record, in every lane."""
        builder = self._builder
        return emit_splat(builder, load_as(builder, kind, records, row * self.geometry.record_words + word))


def _emit_few(builder: Any, tile: _Tile, reader: PanelReader, operands: _Operands, rows: int) -> None:
    totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows)]
    with cgutils.for_range(builder, operands.groups) as loop:
        group = loop.index
        reader.advance_to(group)
        records = builder.gep(operands.records, [builder.mul(group, operands.stride)])
        tile.add_group(totals, records, partial(reader.codes, group), partial(reader.scale_and_offset, group))
    for row, total in enumerate(totals):
        builder.store(builder.load(total), builder.gep(operands.out, [I64(row)]), align=4)


class _Unpacked:
    """One group's codes and factors, which the first tile stores as it unpacks them, and later tiles load."""

    def __init__(self, builder: Any, geometry: Geometry, vectors: Any) -> None:
        self._builder = builder
        self._geometry = geometry
        self._vectors = vectors  # the codes of each step, and then each part's scale and offset

    def store_codes(self, reader: PanelReader, group: Any, step: int) -> Any:
        codes = reader.codes(group, step)
        self._store(step, codes)
        return codes

    def store_factors(self, reader: PanelReader, group: Any, part: int) -> tuple[Any, Any]:
        factors = reader.scale_and_offset(group, part)
        for index, factor in enumerate(factors, self._geometry.steps + 2 * part):
            if factor is not None:
                self._store(index, factor)
        return factors

    def codes(self, step: int) -> Any:
        return load_as(self._builder, INTS, self._vectors, step)

    def factors(self, part: int) -> tuple[Any, Any]:
        first = self._geometry.steps + 2 * part
        scale, offset = (load_as(self._builder, FLOATS, self._vectors, first + i) for i in range(2))
        return scale, offset if self._geometry.layout.offsets else None

    def _store(self, index: int, vector: Any) -> None:
        builder = self._builder
        builder.store(builder.bitcast(vector, INTS), builder.gep(self._vectors, [I64(index)]))


def _emit_many(builder: Any, tile: _Tile, reader: PanelReader, operands: _Operands, rows: Any) -> None:
    geometry = tile.geometry
    vectors = cgutils.alloca_once(builder, INTS, geometry.steps + 2 * geometry.parts)
    with cgutils.for_range(builder, rows) as loop:
        builder.store(FLOATS(None), builder.gep(operands.out, [loop.index]), align=4)

    def places(records: Any, row: Any, height: int) -> tuple[list[Any], Any]:
        """The totals and the records of a tile."""
        totals = [builder.gep(operands.out, [builder.add(row, I64(i))]) for i in range(height)]
        return totals, builder.gep(records, [builder.mul(row, I64(geometry.record_words))])

    with cgutils.for_range(builder, operands.groups) as loop:
        group = loop.index
        reader.advance_to(group)
        records = builder.gep(operands.records, [builder.mul(group, operands.stride)])
        unpacked = _Unpacked(builder, geometry, vectors)
        readers = partial(unpacked.store_codes, reader, group), partial(unpacked.store_factors, reader, group)
        tile.add_group(*places(records, I64(0), TILE_ROWS), *readers)
        first = I64(TILE_ROWS)
        for height in _LATER_HEIGHTS:
            end = builder.and_(rows, I64(-height))
            with cgutils.for_range_slice(builder, first, end, I64(height)) as (row, _):
                unpacked = _Unpacked(builder, geometry, emit_opaque(builder, vectors))
                tile.add_group(*places(records, row, height), unpacked.codes, unpacked.factors)
            first = end


def emit_product(
    builder: Any, geometry: Geometry, sums: Any, tokens: Sequence[Any], matrix: Any, panel: Any, groups: Any
) -> None:
    records, first, rows, stride = tokens
    words = I64(geometry.record_words)
    operands = _Operands(
        out=builder.bitcast(sums, FLOATS.as_pointer()),
        records=builder.gep(records, [builder.mul(first, words)]),
        stride=builder.mul(stride, words),
        groups=groups,
    )
    tile = _Tile(builder, geometry)
    reader = PanelReader(builder, geometry, matrix, panel, groups)
    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            _emit_few(builder, tile, reader, operands, height)
    with builder.if_then(builder.icmp_signed(">", rows, I64(TILE_ROWS))):
        _emit_many(builder, tile, reader, operands, rows)


@instruction
def multiply(_: Any, sums: Any, tokens: Any, matrix: Any, panel: Any, groups: Any) -> Any:
    """sums[:rows, :LANES] = tokens @ panel number `panel`. `tokens` is (records, first row, rows, records' stride)."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        fields = cgutils.unpack_tuple(builder, args[1])
        emit_product(builder, geometry_of(matrix.storage), args[0], fields, *args[2:])

    return types.void(sums, tokens, matrix, types.int64, types.int64), emit
