"""What AWQ, GPTQ and compressed-tensors have in common: weight = scale * (code - zero), with codes of 4 or 8 bits."""

import math
from dataclasses import dataclass

import numpy as np

from radix_kernels.layouts import FactorType, Layout
from runtime.errors import ConfigError
from runtime.model.weights.parts import Array, Blocks, Packing, Parts, ReadRows, nibbles


@dataclass(frozen=True)
class Integers:
    bits: int
    blocks: Blocks
    symmetric: bool  # every zero is the middle code

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)

    def num_words(self, num_codes: int) -> int:
        return math.ceil(num_codes / self.per_word)

    def layout(self, depth: int, dtype: FactorType = "float16") -> Layout:
        scale = self.blocks.factor(dtype, depth)
        offsets = () if self.symmetric else (scale, scale._replace(dtype="int8"))
        if self.bits == 8:
            return Layout("int8", (scale,), offsets)
        return Layout("uint4", (scale,), offsets, self.middle if self.symmetric else 0)

    def unpack(self, words: Array, depth: int) -> Array:
        """Rows of 32-bit words, in which the first code has the lowest bits."""
        return (nibbles(words) if self.bits == 4 else words.view(np.uint8))[:, :depth]

    def packing(
        self,
        depth: int,
        codes: ReadRows,
        dtype: FactorType,
        scales: ReadRows,
        zeros: ReadRows | None,
        inputs: Array | None = None,
    ) -> Packing:
        """Codes and zeros are unsigned bytes."""
        if self.bits == 8:
            codes = _signed(codes)
            zeros = _signed(zeros) if zeros else None
        factors = (scales, scales, zeros) if zeros else (scales,)
        return Packing(self.layout(depth, dtype), codes, factors, inputs)

    def input_order(self, parts: Parts, name: str) -> Array | None:
        """From a part with each input's group: the inputs, group by group. It is None if they lie so already."""
        depth = parts.shape[1]
        part = parts.take(name, ("I32", "I64"), (depth,))
        groups = part.values()
        in_order = np.arange(depth) // (self.blocks.width or depth)
        if np.array_equal(groups, in_order) or (groups == -1).all():  # -1 is an index that was never filled
            return None
        inputs = groups.argsort(kind="stable")
        if not np.array_equal(groups[inputs], in_order):
            size = self.blocks.width or depth
            raise ConfigError(f"{part.name} does not put {size} inputs into each group; download the model again")
        return inputs.astype(np.int32)


def _signed(read: ReadRows) -> ReadRows:
    """Less 128, as the kernels' bytes are signed."""
    return lambda rows: read(rows) ^ 0x80
