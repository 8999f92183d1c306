"""Reads traces in Mooncake's format, where a prompt is its length and an id for each block of its tokens."""

import math
from array import array
from collections.abc import Hashable, Iterable

import numpy as np
from msgspec import Struct

from radix.tokens import WIDTH
from runtime.analysis.traces.files import Numbered
from runtime.analysis.traces.item import Length, TraceItem, convert
from runtime.analysis.traces.times import Times
from runtime.errors import TraceError

_BLOCK_SIZES = [512, *(2**power for power in range(14, -1, -1))]  # Mooncake's own comes first, and wins a tie


class _MooncakeRecord(Struct):
    input_length: Length
    hash_ids: list[int | str]
    timestamp: float | str | None = None
    output_length: Length = 0


def read_mooncake(values: Numbered, times: Times) -> tuple[list[TraceItem], int]:
    """Returns the requests, and the number of tokens in a block."""
    symbols: dict[Hashable, int] = {}

    def intern(names: Iterable[Hashable]) -> bytes:
        return array("i", [symbols.setdefault(name, len(symbols)) for name in names]).tobytes()

    items = []
    for line, value in values:
        record = convert(line, value, _MooncakeRecord)
        item = TraceItem(
            line=line,
            time_s=None,
            symbols=intern(record.hash_ids),
            num_tokens=record.input_length,
            output_tokens=record.output_length,
        )
        times.add(item, record.timestamp, "ms")
        items.append(item)

    block_size = _infer_block_size(items)
    for item in items:
        hashed_tokens = len(item.symbols) // WIDTH * block_size
        partial_tokens = item.num_tokens % block_size
        if hashed_tokens < item.num_tokens:
            # Only whole blocks have ids, so the rest gets a symbol that matches nothing.
            item.symbols += intern([object()])
        elif partial_tokens:
            # A partial block matches only one with the same id and the same length.
            last_symbol = item.symbols[-WIDTH:]
            item.symbols = item.symbols[:-WIDTH] + intern([(last_symbol, partial_tokens)])
    return items, block_size


def _infer_block_size(items: list[TraceItem]) -> int:
    """The file does not say how many tokens an id stands for, so take the size that fits the most lengths."""
    lengths = np.array([item.num_tokens for item in items])
    num_ids = np.array([len(item.symbols) // WIDTH for item in items])

    def misfits(size: int) -> list[int]:
        return np.flatnonzero(abs(num_ids * size - lengths) >= size).tolist()

    size = min(_BLOCK_SIZES, key=lambda size: len(misfits(size)))
    if wrong := misfits(size):
        index = wrong[0]
        raise TraceError(
            f"line {items[index].line}: an input_length of {lengths[index]} takes {math.ceil(lengths[index] / size)} "
            f"hash_ids, one for each block of {size} tokens, but there are {num_ids[index]}"
        )
    return size
