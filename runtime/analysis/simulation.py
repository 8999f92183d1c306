"""`simulate`: the hit rate of a trace against the capacity of the cache."""

import re
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any, get_args

from rich.console import Console
from rich.progress import Progress

from radix.cache import auto_policy
from runtime.analysis.replays import logged_server, sweep
from runtime.analysis.replays.deployment import Deployment, Routing
from runtime.analysis.replays.replayer import MAX_CAPACITY, Replayer
from runtime.analysis.reports.simulation import Simulation, SimulationRow
from runtime.analysis.sizes.model_costs import DENSE, ModelCosts, model_costs
from runtime.analysis.traces.item import OnlinePolicy, Source, by_time
from runtime.analysis.traces.sources import TraceLike, read_source
from runtime.analysis.traces.times import TimeUnit
from runtime.analysis.traces.trace import Trace
from runtime.config import KvDType, kv_dtype_notice
from runtime.errors import ConfigError, TraceError

_ONLINE = get_args(OnlinePolicy)
_ALL = (*_ONLINE, "belady", "block16", "block32", "block64")
_ALL_WITH_CHECKPOINTS = (*_ONLINE, "free-lru", "free-adaptive", "block512", "block2048")
_MEMORY_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9} | _MEMORY_UNITS


def simulate(
    trace: TraceLike,
    capacity: int | str | Iterable[int | str] | None = None,
    policy: str | Iterable[str] = "auto",
    *,
    timed: bool = False,
    bills: bool = False,
    sort: bool = False,
    model: str | None = None,
    tokenizer_path: str | None = None,
    kv_cache_dtype: KvDType = "auto",
    time_unit: TimeUnit | None = None,
    progress: bool = False,
    **deployment: Any,
) -> Simulation:
    """Replay a request log, a Mooncake trace or request bodies: a file, or its records, or lists of token ids.

    The keywords are the flags of `python -m runtime simulate`. There is one row for each capacity and policy.
    With no capacity it sweeps, and finds the one that gives 95% of the possible hits.
    """
    if kv_cache_dtype != "auto" and not model:
        raise ConfigError("--kv-cache-dtype needs --model, which gives the size of a token")
    costs = model_costs(model, kv_cache_dtype) if model else None
    settings = Deployment(**deployment)
    if not timed:
        _refuse_timed_flags(settings)
    source = read_source(trace, model, tokenizer_path, time_unit)
    # A log that has replies is replayed as it ran. Of any other trace, every prompt is.
    source.keep_served([item for item in source.items if item.was_served or not item.has_replies])

    server = logged_server.server_of(source.items)
    if server and not costs:
        costs = logged_server.costs_of(server)
    shape = costs.shape if costs else DENSE
    is_same_kind = server and bool(server.checkpoint_slots) == bool(shape.slots)
    auto = server.policy if server and is_same_kind else auto_policy(shape.slots)
    names = [policy] if isinstance(policy, str) else list(policy)
    policies = _policies(names, auto, timed=timed, has_checkpoints=bool(shape.slots), has_model=bool(model))
    capacities = None if capacity is None else _capacities(capacity, costs)
    if capacities == [] or not policies:
        raise ConfigError("give at least one capacity and one policy")

    prompts = Trace(_ordered(source, needs_time=timed or bills, sort=sort))
    logged_speeds = logged_server.speeds_of(prompts.items) if timed else None
    observed = logged_server.observed(prompts)

    with Progress(console=Console(stderr=True), transient=True, disable=not progress) as bar:
        replayer = Replayer(prompts, shape, settings if timed else None, bar)
        main = auto if auto in policies else policies[0], settings.routings[0]
        enough = None
        if capacities is None:
            ceiling, enough, capacities = _sweep(replayer, *main, observed)
        elif prompts.is_exact:
            ceiling = replayer.unlimited(auto, main[1])
        else:
            ceiling = sum(prompts.known()) / prompts.num_tokens

        rows = []
        for size in capacities:
            bill = replayer.bills(size) if bills else None
            for name, routing in product(policies, settings.routings):
                hit_rate, timing = replayer.run(size, name, routing)
                row = SimulationRow(
                    capacity=size,
                    policy=name,
                    hit_rate=hit_rate,
                    capacity_gb=size * costs.token_bytes / 1e9 if costs else None,
                    bill=bill,
                    timing=timing,
                    routing=routing,
                    suggested=(size, (name, routing)) == (enough, main) or None,
                )
                rows.append(row)

    notes = [*source.notes, *logged_server.notes_on(prompts, settings), kv_dtype_notice(kv_cache_dtype)]
    notes.append(costs.estimate if costs else "")
    times = [item.time_s for item in prompts.items if item.time_s is not None]
    is_fitted = logged_speeds and not (settings.step_ms and settings.tokens_per_s)
    return Simulation(
        rows=rows,
        ceiling=ceiling,
        num_requests=len(prompts.items),
        num_tokens=prompts.num_tokens,
        distinct_tokens=prompts.distinct_tokens,
        span_s=max(times) - min(times) if times else None,
        is_sweep=capacity is None,
        server=observed,
        speeds=settings.completed(server, logged_speeds).speeds if is_fitted else None,
        notes=[note for note in notes if note],
    )


