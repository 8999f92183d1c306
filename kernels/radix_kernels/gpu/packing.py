"""How a quantized matrix lies on the card. `unpacking` reads it back, inside the products.

Rows come in *panels* of 16, as the tensor cores take them. A panel is made of 32-bit words, in *fields*: the codes, in
one or two planes of bits, and then each factor. A field is a list of *runs*, from the first column to the last, so a
tile is one contiguous piece of each field.

The tensor cores deal a row out to four threads, a few neighbours at a time, and a thread has rows r and r + 8.
Each word holds only what one thread needs.

- A plane's run has the words of one thread after the other. Of each pair of neighbours, one is in a word's low half
  and the other in its high half, so one shift and one mask make two 16-bit numbers.
- A factor's run has one span, or two if its type has 8 bits. Below 32 bits, rows r and r + 8 share a word.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from radix_kernels.gpu.launcher import Launcher
from radix_kernels.layouts import CODE_BITS, FACTOR_BYTES, GROUP, Coding, Factor, Layout
from radix_kernels.quantized import Quantized, Rows

PANEL_ROWS = 16
_PLANE_BITS = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # by the bits of a code; the low ones come first


@dataclass(frozen=True)
class Field:
    dtype: str  # a factor's, or "codes"
    bits: int  # of one value
    columns: int  # of one run
    run_words: int
    start: int  # within a panel, in words
    size: int


@dataclass(frozen=True)
class Packing:
    """What the kernels are compiled for. It is no tuple, because Triton would take that apart."""

    coding: Coding
    zero: int
    neighbours: int  # that one thread gets
    fields: tuple[Field, ...]  # the planes, the scales, the offsets
    first_scale: int
    first_offset: int
    num_fields: int
    panel_words: int


class Packed(NamedTuple):
    words: Tensor  # [panels, panel_words] int32; with experts, their axis comes first
    packing: Packing
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]
    inputs: Tensor | None = None  # [in] or [experts, in] int32: see `Quantized.inputs`


def pack(launcher: Launcher, matrix: Quantized) -> Packed:
    """A few rows at a time go to the device, which moves their bits into place."""
    count, depth = matrix.shape
    packing = packing_of(matrix.layout, depth, launcher.chip.neighbours)
    words = launcher.empty(cdiv(count, PANEL_ROWS), packing.panel_words, dtype=torch.int32)
    for first, rows in matrix.pieces(PANEL_ROWS):
        panels = _pack_rows(rows, packing, launcher.device)
        words[first // PANEL_ROWS :][: len(panels)] = panels
    inputs = None if matrix.inputs is None else launcher.place(matrix.inputs, torch.int32)
    return Packed(words, packing, matrix.shape, inputs)


@cache
def packing_of(layout: Layout, depth: int, neighbours: int) -> Packing:
    planes = list(map(_plane_run, _PLANE_BITS[CODE_BITS[layout.coding]]))
    fields = []
    end = 0
    for dtype, bits, columns, run_words in [*planes, *map(_factor_run, layout.factors)]:
        fields.append(Field(dtype, bits, columns, run_words, start=end, size=cdiv(depth, columns) * run_words))
        end += fields[-1].size
    first_offset = len(planes) + len(layout.scales)
    zero = 128 if layout.coding == "int8" else layout.zero  # such codes are stored without a sign
    return Packing(layout.coding, zero, neighbours, tuple(fields), len(planes), first_offset, len(fields), end)


def _plane_run(bits: int) -> tuple[str, int, int, int]:
    """The first four attributes of its field. A thread has at most four words in a run, which it loads at once."""
    columns = 32 if bits == 8 else 64
    return "codes", bits, columns, PANEL_ROWS * columns * bits // 32


def _factor_run(factor: Factor) -> tuple[str, int, int, int]:
    if factor.dtype == "float32":
        return factor.dtype, 32, factor.span, PANEL_ROWS
    if FACTOR_BYTES[factor.dtype] == 2:
        return factor.dtype, 16, factor.span, PANEL_ROWS // 2
    if factor.span <= GROUP:
        return factor.dtype, 8, 2 * factor.span, PANEL_ROWS // 2
    # Two longer spans would not lie within one tile. bfloat16 holds every value of the 8-bit types.
    return "bfloat16", 16, factor.span, PANEL_ROWS // 2


def _pack_rows(rows: Rows, packing: Packing, device: torch.device) -> Tensor:
    codes = rows.codes.to(device)
    if packing.coding == "int8":
        codes = codes ^ 0x80
    low, *high = packing.fields[: packing.first_scale]
    parts = [_pack_plane(codes & 2**low.bits - 1, low, packing.neighbours)]
    parts += [_pack_plane(codes >> low.bits, plane, packing.neighbours) for plane in high]
    for values, field in zip(rows.factors, packing.fields[packing.first_scale :], strict=True):
        parts.append(_pack_factor(values.to(getattr(torch, field.dtype)), field, device))
    return torch.cat([part.flatten(1) for part in parts], 1).view(torch.int32)


def _pack_plane(codes: Tensor, plane: Field, neighbours: int) -> Tensor:
    """[rows, in] -> the bytes of each panel"""
    runs = _in_panels(codes, plane.columns).flatten(0, 1)
    dealt = runs.reshape(
        len(runs), 2, 8, -1, 4, neighbours // 2, 2
    )  # [run, row // 8, row % 8, turn, thread, pair, half]
    by_word = dealt.permute(0, 2, 4, 1, 3, 5, 6).reshape(-1, 16 // plane.bits, 2)
    shifts = torch.arange(0, 8, plane.bits, dtype=torch.uint8, device=codes.device)
    by_byte = by_word.transpose(1, 2).reshape(cdiv(len(codes), PANEL_ROWS), -1, len(shifts))
    return (by_byte << shifts).sum(2, dtype=torch.uint8)


def _pack_factor(values: Tensor, field: Field, device: torch.device) -> Tensor:
    """[rows, spans] -> the bytes of each panel"""
    as_bytes = values.unsqueeze(2).clone(memory_format=torch.contiguous_format).view(torch.uint8).flatten(1).to(device)
    if field.bits == 32:
        return _in_panels(as_bytes, 4)
    return _in_panels(as_bytes, 2).unflatten(2, (2, -1)).transpose(2, 3)


def _in_panels(matrix: Tensor, width: int) -> Tensor:
    """[rows, columns] -> [panels, runs of `width` columns, rows of a panel, width], padded with zeros"""
    count, depth = matrix.shape
    padded = functional.pad(matrix, (0, -depth % width, 0, -count % PANEL_ROWS))
    return padded.reshape(-1, PANEL_ROWS, cdiv(depth, width), width).transpose(1, 2)
