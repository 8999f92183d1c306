"""`explain`: what each tenant hit and paid, what it computed twice and why, and where its prompts break."""

import math
from collections import Counter

from radix.cache import RadixCache
from radix.contract.billing import READ_PRICE, Usage
from radix.contract.prompt_cache import PromptCache
from runtime.analysis.breaks.differences import Difference, compare
from runtime.analysis.breaks.places import Occurrence, find_breaks, is_diagnosed
from runtime.analysis.replays.bills import bill
from runtime.analysis.reports.explanation import Break, Explanation, LossRow, ReasonRow, TenantRow
from runtime.analysis.sizes.model_costs import CheckpointShape, checkpoint_shape_of
from runtime.analysis.traces.item import Source, TraceItem, by_time
from runtime.analysis.traces.sources import TraceLike, read_source
from runtime.analysis.traces.times import TimeUnit
from runtime.analysis.traces.trace import Trace
from runtime.config import Config
from runtime.diagnosis.advice import BreakCause
from runtime.diagnosis.answers import Loss
from runtime.errors import ConfigError, TraceError
from runtime.front.diagnostics import Diagnostics
from runtime.front.generation import Record
from runtime.front.log_format import to_line
from runtime.scheduling.request import Admitted
from runtime.scheduling.step import MAX_SAVES

_FINE_PHRASE_TOKENS = 16  # bodies are not logged, so their phrases can be short
_MAX_COMPARED = 25  # of a place's occurrences


def explain(
    log: TraceLike,
    *,
    model: str | None = None,
    tokenizer_path: str | None = None,
    top: int = 5,
    time_unit: TimeUnit | None = None,
) -> Explanation:
    """Analyse a request log, or Messages or chat request bodies: a file, or its records.

    Bodies are tokenized for `model`, and billed as by a server with unlimited memory. `top` limits the breaks.
    """
    if top < 0:
        raise ConfigError(f"--top cannot be negative, as {top} is")
    source = read_source(log, model, tokenizer_path, time_unit)
    if source.kind not in ("log line", "request body"):
        raise TraceError(f"{source.name}: explain needs a request log or request bodies; use simulate for this file")
    source.items = by_time(source.items)
    if source.kind == "request body":
        _log_as_a_server(source, checkpoint_shape_of(model))
    source.keep_served([item for item in source.items if item.was_served])
    if not all(map(is_diagnosed, source.items)):
        source.notes.append("some lines are from a release that logged no losses; the breaks cover those too")

    known = Trace(source).known()
    tenants = _tenant_rows(source.items, known)
    costs = {row.tenant: row.cost for row in tenants}
    unmarked = [(item, tokens) for item, tokens in zip(source.items, known, strict=True) if not item.markers]
    return Explanation(
        tenants=tenants,
        losses=_loss_rows(source.items),
        reasons=_reason_rows(source.items, known),
        unmarked_tokens=sum(_unread(item, known_tokens) for item, known_tokens in unmarked),
        breaks=[_to_break(place, costs) for place in find_breaks(source.items, source.grain)[:top]],
        notes=source.notes,
    )


def _log_as_a_server(source: Source, shape: CheckpointShape) -> None:
    """Give each body the line that a server with unlimited memory would have logged."""
    trace = Trace(source)
    min_tokens = Config.min_cacheable_tokens
    # With unlimited memory, the real sizes make no difference.
    checkpoint_slots = shape.window or min(shape.slots, 1)
    room = (trace.distinct_tokens + trace.longest) * (2 if shape.window else 1)
    room += (len(source.items) + 1) * MAX_SAVES * checkpoint_slots
    cache = RadixCache(room, checkpoint_slots=checkpoint_slots, window=shape.window)
    contract = PromptCache(cache, budget_tokens=room)
    assert source.items[0].body
    diagnostics = Diagnostics(Config(), source.items[0].body.codec)
    for item in source.items:
        assert item.body
        job = item.body.job
        prompt = item.body.prompt
        now = item.time_s or 0
        hit = contract.cache.peek(prompt.tokens, item.scope, max_hit=item.num_tokens - 1).length
        usage = bill(contract, item, prompt.tokens, item.markers)
        if item.store and item.checkpoints:
            contract.cache.insert(prompt.tokens, item.scope, checkpoints=item.checkpoints)
        case = diagnostics.open(job, prompt, item.markers)
        admission = diagnostics.admit(case, Admitted(item.line, hit, usage), now)
        record = Record(
            job=job, prompt=prompt, admission=admission, time=now, ttft_s=None, duration_s=0, output_tokens=0, finish=""
        )
        diagnostics.close(case, record)
        item.logged = to_line(record, b"", min_tokens, _FINE_PHRASE_TOKENS)
    if source.items[0].time_s is None and any(item.markers for item in source.items):
        source.notes.append("the bodies have no 'time', so nothing was taken to expire")


def _usage(item: TraceItem) -> Usage:
    assert item.logged and item.logged.usage
    return item.logged.usage


