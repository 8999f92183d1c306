"""Prometheus metrics and `/v1/loads`. Figures that SGLang also has go by its names, which gateways look for.

Counters and histograms move when a request ends. Labels hold the names of the model and of tenants, and nothing that
a caller chose.
"""

import time
from collections import deque
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from starlette.responses import Response

from runtime.diagnosis.answers import Reason
from runtime.errors import InvalidRequestError
from runtime.front.acceptance import Acceptance
from runtime.front.generation import Record
from runtime.front.service import Service
from runtime.protocols.call import Call, Json
from runtime.protocols.replies import hits_by_source
from runtime.wire import Stats

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_LOAD_SECTIONS = {"core", "memory", "spec", "lora", "disagg", "queues", "all"}
_RECENT_REQUESTS = 256


class _RecentRequest(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    acceptance: Acceptance


class _Page(Collector):
    """The metrics of one scrape. Every series gets the model's name, which gateways and autoscalers select on."""

    def __init__(self, metrics: list[Metric], model_name: str) -> None:
        self._metrics = metrics
        for metric in metrics:
            metric.samples = [
                Sample(sample.name, sample.labels | {"model_name": model_name}, sample.value)
                for sample in metric.samples
            ]

    def collect(self) -> list[Metric]:
        return self._metrics


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._start_time = time.time()
        self._version = version("radixserve")  # read from the disk, and gateways poll
        self._recent: deque[_RecentRequest] = deque(maxlen=_RECENT_REQUESTS)
        self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, buckets=_SECONDS, registry=self._registry)

        self._prompt = counter("sglang:prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter("sglang:cached_tokens", "Prompt tokens that the engine reused.", "cache_source")
        self._cached.labels("device")  # so that the series is there from the start
        self._output = counter("sglang:generation_tokens", "Generated tokens.")
        self._requests = counter("radixserve:requests", "Requests that have ended.", "tenant", "finish")
        self._billed = counter("radixserve:billed_tokens", "Tokens, by the line of the bill.", "tenant", "kind")
        self._misses = counter("radixserve:cache_misses", "Requests that read less than they might.", "reason")
        self._losses = counter("radixserve:cache_losses", "Requests that computed their history again.", "reason")
        self._lost = counter("radixserve:lost_tokens", "Tokens that a conversation computed again.", "reason")
        for reason in get_args(Reason):  # so that `increase` sees the first loss of each kind
            self._losses.labels(reason)
            self._lost.labels(reason)
        self._ttft = histogram("sglang:time_to_first_token_seconds", "From arrival to the first token.")
        self._itl = histogram("sglang:inter_token_latency_seconds", "Each request's mean time between tokens.")
        self._latency = histogram("sglang:e2e_request_latency_seconds", "From arrival to the last token.")
        service.observers.append(self._observe)

    async def scrape(self, call: Call) -> Response:
        stats = await self._service.stats()
        acceptance = self._acceptance()
        gauges = [
            ("sglang:num_running_reqs", "Sequences that are running.", stats.running),
            ("sglang:num_queue_reqs", "Sequences that are waiting.", stats.waiting),
            ("sglang:max_total_num_tokens", "Slots in the KV pool.", stats.capacity),
            ("sglang:token_usage", "The share of the pool that cannot be evicted.", _held(stats) / stats.capacity),
            ("sglang:num_used_tokens", "Slots that cannot be evicted.", _held(stats)),
            ("sglang:kv_used_tokens", "Slots that are in use or leased.", stats.in_use + stats.leased),
            ("sglang:kv_evictable_tokens", "Slots that are cached, and may be evicted.", stats.evictable),
            ("sglang:kv_available_tokens", "Slots that are free.", stats.free),
            ("sglang:cache_hit_rate", "The reused share of the latest prompts.", self._hit_rate()),
            ("sglang:gen_throughput", "Output tokens per second, lately.", self._throughput()),
            ("sglang:spec_accept_length", "Tokens a step in the latest replies.", acceptance.tokens_per_step),
            ("sglang:spec_accept_rate", "The accepted share of their drafted tokens.", acceptance.rate),
            ("radixserve:replicas", "Replicas that are up.", len(stats.by_replica())),
            ("radixserve:kv_leased_tokens", "Slots that only a lease keeps.", stats.leased),
            ("radixserve:lease_budget_tokens", "The most slots that leases may keep.", stats.budget_tokens),
            ("radixserve:checkpoints", "Checkpoints in the pool.", stats.checkpoints.count),
            ("radixserve:checkpoint_slots", "Slots that those checkpoints take.", stats.checkpoints.slots),
        ]
        counters = [
            ("sglang:evicted_tokens", "Slots that were evicted.", stats.evicted_tokens),
            ("radixserve:computed_tokens", "Tokens that ran through the model.", stats.computed_tokens),
            ("radixserve:prewarmed_tokens", "Tokens computed while idle, for turns to come.", stats.prewarmed_tokens),
            ("radixserve:encoded_images", "Images that were decoded and encoded.", stats.encoded_images),
            ("radixserve:drafted_tokens", "Tokens in the drafts that were checked.", stats.drafted_tokens),
            ("radixserve:accepted_draft_tokens", "Drafted tokens that were right.", stats.accepted_draft_tokens),
            ("radixserve:draft_steps", "Drafts that were checked.", stats.draft_steps),
            ("radixserve:retractions", "Times that a sequence was requeued for lack of memory.", stats.retractions),
        ]
        metrics = list(self._registry.collect())
        metrics += [GaugeMetricFamily(*each) for each in gauges]
        metrics += [CounterMetricFamily(*each) for each in counters]
        used = GaugeMetricFamily("radixserve:tier_tokens", "Tokens with a copy in a tier.", labels=["tier"])
        room = GaugeMetricFamily("radixserve:tier_capacity_tokens", "The size of a tier.", labels=["tier"])
        for tier in stats.tiers:
            used.add_metric([tier.name], tier.tokens)
            room.add_metric([tier.name], tier.capacity)
        # llm-d's router learns from these labels how many tokens a server can remember.
        pool = GaugeMetricFamily("sglang:cache_config_info", "The pool's shape.", labels=["page_size", "num_pages"])
        pool.add_metric(["1", str(stats.capacity)], 1)
        return self._page([*metrics, used, room, pool])

    async def loads(self, call: Call) -> Json | Response:
        """Of the sections that `include` may name, this server has `core`, which is always there, and `spec`."""
        sections = {name.strip() for name in call.query.get("include", "").split(",")} - {""}
        if not sections <= _LOAD_SECTIONS:
            raise InvalidRequestError(f"include: expected some of {', '.join(sorted(_LOAD_SECTIONS))}")
        try:
            only_rank = int(call.query["dp_rank"]) if "dp_rank" in call.query else None
        except ValueError:
            raise InvalidRequestError("dp_rank: expected the number of a replica") from None

        replicas = (await self._service.stats()).by_replica()
        share = 1 / len(replicas)
        loads = [self._load(rank, stats, share) for rank, stats in replicas.items() if only_rank in (rank, None)]
        if self._service.config.max_draft_tokens and (not sections or sections & {"spec", "all"}):
            acceptance = self._acceptance()
            for load in loads:
                load["speculative"] = {"accept_length": acceptance.tokens_per_step, "accept_rate": acceptance.rate}
        if call.query.get("format") == "prometheus":
            return self._page(_as_gauges(loads))
        return {
            "timestamp": datetime.now(UTC).isoformat(),
            "version": self._version,
            "accelerator": self._service.info.device,
            "num_accelerators": len(replicas) * self._service.config.num_ranks,
            "process_start_time": self._start_time,
            "loads": loads,
        }

    def _page(self, metrics: list[Metric]) -> Response:
        text = generate_latest(_Page(metrics, self._service.model_name))
        return Response(text, media_type="text/plain; version=0.0.4")

    def _load(self, replica: int, stats: Stats, share: float) -> Json:
        """Throughput and hit rate are known for the whole server only, so each replica gets its mean."""
        max_running = self._service.max_running_requests
        return {
            "dp_rank": replica,
            "num_running_reqs": stats.running,
            "num_waiting_reqs": stats.waiting,
            "num_waiting_uncached_tokens": stats.waiting_uncached_tokens,
            "num_used_tokens": _held(stats),
            "num_total_tokens": _held(stats) + stats.waiting_tokens,
            "max_total_num_tokens": stats.capacity,
            "max_running_requests": max_running,
            "token_usage": _held(stats) / stats.capacity,
            "gen_throughput": self._throughput() * share,
            "cache_hit_rate": self._hit_rate(),
            "utilization": stats.running / max_running,
        }

    def _observe(self, record: Record) -> None:
        tenant = record.job.tenant
        self._requests.labels(tenant, record.finish).inc()
        if record.admission is None:
            return
        usage = record.admission.usage
        cached_tokens = record.admission.cached_tokens
        self._prompt.inc(usage.prompt_tokens)
        for source, count in (hits_by_source(record.admission) or {}).items():
            self._cached.labels(source).inc(count)
        self._output.inc(record.output_tokens)
        for kind, count in (
            ("read", usage.cache_read_input_tokens),
            ("write_5m", usage.ephemeral_5m_input_tokens),
            ("write_1h", usage.ephemeral_1h_input_tokens),
            ("input", usage.input_tokens),
            ("output", record.output_tokens),
        ):
            self._billed.labels(tenant, kind).inc(count)
        if miss := record.admission.miss:
            self._misses.labels(miss.reason).inc()
        if (loss := record.admission.loss) and record.lost_tokens:
            self._losses.labels(loss.reason).inc()
            self._lost.labels(loss.reason).inc(record.lost_tokens)
        self._latency.observe(record.duration_s)
        if record.ttft_s is not None:
            self._ttft.observe(record.ttft_s)
            gaps = record.output_tokens / record.job.n - 1  # between the tokens of one choice
            if gaps > 0:
                self._itl.observe((record.duration_s - record.ttft_s) / gaps)
        self._recent.append(_RecentRequest(usage.prompt_tokens, cached_tokens, record.acceptance))

    def _hit_rate(self) -> float:
        prompt_tokens = sum(each.prompt_tokens for each in self._recent)
        return sum(each.cached_tokens for each in self._recent) / max(prompt_tokens, 1)

    def _acceptance(self) -> Acceptance:
        return Acceptance.total(each.acceptance for each in self._recent)

    def _throughput(self) -> float:
        return self._service.throughput.per_second(time.monotonic())


def _as_gauges(loads: list[Json]) -> list[Metric]:
    gauges: dict[str, GaugeMetricFamily] = {}
    for load in loads:
        of_drafts = {f"spec_{name}": value for name, value in load.get("speculative", {}).items()}
        for name, value in (load | of_drafts).items():
            if name not in ("dp_rank", "speculative"):
                new = GaugeMetricFamily(f"sglang_{name}", "As in the JSON form.", labels=["dp_rank"])
                gauges.setdefault(name, new).add_metric([str(load["dp_rank"])], value)
    return list(gauges.values())


def _held(stats: Stats) -> int:
    """The slots that cannot be evicted."""
    return stats.capacity - stats.available
