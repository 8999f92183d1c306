"""`simulate`: the hit rate of a trace against the capacity of the cache."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.text import Text

from radix.ttl import TTL_S
from runtime.analysis.replay import block_hits, costs, radix_hits
from runtime.analysis.report import Report, table
from runtime.analysis.sources import Source, TraceLike, by_time, read_source
from runtime.analysis.timed import Deployment, Timing, replay_timed
from runtime.analysis.trace import Trace
from runtime.errors import ConfigError, TraceError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ONLINE = ("lru", "adaptive")
_ALL = (*_ONLINE, "belady", "block16", "block32", "block64")
_MAX_CAPACITY = 2**30
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "gb": 10**9, "gib": 2**30}

T = TypeVar("T", int, float)


@dataclass(frozen=True, kw_only=True)
class Row:
    capacity: int
    policy: str
    hit_rate: float  # 0 to 1, weighted by the prompts' tokens
    capacity_gb: float | None = None
    bill: dict[str, float] | None = None  # by markers (none, 5m, 1h), as a share of the bill with none
    timing: Timing | None = None
    routing: str | None = None  # with replicas: prefix, round-robin or pooled


@dataclass(frozen=True, kw_only=True, repr=False)
class Simulation(Report):
    rows: list[Row]
    ceiling: float  # the hit rate with unlimited memory
    num_requests: int
    num_tokens: int
    distinct_tokens: int  # the capacity that holds every prompt
    notes: list[str]  # what was odd about the file

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Hit rate against capacity. With a path, it is also saved there."""
        from runtime.analysis.plot import plot

        return plot(self, path)

    def parts(self) -> Iterator[RenderableType]:
        yield Text(
            f"{self.num_requests:,} requests with {self.num_tokens:,} prompt tokens. "
            f"A cache of all {self.distinct_tokens:,} distinct ones would hit {self.ceiling:.1%}."
        )
        lines: dict[object, dict[str, str]] = {}
        for row in self.rows:
            cells = lines.setdefault(
                (row.capacity, row.timing and row.policy, row.routing), {"capacity": f"{row.capacity:,}"}
            )
            if row.capacity_gb is not None:
                cells["GB"] = f"{row.capacity_gb:,.2f}"
            cells |= _timed_cells(row, row.timing) if row.timing else {row.policy: f"{row.hit_rate:.1%}"}
        yield table(list(next(iter(lines.values()))), (list(cells.values()) for cells in lines.values()))
        if bills := {row.capacity: row.bill for row in self.rows if row.bill}:
            yield Text("The bill for the prompts, with half the capacity for leases:")
            rows = ([f"{capacity:,}", *(f"{cost:.1%}" for cost in bill.values())] for capacity, bill in bills.items())
            yield table(["capacity", "no markers", "5m markers", "1h markers"], rows)
        yield from (Text(f"Note: {note}.") for note in self.notes)


def _timed_cells(row: Row, timing: Timing) -> dict[str, str]:
    return {
        "policy": row.policy,
        **({"routing": row.routing} if row.routing else {}),
        "hit rate": f"{row.hit_rate:.1%}",
        **({"busiest": f"{max(timing.busiest.values()):.2f}" if timing.busiest else ""} if row.routing else {}),
        **{f"from {tier}": f"{rate:.1%}" for tier, rate in timing.tier_hit_rates.items()},
        "bill": f"{timing.cost:.1%}",
        "TTFT p50": f"{timing.ttft_p50_s:,.2f} s",
        "p99": f"{timing.ttft_p99_s:,.2f} s",
        "retracted": f"{timing.retractions:,}",
        "refused": f"{timing.refused:,}",
    }


