"""Finds out what kind of trace a file holds, and has it read.

A file holds one kind of record. Whatever is wrong with it is a `TraceError` that names the line.
"""

import math
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from radix.tokens import BLOCK_TOKENS, WIDTH, pack
from runtime.analysis.files import Numbered, read_values
from runtime.analysis.mooncake import read_mooncake
from runtime.analysis.trace_item import RecordKind, Source, TraceItem, by_time, unwrap
from runtime.errors import TraceError

TraceLike: TypeAlias = str | os.PathLike[str] | Iterable[Any]


def read_source(trace: TraceLike, model: str | None, tokenizer_path: str | None = None) -> Source:
    """`model` has the tokenizer and the chat template for request bodies, unless `tokenizer_path` is given."""
    notes: list[str] = []
    if isinstance(trace, str | os.PathLike):
        name = os.fspath(trace)
        values = read_values(Path(trace).expanduser(), notes)
    else:
        name = "the trace"
        values = enumerate(trace, 1)
    try:
        first = next(values, None)
        if first is None:
            raise TraceError("; ".join(["holds no requests", *notes]))
        kind = _kind(*first)
        items, grain = _read(kind, _all_of_kind(kind, chain([first], values)), model, tokenizer_path, notes)
        items = [item for item in items if item.num_tokens]
        if not items:
            raise TraceError("holds only empty prompts")
        _check_times(items)
    except TraceError as error:
        raise TraceError(f"{name}: {error}") from None
    if kind == "log line":  # a line is written when its request ends, not when it arrives
        items = by_time(items)
    return Source(name=name, kind=kind, items=items, grain=grain, notes=notes)


def _read(
    kind: RecordKind, values: Numbered, model: str | None, tokenizer_path: str | None, notes: list[str]
) -> tuple[list[TraceItem], int]:
    """Returns the requests and their grain. Two of the readers import much of the server, so they are imported late."""
    match kind:
        case "Mooncake record":
            return read_mooncake(values)
        case "log line":
            from runtime.analysis.logs import read_log

            return read_log(values, notes), BLOCK_TOKENS
        case "request body":
            from runtime.analysis.bodies import read_bodies

            return read_bodies(values, model, tokenizer_path), 1
        case "list of token ids":
            return [_from_tokens(line, tokens) for line, tokens in values], 1


def _kind(line: int, value: Any) -> RecordKind:
    if isinstance(value, list | tuple | np.ndarray):
        return "list of token ids"
    if isinstance(value, dict):
        if "hash_ids" in value:
            return "Mooncake record"
        if "v" in value:
            return "log line"
        if not {"messages", "input"}.isdisjoint(unwrap(value)):
            return "request body"
        found = f"has the keys {', '.join(map(ascii, list(value)[:8]))}"
    else:
        found = "is no object"
    raise TraceError(
        f"line {line} {found}; expected a line of a request log (with 'v'), a Mooncake record (with 'hash_ids') "
        "or a request body (with 'messages' or 'input')"
    )


def _all_of_kind(kind: RecordKind, values: Iterable[tuple[int, Any]]) -> Numbered:
    for line, value in values:
        other = _kind(line, value)
        if other != kind:
            raise TraceError(f"line {line} is a {other}, but the first record is a {kind}; keep one kind to a file")
        yield line, value


def _check_times(items: list[TraceItem]) -> None:
    for item in items:
        if (item.time_s is None) != (items[0].time_s is None):
            raise TraceError(f"only one of lines {items[0].line} and {item.line} has a time; give all a time, or none")
        if not math.isfinite(item.time_s or 0):
            raise TraceError(f"line {item.line}: the time is {item.time_s}, but must be a finite number")


def _from_tokens(line: int, tokens: Any) -> TraceItem:
    try:
        symbols = pack(tokens)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    return TraceItem(line=line, time_s=None, symbols=symbols, num_tokens=len(symbols) // WIDTH)
