"""Adds up what several replicas say about their caches."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from radix.views.memory import MemoryView
from radix.views.prefixes import MAX_PREFIXES
from radix.views.view import TreeView
from runtime.wire import CheckpointStats, Memory, Stats, TierStats

COUNTERS = (
    "computed_tokens",
    "evicted_tokens",
    "retractions",
    "prewarmed_tokens",
    "encoded_images",
    "drafted_tokens",
    "accepted_draft_tokens",
    "draft_steps",
)

_TREE_SUMS = (
    "capacity",
    "num_nodes",
    "num_tokens",
    "evictable_tokens",
    "leased_tokens",
    "in_use_tokens",
    "folded_nodes",
    "folded_tokens",
    "num_checkpoints",
    "num_checkpoint_slots",
    "num_window_slots",
)


class FleetStats(Stats, frozen=True, kw_only=True):
    replicas: dict[int, Stats]

    def by_replica(self) -> dict[int, Stats]:
        return self.replicas


def total_stats(replicas: dict[int, Stats], earlier: dict[str, int]) -> FleetStats:
    """`earlier` has the counters of replicas that are gone, so that no counter ever falls."""
    names = [name for name in Stats.__struct_fields__ if name not in ("tiers", "checkpoints")]
    sums = {name: earlier.get(name, 0) + _sum(replicas.values(), name) for name in names}
    by_name: dict[str, list[TierStats]] = {}
    for stats in replicas.values():
        for tier in stats.tiers:
            by_name.setdefault(tier.name, []).append(tier)
    tiers = [
        TierStats(name, capacity=_sum(parts, "capacity"), tokens=_sum(parts, "tokens"), pending=_sum(parts, "pending"))
        for name, parts in by_name.items()
    ]
    each = [stats.checkpoints for stats in replicas.values()]
    checkpoints = CheckpointStats(count=_sum(each, "count"), slots=_sum(each, "slots"))
    return FleetStats(**sums, tiers=tiers, checkpoints=checkpoints, replicas=replicas)


def forest(replicas: dict[int, TreeView]) -> TreeView:
    """The trees side by side under one root. A prefix that two replicas have shows twice."""
    views = replicas.values()
    sums = {name: _sum(views, name) for name in _TREE_SUMS}
    nodes = tuple(replace(node, replica=number) for number, view in replicas.items() for node in view.nodes)
    complete = all(view.complete for view in views)
    return replace(next(iter(views)), nodes=nodes, complete=complete, **sums)


def total_memory(replicas: dict[int, Memory]) -> Memory:
    """A tenant has a holding on each replica, and a prefix that two replicas have shows twice."""
    views = {number: memory.view for number, memory in replicas.items()}
    prefixes = [replace(prefix, replica=number) for number, view in views.items() for prefix in view.prefixes]
    prefixes.sort(key=lambda prefix: -prefix.num_tokens)
    view = MemoryView(
        holdings=tuple(holding for view in views.values() for holding in view.holdings),
        prefixes=tuple(prefixes[:MAX_PREFIXES]),
        capacity=_sum(views.values(), "capacity"),
        complete=all(view.complete for view in views.values()),
        num_replicas=len(views),
    )
    leased_by: Counter[str] = Counter()
    for memory in replicas.values():
        leased_by.update(memory.leased_by)
    return Memory(
        view=view,
        leased=_sum(replicas.values(), "leased"),
        leased_by=dict(leased_by),
        budget_tokens=_sum(replicas.values(), "budget_tokens"),
    )


def _sum(records: Collection[object], name: str) -> Any:
    return sum(getattr(record, name) for record in records)
