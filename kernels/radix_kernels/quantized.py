"""A quantized matrix on its way from a file to a back end, which packs it in its own way.

It is read a few rows at a time, so that a large one is never in memory twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from radix_kernels.layouts import FP4_LEVELS, GROUP, WIDENED, Factor, Layout, is_span, whole_row

_PIECE_WEIGHTS = 1 << 20


class Rows(NamedTuple):
    """Some rows of a matrix, on the host."""

    codes: Tensor  # [rows, in] uint8, one code in each byte
    factors: tuple[Tensor, ...]  # [rows, ceil(in / span)] for each of `Layout.factors`, in its type


class SplitGroupError(ValueError):
    """The wanted columns do not keep those together that share a scale."""


@dataclass(frozen=True)
class Quantized:
    layout: Layout
    shape: tuple[int, int]  # [out, in]
    read: Callable[[Tensor], Rows]  # takes int64 row numbers, in any order
    # int32 [in]: column j multiplies input number `inputs[j]`. GPTQ's groups can be made of inputs that lie apart.
    inputs: Tensor | None = None

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, Rows]]:
        """All rows, in small runs, each with the number of its first. That number is a multiple of `multiple`."""
        count, depth = self.shape
        step = math.ceil(_PIECE_WEIGHTS / (depth * multiple)) * multiple
        for first in range(0, count, step):
            yield first, self.read(torch.arange(first, min(first + step, count)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The plain matrix, with its columns in the order of the inputs."""
        matrix = torch.empty(self.shape, dtype=dtype)
        columns = slice(None) if self.inputs is None else self.inputs.long()
        for first, rows in self.pieces():
            scales, offsets = self._scales_and_offsets(rows, 1)
            matrix[first : first + len(scales), columns] = (scales * self._levels(rows.codes) - offsets).to(dtype)
        return matrix

    def take_rows(self, numbers: Sequence[int] | Tensor) -> Quantized:
        """These rows, in this order. One past the end reads as zeros."""
        taken = torch.as_tensor(numbers, dtype=torch.int64)
        last = self.shape[0] - 1

        def read(wanted: Tensor) -> Rows:
            sources = taken[wanted]
            codes, factors = self.read(sources.clamp(max=last))
            if (beyond := sources > last).any():
                codes = codes.masked_fill(beyond[:, None], self.layout.zero)
                scales = factors[: len(self.layout.scales)]
                offsets = (_zeroed(factor, beyond) for factor in factors[len(scales) :])
                factors = *scales, *offsets
            return Rows(codes, factors)

        return replace(self, shape=(len(taken), self.shape[1]), read=read)

    def take_columns(self, numbers: Sequence[int] | Tensor) -> Quantized:
        """These columns, in this order. A factor whose spans are cut apart is repeated for each part."""
        taken = torch.as_tensor(numbers, dtype=torch.int64)
        if torch.equal(taken, torch.arange(self.shape[1])):
            return self
        if self.inputs is not None:
            raise SplitGroupError("its groups are made of inputs that lie apart")
        kept = [_kept_factor(factor, taken) for factor in self.layout.factors]
        sources = [taken[:: new.span] // old.span for old, new in zip(self.layout.factors, kept, strict=True)]

        def read(wanted: Tensor) -> Rows:
            codes, factors = self.read(wanted)
            parts = zip(factors, sources, strict=True)
            return Rows(codes.index_select(1, taken), tuple(factor.index_select(1, each) for factor, each in parts))

        num_scales = len(self.layout.scales)
        layout = self.layout._replace(scales=tuple(kept[:num_scales]), offsets=tuple(kept[num_scales:]))
        return Quantized(layout, (self.shape[0], len(taken)), read)

    def widened(self) -> Quantized:
        """The same values in the layout WIDENED."""
        assert self.layout.coding != "fp8"
        doubling = 2 if self.layout.coding == "fp4" else 1  # makes its levels whole numbers

        def read(wanted: Tensor) -> Rows:
            rows = self.read(wanted)
            scales, offsets = self._scales_and_offsets(rows, WIDENED.scales[0].span)
            codes = (self._levels(rows.codes) * doubling).to(torch.int8).view(torch.uint8)
            return Rows(codes, (scales / doubling, offsets))

        return replace(self, layout=WIDENED, read=read)

    def _levels(self, codes: Tensor) -> Tensor:
        coding = self.layout.coding
        if coding == "fp4":
            return torch.tensor(FP4_LEVELS)[codes.int()]
        dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(coding, torch.uint8)
        return codes.view(dtype).float() - self.layout.zero

    def _scales_and_offsets(self, rows: Rows, span: int) -> tuple[Tensor, Tensor]:
        """In float32, one of each for every `span` columns."""
        count = math.ceil(self.shape[1] / span)
        parts = zip(rows.factors, self.layout.factors, strict=True)
        spread = [values.float().repeat_interleave(factor.span // span, 1)[:, :count] for values, factor in parts]
        num_scales = len(self.layout.scales)
        scales = reduce(torch.mul, spread[:num_scales])
        return scales, reduce(torch.mul, spread[num_scales:]) if self.layout.offsets else torch.zeros_like(scales)


HostMatrix: TypeAlias = Tensor | Quantized


def _zeroed(factor: Tensor, rows: Tensor) -> Tensor:
    return factor.float().masked_fill(rows[:, None], 0).to(factor.dtype)


def _kept_factor(factor: Factor, columns: Tensor) -> Factor:
    """The factor with the longest span that is still right for these columns."""
    sources = columns // factor.span
    changes = (sources.diff().nonzero().flatten() + 1).tolist()
    if not changes:
        return factor._replace(span=whole_row(len(columns)))
    span = math.gcd(*changes)
    if span % (GROUP // 2):
        raise SplitGroupError(f"a scale would serve {span} columns, which is no multiple of {GROUP // 2}")
    return factor._replace(span=span if is_span(span) else GROUP // 2)


def is_alike(first: HostMatrix, second: HostMatrix) -> bool:
    """Whether the rows of both fit into one matrix as they are."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and first.dtype == second.dtype
    if first.inputs is None or second.inputs is None:
        return first.layout == second.layout and first.inputs is second.inputs
    return first.layout == second.layout and torch.equal(first.inputs, second.inputs)


def plain(matrix: HostMatrix, dtype: torch.dtype = torch.float32) -> Tensor:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def stack(parts: Sequence[Quantized]) -> Quantized:
    """The rows of matrices that are alike, one after the other."""
    assert all(is_alike(parts[0], part) for part in parts)
    counts = torch.tensor([part.shape[0] for part in parts])
    ends = counts.cumsum(0)

    def read(wanted: Tensor) -> Rows:
        owners = torch.bucketize(wanted, ends, right=True)
        own_numbers = wanted - (ends - counts)[owners]
        found = [parts[owner].read(own_numbers[owners == owner]) for owner in owners.unique().tolist()]
        if len(found) == 1:
            return found[0]
        places = owners.argsort(stable=True).argsort()
        tensors = zip(*((rows.codes, *rows.factors) for rows in found), strict=True)
        codes, *factors = (torch.cat(each).index_select(0, places) for each in tensors)
        return Rows(codes, tuple(factors))

    return replace(parts[0], shape=(int(ends[-1]), parts[0].shape[1]), read=read)
