"""Who holds the memory: the slots of each owner, and the largest prefixes.

It is made from the same census as a `TreeView`, so it has the same bound on its cost, and a tenant's view depends on
that tenant's traffic alone.
"""

from collections import defaultdict
from dataclasses import dataclass
from operator import add

from radix.tree.nodes import Node
from radix.tree.panes import Panes
from radix.views.census import Census
from radix.views.occupancy import count_nodes, count_own_windows
from radix.views.prefixes import PrefixView, largest_prefixes
from radix.views.tenant import SeenNode, as_seen_by


@dataclass(frozen=True, slots=True)
class Holding:
    """One owner's slots on the device, those of its checkpoints included."""

    owner: str | None  # a tenant, or None for the public
    evictable: int
    leased: int
    in_use: int
    num_checkpoints: int
    num_checkpoint_slots: int


@dataclass(frozen=True, slots=True)
class MemoryView:
    holdings: tuple[Holding, ...]
    prefixes: tuple[PrefixView, ...]  # the largest first
    capacity: int
    complete: bool  # if not, the tree was too large to count, and sums are lower bounds
    num_replicas: int = 1


def memory_view(root: Node, panes: Panes | None, capacity: int, tenant: str | None, reply_opener: bytes) -> MemoryView:
    """Of the whole tree, or of what `tenant` may see of it. `largest_prefixes` explains `reply_opener`."""
    census = Census(root if tenant is None else as_seen_by(tenant, root, []))
    return MemoryView(
        holdings=_holdings(census, panes),
        prefixes=largest_prefixes(census, reply_opener),
        capacity=capacity,
        complete=census.complete,
    )


def _holdings(census: Census, panes: Panes | None) -> tuple[Holding, ...]:
    checkpoint_parts = _by_tenant(census.checkpoint_nodes)
    whole_checkpoints = _by_tenant([last for last in census.checkpoints.values() if last.slots])
    holdings = []
    for owner, nodes in _by_tenant(census.nodes[1:]).items():
        parts = checkpoint_parts[owner]
        in_checkpoints = count_own_windows(panes, parts) if panes else count_nodes(parts)
        evictable, leased, in_use = map(add, count_nodes(nodes), in_checkpoints)
        holdings.append(Holding(owner, evictable, leased, in_use, len(whole_checkpoints[owner]), sum(in_checkpoints)))
    return tuple(holdings)


def _by_tenant(nodes: list[SeenNode]) -> defaultdict[str | None, list[SeenNode]]:
    groups: defaultdict[str | None, list[SeenNode]] = defaultdict(list)
    for node in nodes:
        groups[node.owner[1]].append(node)
    return groups
