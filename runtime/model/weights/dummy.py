"""Random weights, for benchmarks. They need no file, and are the same on every device.

Each row is a window on one long run of noise, so a matrix is made at the speed of a copy.
Cache folders hold KV that was computed with these values: they must never change.
"""

import math
import re
import zlib

import torch
from torch import Tensor

from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight

_NUM_WINDOWS = 1_000_003  # prime, so that the rows of a matrix all differ
_ROW_STRIDE = 104_729
_FACTORS = re.compile(r"(norm(_\d)?\.weight|layer_scalar|router\.scale|per_expert_scale)$")


class DummyWeights:
    mixes_types = False

    def __init__(self, decoder: Decoder, dtype: str, device: torch.device) -> None:
        self.dtype = dtype
        widest = max(weight.shape[-1] for weight in decoder.weights())
        noise = torch.randn(_NUM_WINDOWS + widest, generator=torch.Generator().manual_seed(0))
        self._noise = (noise * decoder.vocabulary.hidden_size**-0.5).to(device, getattr(torch, dtype))
        # Gemma 4 leaves the scaling of its scores to these gains. With ones, each query would see only a single key.
        self._query_gain = 1 / max(rope.query_scale for rope in decoder.ropes)

    def has(self, name: str) -> bool | None:
        return None

    def storage(self, weight: Weight) -> str:
        return self.dtype

    def get(self, weight: Weight) -> Tensor:
        shape = weight.own_shape
        if weight.name.endswith("q_norm.weight"):
            return self._noise.new_full(shape, self._query_gain)
        if _FACTORS.search(weight.name):
            return self._noise.new_ones(shape)
        num_rows = math.prod(shape[:-1])
        rows = torch.arange(num_rows, device=self._noise.device) + num_rows * (weight.expert or 0)
        starts = (zlib.crc32(weight.name.encode()) + rows * _ROW_STRIDE) % _NUM_WINDOWS
        windows = self._noise.unfold(0, shape[-1], 1)
        if columns := weight.columns:
            windows = windows[:, columns.start : columns.stop : columns.step]
        return windows[starts].view(*shape[:-1], -1)
