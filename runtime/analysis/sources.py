"""Reads every kind of trace into one form: prompts as strings of symbols, each standing for a block of tokens.

A file holds one kind of record. Whatever is wrong with it is a `TraceError` that names the line.
"""

import math
import os
from array import array
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from radix.contract.billing import Breakpoint, effective, public_length
from radix.tokens import BLOCK_TOKENS, DEFAULT_SCOPE, WIDTH, Scope, pack
from runtime.analysis.files import Numbered, read_values
from runtime.errors import TraceError

if TYPE_CHECKING:
    from runtime.analysis.bodies import Body
    from runtime.front.log_format import LogLine

TraceLike: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Kind: TypeAlias = Literal["Mooncake record", "log line", "request body", "list of token ids"]
T = TypeVar("T")

_BLOCK_SIZES = [512, *(2**power for power in range(14, -1, -1))]  # Mooncake's own comes first
_YEAR_5000_S = 1e11
_MAX_LENGTH = 2**27
_Length: TypeAlias = Annotated[int, Meta(ge=0, le=_MAX_LENGTH)]


class Item(Struct, kw_only=True, gc=False):
    line: int
    time_s: float | None
    symbols: bytes  # packed; the last may stand for a partial block
    num_tokens: int
    output_tokens: int = 0
    scope: Scope = DEFAULT_SCOPE
    markers: tuple[Breakpoint, ...] = ()
    store: bool = True
    logged: "LogLine | None" = None
    body: "Body | None" = None


class Source(Struct, kw_only=True):
    name: str
    kind: Kind
    items: list[Item]
    grain: int  # the tokens that a symbol stands for
    notes: list[str]  # what the user should know about the file


class _Mooncake(Struct):
    input_length: _Length
    hash_ids: list[int | str]
    timestamp: float | None = None  # in ms
    output_length: _Length = 0


def read_source(trace: TraceLike, model: str | None) -> Source:
    """`model` has the tokenizer and the chat template for request bodies."""
    notes: list[str] = []
    if isinstance(trace, str | os.PathLike):
        name, values = os.fspath(trace), read_values(Path(trace).expanduser(), notes)
    else:
        name, values = "the trace", iter(enumerate(trace, 1))
    try:
        if not (first := next(values, None)):
            raise TraceError("; ".join(["holds no requests", *notes]))
        kind = _kind(*first)
        values = _of_kind(kind, chain([first], values))
        if kind == "Mooncake record":
            items, grain = _read_mooncake(values)
        elif kind == "log line":
            items, grain = _read_log(values, notes), BLOCK_TOKENS
        elif kind == "request body":
            from runtime.analysis.bodies import read_bodies

            items, grain = read_bodies(values, model), 1
        else:
            items, grain = [_from_tokens(*value) for value in values], 1
        if not (items := [item for item in items if item.num_tokens]):
            raise TraceError("holds only empty prompts")
        _check_times(items)
    except TraceError as error:
        raise TraceError(f"{name}: {error}") from None
    source = Source(name=name, kind=kind, items=items, grain=grain, notes=notes)
    if kind == "log line":  # a line is written when its request ends
        source.items = by_time(items)
    return source


def by_time(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: item.time_s or 0)


