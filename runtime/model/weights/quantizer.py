"""`--quantization`: quantizes the matrices of a 16-bit checkpoint as they load.

A code depends only on the columns of its own span. So it is the same however the matrix is cut over ranks.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
_AFTER_NORM = re.compile(r"(?P<block>model\.layers\.(?P<index>\d+))\.(?P<layer>\w+_attn|mlp)\.(?!.*(o|out|down)_proj)")
_SENSITIVE = re.compile(r"\.v_proj\.")


class QuantizingWeights:
    mixes_types = True

    def __init__(self, source: Weights, decoder: Decoder, quantization: str, threads: int) -> None:
        self.dtype = source.dtype
        self._source = source
        self._bits = dict(_choose_bits(source, decoder, quantization))
        # A gate and its up are read in turns, and a fused matrix is read once for each of its parts.
        self._matrix = lru_cache(2)(partial(_quantize, source, decoder, ThreadPoolExecutor(threads)))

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
        spans = range(wanted[0] // _SPAN * _SPAN, min(-(-(wanted[-1] + 1) // _SPAN) * _SPAN, depth))
        all_rows = replace(weight, rows=None, columns=None)

        def read(rows: Tensor) -> Rows:
            codes, *factors = (each.index_select(0, rows) for each in self._matrix(all_rows, spans, bits))
            return Rows(codes, tuple(factors))

        matrix = Quantized(_LAYOUTS[bits], (count, len(spans)), read)
        return matrix if len(wanted) == len(spans) else matrix.take_columns(torch.tensor(wanted) - spans.start)


def _choose_bits(source: Weights, decoder: Decoder, quantization: str) -> Iterator[tuple[str, int]]:
    for use in decoder.uses(weights=source):
        for weight in use.weights:
            if not use.is_packed or _GATES.search(weight.name) or _is_in_odd_slices(weight):
                continue
            is_end = weight.name in (EMBEDDING, HEAD)
            bits = 8 if quantization == "int8" else 6 if is_end or _SENSITIVE.search(weight.name) else 4
            for name in (EMBEDDING, HEAD) if is_end else (weight.name,):  # a stored copy must stay a copy
                yield name, bits


def _is_in_odd_slices(weight: Weight) -> bool:
    """Whether even a single rank would cut its groups apart."""
    return weight.inputs is not None and len(weight.inputs) < weight.matrix_shape[1] and len(weight.inputs) % GROUP > 0


def _quantize(
    source: Weights, decoder: Decoder, threads: ThreadPoolExecutor, weight: Weight, spans: range, bits: int
) -> list[Tensor]:
    """The codes and the factors of all rows, for these columns."""
    stored = source.get(weight if weight.transposed else replace(weight, columns=spans))
    assert isinstance(stored, Tensor)
    matrix = (stored[spans.start : spans.stop].T if weight.transposed else stored).cpu()
    firsts = range(0, len(matrix), _CHUNK_ROWS)

    def chunk(first: int) -> Array:
        return matrix[first : first + _CHUNK_ROWS].to(torch.float32, memory_format=torch.contiguous_format).numpy()

    round_rows: Callable[[Array], list[Array]] = rounding.round_to_bytes
    if bits < 8:
        squares = reduce(np.add, threads.map(lambda first: rounding.sum_squares(chunk(first)), firsts))
        gains = _input_gains(source, decoder, weight)[spans.start : spans.stop]
        round_rows = partial(rounding.round_to_grids, bits=bits, importance=rounding.guess_importance(squares, gains))

    results = [np.empty((len(matrix), len(spans)), np.uint8)]
    results += [np.empty((len(matrix), -(-len(spans) // span)), dtype) for dtype, span in _LAYOUTS[bits].factors]

    def fill(first: int) -> None:
        for result, values in zip(results, round_rows(chunk(first)), strict=True):
            result[first : first + _CHUNK_ROWS] = values

    list(threads.map(fill, firsts))
    return [torch.from_numpy(result) for result in results]


def _input_gains(source: Weights, decoder: Decoder, weight: Weight) -> Array:
    """Those of the norm whose output the matrix takes, or ones."""
    branch = None
    prefix = "model"
    if weight.name == HEAD or (weight.name == EMBEDDING and decoder.vocabulary.tied is not False):
        branch = decoder.final_norm
    elif found := _AFTER_NORM.match(weight.name):
        block = decoder.blocks[int(found["index"])]
        branch = block.feed_forward_branch if found["layer"] == "mlp" else block.mixer_branch
        prefix = found["block"]
    if branch is None or branch.norm_before is None:
        return np.ones(weight.matrix_shape[1], np.float32)
    gains = source.get(Weight(f"{prefix}.{branch.norm_before}.weight", (branch.hidden_size,)))
    assert isinstance(gains, Tensor)
    return (gains.cpu().float() + branch.gain_offset).numpy()
