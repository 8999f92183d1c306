"""Replays a trace on its own clock through the real scheduler, with outputs, leases and tiers.

Only the passing of time is made up: steps and copies take what a `Deployment` says. Outputs take memory,
but are never hit, because no trace tells whether a later prompt holds them.

Replicas divide the capacity and the tiers between them, and a server's router chooses among them. The *pooled* cache
that they are compared with is one scheduler with all of their memory and all of their speed.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, TypeAlias, get_args

import numpy as np

from radix.contract.billing import Breakpoint, effective
from radix.tiers.copies import Load, Order, TierSpec, Write
from radix.tokens import WIDTH
from runtime.analysis.replay import place_markers
from runtime.analysis.trace import Trace
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.routing.router import ReplicaRouter
from runtime.scheduling.request import Admitted, Event, Finished, Request, Sampled, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, Step, StepResult

Routing: TypeAlias = Literal["prefix", "round-robin", "pooled"]

_MAX_REPLICAS = 4096
_MAX_COAST = 256  # steps; leases that expire meanwhile are noticed only afterwards
_COASTED = -2
_CHUNK_TOKENS = 512
_MAX_CHUNKS = 512  # a large tier gets longer chunks than a server would give it, which makes the replay quicker


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The server that a timed replay imagines. The default speeds are round figures, not measurements."""

    markers: Literal["trace", "none", "5m", "1h"] = "trace"
    """The trace's own markers, none, or those of a client that marks every prompt with this TTL."""
    load: float = 1.0
    """Requests arrive so many times as fast as in the trace."""
    step_ms: float = 25.0
    """The time of a step, apart from that of its tokens."""
    tokens_per_s: float = 100_000.0
    """How fast a step gets through its tokens."""
    chunked_prefill_size: int = 8192
    """The most tokens in one step."""
    max_running_requests: int = 256
    """The most requests that run at once."""
    host_cache_tokens: int = 0
    """The size of the tier in host memory."""
    host_tokens_per_s: float = 1_000_000.0
    """How fast that tier is read or written."""
    disk_cache_tokens: int = 0
    """The size of the tier on disk."""
    disk_tokens_per_s: float = 200_000.0
    """How fast that tier is read or written."""
    replicas: int = 1
    """Divide the capacity and the tiers among so many replicas, each as fast as one server."""
    routing: Literal["all", "prefix", "round-robin", "pooled"] = "all"
    """With replicas: the server's policy, round-robin, one pooled cache of the same size, or all three."""

    @property
    def routings(self) -> tuple[Routing | None, ...]:
        if self.replicas == 1:
            return (None,)
        return get_args(Routing) if self.routing == "all" else (self.routing,)

    def __post_init__(self) -> None:
        if self.markers not in ("trace", "none", "5m", "1h"):
            raise ConfigError(f"--markers must be trace, none, 5m or 1h, not {self.markers!r}")
        if self.routing not in ("all", *get_args(Routing)):
            raise ConfigError(f"--routing must be all, {', '.join(get_args(Routing))}, not {self.routing!r}")
        if self.replicas not in range(1, _MAX_REPLICAS + 1):
            raise ConfigError(f"--replicas must be between 1 and {_MAX_REPLICAS}, not {self.replicas}")
        for name, value in vars(self).items():
            if name not in ("markers", "routing") and not (
                0 < value < math.inf or (value == 0 and name.endswith("cache_tokens"))
            ):
                raise ConfigError(f"--{name.replace('_', '-')} must be a positive number, not {value}")


@dataclass(frozen=True, kw_only=True)
class Timing:
    ttft_p50_s: float
    ttft_p99_s: float
    cost: float  # the bill, as a share of that with no markers
    tier_hit_rates: dict[str, float]  # the part of the hit rate that was loaded from each tier
    retractions: int
    refused: int  # requests that found the queue full, or are too long for the capacity
    busiest: dict[str, float] | None = None  # the most requests and prompt tokens of a replica, over the mean


@dataclass
class _Tally:
    cached_tokens: int = 0
    billed_tokens: int = 0
    cost: float = 0.0
    refused: int = 0
    loaded_tokens: Counter[str] = field(default_factory=Counter)
    ttfts_s: list[float] = field(default_factory=list)


