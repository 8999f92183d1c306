"""Random quantized matrices in every layout that a format maps onto."""

import math

import torch

from radix_kernels.layouts import CODE_BITS, Factor, Layout, whole_row
from radix_kernels.quantized import Quantized, Rows

_HALF = Factor("float16", 32)
_TWO_LEVELS = Factor("float16", 256), Factor("int8", 32)
ROW = 0  # stands for the span of a whole row

LAYOUTS = {
    "q8_0": Layout("int8", (_HALF,)),
    "q4_0": Layout("uint4", (_HALF,), zero=8),
    "q4_1": Layout("uint4", (_HALF,), (_HALF,)),
    "q5_0": Layout("uint5", (_HALF,), zero=16),
    "q5_1": Layout("uint5", (_HALF,), (_HALF,)),
    "q4_k": Layout("uint4", _TWO_LEVELS, _TWO_LEVELS),
    "q5_k": Layout("uint5", _TWO_LEVELS, _TWO_LEVELS),
    "q6_k": Layout("uint6", (Factor("float16", 256), Factor("int8", 16)), zero=32),
    "mxfp4": Layout("fp4", (Factor("float8_e8m0fnu", 32),)),
    "nvfp4": Layout("fp4", (Factor("float32", ROW), Factor("float8_e4m3fn", 16))),
    "awq": Layout("uint4", (Factor("float16", 128),), (Factor("float16", 128), Factor("int8", 128))),
    "w4a16": Layout("uint4", (Factor("bfloat16", 128),), zero=8),
    "w8a8": Layout("int8", (Factor("bfloat16", ROW),)),
    "fp8_block": Layout("fp8", (Factor("float32", 128),)),
    "fp8_channel": Layout("fp8", (Factor("float32", ROW),)),
    "widened": Layout("int8", (Factor("float32", 16),), (Factor("float32", 16),)),
}


def in_memory(layout, codes, factors, inputs=None):
    def read(wanted):
        return Rows(codes.index_select(0, wanted), tuple(factor.index_select(0, wanted) for factor in factors))

    return Quantized(layout, tuple(codes.shape), read, inputs)


def _random_factor(factor, shape, generator):
    if factor.dtype == "int8":
        return torch.randint(-64, 64, shape, generator=generator, dtype=torch.int8)
    return (torch.rand(shape, generator=generator) + 0.5).to(getattr(torch, factor.dtype))


def _random_product(factors, shape, size, generator):
    """Factors whose product is of about this size."""
    count, depth = shape
    values = [_random_factor(factor, (count, math.ceil(depth / factor.span)), generator) for factor in factors]
    if values:
        others = math.prod(each.float().abs().mean() for each in values[1:])
        values[0] = (values[0].float() * size / others).to(values[0].dtype)
    return values


def random_quantized(name, count, depth, seed=0, shuffled=False):
    """Its weights are of the size 1 / sqrt(depth), and its codes take every value that is a number."""
    generator = torch.Generator().manual_seed(seed)
    layout = LAYOUTS[name]
    scales, offsets = (
        tuple(factor._replace(span=factor.span or whole_row(depth)) for factor in factors)
        for factors in (layout.scales, layout.offsets)
    )
    num_codes = 2 ** CODE_BITS[layout.coding]
    codes = torch.randint(num_codes, (count, depth), generator=generator, dtype=torch.uint8)
    if layout.coding == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    level = {"fp4": 3, "fp8": 100}.get(layout.coding, num_codes / 3)
    factors = _random_product(scales, (count, depth), depth**-0.5 / level, generator)
    factors += _random_product(offsets, (count, depth), depth**-0.5, generator)
    inputs = torch.randperm(depth, generator=generator).int() if shuffled else None
    return in_memory(layout._replace(scales=scales, offsets=offsets), codes, factors, inputs)
