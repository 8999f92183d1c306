"""Random weights, for benchmarks. They need no file, and are the same on every device.

Each row is a window on one long run of noise, so a matrix is made at the speed of a copy.
Cache folders hold KV that was computed with these values: they must never change.
"""

import math
import re
import zlib
from functools import cache, partial

import torch
from torch import Tensor

from radix_kernels.layouts import Coding, Layout
from radix_kernels.quantized import HostMatrix, Quantized, Rows
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.weights import Storage
from runtime.model.weights.scheme import Scheme

_NUM_WINDOWS = 1_000_003  # prime, so that the rows of a matrix all differ
_ROW_STRIDE = 104_729
_FACTORS = re.compile(r"(norm(_\d)?\.weight|layer_scalar|router\.scale|per_expert_scale)$")
# The range of the random codes, the bits that they keep, and the spread of their levels. FP8's stay below 2.
_CODES = {
    "uint4": (1, 16, 0xFF, 4.3),
    "int8": (0, 256, 0xFF, 74),
    "fp4": (0, 16, 0xFF, 2.9),
    "fp8": (0, 256, 0xBF, 0.6),
}


class DummyWeights:
    def __init__(self, decoder: Decoder, dtype: str, device: torch.device, scheme: Scheme | None = None) -> None:
        """The matrices that `scheme` names are quantized."""
        self.dtype = dtype
        self.mixes_types = scheme is not None
        self._scheme = scheme
        widest = max(weight.shape[-1] for weight in decoder.weights())
        noise = torch.randn(_NUM_WINDOWS + widest, generator=torch.Generator().manual_seed(0))
        self._size = decoder.vocabulary.hidden_size**-0.5
        self._noise = (noise * self._size).to(device, getattr(torch, dtype))
        self._code_noise = cache(partial(_code_noise, len(noise)))
        # Gemma 4 leaves the scaling of its scores to these gains. With ones, each query would see only a single key.
        self._query_gain = 1 / max(rope.query_scale for rope in decoder.ropes)

    def has(self, name: str) -> bool | None:
        return None

    def storage(self, weight: Weight) -> Storage:
        reader = self._scheme.expected_reader(weight) if self._scheme else None
        return reader.layout(weight.matrix_shape[1]) if reader else self.dtype

    def get(self, weight: Weight) -> HostMatrix:
        if isinstance(layout := self.storage(weight), Layout):
            return self._quantized(weight, layout)
        shape = weight.own_shape
        if weight.name.endswith("q_norm.weight"):
            return self._noise.new_full(shape, self._query_gain)
        if _FACTORS.search(weight.name):
            return self._noise.new_ones(shape)
        num_rows = math.prod(shape[:-1])
        rows = torch.arange(num_rows, device=self._noise.device) + num_rows * (weight.expert or 0)
        windows = self._noise.unfold(0, shape[-1], 1)
        if columns := weight.columns:
            windows = windows[:, columns.start : columns.stop : columns.step]
        return windows[_starts(weight, rows)].view(*shape[:-1], -1)

    def _quantized(self, weight: Weight, layout: Layout) -> Quantized:
        """Its factors are the same throughout, and give the weights the size of the plain ones."""
        count, depth = weight.matrix_shape
        noise, spread = self._code_noise(layout.coding)
        scale = self._size / spread
        offset = scale * (8 - layout.zero) if layout.coding == "uint4" else 0
        numbers = [scale, *[1] * (len(layout.scales) - 1), offset, 1]

        def read(wanted: Tensor) -> Rows:
            codes = noise.unfold(0, depth, 1)[_starts(weight, wanted + count * (weight.expert or 0))]
            factors = []
            for factor, number in zip(layout.factors, numbers, strict=False):
                values = torch.full((len(wanted), math.ceil(depth / factor.span)), float(number))
                factors.append(values.to(getattr(torch, factor.dtype)))
            return Rows(codes, tuple(factors))

        return Quantized(layout, (count, depth), read)


def _starts(weight: Weight, rows: Tensor) -> Tensor:
    return (zlib.crc32(weight.name.encode()) + rows * _ROW_STRIDE) % _NUM_WINDOWS


def _code_noise(length: int, coding: Coding) -> tuple[Tensor, float]:
    """Random codes whose levels centre on the middle, and about how far from it they lie."""
    low, high, mask, spread = _CODES[coding]
    codes = torch.randint(low, high, (length,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return codes & mask, spread
