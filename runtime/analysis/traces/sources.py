"""Finds out what kind of trace a file holds, and has it read.

A file holds one kind of record. A request body that cannot be read is skipped and counted. Whatever else is wrong
with a file is a `TraceError` that names the line.
"""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from radix.tokens import BLOCK_TOKENS, WIDTH, pack
from runtime.analysis.traces.cause_counter import CauseCounter
from runtime.analysis.traces.files import Damaged, Numbered, read_values
from runtime.analysis.traces.item import RecordKind, Source, TraceItem, by_time, unwrap
from runtime.analysis.traces.mooncake import read_mooncake
from runtime.analysis.traces.times import Times, TimeUnit
from runtime.errors import TraceError

TraceLike: TypeAlias = str | os.PathLike[str] | Iterable[Any]

_MOST_UNKNOWN_AT_FIRST = 10_000


def read_source(
    trace: TraceLike, model: str | None, tokenizer_path: str | None = None, time_unit: TimeUnit | None = None
) -> Source:
    """`model` has the tokenizer and the chat template for request bodies, unless `tokenizer_path` is given."""
    notes: list[str] = []
    times = Times(time_unit)
    if isinstance(trace, str | os.PathLike):
        name = os.fspath(trace)
        values = read_values(Path(trace).expanduser(), notes)
    else:
        name = "the trace"
        values = enumerate(trace, 1)
    try:
        kind, values = _find_kind(values, notes)
        source = Source(name=name, kind=kind, items=[], grain=1, notes=notes)
        _read(source, values, times, model, tokenizer_path)
        source.items = [item for item in source.items if item.num_tokens]
        if not source.items:
            raise TraceError("holds only empty prompts")
        times.settle(notes, format_has_unit=kind != "request body")
        _check_times(source.items)
    except TraceError as error:
        raise TraceError(f"{name}: {error}") from None
    if kind == "log line":  # a line is written when its request ends, not when it arrives
        source.items = by_time(source.items)
    return source


def _read(source: Source, values: Numbered, times: Times, model: str | None, tokenizer_path: str | None) -> None:
    """Two of the readers import much of the server, so they are imported late."""
    skipped = CauseCounter()
    values = _all_of_kind(source.kind, values, skipped)
    match source.kind:
        case "Mooncake record":
            source.items, source.grain = read_mooncake(values, times)
        case "log line":
            from runtime.analysis.traces.logs import read_log
            from runtime.analysis.traces.spelling import Speller

            source.items = read_log(values, times, source.notes)
            source.grain = BLOCK_TOKENS
            if any(item.has_replies for item in source.items):
                source.speller = Speller(source.items)
        case "request body":
            from runtime.analysis.traces.bodies import read_bodies

            source.items = read_bodies(values, times, skipped, source.notes, model, tokenizer_path)
        case "list of token ids":
            source.items = [_from_tokens(line, tokens) for line, tokens in values]
    if not source.items:
        raise TraceError(f"no request body can be read: {'; '.join(skipped.causes())}")
    if skipped.count:
        total = skipped.count + len(source.items)
        source.notes.append(f"skipped {skipped.count:,} of {total:,} request bodies, which cannot be read")
        source.notes += [f"skipped {cause}" for cause in skipped.causes()]
    source.notes += _changes(source.items)


def _changes(items: list[TraceItem]) -> list[str]:
    """A note for each way in which the server would have changed some bodies, such as by leaving out an image."""
    changed = CauseCounter()
    for item in items:
        for notice in item.body.job.notices if item.body else ():
            changed.add(item.line, notice)
    return [f"changed, as the server would, {cause}" for cause in changed.causes()]


def _find_kind(values: Numbered, notes: list[str]) -> tuple[RecordKind, Numbered]:
    """That of the first record that has one. Returns it with all the records."""
    head = []
    for line, value in values:
        head.append((line, value))
        if kind := _kind(value):
            return kind, chain(head, values)
        if len(head) == _MOST_UNKNOWN_AT_FIRST:
            break
    if not head:
        raise TraceError("; ".join(["holds no requests", *notes]))
    raise _unknown_kind(*head[0])


def _kind(value: Any) -> RecordKind | None:
    if isinstance(value, list | tuple | np.ndarray):
        return "list of token ids"
    if not isinstance(value, dict):
        return None
    if "hash_ids" in value:
        return "Mooncake record"
    if not {"messages", "input"}.isdisjoint(unwrap(value)):
        return "request body"
    return "log line" if "v" in value else None


def _unknown_kind(line: int, value: Any) -> TraceError:
    if isinstance(value, Damaged):
        return value.error
    found = f"has the keys {', '.join(map(ascii, list(value)[:8]))}" if isinstance(value, dict) else "is no object"
    return TraceError(
        f"line {line} {found}; expected a line of a request log (with 'v'), a Mooncake record (with 'hash_ids') "
        "or a request body (with 'messages' or 'input')"
    )


def _all_of_kind(kind: RecordKind, values: Numbered, skipped: CauseCounter) -> Numbered:
    for line, value in values:
        other = _kind(value)
        if other == kind:
            yield line, value
        elif kind == "request body" and isinstance(value, Damaged):
            skipped.add(line, "it is not valid JSON")
        elif kind == "request body" and other in (None, "list of token ids"):
            # A gateway's log has whatever callers sent, also to other routes.
            skipped.add(line, "it has neither 'messages' nor 'input'")
        elif other:
            raise TraceError(f"line {line} is a {other}, but the first record is a {kind}; keep one kind to a file")
        else:
            raise _unknown_kind(line, value)


def _check_times(items: list[TraceItem]) -> None:
    for item in items:
        if (item.time_s is None) != (items[0].time_s is None):
            raise TraceError(f"only one of lines {items[0].line} and {item.line} has a time; give all a time, or none")


def _from_tokens(line: int, tokens: Any) -> TraceItem:
    try:
        symbols = pack(tokens)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    return TraceItem(line=line, time_s=None, symbols=symbols, num_tokens=len(symbols) // WIDTH)