def _tenant_rows(items: list[TraceItem], known: list[int]) -> list[TenantRow]:
    """`known` has, for each item, the longest prefix that an earlier one had."""
    usages: dict[str, list[Usage]] = {}
    prompt_tokens: Counter[str] = Counter()
    hit_tokens: Counter[str] = Counter()
    possible_tokens: Counter[str] = Counter()
    for item, known_tokens in zip(items, known, strict=True):
        assert item.logged
        tenant = item.scope.tenant
        usages.setdefault(tenant, []).append(_usage(item))
        prompt_tokens[tenant] += item.num_tokens
        hit_tokens[tenant] += item.logged.cached_tokens
        # The real hit may be longer: the engine also hits outputs, parts of blocks, and what preceded the log.
        possible_tokens[tenant] += max(item.logged.cached_tokens, min(known_tokens, item.num_tokens - 1))
    rows = [
        TenantRow(
            tenant=tenant,
            requests=len(bills),
            prompt_tokens=prompt_tokens[tenant],
            hit_rate=hit_tokens[tenant] / prompt_tokens[tenant],
            possible_hit_rate=possible_tokens[tenant] / prompt_tokens[tenant],
            read_tokens=sum(usage.cache_read_input_tokens for usage in bills),
            written_tokens=sum(usage.cache_creation_input_tokens for usage in bills),
            cost=sum(usage.cost() for usage in bills),
        )
        for tenant, bills in usages.items()
    ]
    return sorted(rows, key=lambda row: -row.cost)


def _loss_rows(items: list[TraceItem]) -> list[LossRow]:
    groups: dict[tuple[str, str, str], list[tuple[Loss, int]]] = {}  # each loss with its line
    for item in items:
        assert item.logged
        if loss := item.logged.loss:
            groups.setdefault((item.scope.tenant, loss.reason, loss.advice), []).append((loss, item.line))
    rows = []
    for (tenant, reason, advice), group in groups.items():
        worst, line = max(group, key=lambda pair: pair[0].tokens_lost)
        row = LossRow(
            tenant=tenant,
            reason=reason,
            requests=len(group),
            tokens_lost=sum(loss.tokens_lost for loss, _ in group),
            block=worst.block,
            token_offset=worst.token_offset,
            line=line,
            advice=advice,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: -row.tokens_lost)


def _reason_rows(items: list[TraceItem], known: list[int]) -> list[ReasonRow]:
    requests: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    for item, known_tokens in zip(items, known, strict=True):
        assert item.logged
        miss = item.logged.miss
        if miss is None:
            continue
        if miss.tokens_lost is not None:
            tokens_lost = miss.tokens_lost
        elif miss.reason == "first_write" or (not item.markers and is_diagnosed(item)):
            tokens_lost = 0  # it had no entry to lose
        else:
            tokens_lost = _unread(item, known_tokens)
        requests[miss.reason] += 1
        lost[miss.reason] += tokens_lost
    return [
        ReasonRow(reason=reason, requests=requests[reason], tokens_lost=count) for reason, count in lost.most_common()
    ]


def _unread(item: TraceItem, known_tokens: int) -> int:
    """The part of a prompt that was sent before, and yet not billed as a read."""
    return max(known_tokens - _usage(item).cache_read_input_tokens, 0)


def _to_break(place: list[Occurrence], costs: dict[str, float]) -> Break:
    example = max(place, key=lambda each: each.lost)
    shown = {}
    if example.item.body:
        example, difference = _costliest_difference(place)
        shown = difference._asdict()
    saved = sum(each.lost * max(_unread_price(_usage(each.item)) - READ_PRICE, 0) for each in place)
    tenant = example.item.scope.tenant
    return Break(
        tenant=tenant,
        block=example.block,
        token_offset=example.offset,
        requests=len(place),
        tokens_lost=sum(each.lost for each in place),
        saving=saved / (costs[tenant] or 1),
        lines=(example.earlier.line, example.item.line),
        **shown,
    )


def _costliest_difference(place: list[Occurrence]) -> tuple[Occurrence, Difference]:
    """One place can have several causes. In a sample of it, find the worst case of the cause that loses the most."""
    sample = place[:: math.ceil(len(place) / _MAX_COMPARED)]
    compared = []
    lost: Counter[BreakCause] = Counter()
    for occurrence in sorted(sample, key=lambda each: -each.lost):
        assert occurrence.earlier.body and occurrence.item.body
        difference = compare(occurrence.earlier.body, occurrence.item.body)
        compared.append((occurrence, difference))
        lost[difference.cause] += occurrence.lost
    return max(compared, key=lambda pair: lost[pair[1].cause])


def _unread_price(usage: Usage) -> float:
    """The mean price of the tokens that were not billed as a read."""
    read = usage.cache_read_input_tokens
    return (usage.cost() - READ_PRICE * read) / max(usage.prompt_tokens - read, 1)
