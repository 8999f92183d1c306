"""Sums up the requests that have ended, over each span of time that the page offers."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from runtime.diagnosis.answers import Loss
from runtime.front.generation import Record
from runtime.protocols.call import Json

NUM_LATENCIES = 200
NUM_RECENT = 10
NUM_CAUSES = 8
_ID_CHARACTERS = 64


class Span(NamedTuple):
    bucket_s: int
    num_buckets: int

    @property
    def length_s(self) -> int:
        return self.bucket_s * self.num_buckets


SPANS = {"5m": Span(5, 60), "1h": Span(60, 60), "24h": Span(1800, 48)}


class Counts(Struct):
    """`cached`, `computed` and `unreached` add up to `prompt`."""

    requests: int = 0
    failed: int = 0
    refused: int = 0  # by a full queue
    prompt: int = 0
    cached: int = 0
    computed: int = 0
    unreached: int = 0  # the request ended before these
    lost: int = 0  # of the computed ones
    cost: float = 0.0
    steps: int = 0  # this and the next two are as in `Acceptance`
    drafted: int = 0
    accepted: int = 0
    loaded: Counter[str] = field(default_factory=Counter)  # of the cached ones, by tier

    def add(self, other: "Counts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Cause(Struct, frozen=True):
    """One loss, or several with the place of the latest."""

    tenant: str
    id: str  # of the request
    reason: str
    tokens_lost: int
    block: str | None
    token_offset: int
    advice: str
    ended: float  # on the steady clock
    requests: int = 1

    def after(self, earlier: "Cause | None") -> "Cause":
        if earlier is None:
            return self
        tokens_lost = earlier.tokens_lost + self.tokens_lost
        return replace(self, tokens_lost=tokens_lost, requests=earlier.requests + self.requests)


class _Bucket(Struct):
    counts: Counts = field(default_factory=Counts)
    causes: dict[tuple[str, str, str], Cause] = {}
    reasons: Counter[str] = field(default_factory=Counter)  # of the bill's misses

    def add_cause(self, cause: Cause) -> None:
        """Losses with one fix have one cause, wherever they lie. The fixes are a short list, which bounds the keys."""
        key = cause.tenant, cause.reason, cause.advice
        self.causes[key] = cause.after(self.causes.get(key))


class _Latency(NamedTuple):
    ended: float
    ttft_s: float
    warm: bool


class Traffic:
    """The requests of one tenant, or of all. Times are on a steady clock."""

    def __init__(self) -> None:
        self.total = Counts()
        self._first_ended = math.inf
        self._buckets: dict[Span, dict[int, _Bucket]] = {span: {} for span in SPANS.values()}  # the oldest first
        self._latencies: deque[_Latency] = deque(maxlen=NUM_LATENCIES)
        self._losses: deque[Cause] = deque(maxlen=NUM_RECENT)
        self._misses: deque[Json] = deque(maxlen=NUM_RECENT)

    def add(self, record: Record, now: float) -> None:
        self._first_ended = min(self._first_ended, now)
        buckets = [self._bucket(span, now) for span in self._buckets]
        counts = _counts(record)
        self.total.add(counts)
        for bucket in buckets:
            bucket.counts.add(counts)
        if not (admission := record.admission):
            return
        if record.ttft_s is not None:
            self._latencies.append(_Latency(now, record.ttft_s, warm=counts.cached >= counts.prompt / 2))
        if admission.loss and counts.lost:
            cause = _cause(record, admission.loss, now)
            self._losses.appendleft(cause)
            for bucket in buckets:
                bucket.add_cause(cause)
        if miss := admission.miss:
            for bucket in buckets:
                bucket.reasons[miss.reason] += 1
            if miss.reason != "no_marker":  # most clients never send one, and would crowd out the real misses
                self._misses.appendleft({"ended": now, "tenant": record.job.tenant} | msgspec.to_builtins(miss))

    def fitting_span(self, now: float) -> str:
        """The span to show unless one is chosen: a young server's few minutes would be lost in an hour."""
        return "5m" if self._first_ended >= _start(SPANS["5m"], now) else "1h"

    def counts(self, span: Span, now: float) -> Counts:
        counts = Counts()
        for bucket in self._window(span, now):
            if bucket:
                counts.add(bucket.counts)
        return counts

    def report(self, span: Span, now: float) -> Json:
        window = self._window(span, now)
        merged = _Bucket()
        for bucket in filter(None, window):
            merged.reasons += bucket.reasons
            for cause in bucket.causes.values():
                merged.add_cause(cause)
        causes = sorted(merged.causes.values(), key=lambda cause: -cause.tokens_lost)
        start = _start(span, now)
        latencies = [latency for latency in self._latencies if latency.ended >= start]
        return {
            "now": now,
            "requests": self.total.requests,
            "total": self.total,
            "recent": self.counts(span, now),
            "bucket_s": span.bucket_s,
            "buckets": [bucket.counts if bucket else Counts() for bucket in window],
            "latencies": [{"ttft_s": latency.ttft_s, "warm": latency.warm} for latency in latencies],
            "ttft_s": _summary(latencies),
            "causes": causes[:NUM_CAUSES],
            "losses": [loss for loss in self._losses if loss.ended >= start],
            "reasons": merged.reasons.most_common(),
            "misses": [miss for miss in self._misses if miss["ended"] >= start],
        }

    def _bucket(self, span: Span, now: float) -> _Bucket:
        buckets = self._buckets[span]
        number = int(now // span.bucket_s)
        if number not in buckets:
            buckets[number] = _Bucket()
            if len(buckets) > span.num_buckets:
                del buckets[next(iter(buckets))]
        return buckets[number]

    def _window(self, span: Span, now: float) -> list[_Bucket | None]:
        last = int(now // span.bucket_s)
        return [self._buckets[span].get(last - age) for age in reversed(range(span.num_buckets))]


def _start(span: Span, now: float) -> float:
    """When the oldest bucket of a span began."""
    return (now // span.bucket_s + 1) * span.bucket_s - span.length_s


def _counts(record: Record) -> Counts:
    counts = Counts(requests=1, failed=int(record.finish == "error"), refused=int(record.finish == "overloaded"))
    if not (admission := record.admission):
        return counts
    acceptance = record.acceptance
    return replace(
        counts,
        prompt=admission.usage.prompt_tokens,
        cached=admission.cached_tokens,
        computed=record.computed_tokens,
        unreached=record.unreached_tokens,
        lost=record.lost_tokens,
        cost=admission.usage.cost(),
        steps=acceptance.steps,
        drafted=acceptance.drafted,
        accepted=acceptance.accepted,
        loaded=Counter(admission.loaded_tokens),
    )


def _cause(record: Record, loss: Loss, now: float) -> Cause:
    return Cause(
        tenant=record.job.tenant,
        id=ascii(record.job.id[:_ID_CHARACTERS])[1:-1],  # as the log spells it, since a caller may choose it
        reason=loss.reason,
        tokens_lost=record.lost_tokens,
        block=loss.block,
        token_offset=loss.token_offset,
        advice=loss.advice,
        ended=now,
    )


def _summary(latencies: list[_Latency]) -> Json:
    seconds = sorted(latency.ttft_s for latency in latencies)
    return {
        "median": _median(seconds),
        "p95": seconds[math.ceil(0.95 * len(seconds)) - 1] if seconds else None,
        "warm_median": _median(latency.ttft_s for latency in latencies if latency.warm),
        "cold_median": _median(latency.ttft_s for latency in latencies if not latency.warm),
    }


def _median(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.median(listed) if listed else None