def convert(line: int, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError(f"line {line}: {error}") from None
    except UnicodeError:
        raise TraceError(f"line {line}: a field has a lone surrogate, which is not text") from None


def unwrap(value: dict[str, Any]) -> dict[str, Any]:
    """The request body in a line of a batch file or of a gateway's log."""
    return next((value[key] for key in ("body", "params", "request") if isinstance(value.get(key), dict)), value)


def _kind(line: int, value: Any) -> Kind:
    if isinstance(value, list | tuple | np.ndarray):
        return "list of token ids"
    if isinstance(value, dict):
        if "hash_ids" in value:
            return "Mooncake record"
        if "v" in value:
            return "log line"
        if "messages" in unwrap(value):
            return "request body"
    found = f"has the keys {', '.join(map(ascii, list(value)[:8]))}" if isinstance(value, dict) else "is no object"
    raise TraceError(
        f"line {line} {found}; expected a line of a request log (with 'v'), a Mooncake record (with 'hash_ids') "
        "or a request body (with 'messages')"
    )


def _of_kind(kind: Kind, values: Iterable[tuple[int, Any]]) -> Numbered:
    for line, value in values:
        if (other := _kind(line, value)) != kind:
            raise TraceError(f"line {line} is a {other}, but the first record is a {kind}; keep one kind to a file")
        yield line, value


def _check_times(items: list[Item]) -> None:
    for item in items:
        if (item.time_s is None) != (items[0].time_s is None):
            raise TraceError(f"only one of lines {items[0].line} and {item.line} has a time; give all a time, or none")
        if not math.isfinite(item.time_s or 0):
            raise TraceError(f"line {item.line}: the time is {item.time_s}, but must be a finite number")


def _from_tokens(line: int, tokens: Any) -> Item:
    try:
        symbols = pack(tokens)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    return Item(line=line, time_s=None, symbols=symbols, num_tokens=len(symbols) // WIDTH)


def _read_mooncake(values: Numbered) -> tuple[list[Item], int]:
    symbols: dict[Hashable, int] = {}

    def intern(names: Iterable[Hashable]) -> bytes:
        return array("i", [symbols.setdefault(name, len(symbols)) for name in names]).tobytes()

    items = []
    for line, value in values:
        row = convert(line, value, _Mooncake)
        time_s = None if row.timestamp is None else row.timestamp / 1000
        item = Item(line=line, time_s=time_s, symbols=intern(row.hash_ids), num_tokens=row.input_length)
        item.output_tokens = row.output_length
        items.append(item)

    grain = _block_size(items)
    for item in items:
        if len(item.symbols) // WIDTH * grain < item.num_tokens:  # only whole blocks were hashed
            item.symbols += intern([object()])
        elif rest := item.num_tokens % grain:
            item.symbols = item.symbols[:-WIDTH] + intern([(item.symbols[-WIDTH:], rest)])
    return items, grain


def _block_size(items: list[Item]) -> int:
    """The file does not say how many tokens an id stands for, but the lengths do."""
    lengths = np.array([item.num_tokens for item in items])
    counts = np.array([len(item.symbols) // WIDTH for item in items])
    size = min(_BLOCK_SIZES, key=lambda size: np.count_nonzero(abs(counts * size - lengths) >= size))
    for index in np.flatnonzero(abs(counts * size - lengths) >= size)[:1]:
        raise TraceError(
            f"line {items[index].line}: an input_length of {lengths[index]} takes {-(-lengths[index] // size)} "
            f"hash_ids, one for each block of {size} tokens, but there are {counts[index]}"
        )
    return size


def _read_log(values: Numbered, notes: list[str]) -> list[Item]:
    items = list(_log_items(values))
    keys = {item.logged.key: item.line for item in reversed(items) if item.logged}
    if len(keys) > 1:
        notes.append(f"line {sorted(keys.values())[1]} has another hash key, so its prompts match no earlier ones")
    return items


def _counts(logged: "LogLine") -> Iterator[int]:
    yield from (logged.output_tokens, logged.cached_tokens, logged.min_cacheable_tokens)
    if usage := logged.usage:
        yield from (usage.cache_read_input_tokens, usage.input_tokens)
        yield from (usage.ephemeral_1h_input_tokens, usage.ephemeral_5m_input_tokens)
    if logged.miss:
        yield logged.miss.tokens_lost or 0


def _log_items(values: Numbered) -> Iterator[Item]:
    from runtime.front.log_format import VERSION, LogLine

    for line, value in values:
        if value["v"] != VERSION:
            raise TraceError(f"line {line} has version {value['v']!a}, but this radixserve reads {VERSION}; upgrade it")
        logged = convert(line, value, LogLine)
        length = logged.prompt_tokens
        if len(logged.blocks) != -(-length // BLOCK_TOKENS) * WIDTH or not logged.phrases or len(logged.phrases) % 8:
            raise TraceError(f"line {line}: its hashes do not fit a prompt of {length} tokens")
        if not all(0 <= count <= _MAX_LENGTH for count in _counts(logged)):
            raise TraceError(f"line {line}: a count of tokens is negative, or above {_MAX_LENGTH:,}")
        if logged.time >= _YEAR_5000_S:
            raise TraceError(f"line {line}: the time {logged.time:.0f} looks like ms, but a log's times are in seconds")
        try:
            markers = effective(logged.markers, length, 1)
        except ValueError as error:
            raise TraceError(f"line {line}: {error}") from None
        yield Item(
            line=line,
            time_s=logged.time,
            symbols=logged.blocks,
            num_tokens=length,
            output_tokens=logged.output_tokens,
            scope=Scope(logged.tenant, logged.namespace, public_length(markers)),
            markers=markers,
            store=logged.store,
            logged=logged,
        )
