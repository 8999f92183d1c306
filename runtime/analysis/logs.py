"""Reads a request log as a trace. A log may have been edited or damaged, so every count in it is checked."""

from radix.contract.billing import effective, public_length
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from runtime.analysis.files import Numbered
from runtime.analysis.trace_item import MAX_LENGTH, TraceItem, convert
from runtime.errors import TraceError
from runtime.front.log_format import VERSION, LogLine

_YEAR_5000_S = 1e11
_PHRASE_BYTES = 8


def read_log(values: Numbered, notes: list[str]) -> list[TraceItem]:
    items = []
    first_lines: dict[str, int] = {}  # by hash key
    for line, value in values:
        if value["v"] != VERSION:
            raise TraceError(f"line {line} has version {value['v']!a}, but this radixserve reads {VERSION}; upgrade it")
        logged = convert(line, value, LogLine)
        _check(line, logged)
        items.append(_to_item(line, logged))
        first_lines.setdefault(logged.key, line)
    if len(first_lines) > 1:
        second_key_line = list(first_lines.values())[1]
        notes.append(f"line {second_key_line} has another hash key, so its prompts match no earlier ones")
    return items


def _check(line: int, logged: LogLine) -> None:
    num_blocks = (logged.prompt_tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS
    has_whole_phrases = logged.phrases and len(logged.phrases) % _PHRASE_BYTES == 0
    if len(logged.blocks) != num_blocks * WIDTH or not has_whole_phrases:
        raise TraceError(f"line {line}: its hashes do not fit a prompt of {logged.prompt_tokens} tokens")
    if not all(0 <= count <= MAX_LENGTH for count in _token_counts(logged)):
        raise TraceError(f"line {line}: a count of tokens is negative, or above {MAX_LENGTH:,}")
    if logged.time >= _YEAR_5000_S:
        raise TraceError(f"line {line}: the time {logged.time:.0f} looks like ms, but a log's times are in seconds")


def _token_counts(logged: LogLine) -> list[int]:
    counts = [logged.output_tokens, logged.cached_tokens, logged.min_cacheable_tokens]
    if usage := logged.usage:
        counts += [usage.cache_read_input_tokens, usage.input_tokens]
        counts += [usage.ephemeral_1h_input_tokens, usage.ephemeral_5m_input_tokens]
    if logged.miss:
        counts.append(logged.miss.tokens_lost or 0)
    return counts


def _to_item(line: int, logged: LogLine) -> TraceItem:
    try:
        markers = effective(logged.markers, logged.prompt_tokens, 1)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    return TraceItem(
        line=line,
        time_s=logged.time,
        symbols=logged.blocks,
        num_tokens=logged.prompt_tokens,
        output_tokens=logged.output_tokens,
        scope=Scope(logged.tenant, logged.namespace, public_length(markers)),
        markers=markers,
        checkpoints=tuple(sorted(end for end in logged.checkpoints or () if 0 < end < logged.prompt_tokens)),
        store=logged.store,
        logged=logged,
    )
