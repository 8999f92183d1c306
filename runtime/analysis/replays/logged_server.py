"""What a request log says of the server that wrote it, for a replay that is to behave like that server."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from runtime.analysis.replays.deployment import Deployment
from runtime.analysis.sizes.model_costs import CheckpointShape, ModelCosts
from runtime.analysis.traces.item import OnlinePolicy, TraceItem
from runtime.analysis.traces.trace import Trace
from runtime.config import Config
from runtime.scheduling.step import Limits

if TYPE_CHECKING:
    from runtime.front.log_format import LoggedServer

# Times also hold waits for other requests, which a replay adds by itself. So the quickest tell the speed.
# That also keeps requests apart that did not overlap on the server.
_QUICK_PERCENTILE = 5
_LEAST_S = 1e-7
_LEAST_NOTED_SHARE = 0.005  # of the prompts' tokens


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What the server itself hit."""

    hit_rate: float
    capacity: int | None  # of all its replicas, if the log tells
    policy: str | None
    num_flushes: int  # or restarts that emptied the cache


def server_of(items: list[TraceItem]) -> LoggedServer | None:
    """The latest, if the log has several."""
    return next((item.logged.server for item in reversed(items) if item.logged and item.logged.server), None)


def costs_of(server: LoggedServer) -> ModelCosts:
    return ModelCosts(server.token_bytes, CheckpointShape(server.checkpoint_slots, server.window))


def observed(trace: Trace) -> Observed | None:
    served = [item.logged for item in trace.items if item.logged and item.logged.usage]
    if not served:
        return None
    server = server_of(trace.items)
    return Observed(
        hit_rate=sum(line.cached_tokens for line in served) / sum(line.prompt_tokens for line in served),
        capacity=server.capacity * server.replicas if server else None,
        policy=server.policy if server else None,
        num_flushes=len(emptied_before(trace)),
    )


def scheduler_config(trace: Trace, limits: Limits, policy: OnlinePolicy) -> Config:
    """The server's budget for leases holds only for its own pool. Another gets the default."""
    server = server_of(trace.items)
    budget = None
    if server and server.capacity == limits.capacity and not server.has_tiers:
        budget = min(server.budget_tokens, limits.capacity - limits.longest_sequence_slots)
    return Config(
        radix_eviction_policy=policy,
        min_cacheable_tokens=trace.min_cacheable_tokens,
        lease_budget_tokens=budget,
        ttl_scale=server.ttl_scale if server else 1.0,
    )


def emptied_before(trace: Trace) -> set[int]:
    """The first requests after a restart or a flush. Servers that ran side by side, in joined logs, are neither."""
    names = [item.logged.server.cache if item.logged and item.logged.server else "" for item in trace.items]
    last_uses = {name: index for index, name in enumerate(names)}
    firsts = set()
    in_use_until = 0
    for index, name in enumerate(names):
        if name and index > in_use_until:
            firsts.add(index)
        in_use_until = max(in_use_until, last_uses[name])
    return firsts


def speeds_of(items: list[TraceItem]) -> tuple[float, float] | None:
    """The time of a step in ms, and the tokens in a second, that fit the logged times."""
    decode_s = []
    drafted_per_step = []
    ttfts_s = []
    num_computed = []
    for item in items:
        line = item.logged
        if line and line.replies and line.ttft_s:
            ttfts_s.append(line.ttft_s - line.prepare_s)
            num_computed.append(max(line.prompt_tokens - line.cached_tokens, 1))
            slowest = max(line.replies, key=lambda reply: reply.decode_steps)
            if slowest.decode_steps:
                decode_s.append((line.duration_s - line.ttft_s) / slowest.decode_steps)
                drafted_per_step.append(slowest.drafted_tokens / slowest.decode_steps)
    if not ttfts_s:
        return None
    step_s = np.percentile(decode_s, _QUICK_PERCENTILE) if decode_s else min(ttfts_s) / 2
    # Each token has a vote, since the time of a prompt that hit nearly everything is only a step's, and noise.
    tokens_s = (np.array(ttfts_s) - step_s) / num_computed
    token_s = max(np.percentile(tokens_s, _QUICK_PERCENTILE, weights=num_computed, method="inverted_cdf"), _LEAST_S)
    if decode_s:  # the rows of drafts are part of a logged step, and a replay adds them by itself
        step_s = np.percentile(np.array(decode_s) - np.array(drafted_per_step) * token_s, _QUICK_PERCENTILE)
    return 1000 * float(max(step_s - token_s, _LEAST_S)), float(1 / token_s)


def _hit_from_before(trace: Trace) -> int:
    """The tokens that the server hit, although no earlier line of the log has them."""
    pairs = zip(trace.items, trace.known(), strict=True)
    return sum(max(item.logged.cached_tokens - known, 0) for item, known in pairs if item.logged)


def notes_on(trace: Trace, settings: Deployment) -> list[str]:
    """Why a replay of this log may differ from its server."""
    lines = [item.logged for item in trace.items if item.logged]
    notes = []
    if num_old := sum(not line.replies and line.output_tokens > 0 for line in lines):
        notes.append(
            f"the outputs of {num_old:,} of its {len(lines):,} requests are unknown, as an older version logged them. "
            "They are never hit here, so the hit rates of chats are too low; a new log agrees with its server"
        )
    elif trace.is_exact and (share := _hit_from_before(trace) / trace.num_tokens) >= _LEAST_NOTED_SHARE:
        notes.append(
            f"its server hit {share:.1%} of the prompt tokens from requests that are not in this file, so the replay "
            "is lower by about that much; if the log was rotated, join it with the one before"
        )
    if num_copies := len(lines) - len({(line.time, line.duration_s, line.prepare_s, line.blocks) for line in lines}):
        notes.append(f"{num_copies:,} of its lines repeat others, which makes the hit rates too high; remove those")
    if len({(each.token_bytes, each.capacity, each.policy) for line in lines if (each := line.server)}) > 1:
        notes.append("its server changed its model, its capacity or its policy; the replay takes the latest")
    server = server_of(trace.items)
    if server and server.has_tiers and not (settings.host_cache_tokens or settings.disk_cache_tokens):
        notes.append(
            "its server also had tiers; for those, add --timed, and --host-cache-tokens or --disk-cache-tokens"
        )
    if server and server.replicas > settings.replicas == 1:
        notes.append(f"its server's replicas were pooled; to keep them apart, add --timed --replicas {server.replicas}")
    return notes
