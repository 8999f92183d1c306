"""The tree as one tenant may see it, which must depend on that tenant's own traffic alone.

That is its own nodes, and the public prefixes that lead to them. Other tenants leave holds, leases and split points
on public nodes, so those are shown through stand-ins that have none of that. They also leave
checkpoints there, so a public checkpoint is shown only where the tenant has a stake.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TypeAlias

from radix.tokens import WIDTH, Owner
from radix.tree.checkpoints import ends_a_checkpoint
from radix.tree.nodes import Chunk, Edge, Entry, Node, ancestry, descendants, joined_keys, joined_slots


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
    is_checkpoint: bool = False  # if so, it stands for all the nodes of a whole one

    @property
    def edge(self) -> Edge:
        return self.owner, self.key[:WIDTH]


SeenNode: TypeAlias = Node | StandIn


def as_seen_by(tenant: str, root: Node, sequence_ends: list[Node]) -> StandIn:
    """The root of the tenant's tree. `sequence_ends` has the nodes that its open sequences hold."""
    ends = set(sequence_ends)
    holds = Counter(node for last in sequence_ends for node in ancestry(last) if node.tenant is None)
    public_nodes = [root]
    public_children: dict[Node, list[Node]] = {}
    checkpoints: dict[Node, StandIn | None] = {}  # by the node that each hangs on
    for node in public_nodes:
        public_children[node] = _children_of(node, None)
        for child in public_children[node]:
            if child.is_checkpoint:
                checkpoints[node] = _checkpoint(child, tenant, holds)
            else:
                public_nodes.append(child)

    stand_ins: dict[Node, StandIn] = {}
    for node in reversed(public_nodes):  # children first
        shared = [stand_ins[child] for child in public_children[node] if child in stand_ins]
        shared.sort(key=lambda child: child.edge)  # their order in the tree would tell who came first
        own: list[SeenNode] = [*_children_of(node, tenant)]
        entries = _entries_of(node, tenant)
        checkpoint = checkpoints.get(node)
        if checkpoint and (own or checkpoint.entries or checkpoint.ref_count):
            own.append(checkpoint)
        if own or entries or len(shared) > 1 or node in ends or node is root:
            stand_ins[node] = _stand_in(node, [*shared, *own], holds[node], entries)
        elif shared:  # only other tenants have caused this split, so join the halves
            stand_ins[node] = _joined(node, shared[0])
    return stand_ins[root]


def _children_of(node: Node, tenant: str | None) -> list[Node]:
    return [child for child in node.children.values() if child.owner[1] == tenant]  # faster than `child.tenant`


def _entries_of(node: Node, tenant: str) -> set[Entry]:
    return {(holder, ttl) for holder, ttl in node.entries or () if holder == tenant}


def _checkpoint(first: Node, tenant: str, holds: Counter[Node]) -> StandIn | None:
    """The public checkpoint that starts with this node, unless a part of it is missing."""
    chain = [first, *descendants(first)]
    last = chain[-1]
    if not ends_a_checkpoint(last):
        return None
    stand_in = _stand_in(last, [], holds[last], _entries_of(last, tenant))
    slots = joined_slots(chain) if last.slots else b""
    return replace(stand_in, key=joined_keys(chain), slots=slots, is_checkpoint=True)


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
