"""Replays a trace on its own clock through the real scheduler, with outputs, leases and tiers.

Only the passing of time is made up: steps and copies take what a `Deployment` says. Outputs take memory.
Later prompts hit them only if the trace is a log, which tells what they were.

Replicas divide the capacity and the tiers between them, and a server's router chooses among them. The *pooled* cache
that they are compared with is one scheduler with all of their memory and all of their speed.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from radix.contract.billing import Breakpoint
from radix.tree.checkpoints import STATES_PER_SEQUENCE
from runtime.analysis.replays.arrivals import Arrivals
from runtime.analysis.replays.bills import place_markers
from runtime.analysis.replays.core import Tally, job_of
from runtime.analysis.replays.deployment import Deployment, Routing
from runtime.analysis.replays.logged_server import emptied_before, scheduler_config, server_of, speeds_of
from runtime.analysis.replays.replica import SimulatedReplica
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.analysis.traces.item import OnlinePolicy
from runtime.analysis.traces.trace import Trace
from runtime.errors import ConfigError
from runtime.routing.router import ReplicaRouter
from runtime.scheduling.step import Limits


@dataclass(frozen=True, kw_only=True)
class Timing:
    ttft_p50_s: float
    ttft_p99_s: float
    cost: float  # the bill, as a share of that with no markers
    tier_hit_rates: dict[str, float]  # the part of the hit rate that was loaded from each tier
    retractions: int
    refused: int  # requests that found the queue full, or are too long for the capacity
    busiest: dict[str, float] | None = None  # the most requests and prompt tokens of a replica, over the mean


def replay_timed(
    trace: Trace,
    capacity: int,
    policy: OnlinePolicy,
    deployment: Deployment,
    tick: Callable[[], None],
    routing: Routing | None,
    shape: CheckpointShape,
) -> tuple[float, Timing]:
    """Returns the hit rate and the timing. The prompts must be in order of time. `tick` is called for each."""
    has_logged_pace = deployment.has_logged_pace
    deployment = deployment.completed(server_of(trace.items), speeds_of(trace.items))
    deployment = deployment.pooled() if routing == "pooled" else deployment.divided()
    limits = _limits(trace, max(capacity // deployment.replicas, 1), deployment, shape)
    config = scheduler_config(trace, limits, policy)
    tally = Tally()
    arrivals = Arrivals(trace, deployment.load, has_logged_pace=has_logged_pace)
    router = ReplicaRouter(config.ttl_scale) if routing == "prefix" else None
    observe = router.observe if router else None
    replicas = [
        SimulatedReplica(deployment, config, limits, tally, arrivals.finished, observe)
        for _ in range(deployment.replicas)
    ]
    if router:
        largest_tier = max(limits.capacity, deployment.host_cache_tokens, deployment.disk_cache_tokens)
        for number in range(len(replicas)):
            max_sequences = limits.max_rows + config.max_queued_requests
            router.add(number, largest_tier, max_sequences, has_checkpoints=bool(shape.slots))

    markers = _markers(trace, deployment)
    flushes = emptied_before(trace)
    while arrivals:
        _advance_to_next_arrival(replicas, arrivals)
        if not (arrival := arrivals.pop()):
            continue
        now, index = arrival
        tick()
        if index in flushes:
            _flush(replicas, router)
        if trace.items[index].num_tokens >= limits.context_length:
            tally.refused += 1
            arrivals.finished(index, now)
            continue
        if has_logged_pace and (earlier := trace.answered_by[index]) is not None:
            for replica in replicas:
                replica.force_prewarms(earlier, now)
        job = job_of(trace, index, markers[index], limits)
        number = router.route([choice.request for choice in job.choices], now) if router else index % len(replicas)
        replicas[number].submit(job, now)

    for replica in replicas:
        replica.advance(math.inf)
        assert replica.scheduler.num_waiting == replica.scheduler.num_running == 0
    return tally.cached_tokens / trace.num_tokens, _timing(replicas, tally, trace.num_tokens)


def _limits(trace: Trace, capacity: int, deployment: Deployment, shape: CheckpointShape) -> Limits:
    server = server_of(trace.items)
    longest = max(server.context_length, trace.longest_sequence) if server else trace.longest_sequence
    context_length = min(longest, capacity - STATES_PER_SEQUENCE * shape.slots)
    if context_length <= min(item.num_tokens for item in trace.items):
        raise ConfigError(f"no prompt of the trace fits into a capacity of {capacity:,} tokens; use a larger one")
    assert deployment.max_running_requests and deployment.chunked_prefill_size
    return Limits(
        capacity=capacity,
        context_length=context_length,
        max_rows=deployment.max_running_requests,
        step_tokens=deployment.chunked_prefill_size,
        checkpoint_slots=shape.slots,
        window=shape.window,
    )


def _advance_to_next_arrival(replicas: list[SimulatedReplica], arrivals: Arrivals) -> None:
    # A reply that ends may bring an arrival forward. So while one is awaited, no replica gets ahead of the others.
    while arrivals.awaits_an_end:
        first, *others = sorted(replicas, key=lambda replica: replica.next_time)
        if first.next_time >= arrivals.next_time:
            return
        first.take_next(min([arrivals.next_time, *(other.next_time for other in others[:1])]))
    for replica in replicas:
        replica.advance(arrivals.next_time)


def _flush(replicas: list[SimulatedReplica], router: ReplicaRouter | None) -> None:
    for replica in replicas:
        replica.scheduler.flush()
    if router:
        router.flush()


def _timing(replicas: list[SimulatedReplica], tally: Tally, num_tokens: int) -> Timing:
    p50, p99 = np.percentile(tally.ttfts_s or [0], [50, 99]).tolist()
    totals = sum((replica.served for replica in replicas), Counter[str]())
    busiest = {}
    for name, total in totals.items():
        most = max(replica.served[name] for replica in replicas)
        busiest[name] = most * len(replicas) / total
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


def _markers(trace: Trace, deployment: Deployment) -> list[tuple[Breakpoint, ...]]:
    if deployment.markers == "trace":
        return [item.markers for item in trace.items]
    if deployment.markers == "none":
        return [()] * len(trace.items)
    return place_markers(trace, deployment.markers)