class Replica:
    """One scheduler on a made-up clock. Several may share a tally, each with the requests that a router gives it."""

    def __init__(
        self,
        deployment: Deployment,
        config: Config,
        limits: Limits,
        tally: _Tally,
        observe: Callable[[Event, float], None] | None = None,
    ) -> None:
        sizes = {"host": deployment.host_cache_tokens, "disk": deployment.disk_cache_tokens}
        tiers = [TierSpec(name, size, max(_CHUNK_TOKENS, size // _MAX_CHUNKS)) for name, size in sizes.items() if size]
        self.scheduler = Scheduler(config, limits, tiers=tiers)
        self._deployment = deployment
        self.served = Counter[str]()
        self._tally = tally
        self._observe = observe
        self._rates = {"host": deployment.host_tokens_per_s, "disk": deployment.disk_tokens_per_s}
        self._busy_until: dict[tuple[str, type], float] = {}  # each tier's reads, and its writes, take turns
        self._agenda: list[tuple[float, int, Callable[[float], None]]] = []
        self._serials = count()
        self._stepping = False
        self._arrivals: dict[int, float] = {}  # of the requests that have no token yet

    def submit(self, request: Request, now: float) -> None:
        self.advance(now)
        self.served.update(requests=1, prompt_tokens=len(request.prompt) // WIDTH)
        self._arrivals[request.id] = now
        self.scheduler.submit(request, now)
        self._at(now, lambda _: None)  # requests of the same instant are planned together

    def advance(self, until: float) -> None:
        while self._agenda and self._agenda[0][0] < until:
            now, _, happen = heapq.heappop(self._agenda)
            happen(now)
            if not self._stepping and not self._coast(now, until) and (step := self.scheduler.plan(now)):
                self._run(step, now)
            for order in self.scheduler.tiers.take_orders():
                self._copy(order, now)
            self._count(now)

    def _at(self, time: float, happen: Callable[[float], None]) -> None:
        heapq.heappush(self._agenda, (time, next(self._serials), happen))

    def _coast(self, now: float, until: float) -> bool:
        """Take the decode steps that end before anything else can happen all at once, which is much quicker."""

        def resume(_: float) -> None:
            self._stepping = False

        step_s = self._step_s(self.scheduler.num_running)
        span_s = min(until, self._agenda[0][0] if self._agenda else math.inf) - now
        if count := self.scheduler.coast(int(min(span_s / step_s, _MAX_COAST)), _COASTED):
            self._stepping = True
            self._at(now + count * step_s, resume)
        return bool(count)

    def _step_s(self, num_tokens: int) -> float:
        return self._deployment.step_ms / 1000 + num_tokens / self._deployment.tokens_per_s

    def _run(self, step: Step, now: float) -> None:
        def complete(now: float) -> None:
            self._stepping = False
            self.scheduler.complete(step, StepResult(tokens), now)

        # Prompts have no negative tokens, and -1 means "pending". No two requests answer alike in one step.
        first = -2 - next(self._serials) % 2**20 * 1024
        tokens = list(range(first, first - len(step.sampled), -1))
        self._stepping = True
        self._at(now + self._step_s(len(step.tokens)), complete)

    def _copy(self, order: Order, now: float) -> None:
        parts = []
        if isinstance(order, Load):
            parts = [(part.chunk.tier, part.end - part.start) for part in order.parts]
        elif isinstance(order, Write):
            parts = [(order.chunk.tier, len(order.slots))]
        seconds = [tokens / self._rates[tier] for tier, tokens in parts]
        for (tier, _), part_s in zip(parts, seconds, strict=True):
            lane = tier, type(order)
            now = self._busy_until[lane] = max(now, self._busy_until.get(lane, now)) + part_s
        self._at(now, lambda now: self.scheduler.copied(order, len(parts) or 1, seconds, now))

    def _count(self, now: float) -> None:
        tally, arrivals = self._tally, self._arrivals
        for event in self.scheduler.take_events():
            if self._observe:
                self._observe(event, now)
            if type(event) is Sampled:
                if event.id in arrivals:
                    tally.ttfts_s.append(now - arrivals.pop(event.id))
            elif isinstance(event, Admitted):
                tally.cached_tokens += event.cached_tokens
                tally.loaded_tokens.update(event.loaded_tokens)
                tally.billed_tokens += event.usage.prompt_tokens
                tally.cost += event.usage.cost()
            elif isinstance(event, Finished) and event.reason == "overloaded":
                tally.refused += 1
                del arrivals[event.id]


def replay_timed(
    trace: Trace,
    capacity: int,
    policy: Literal["lru", "adaptive"],
    deployment: Deployment,
    tick: Callable[[], None],
    routing: Routing | None = None,
) -> tuple[float, Timing]:
    """The hit rate and the rest. The prompts must be in order of time; `tick` is called for each."""
    deployment = _pooled(deployment) if routing == "pooled" else _divided(deployment)
    capacity = max(capacity // deployment.replicas, 1)
    context_length = min(max(item.num_tokens + max(item.output_tokens, 1) for item in trace.items), capacity)
    limits = Limits(
        capacity=capacity,
        context_length=context_length,
        max_rows=deployment.max_running_requests,
        step_tokens=deployment.chunked_prefill_size,
    )
    config = Config(radix_eviction_policy=policy, min_cacheable_tokens=trace.min_cacheable_tokens)
    tally, router = _Tally(), ReplicaRouter() if routing == "prefix" else None
    observe = router.observe if router else None
    replicas = [Replica(deployment, config, limits, tally, observe) for _ in range(deployment.replicas)]
    if router:
        largest_tier = max(capacity, deployment.host_cache_tokens, deployment.disk_cache_tokens)
        for number in range(len(replicas)):
            router.add(number, largest_tier, limits.max_rows + config.max_queued_requests)
    for index, (item, markers) in enumerate(zip(trace.items, _markers(trace, deployment), strict=True)):
        tick()
        if item.num_tokens >= context_length:
            tally.refused += 1
            continue
        request = Request(
            id=index,
            prompt=trace.tokens(index),
            params=SamplingParams(max_new_tokens=max(item.output_tokens, 1)),
            tenant=item.scope.tenant,
            namespace=item.scope.namespace,
            breakpoints=effective(markers, item.num_tokens, trace.min_cacheable_tokens),
            store=item.store,
        )
        now = ((item.time_s or 0) - (trace.items[0].time_s or 0)) / deployment.load
        for replica in replicas:
            replica.advance(now)
        replicas[router.route([request], now) if router else index % len(replicas)].submit(request, now)
    for replica in replicas:
        replica.advance(math.inf)
        assert not replica.scheduler.num_waiting + replica.scheduler.num_running
    if not tally.ttfts_s:
        raise ConfigError(f"no prompt of the trace fits into a capacity of {capacity:,} tokens; use a larger one")
    return tally.cached_tokens / trace.num_tokens, _timing(replicas, tally, trace.num_tokens)


def _pooled(deployment: Deployment) -> Deployment:
    names = "tokens_per_s", "chunked_prefill_size", "max_running_requests", "host_tokens_per_s", "disk_tokens_per_s"
    return replace(deployment, replicas=1, **{name: getattr(deployment, name) * deployment.replicas for name in names})


def _divided(deployment: Deployment) -> Deployment:
    return replace(
        deployment,
        host_cache_tokens=deployment.host_cache_tokens // deployment.replicas,
        disk_cache_tokens=deployment.disk_cache_tokens // deployment.replicas,
    )


def _timing(replicas: list[Replica], tally: _Tally, num_tokens: int) -> Timing:
    p50, p99 = np.percentile(tally.ttfts_s, [50, 99]).tolist()
    served = sum((replica.served for replica in replicas), Counter[str]())
    busiest = {name: max(each.served[name] for each in replicas) * len(replicas) / served[name] for name in served}
    return Timing(
        ttft_p50_s=p50,
        ttft_p99_s=p99,
        cost=tally.cost / tally.billed_tokens,
        tier_hit_rates={
            tier.name: tally.loaded_tokens[tier.name] / num_tokens for tier in replicas[0].scheduler.tiers.stats()
        },
        retractions=sum(replica.scheduler.num_retractions for replica in replicas),
        refused=tally.refused,
        busiest=busiest if len(replicas) > 1 else None,
    )


def _markers(trace: Trace, deployment: Deployment) -> Iterator[tuple[Breakpoint, ...]]:
    if deployment.markers == "trace" or deployment.markers == "none":
        return (item.markers if deployment.markers == "trace" else () for item in trace.items)
    return iter(place_markers(trace, deployment.markers))
