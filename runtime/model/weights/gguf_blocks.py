"""Takes GGUF's blocks apart into codes and factors, without changing a value.

Each function gets [rows, blocks, bytes of a block], and returns the codes and then each of the layout's factors.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from radix_kernels.quantized import Rows
from runtime.checkpoint.gguf.types import BLOCK_TYPES

Bytes = NDArray[np.uint8]


def unpack(type_name: str, blocks: Bytes) -> Rows:
    codes, *factors = (torch.from_numpy(each.reshape(len(blocks), -1)) for each in _UNPACKERS[type_name](blocks))
    dtypes = (getattr(torch, factor.dtype) for factor in BLOCK_TYPES[type_name].layout.factors)
    return Rows(codes, tuple(factor.view(dtype) for factor, dtype in zip(factors, dtypes, strict=True)))


def _fields(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """A copy of each field. As one wide item, a field is copied several times faster than byte by byte."""
    records = blocks.view([("", f"V{size}") for size in sizes])
    return [records[name].copy().view(np.uint8) for name in records.dtype.names or ()]


def _spread(packed: Bytes, bits: int, run: int, shift: int = 0) -> Bytes:
    """A run of bytes holds the lowest `bits` of each, as a run of values, then the next bits, and so on."""
    words = packed.view(np.uint64)
    mask = np.uint64(((1 << bits) - 1 << shift) * 0x0101010101010101)
    runs = []
    for low in range(0, 8, bits):
        moved = words >> np.uint64(low - shift) if low >= shift else words << np.uint64(shift - low)
        moved &= mask
        runs.append(moved.view(f"V{run}"))
    return np.stack(runs, axis=-1).reshape(*packed.shape[:2], -1).view(np.uint8)


def _with_fifth_bits(nibbles: Bytes, fifth_bits: Bytes) -> Bytes:
    codes = _spread(nibbles, 4, 16)
    codes |= np.unpackbits(fifth_bits, bitorder="little").reshape(codes.shape) * np.uint8(16)
    return codes


def _scales_and_minimums(packed: Bytes) -> tuple[Bytes, Bytes]:
    """Eight of each, in 6 bits. The last four have their top two bits beside those of the first four."""
    scales, minimums, nibbles = (field.view(np.uint32) for field in _fields(packed, 4, 4, 4))

    def eight(first: NDArray[np.uint32], low: NDArray[np.uint32]) -> Bytes:
        last = (low & 0x0F0F0F0F) | (first >> 2 & 0x30303030)
        return np.concatenate([first & 0x3F3F3F3F, last], axis=-1).view(np.uint8)

    return eight(scales, nibbles), eight(minimums, nibbles >> np.uint32(4))


def _q8_0(blocks: Bytes) -> list[Bytes]:
    scale, codes = _fields(blocks, 2, 32)
    return [codes, scale]


def _q4_0(blocks: Bytes) -> list[Bytes]:
    scale, nibbles = _fields(blocks, 2, 16)
    return [_spread(nibbles, 4, 16), scale]


def _q4_1(blocks: Bytes) -> list[Bytes]:
    scale, minimum, nibbles = _fields(blocks, 2, 2, 16)
    return [_spread(nibbles, 4, 16), scale, _negated(minimum)]


def _q5_0(blocks: Bytes) -> list[Bytes]:
    scale, fifth_bits, nibbles = _fields(blocks, 2, 4, 16)
    return [_with_fifth_bits(nibbles, fifth_bits), scale]


def _q5_1(blocks: Bytes) -> list[Bytes]:
    scale, minimum, fifth_bits, nibbles = _fields(blocks, 2, 2, 4, 16)
    return [_with_fifth_bits(nibbles, fifth_bits), scale, _negated(minimum)]


def _negated(halves: Bytes) -> Bytes:
    """These types add a minimum, where a layout subtracts an offset."""
    return (halves.view(np.uint16) ^ 0x8000).view(np.uint8)


def _q4_k(blocks: Bytes) -> list[Bytes]:
    scale, offset, packed, nibbles = _fields(blocks, 2, 2, 12, 128)
    scales, minimums = _scales_and_minimums(packed)
    return [_spread(nibbles, 4, 32), scale, scales, offset, minimums]


def _q5_k(blocks: Bytes) -> list[Bytes]:
    scale, offset, packed, fifth_bits, nibbles = _fields(blocks, 2, 2, 12, 32, 128)
    scales, minimums = _scales_and_minimums(packed)
    codes = _spread(nibbles, 4, 32)
    codes |= _spread(fifth_bits, 1, 32, shift=4)
    return [codes, scale, scales, offset, minimums]


def _q6_k(blocks: Bytes) -> list[Bytes]:
    nibbles, top_bits, scales, scale = _fields(blocks, 128, 64, 16, 2)
    codes = _spread(nibbles, 4, 64)
    codes |= _spread(top_bits, 2, 32, shift=4)
    return [codes, scale, scales]


def _mxfp4(blocks: Bytes) -> list[Bytes]:
    exponent, nibbles = _fields(blocks, 1, 16)
    return [_spread(nibbles, 4, 16), exponent]


_UNPACKERS: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
