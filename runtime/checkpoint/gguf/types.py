"""The types of GGUF tensors that can be loaded. A row is a run of blocks, each of some weights and their scales."""

from typing import NamedTuple

from radix_kernels.layouts import Factor, Layout


class BlockType(NamedTuple):
    num_weights: int
    num_bytes: int
    layout: Layout


_HALF = (Factor("float16", 32),)
_TWO_LEVELS = Factor("float16", 256), Factor("int8", 32)
MXFP4 = Layout("fp4", (Factor("float8_e8m0fnu", 32),))  # safetensors checkpoints have it too

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, Layout("int8", _HALF)),
    "Q4_0": BlockType(32, 18, Layout("uint4", _HALF, zero=8)),
    "Q4_1": BlockType(32, 20, Layout("uint4", _HALF, _HALF)),
    "Q5_0": BlockType(32, 22, Layout("uint5", _HALF, zero=16)),
    "Q5_1": BlockType(32, 24, Layout("uint5", _HALF, _HALF)),
    "Q4_K": BlockType(256, 144, Layout("uint4", _TWO_LEVELS, _TWO_LEVELS)),
    "Q5_K": BlockType(256, 176, Layout("uint5", _TWO_LEVELS, _TWO_LEVELS)),
    "Q6_K": BlockType(256, 210, Layout("uint6", (Factor("float16", 256), Factor("int8", 16)), zero=32)),
    "MXFP4": BlockType(32, 17, MXFP4),
}
TYPE_NAMES = *FLOAT_TYPES, *BLOCK_TYPES
