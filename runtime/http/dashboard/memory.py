"""Turns what the core says of its memory into what the page shows: the pool, its owners, and the largest prefixes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

import msgspec

from radix.views.draw import printable
from radix.views.memory import Holding
from radix.views.prefixes import PrefixView
from radix.views.preview import as_ids, as_text
from runtime import wire
from runtime.protocols.call import Json

PREFIX_CHARACTERS = 200

_Decode: TypeAlias = Callable[[Iterable[int]], str]


def own_pool(memory: wire.Memory) -> Json:
    """A tenant's slots, with those of the public prefixes that lead to its own."""
    holdings = memory.view.holdings
    checkpoints = wire.CheckpointStats(_sum(holdings, "num_checkpoints"), _sum(holdings, "num_checkpoint_slots"))
    sizes = {"capacity": memory.view.capacity, "budget_tokens": memory.budget_tokens}
    return _slots(holdings) | sizes | {"checkpoints": checkpoints}


def owners(memory: wire.Memory, quotas: Mapping[str, int], num_replicas: int) -> list[Json]:
    """All who hold slots or leases or have a quota, the largest first. Each replica grants a quota in full."""
    holdings: dict[str | None, list[Holding]] = {name: [] for name in (*memory.leased_by, *quotas)}
    for holding in memory.view.holdings:
        holdings.setdefault(holding.owner, []).append(holding)
    rows = []
    for name, own in holdings.items():
        row = {"name": name, **_slots(own)}
        if name is not None:
            row["charged"] = memory.leased_by.get(name, 0)
            row["quota"] = quotas[name] * num_replicas if name in quotas else None
        rows.append(row)
    return sorted(rows, key=lambda row: (-row["slots"], -row.get("charged", 0)))


def prefixes(views: Iterable[PrefixView], decode: _Decode) -> list[Json]:
    rows = []
    for view in views:
        text = printable(as_text(view.tokens, decode) or as_text(view.tokens, as_ids), PREFIX_CHARACTERS)
        row = msgspec.to_builtins(view) | {"text": text + "…" * view.is_cut, "parts": prefixes(view.parts, decode)}
        del row["tokens"]
        rows.append(row)
    return rows


def _slots(holdings: Collection[Holding]) -> Json:
    counts = {state: _sum(holdings, state) for state in ("in_use", "leased", "evictable")}
    return counts | {"slots": sum(counts.values())}


def _sum(holdings: Collection[Holding], name: str) -> int:
    return sum(getattr(holding, name) for holding in holdings)