def simulate(
    trace: TraceLike,
    capacity: int | str | Iterable[int | str],
    policy: str | Iterable[str] = "lru",
    *,
    timed: bool = False,
    bills: bool = False,
    sort: bool = False,
    model: str | None = None,
    progress: bool = False,
    **deployment: Any,
) -> Simulation:
    """Replay a request log, a Mooncake trace or request bodies: a file, or its records, or lists of token ids.

    The keywords are the flags of `python -m runtime simulate`. There is one row for each capacity and policy.
    """
    policies = _policies([policy] if isinstance(policy, str) else list(policy), timed)
    token_bytes = _token_bytes(model) if model else None
    wanted = capacity if isinstance(capacity, Iterable) and not isinstance(capacity, str) else [capacity]
    capacities = list(dict.fromkeys(_capacity(each, token_bytes) for each in wanted))
    if not capacities or not policies:
        raise ConfigError("give at least one capacity and one policy")
    if (server := Deployment(**deployment)) != Deployment() and not timed:
        name = next(name for name, value in vars(server).items() if value != getattr(Deployment, name))
        raise ConfigError(f"--{name.replace('_', '-')} has an effect only with --timed")
    prompts = Trace(source := _ordered(read_source(trace, model), needs_time=timed or bills, sort=sort))

    rows = []
    with Progress(console=Console(stderr=True), transient=True, disable=not progress) as bar:
        replays = len(capacities) * (len(policies) * len(server.routings) + bills * len(TTL_S))
        task = bar.add_task("replaying", total=replays * len(prompts.items))

        def tick() -> None:
            bar.advance(task)

        for size in capacities:
            row = Row(capacity=size, policy="", hit_rate=0, capacity_gb=token_bytes and size * token_bytes / 1e9)
            if bills:
                bill = {ttl: _total(costs(prompts, size, ttl), tick) / prompts.num_tokens for ttl in TTL_S}
                row = replace(row, bill={"none": 1.0, "5m": bill["5m"], "1h": bill["1h"]})
            for name, routing in product(policies, server.routings):
                if timed:
                    online: Literal["lru", "adaptive"] = "lru" if name == "lru" else "adaptive"
                    rate, timing = replay_timed(prompts, size, online, server, tick, routing)
                else:
                    block_size = int(name.removeprefix("block")) if name.startswith("block") else 0
                    hits = block_hits(prompts, size, block_size) if block_size else radix_hits(prompts, size, name)
                    rate, timing = _total(hits, tick) / prompts.num_tokens, None
                rows.append(replace(row, policy=name, hit_rate=rate, timing=timing, routing=routing))
    return Simulation(
        rows=rows,
        ceiling=sum(prompts.known()) / prompts.num_tokens,
        num_requests=len(prompts.items),
        num_tokens=prompts.num_tokens,
        distinct_tokens=int(prompts.sizes.sum()),
        notes=source.notes,
    )


def _total(values: Iterable[T], tick: Callable[[], None]) -> float:
    total = 0.0
    for value in values:
        total += value
        tick()
    return total


def _policies(names: list[str], timed: bool) -> list[str]:
    known = _ONLINE if timed else _ALL
    policies = list(dict.fromkeys(each for name in names for each in (known if name == "all" else [name])))
    for name in policies:
        if name not in known and (timed or not re.fullmatch(r"block[1-9][0-9]{0,4}", name)):
            raise ConfigError(f"--policy must be {', '.join(known)} or all{' with --timed' * timed}, not {name!r}")
    return policies


def _token_bytes(model: str) -> int:
    from runtime.model.config import ModelConfig, resolve

    return ModelConfig.load(resolve(model, "dummy")).kv_bytes_per_token("float16")


def _capacity(given: object, token_bytes: int | None) -> int:
    """Tokens, as in 3000000, 3,000,000, 3e6 or 3M; or memory, as in 40GB."""
    text = re.sub(r"[_,](?=\d{3}(?!\d))", "", str(given)).strip().lower()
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
    if (needs_time or sort) and source.items[0].time_s is None:
        raise TraceError(f"{source.name}: --timed, --bills and --sort need times, but line 1 has no 'timestamp'")
    if needs_time or sort:
        source.items = by_time(source.items)
    for before, item in pairwise(source.items):
        if (item.time_s or 0) < (before.time_s or 0):
            source.notes.append(
                f"the times are not sorted: line {item.line} has an earlier timestamp than line {before.line}. "
                "It was replayed in file order; --sort replays it in order of time"
            )
            break
    return source
