"""The product of some tokens' records with one panel.

It goes through the panel once, group by group. For several tokens, a group is unpacked once and then serves them all,
TILE_ROWS at a time. For a single token nothing is kept, and the loop is about as fast as memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from radix_kernels.cpu.compiler import instruction
from radix_kernels.cpu.integer.geometry import Geometry, geometry_of
from radix_kernels.cpu.integer.unpacking import CACHE_LINE, PanelReader, load_as
from radix_kernels.cpu.tile import emit_opaque, emit_prefetch
from radix_kernels.cpu.vector import F32, FLOATS, I32, I64, INTS, emit_fma, emit_splat

TILE_ROWS = 4
_STREAMS = 4  # a core reads several streams from memory faster than one


class _Tile:
    """Emits the arithmetic of one group."""

    def __init__(self, builder: Any, geometry: Geometry) -> None:
        self._builder = builder
        self._geometry = geometry

    def add_group(
        self,
        totals: Sequence[Any],
        records: Any,
        codes: Callable[[int], Any],
        factors: Callable[[int], tuple[Any, Any]],
    ) -> None:
        """`totals` points to each row's FLOATS, and `records` to the first row's record. The rest reads the weights."""
        builder = self._builder
        geometry = self._geometry
        for part in range(geometry.parts):
            sums = self._sums(len(totals), records, codes, part)
            scale, offset = factors(part)
            for row, place in enumerate(totals):
                scaled = builder.fmul(geometry.dot.as_floats(builder, sums[row]), scale)
                total = builder.load(place, align=4)
                total = emit_fma(builder, scaled, self._word(records, row, geometry.scale_word, F32), total)
                if offset is not None:
                    total = emit_fma(
                        builder, offset, self._word(records, row, geometry.first_sum_word + part, F32), total
                    )
                builder.store(total, place, align=4)

    def _sums(self, rows: int, records: Any, codes: Callable[[int], Any], part: int) -> list[Any]:
        """Each row's int32 sums over one part."""
        builder = self._builder
        geometry = self._geometry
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
        return emit_splat(builder, load_as(builder, kind, records, row * self._geometry.record_words + word))


def _emit_prefetches(builder: Any, geometry: Geometry, panel: Any, panel_bytes: Any, groups: Any, group: Any) -> None:
    """Each group asks for its share of the next panel."""
    most_bytes = geometry.group_bytes + (geometry.layout.bits_per_weight * 4 * INTS.count - geometry.group_bytes)
    lines = math.ceil(most_bytes / CACHE_LINE / _STREAMS)
    stream_bytes = builder.udiv(panel_bytes, I64(_STREAMS))
    pace = builder.udiv(builder.shl(stream_bytes, I64(8)), groups)
    place = builder.gep(panel, [builder.add(panel_bytes, builder.lshr(builder.mul(group, pace), I64(8)))])
    for _ in range(_STREAMS):
        for line in range(lines):
            emit_prefetch(builder, builder.gep(place, [I64(line * CACHE_LINE)]))
        place = builder.gep(place, [stream_bytes])


def _emit_single(
    builder: Any, geometry: Geometry, out: Any, records: Any, stride: Any, panel: Any, groups: Any
) -> None:
    reader = PanelReader(builder, geometry, panel, groups)
    total = cgutils.alloca_once_value(builder, FLOATS(None))
    with cgutils.for_range(builder, groups) as loop:
        group = loop.index
        _emit_prefetches(builder, geometry, panel, reader.num_bytes, groups, group)
        record = builder.gep(records, [builder.mul(group, stride)])
        codes = partial(reader.codes, group)
        _Tile(builder, geometry).add_group([total], record, codes, partial(reader.scale_and_offset, group))
    builder.store(builder.load(total), out, align=4)


def _emit_several(
    builder: Any, geometry: Geometry, out: Any, records: Any, stride: Any, panel: Any, groups: Any, rows: Any
) -> None:
    reader = PanelReader(builder, geometry, panel, groups)
    unpacked = cgutils.alloca_once(builder, INTS, geometry.steps + 2 * geometry.parts)
    with cgutils.for_range(builder, rows) as loop:
        builder.store(FLOATS(None), builder.gep(out, [loop.index]), align=4)
    tiled_rows = builder.sub(rows, builder.urem(rows, I64(TILE_ROWS)))

    def add_rows(group_records: Any, first: Any, end: Any, height: int) -> None:
        with cgutils.for_range_slice(builder, first, end, I64(height)) as (row, _):
            kept = emit_opaque(builder, unpacked)

            def factors(part: int) -> tuple[Any, Any]:
                scale, offset = (load_as(builder, FLOATS, kept, geometry.steps + 2 * part + i) for i in range(2))
                return scale, offset if geometry.layout.offsets else None

            totals = [builder.gep(out, [builder.add(row, I64(i))]) for i in range(height)]
            record = builder.gep(group_records, [builder.mul(row, I64(geometry.record_words))])
            _Tile(builder, geometry).add_group(totals, record, partial(load_as, builder, INTS, kept), factors)

    with cgutils.for_range(builder, groups) as loop:
        group = loop.index
        _emit_prefetches(builder, geometry, panel, reader.num_bytes, groups, group)
        vectors = [reader.codes(group, step) for step in range(geometry.steps)]
        for part in range(geometry.parts):
            vectors += reader.scale_and_offset(group, part)
        for index, vector in enumerate(vectors):
            if vector is not None:
                builder.store(builder.bitcast(vector, INTS), builder.gep(unpacked, [I64(index)]))
        group_records = builder.gep(records, [builder.mul(group, stride)])
        add_rows(group_records, I64(0), tiled_rows, TILE_ROWS)
        add_rows(group_records, tiled_rows, rows, 1)


@instruction
def multiply(_: Any, sums: Any, records: Any, first: Any, rows: Any, stride: Any, panel: Any, groups: Any) -> Any:
    """sums[:rows, :LANES] = the rows from `first` on @ panel. `stride` records lie between those of two groups."""
    geometry = geometry_of(panel.storage)

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        sums, records, first, rows, stride, panel, groups = args
        out = builder.bitcast(sums, FLOATS.as_pointer())
        words = I64(geometry.record_words)
        operands = out, builder.gep(records, [builder.mul(first, words)]), builder.mul(stride, words), panel, groups
        with builder.if_else(builder.icmp_signed("==", rows, I64(1))) as (single, several):
            with single:
                _emit_single(builder, geometry, *operands)
            with several:
                _emit_several(builder, geometry, *operands, rows)

    return types.void(sums, records, types.int64, types.int64, types.int64, panel, types.int64), emit
