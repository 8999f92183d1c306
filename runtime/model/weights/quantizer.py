"""`--quantization`: quantizes the matrices of a 16-bit checkpoint as they load.

A code depends on no column outside of its own span. So it is the same however the matrix is cut over ranks.
"""

import math
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial, reduce

import numpy as np
import torch
from torch import Tensor

from radix_kernels.layouts import GROUP, Coding, Factor, Layout
from radix_kernels.quantized import HostMatrix, Quantized, Rows
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING, HEAD
from runtime.model.weights import Storage, Weights, rounding
from runtime.model.weights.parts import Array

_SPAN = rounding.SPAN_GROUPS * GROUP
_TWO_LEVELS = Factor("float16", _SPAN), Factor("int8", GROUP)
_CODINGS: dict[int, Coding] = {4: "uint4", 6: "uint6"}
_LAYOUTS = {bits: Layout(coding, _TWO_LEVELS, _TWO_LEVELS) for bits, coding in _CODINGS.items()}
_LAYOUTS[8] = Layout("int8", (Factor("float16", GROUP),))

_CHUNK_ROWS = 2 * rounding.LANES  # a thread's unit of work, which stays in its cache

_GATES = re.compile(r"\.(in_proj_(a|b|ba)|shared_expert_gate)\.")  # they are tiny, and each row steers a whole head
_VALUES = "self_attn.v_proj.weight"


class QuantizingWeights:
    mixes_types = True

    def __init__(self, source: Weights, decoder: Decoder, quantization: str, threads: int) -> None:
        self.dtype = source.dtype
        self._source = source
        packed = [weight for use in decoder.uses(weights=source) if use.is_packed for weight in use.weights]
        self._bits = {weight.name: _choose_bits(weight, quantization) for weight in packed}
        self._bits[HEAD] = self._bits[EMBEDDING]  # so that a stored copy stays a copy
        # A gate and its up are read in turns, and a fused matrix is read once for each of its parts.
        self._quantize = lru_cache(2)(_Quantizer(source, _find_guides(packed), threads).quantize)

    def has(self, name: str) -> bool | None:
        return self._source.has(name)

    def storage(self, weight: Weight) -> Storage:
        bits = self._bits.get(weight.name)
        return _LAYOUTS[bits] if bits else self._source.storage(weight)

    def get(self, weight: Weight) -> HostMatrix:
        if not (bits := self._bits.get(weight.name)):
            return self._source.get(weight)
        count, depth = weight.matrix_shape
        wanted = weight.inputs or range(depth)
        first = wanted[0] // _SPAN * _SPAN
        end = (wanted[-1] // _SPAN + 1) * _SPAN
        spans = range(first, min(end, depth))  # the columns of the whole spans around the wanted ones

        def read(rows: Tensor) -> Rows:
            return self._quantize(_whole(weight), spans, bits)(rows)

        matrix = Quantized(_LAYOUTS[bits], (count, len(spans)), read)
        return matrix if len(wanted) == len(spans) else matrix.take_columns(torch.tensor(wanted) - spans.start)


def _choose_bits(weight: Weight, quantization: str) -> int | None:
    """None leaves it in 16 bits. With int4, the matrices that suffer most from rounding get 6."""
    inputs = weight.inputs
    is_in_odd_slices = inputs and len(inputs) < weight.matrix_shape[1] and len(inputs) % GROUP  # even on one rank
    if is_in_odd_slices or _GATES.search(weight.name):
        return None
    if quantization == "int8":
        return 8
    return 6 if weight.name == EMBEDDING or weight.name.endswith(_VALUES) else 4


def _find_guides(weights: list[Weight]) -> dict[str, Weight]:
    """For each matrix that reads the residual stream, its block's `v_proj`, which hints at the important inputs.

    Those matrices are the ones that ranks never cut by their inputs.
    """
    values = {_block_of(weight): _whole(weight) for weight in weights if weight.name.endswith(_VALUES)}
    readers = (weight for weight in weights if weight.inputs is None and _block_of(weight) in values)
    return {weight.name: values[_block_of(weight)] for weight in readers}


def _block_of(weight: Weight) -> str:
    return ".".join(weight.name.split(".")[:3])


def _whole(weight: Weight) -> Weight:
    return replace(weight, rows=None, columns=None)


class _Quantizer:
    def __init__(self, source: Weights, guides: dict[str, Weight], threads: int) -> None:
        self._source = source
        self._guides = guides
        self._guide_squares: dict[str, Array] = {}
        self._threads = ThreadPoolExecutor(threads)

    def quantize(self, weight: Weight, spans: range, bits: int) -> Callable[[Tensor], Rows]:
        """Start on these columns of all rows. The first can be read and packed while the threads work on the others."""
        matrix = self._read(weight, spans)
        round_rows: Callable[[Array], list[Array]] = rounding.round_to_bytes
        if bits < 8:
            importance = rounding.guess_importance(self._squares(matrix), self._squares_of_guide(weight))
            round_rows = partial(rounding.round_to_grids, bits=bits, importance=importance)

        results = [np.empty(matrix.shape, np.uint8)]
        for dtype, span in _LAYOUTS[bits].factors:
            results.append(np.empty((len(matrix), math.ceil(len(spans) / span)), dtype))

        def fill(first: int) -> None:
            for result, values in zip(results, round_rows(_chunk(matrix, first)), strict=True):
                result[first : first + _CHUNK_ROWS] = values

        chunks = [self._threads.submit(fill, first) for first in range(0, len(matrix), _CHUNK_ROWS)]
        return partial(_finished_rows, results, chunks)

    def _read(self, weight: Weight, spans: range) -> Tensor:
        stored = self._source.get(weight if weight.transposed else replace(weight, columns=spans))
        assert isinstance(stored, Tensor)
        return (stored[spans.start : spans.stop].T if weight.transposed else stored).cpu()

    def _squares(self, matrix: Tensor) -> Array:
        firsts = range(0, len(matrix), _CHUNK_ROWS)
        return reduce(np.add, self._threads.map(lambda first: rounding.sum_squares(_chunk(matrix, first)), firsts))

    def _squares_of_guide(self, weight: Weight) -> Array | None:
        if (guide := self._guides.get(weight.name)) is None:
            return None
        if guide.name not in self._guide_squares:
            self._guide_squares[guide.name] = self._squares(self._read(guide, range(guide.shape[1])))
        return self._guide_squares[guide.name]


def _finished_rows(results: list[Array], chunks: list[Future[None]], wanted: Tensor) -> Rows:
    rows = wanted.numpy()
    for chunk in chunks[rows.min() // _CHUNK_ROWS : rows.max() // _CHUNK_ROWS + 1]:
        chunk.result()
    codes, *factors = (torch.from_numpy(result[rows]) for result in results)
    return Rows(codes, tuple(factors))


def _chunk(matrix: Tensor, first: int) -> Array:
    return matrix[first : first + _CHUNK_ROWS].float().contiguous().numpy()
