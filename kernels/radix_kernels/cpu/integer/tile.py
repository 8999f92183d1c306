"""The product of some tokens' records with one panel.

It goes through the panel once, group by group. A few tokens take the codes as they are unpacked, in registers. For
more, a group is unpacked into the cache, and then serves them all, TILE_ROWS at a time.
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
        reader.prefetch(group)
        records = builder.gep(operands.records, [builder.mul(group, operands.stride)])
        tile.add_group(totals, records, partial(reader.codes, group), partial(reader.scale_and_offset, group))
    for row, total in enumerate(totals):
        builder.store(builder.load(total), builder.gep(operands.out, [I64(row)]), align=4)


def _emit_many(builder: Any, tile: _Tile, reader: PanelReader, operands: _Operands, rows: Any) -> None:
    geometry = tile.geometry
    unpacked = cgutils.alloca_once(builder, INTS, geometry.steps + 2 * geometry.parts)
    with cgutils.for_range(builder, rows) as loop:
        builder.store(FLOATS(None), builder.gep(operands.out, [loop.index]), align=4)
    tiled_rows = builder.sub(rows, builder.urem(rows, I64(TILE_ROWS)))

    def add_rows(records: Any, first: Any, end: Any, height: int) -> None:
        with cgutils.for_range_slice(builder, first, end, I64(height)) as (row, _):
            kept = emit_opaque(builder, unpacked)

            def factors(part: int) -> tuple[Any, Any]:
                scale, offset = (load_as(builder, FLOATS, kept, geometry.steps + 2 * part + i) for i in range(2))
                return scale, offset if geometry.layout.offsets else None

            totals = [builder.gep(operands.out, [builder.add(row, I64(i))]) for i in range(height)]
            own_records = builder.gep(records, [builder.mul(row, I64(geometry.record_words))])
            tile.add_group(totals, own_records, partial(load_as, builder, INTS, kept), factors)

    with cgutils.for_range(builder, operands.groups) as loop:
        group = loop.index
        reader.prefetch(group)
        vectors = [reader.codes(group, step) for step in range(geometry.steps)]
        for part in range(geometry.parts):
            vectors += reader.scale_and_offset(group, part)
        for index, vector in enumerate(vectors):
            if vector is not None:
                builder.store(builder.bitcast(vector, INTS), builder.gep(unpacked, [I64(index)]))
        records = builder.gep(operands.records, [builder.mul(group, operands.stride)])
        add_rows(records, I64(0), tiled_rows, TILE_ROWS)
        add_rows(records, tiled_rows, rows, 1)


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