def _sweep(
    replayer: Replayer, policy: str, routing: Routing | None, observed: logged_server.Observed | None
) -> tuple[float, int | None, list[int]]:
    """The hit rate with unlimited memory; the capacity that is enough, if anything is hit; and those to show."""

    def hit_rate(capacity: int) -> float:
        return replayer.run(capacity, policy, routing)[0]

    least = replayer.least_capacity
    possible = replayer.unlimited(policy, routing)
    if not possible:
        return 0.0, None, [min(max(replayer.trace.distinct_tokens, least), MAX_CAPACITY)]
    enough = sweep.find_enough(hit_rate, possible, replayer.curve, least, MAX_CAPACITY)
    if enough == MAX_CAPACITY and 0 < hit_rate(enough) < possible:  # that was only an estimate, and too high
        possible = hit_rate(enough)
        enough = sweep.find_enough(hit_rate, possible, replayer.curve, least, MAX_CAPACITY)
    capacities = sweep.around(enough, least, MAX_CAPACITY)
    if observed and observed.capacity and least <= observed.capacity <= MAX_CAPACITY:
        capacities = sorted({*capacities, observed.capacity})
    return possible, enough, capacities


def _refuse_timed_flags(deployment: Deployment) -> None:
    for name, value in vars(deployment).items():
        if value != getattr(Deployment, name):
            raise ConfigError(f"--{name.replace('_', '-')} has an effect only with --timed")


def _policies(names: list[str], auto: str, *, timed: bool, has_checkpoints: bool, has_model: bool) -> list[str]:
    known: tuple[str, ...] = _ONLINE if timed else _ALL
    if has_checkpoints and not timed:
        known = _ALL_WITH_CHECKPOINTS
    sized = r"(block[1-9][0-9]{0,4}|grid[1-9][0-9]{2,4})" if has_checkpoints else r"block[1-9][0-9]{0,4}"
    policies: list[str] = []
    for name in names:
        has_a_size = not timed and re.fullmatch(sized, name)
        is_optimum = name == "belady" and not timed and not has_model  # any log has one, as if checkpoints were free
        if name == "all":
            policies += known
        elif name == "auto":
            policies.append(auto)
        elif name in known or has_a_size or is_optimum:
            policies.append(name)
        else:
            condition = " with --timed" if timed else ""
            condition += " for a model with checkpoints" if has_checkpoints else ""
            raise ConfigError(f"--policy must be {', '.join(known)} or all{condition}, not {name!r}")
    return list(dict.fromkeys(policies))


def _capacities(given: int | str | Iterable[int | str], costs: ModelCosts | None) -> list[int]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return list(dict.fromkeys(_capacity(each, costs.token_bytes if costs else None) for each in several))


def _capacity(given: object, token_bytes: int | None) -> int:
    """Tokens, as in 3000000, 3,000,000, 3e6 or 3M; or memory, as in 40GB."""
    text = re.sub(r"[_,](?=\d{3}(?!\d))", "", str(given)).strip().lower()  # without thousands separators
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d{1,2})?) ?([a-z]*)", text)
    if not match or match[2] not in _UNITS:
        raise ConfigError(f"--capacity must be tokens (500000, 500k, 3M) or memory (500MB, 40GiB, 1TB), not {given!r}")
    amount = float(match[1]) * _UNITS[match[2]]
    if match[2] in _MEMORY_UNITS:
        if not token_bytes:
            raise ConfigError(f"--capacity {given} needs --model, which tells how large a token is")
        amount /= token_bytes
    if not 1 <= amount <= MAX_CAPACITY:
        raise ConfigError(f"--capacity must be between 1 and {MAX_CAPACITY:,} tokens, not {given}")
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
