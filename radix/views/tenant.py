"""The tree as one tenant may see it, which must depend on that tenant's own traffic alone.

That is its own nodes, and the public prefixes that lead to them. Other tenants leave holds, leases and split points
on public nodes, so those are shown through stand-ins that have none of that.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TypeAlias

from radix.tokens import WIDTH, Owner
from radix.tree.nodes import Chunk, Edge, Entry, Node, ancestry


@dataclass(frozen=True, slots=True, eq=False)
class StandIn:
    """A public node as it would be if one tenant alone had built the tree. `Node` explains its fields."""

    owner: Owner
    key: bytes
    slots: bytes
    end: int
    children: "list[SeenNode]"
    copies: dict[str, Chunk]
    ref_count: int
    pins: bool
    entries: set[Entry]

    @property
    def edge(self) -> Edge:
        return self.owner, self.key[:WIDTH]


SeenNode: TypeAlias = Node | StandIn


def as_seen_by(tenant: str, root: Node, sequence_ends: list[Node]) -> StandIn:
    """The root of the tenant's tree. `sequence_ends` has the node that each of its open sequences holds."""
    ends = set(sequence_ends)
    holds = Counter(node for last in sequence_ends for node in ancestry(last) if node.tenant is None)
    public_nodes = [root]
    public_children: dict[Node, list[Node]] = {}
    for node in public_nodes:
        public_children[node] = _children_of(node, None)
        public_nodes += public_children[node]

    stand_ins: dict[Node, StandIn] = {}
    for node in reversed(public_nodes):  # children first
        shared = [stand_ins[child] for child in public_children[node] if child in stand_ins]
        shared.sort(key=lambda child: child.edge)  # their order in the tree would tell who came first
        own = _children_of(node, tenant)
        entries = {(holder, ttl) for holder, ttl in node.entries or () if holder == tenant}
        if own or entries or len(shared) > 1 or node in ends or node is root:
            stand_ins[node] = _stand_in(node, [*shared, *own], holds[node], entries)
        elif shared:  # only other tenants have caused this split, so join the halves
            stand_ins[node] = _joined(node, shared[0])
    return stand_ins[root]


def _children_of(node: Node, tenant: str | None) -> list[Node]:
    return [child for child in node.children.values() if child.owner[1] == tenant]  # faster than `child.tenant`


def _stand_in(node: Node, children: list[SeenNode], num_holds: int, entries: set[Entry]) -> StandIn:
    # The node's own pins would tell too much: a queued request pins public tokens just as far as others lease them.
    leased_by_tenant = bool(entries) or any(child.pins for child in children)
    return StandIn(
        owner=node.owner,
        key=node.key,
        slots=node.slots,
        end=node.end,
        children=children,
        copies=node.copies,
        ref_count=num_holds,
        pins=bool(node.pins) and leased_by_tenant,
        entries=entries,
    )


def _joined(upper: Node, lower: StandIn) -> StandIn:
    slots = upper.slots + lower.slots if lower.slots else b""
    return replace(lower, key=upper.key + lower.key, slots=slots)
