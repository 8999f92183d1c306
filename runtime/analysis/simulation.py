"""`simulate`: the hit rate of a trace against the capacity of the cache."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise, product
from typing import Any, Literal

from rich.console import Console
from rich.progress import Progress

from radix.cache import auto_policy
from radix.ttl import TTL_S
from runtime.analysis.deployment import Deployment
from runtime.analysis.model_costs import DENSE, CheckpointShape, model_costs
from runtime.analysis.replay import block_hits, checkpoint_hits, costs, radix_hits
from runtime.analysis.simulation_report import Simulation
from runtime.analysis.simulation_row import SimulationRow
from runtime.analysis.sources import TraceLike, read_source
from runtime.analysis.timed import replay_timed
from runtime.analysis.trace import Trace
from runtime.analysis.trace_item import Source, by_time
from runtime.config import KvDType, kv_dtype_notice
from runtime.errors import ConfigError, TraceError

_ONLINE = ("lru", "adaptive")  # the policies that a server can run
_ALL = (*_ONLINE, "belady", "block16", "block32", "block64")
_ALL_WITH_CHECKPOINTS = (*_ONLINE, "free-lru", "free-adaptive", "block512", "block2048")
_MAX_CAPACITY = 2**30
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "gb": 10**9, "gib": 2**30}


def simulate(
    trace: TraceLike,
    capacity: int | str | Iterable[int | str],
    policy: str | Iterable[str] = "auto",
    *,
    timed: bool = False,
    bills: bool = False,
    sort: bool = False,
    model: str | None = None,
    tokenizer_path: str | None = None,
    kv_cache_dtype: KvDType = "auto",
    progress: bool = False,
    **deployment: Any,
) -> Simulation:
    """Replay a request log, a Mooncake trace or request bodies: a file, or its records, or lists of token ids.

    The keywords are the flags of `python -m runtime simulate`. There is one row for each capacity and policy.
    """
    if kv_cache_dtype != "auto" and not model:
        raise ConfigError("--kv-cache-dtype needs --model, which gives the size of a token")
    token_bytes, shape = model_costs(model, kv_cache_dtype)[:2] if model else (None, DENSE)
    policies = _policies([policy] if isinstance(policy, str) else list(policy), timed, shape.slots)
    is_several = isinstance(capacity, Iterable) and not isinstance(capacity, str)
    wanted: Any = capacity if is_several else [capacity]
    capacities = list(dict.fromkeys(_capacity(each, token_bytes) for each in wanted))
    if not capacities or not policies:
        raise ConfigError("give at least one capacity and one policy")
    server = Deployment(**deployment)
    if not timed:
        _refuse_timed_flags(server)
    source = _ordered(read_source(trace, model, tokenizer_path), needs_time=timed or bills, sort=sort)
    prompts = Trace(source)

    rows = []
    with Progress(console=Console(stderr=True), transient=True, disable=not progress) as bar:
        replays_per_capacity = len(policies) * len(server.routings) + (len(TTL_S) if bills else 0)
        task = bar.add_task("replaying", total=len(capacities) * replays_per_capacity * len(prompts.items))

        def tick() -> None:
            bar.advance(task)

        for size in capacities:
            bill = _bills(prompts, size, shape, tick) if bills else None
            for name, routing in product(policies, server.routings):
                if timed:
                    online: Literal["lru", "adaptive"] = "lru" if name == "lru" else "adaptive"
                    hit_rate, timing = replay_timed(prompts, size, online, server, tick, routing, shape)
                else:
                    hit_rate = _hit_rate(prompts, size, name, shape, tick)
                    timing = None
                row = SimulationRow(
                    capacity=size,
                    policy=name,
                    hit_rate=hit_rate,
                    capacity_gb=size * token_bytes / 1e9 if token_bytes else None,
                    bill=bill,
                    timing=timing,
                    routing=routing,
                )
                rows.append(row)
    notice = kv_dtype_notice(kv_cache_dtype)
    return Simulation(
        rows=rows,
        ceiling=sum(prompts.known()) / prompts.num_tokens,
        num_requests=len(prompts.items),
        num_tokens=prompts.num_tokens,
        distinct_tokens=prompts.distinct_tokens,
        notes=[*source.notes, notice] if notice else source.notes,
    )


def _hit_rate(prompts: Trace, capacity: int, policy: str, shape: CheckpointShape, tick: Callable[[], None]) -> float:
    if policy.startswith("block"):
        hits = block_hits(prompts, capacity, int(policy.removeprefix("block")), shape)
    elif policy.startswith("grid"):
        grid = int(policy.removeprefix("grid"))
        hits = checkpoint_hits(prompts, capacity, shape, auto_policy(shape.slots), grid)
    elif policy.startswith("free-"):
        hits = radix_hits(prompts, capacity, policy.removeprefix("free-"))
    elif shape.slots:
        hits = checkpoint_hits(prompts, capacity, shape, policy)
    else:
        hits = radix_hits(prompts, capacity, policy)
    return _total(hits, tick) / prompts.num_tokens


def _bills(prompts: Trace, capacity: int, shape: CheckpointShape, tick: Callable[[], None]) -> dict[str, float]:
    """The bill with each kind of markers, as a share of the bill with none."""
    bills = {"none": 1.0}
    for ttl in "5m", "1h":
        bills[ttl] = _total(costs(prompts, capacity, ttl, shape), tick) / prompts.num_tokens
    return bills


def _total(values: Iterable[float], tick: Callable[[], None]) -> float:
    total = 0.0
    for value in values:
        total += value
        tick()
    return total


def _refuse_timed_flags(deployment: Deployment) -> None:
    for name, value in vars(deployment).items():
        if value != getattr(Deployment, name):
            raise ConfigError(f"--{name.replace('_', '-')} has an effect only with --timed")


def _policies(names: list[str], timed: bool, checkpoint_slots: int) -> list[str]:
    known: tuple[str, ...] = _ONLINE if timed else _ALL
    if checkpoint_slots and not timed:
        known = _ALL_WITH_CHECKPOINTS
    sized = r"(block[1-9][0-9]{0,4}|grid[1-9][0-9]{2,4})" if checkpoint_slots else r"block[1-9][0-9]{0,4}"
    policies: list[str] = []
    for name in names:
        has_a_size = not timed and re.fullmatch(sized, name)
        if name == "all":
            policies += known
        elif name == "auto":
            policies.append(auto_policy(checkpoint_slots))
        elif name in known or has_a_size:
            policies.append(name)
        else:
            condition = " with --timed" if timed else ""
            condition += " for a model with checkpoints" if checkpoint_slots else ""
            raise ConfigError(f"--policy must be {', '.join(known)} or all{condition}, not {name!r}")
    return list(dict.fromkeys(policies))


def _capacity(given: object, token_bytes: int | None) -> int:
    """Tokens, as in 3000000, 3,000,000, 3e6 or 3M; or memory, as in 40GB."""
    text = re.sub(r"[_,](?=\d{3}(?!\d))", "", str(given)).strip().lower()  # without thousands separators
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d{1,2})?) ?([a-z]*)", text)
    if not match or match[2] not in _UNITS:
        raise ConfigError(f"--capacity must be tokens (500000, 500k, 3M) or memory (40GB, 40GiB), not {given!r}")
    amount = float(match[1]) * _UNITS[match[2]]
    if match[2].startswith("g"):
        if not token_bytes:
            raise ConfigError(f"--capacity {given} needs --model, which tells how large a token is")
        amount /= token_bytes
    if not 1 <= amount <= _MAX_CAPACITY:
        raise ConfigError(f"--capacity must be between 1 and {_MAX_CAPACITY:,} tokens, not {given}")
    return round(amount)


def _ordered(source: Source, *, needs_time: bool, sort: bool) -> Source:
    """Sort the requests if that is needed or asked for. Otherwise note it if they are out of order."""
    if needs_time or sort:
        if source.items[0].time_s is None:
            raise TraceError(f"{source.name}: --timed, --bills and --sort need times, but line 1 has no 'timestamp'")
        source.items = by_time(source.items)
    for before, item in pairwise(source.items):
        if (item.time_s or 0) < (before.time_s or 0):
            source.notes.append(
                f"the times are not sorted: line {item.line} has an earlier timestamp than line {before.line}. "
                "It was replayed in file order; --sort replays it in order of time"
            )
            break
    return source
