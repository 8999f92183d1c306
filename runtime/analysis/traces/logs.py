"""Reads a request log as a trace. A log may have been edited or damaged, so every count in it is checked."""

import math

from radix.contract.billing import effective, public_length
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from radix.tree.checkpoints import MAX_CHECKPOINT_SLOTS
from runtime.analysis.traces.files import Numbered
from runtime.analysis.traces.item import MAX_LENGTH, TraceItem, convert
from runtime.analysis.traces.spelling import Hashes, of_line
from runtime.analysis.traces.times import Times
from runtime.errors import TraceError
from runtime.front.log_format import VERSION, LoggedServer, LogLine
from runtime.front.log_tokens import DIGIT_BYTES

_PHRASE_BYTES = 8


def read_log(values: Numbered, times: Times, notes: list[str]) -> list[TraceItem]:
    items = []
    first_lines: dict[str, int] = {}  # by hash key
    repliers: dict[bytes, tuple[TraceItem, int]] = {}  # by the hash of a reply's last block: its request and choice
    for line, value in values:
        if value["v"] not in (VERSION, str(VERSION)):
            raise TraceError(f"line {line} has version {value['v']!a}, but this radixserve reads {VERSION}; upgrade it")
        is_date = isinstance(value.get("time"), str)
        logged = convert(line, value | {"time": 0} if is_date else value, LogLine)
        _check(line, logged)
        item = _to_item(line, logged)
        times.add(item, value["time"] if is_date else logged.time, "s")
        items.append(item)
        first_lines.setdefault(logged.key, line)
        for prewarm in logged.prewarms:
            if prewarm.after in repliers:  # or else that request is in an earlier file
                earlier, choice = repliers[prewarm.after]
                earlier.prewarms += ((choice, prewarm),)
        for choice, reply in enumerate(logged.replies):
            repliers[reply.blocks[-WIDTH:]] = item, choice
    if len(first_lines) > 1:
        second_key_line = list(first_lines.values())[1]
        notes.append(f"line {second_key_line} has another hash key, so its prompts match no earlier ones")
    return items


def _check(line: int, logged: LogLine) -> None:
    has_whole_phrases = logged.phrases and len(logged.phrases) % _PHRASE_BYTES == 0
    if not all(map(_fits, of_line(logged))) or not has_whole_phrases:
        raise TraceError(
            f"line {line}: its hashes do not fit a prompt of {logged.prompt_tokens} tokens and its replies"
        )
    if not all(0 <= count <= MAX_LENGTH for count in _token_counts(logged)):
        raise TraceError(f"line {line}: a count of tokens is negative, or above {MAX_LENGTH:,}")
    if not all(0 <= seconds < math.inf for seconds in (logged.duration_s, logged.ttft_s or 0, logged.prepare_s)):
        raise TraceError(f"line {line}: duration_s, ttft_s and prepare_s must be finite, and not negative")
    if logged.server and not _is_possible(logged.server):
        raise TraceError(f"line {line}: its server's checkpoint_slots and window are not those of any model")


def _fits(hashes: Hashes) -> bool:
    without_digits = hashes.num_tokens * DIGIT_BYTES - len(hashes.digits)  # the bytes that theirs would take
    digits_fit = not hashes.digits or (without_digits >= 0 and without_digits % (BLOCK_TOKENS * DIGIT_BYTES) == 0)
    return digits_fit and len(hashes.blocks) == (hashes.num_tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS * WIDTH


def _is_possible(server: LoggedServer) -> bool:
    slots = server.checkpoint_slots
    return slots <= MAX_CHECKPOINT_SLOTS and (not server.window or (slots > 0 and slots % server.window == 0))


def _token_counts(logged: LogLine) -> list[int]:
    counts = [logged.output_tokens, logged.cached_tokens, logged.min_cacheable_tokens]
    counts += [logged.unreached_tokens, logged.prompt_tokens - logged.unreached_tokens, logged.score_from or 0]
    for reply in logged.replies:
        counts.append(reply.tokens + reply.unseen_tokens - reply.accepted_tokens)
        counts.append(reply.drafted_tokens - reply.accepted_tokens)
    if usage := logged.usage:
        counts += [usage.cache_read_input_tokens, usage.input_tokens]
        counts += [usage.ephemeral_1h_input_tokens, usage.ephemeral_5m_input_tokens]
    if logged.miss:
        counts.append(logged.miss.tokens_lost or 0)
    if logged.loss:
        counts += [logged.loss.tokens_lost, logged.loss.token_offset]
    return counts


def _to_item(line: int, logged: LogLine) -> TraceItem:
    try:
        markers = effective(logged.markers, logged.prompt_tokens, 1)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    return TraceItem(
        line=line,
        time_s=None,
        symbols=logged.blocks,
        num_tokens=logged.prompt_tokens,
        output_tokens=logged.output_tokens,
        scope=Scope(logged.tenant, logged.namespace, public_length(markers)),
        markers=markers,
        checkpoints=tuple(sorted(end for end in logged.checkpoints or () if 0 < end < logged.prompt_tokens)),
        store=logged.store,
        logged=logged,
    )
