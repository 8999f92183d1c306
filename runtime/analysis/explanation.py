"""`explain`: what each tenant hit and paid, why the rest missed, and where prompts break."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from radix.cache import RadixCache
from radix.contract.billing import READ_PRICE, Usage
from radix.contract.prompt_cache import PromptCache
from runtime.analysis.breaks import Occurrence, find_breaks
from runtime.analysis.causes import ADVICE, Cause, compare
from runtime.analysis.report import Report, printable, table
from runtime.analysis.sources import Item, Source, TraceLike, by_time, read_source
from runtime.analysis.trace import Trace
from runtime.config import Config
from runtime.errors import ConfigError, TraceError
from runtime.front.fingerprint import fingerprint
from runtime.front.generation import Record
from runtime.front.job import Admission
from runtime.front.log_format import to_line
from runtime.front.misses import MissFinder

_FINE_PHRASE_TOKENS = 16  # bodies are not logged, so their phrases can be short
_MAX_COMPARED = 25  # of a place's occurrences


@dataclass(frozen=True, kw_only=True)
class TenantRow:
    tenant: str
    requests: int
    prompt_tokens: int
    hit_rate: float  # the engine's
    possible_hit_rate: float  # with unlimited memory
    read_tokens: int
    written_tokens: int
    cost: float  # in tokens of plain input


@dataclass(frozen=True, kw_only=True)
class ReasonRow:
    reason: str
    requests: int
    tokens_lost: int  # billed as writes or as plain input, where a read was within reach


@dataclass(frozen=True, kw_only=True)
class Break:
    tenant: str
    block: str | None
    token_offset: int
    requests: int
    tokens_lost: int  # computed again although the tenant had sent them before
    saving: float  # if those were read from the cache, as a share of the tenant's bill
    lines: tuple[int, int]  # of an example: the earlier request, and the one that broke
    cause: Cause | None = None  # this and the rest need request bodies
    before: str = ""
    old: str = ""
    new: str = ""
    after: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(Report):
    tenants: list[TenantRow]
    reasons: list[ReasonRow]
    breaks: list[Break]  # worst first
    notes: list[str]

    def parts(self) -> Iterator[RenderableType]:
        header = ["tenant", "requests", "prompt tokens", "hit", "possible", "read", "written", "cost", "of uncached"]
        yield table(header, map(_tenant_cells, self.tenants), text_columns=1)
        if self.reasons:
            rows = ([row.reason, f"{row.requests:,}", f"{row.tokens_lost:,}"] for row in self.reasons)
            yield table(["missed because", "requests", "tokens lost"], rows, text_columns=1)
        yield Text("Where prefixes break, worst first:" if self.breaks else "No long prefix breaks.", "bold")
        for rank, place in enumerate(self.breaks, 1):
            yield from _break_parts(rank, place)
        if self.breaks and not self.breaks[0].cause:
            yield Text("\nTo see the text that differs, give explain a file of these requests' bodies.")
        yield from (Text(f"Note: {note}.") for note in self.notes)


def _tenant_cells(row: TenantRow) -> list[str]:
    return [
        row.tenant,
        f"{row.requests:,}",
        f"{row.prompt_tokens:,}",
        f"{row.hit_rate:.1%}",
        f"{row.possible_hit_rate:.1%}",
        f"{row.read_tokens:,}",
        f"{row.written_tokens:,}",
        f"{row.cost:,.0f}",
        f"{row.cost / row.prompt_tokens:.1%}",
    ]


def _break_parts(rank: int, place: Break) -> Iterator[RenderableType]:
    where = f"{printable(place.tenant)}, {printable(place.block or 'the prompt')}, token {place.token_offset:,}"
    yield Text(f"\n{rank}. {where}: {place.tokens_lost:,} tokens lost in {place.requests:,} of its requests", "bold")
    lines = []
    if place.old or place.new:
        for line, part, style in zip(place.lines, (place.old, place.new), ("red", "green"), strict=True):
            before, middle, after = map(printable, (place.before, part, place.after))
            label = f"line {line:<{len(str(max(place.lines)))}}  "
            lines.append(Text.assemble((label, "dim"), before, (f"«{middle}»", style), after))
    else:
        lines.append(Text(f"For example, line {place.lines[1]} against line {place.lines[0]}."))
    if place.cause:
        lines.append(Text(ADVICE[place.cause]))
    lines.append(Text(f"With those tokens read from the cache, the tenant would save {place.saving:.0%} of its bill."))
    yield Padding(Text("\n").join(lines), (0, 0, 0, 3), expand=False)


def explain(log: TraceLike, *, model: str | None = None, top: int = 5) -> Explanation:
    """Analyse a request log, or Messages or chat request bodies: a file, or its records.

    Bodies are tokenized for `model`, and billed as by a server with unlimited memory. `top` limits the breaks.
    """
    if top < 0:
        raise ConfigError(f"--top cannot be negative, as {top} is")
    source = read_source(log, model)
    if source.kind not in ("log line", "request body"):
        raise TraceError(f"{source.name}: explain needs a request log or request bodies; use simulate for this file")
    source.items = by_time(source.items)
    if source.kind == "request body":
        _serve(source)
    total = len(source.items)
    source.items = [item for item in source.items if item.logged and item.logged.usage]
    if not source.items:
        raise TraceError(f"{source.name}: none of its {total} requests ever left the queue")
    if unserved := total - len(source.items):
        source.notes.append(f"left out, because they never left the queue: {unserved:,} of {total:,} requests")

    known = Trace(source).known()
    tenants = _tenant_rows(source.items, known)
    costs = {row.tenant: row.cost for row in tenants}
    return Explanation(
        tenants=tenants,
        reasons=_reason_rows(source.items, known),
        breaks=[_break(place, costs) for place in find_breaks(source.items, source.grain)[:top]],
        notes=source.notes,
    )


def _serve(source: Source) -> None:
    """Give each body the line that a server would have logged."""
    trace, minimum = Trace(source), Config.min_cacheable_tokens
    room = int(trace.sizes.sum()) + trace.longest
    contract, finder = PromptCache(RadixCache(room), budget_tokens=room), MissFinder(ttl_scale=1)
    for item in source.items:
        assert item.body
        job, prompt, (tenant, namespace, _), now = item.body.job, item.body.prompt, item.scope, item.time_s or 0
        hit = min(contract.cache.peek(prompt.tokens, item.scope).length, item.num_tokens - 1)
        if item.store:
            usage = contract.bill(prompt.tokens, item.markers, now=now, tenant=tenant, namespace=namespace)
        else:
            usage = contract.probe(
                prompt.tokens, item.markers, now=now, tenant=tenant, namespace=namespace, store=False
            )
        identity = fingerprint(job, prompt, minimum)
        admission = Admission(usage=usage, cached_tokens=hit, miss=finder.explain(identity, usage, now))
        finder.remember(identity, usage, now)
        record = Record(
            job=job, prompt=prompt, admission=admission, time=now, ttft_s=None, duration_s=0, output_tokens=0, finish=""
        )
        item.logged = to_line(record, b"", minimum, _FINE_PHRASE_TOKENS)
    if source.items[0].time_s is None and any(item.markers for item in source.items):
        source.notes.append("the bodies have no 'time', so nothing was taken to expire")


def _usage(item: Item) -> Usage:
    assert item.logged and item.logged.usage
    return item.logged.usage


def _tenant_rows(items: list[Item], known: list[int]) -> list[TenantRow]:
    groups: dict[str, list[tuple[Item, int, int]]] = {}
    for item, length in zip(items, known, strict=True):
        assert item.logged
        hit = item.logged.cached_tokens
        # The engine also hits outputs, parts of blocks, and what it had before the log began.
        groups.setdefault(item.scope.tenant, []).append((item, hit, max(hit, min(length, item.num_tokens - 1))))
    rows = []
    for tenant, group in groups.items():
        usages, tokens = [_usage(item) for item, _, _ in group], sum(item.num_tokens for item, _, _ in group)
        row = TenantRow(
            tenant=tenant,
            requests=len(group),
            prompt_tokens=tokens,
            hit_rate=sum(hit for _, hit, _ in group) / tokens,
            possible_hit_rate=sum(possible for _, _, possible in group) / tokens,
            read_tokens=sum(usage.cache_read_input_tokens for usage in usages),
            written_tokens=sum(usage.cache_creation_input_tokens for usage in usages),
            cost=sum(usage.cost() for usage in usages),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: -row.cost)


def _reason_rows(items: list[Item], known: list[int]) -> list[ReasonRow]:
    """Where the server names no loss, it is the part of the prompt that was sent before and yet not read."""
    requests: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    for item, length in zip(items, known, strict=True):
        if item.logged and (miss := item.logged.miss):
            unread = max(length - _usage(item).cache_read_input_tokens, 0) if miss.reason != "first_write" else 0
            requests[miss.reason] += 1
            lost[miss.reason] += unread if miss.tokens_lost is None else miss.tokens_lost
    return [
        ReasonRow(reason=reason, requests=requests[reason], tokens_lost=count) for reason, count in lost.most_common()
    ]


def _break(place: list[Occurrence], costs: dict[str, float]) -> Break:
    example, shown = max(place, key=lambda each: each.lost), {}
    if example.item.body:
        # One place can have several causes; show the worst case of the one that costs the most.
        compared = sorted(place[:: -(-len(place) // _MAX_COMPARED)], key=lambda each: -each.lost)
        found = [
            (each, compare(old, new)) for each in compared if (old := each.earlier.body) and (new := each.item.body)
        ]
        weights: Counter[Cause] = Counter()
        for each, difference in found:
            weights[difference.cause] += each.lost
        example, difference = max(found, key=lambda pair: weights[pair[1].cause])
        shown = difference._asdict()
    saved = sum(each.lost * max(_unread_price(_usage(each.item)) - READ_PRICE, 0) for each in place)
    return Break(
        tenant=example.item.scope.tenant,
        block=example.block,
        token_offset=example.offset,
        requests=len(place),
        tokens_lost=sum(each.lost for each in place),
        saving=saved / (costs[example.item.scope.tenant] or 1),
        lines=(example.earlier.line, example.item.line),
        **shown,
    )


def _unread_price(usage: Usage) -> float:
    read = usage.cache_read_input_tokens
    return (usage.cost() - READ_PRICE * read) / max(usage.prompt_tokens - read, 1)
