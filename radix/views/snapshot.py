"""Takes a `TreeView` of the tree.

- Taking one changes nothing, and its census has a bounded cost.
- The heaviest subtrees are shown. The rest are folded into counts, which add up to the whole.
- A checkpoint is a mark on the node that it hangs on. It counts in the slots, but neither as a node nor as tokens.
"""

import heapq
from collections import Counter
from operator import add

from radix.tokens import WIDTH
from radix.tree.nodes import Node
from radix.tree.panes import Panes
from radix.views.census import ROOT, Census
from radix.views.occupancy import count_nodes, count_own_windows, count_windows
from radix.views.preview import preview
from radix.views.tenant import SeenNode, as_seen_by
from radix.views.view import CheckpointView, NodeView, TreeView

MAX_NODES = 32  # shown by default
MAX_DEPTH = 12
PREVIEW_TOKENS = 32


def snapshot(
    root: Node, panes: Panes | None, capacity: int, tenant: str | None, sequence_ends: list[Node], max_nodes: int
) -> TreeView:
    """The whole tree, or what `tenant` may see of it, folded to at most `max_nodes` nodes.

    `sequence_ends` has the nodes that the tenant's open sequences hold.
    """
    if max_nodes < 0:
        raise ValueError(f"max_nodes cannot be negative, but it is {max_nodes}")
    census = Census(root if tenant is None else as_seen_by(tenant, root, sequence_ends))
    shown = _heaviest(census, max_nodes)

    views = []
    namespaces: dict[str, int] = {}
    stack = [(number, 0) for number in reversed(shown[ROOT])]
    while stack:
        number, depth = stack.pop()
        stack += [(child, depth + 1) for child in reversed(shown[number])]
        namespace, _ = census.nodes[number].owner
        namespace_number = namespaces.setdefault(namespace, len(namespaces))
        views.append(_node_view(census, number, shown[number], depth, namespace_number))

    if panes is None:
        in_states = count_nodes(census.checkpoint_nodes)
    else:
        in_states = count_windows(panes) if tenant is None else count_own_windows(panes, census.checkpoint_nodes)
    in_checkpoints = panes.checkpoint_slots if panes and tenant is None else sum(in_states)
    evictable, leased, in_use = map(add, count_nodes(census.nodes), in_states)
    folded_nodes, folded_tokens = _folded(census, ROOT, shown[ROOT])
    return TreeView(
        nodes=tuple(views),
        capacity=capacity,
        tenant=tenant,
        num_nodes=census.subtree_nodes[ROOT] - 1,
        num_tokens=census.subtree_tokens[ROOT],
        evictable_tokens=evictable,
        leased_tokens=leased,
        in_use_tokens=in_use,
        folded_nodes=folded_nodes,
        folded_tokens=folded_tokens,
        complete=census.complete,
        num_checkpoints=sum(bool(last.slots) for last in census.checkpoints.values()),
        num_checkpoint_slots=in_checkpoints,
        num_window_slots=sum(in_states) - in_checkpoints,
    )


def _row(census: Census, number: int) -> list[int]:
    """The nodes that are shown as one. Tiers cut an edge wherever a chunk ends, which is of no interest here."""
    row = [number]
    while census.children(row[-1]) and _only_ends_a_chunk(census.nodes[row[-1]]):
        row.append(census.children(row[-1])[0])
    return row


def _heaviest(census: Census, count: int) -> dict[int, list[int]]:
    """Choose `count` nodes that hang together. Returns the chosen children of each, and of the root."""
    shown: dict[int, list[int]] = {}
    frontier = [(0.0, ROOT, ROOT, 0)]  # priority, node, parent, depth
    while frontier and len(shown) <= count:
        _, number, parent, depth = heapq.heappop(frontier)
        shown[number] = []
        if number != ROOT:
            shown[parent].append(number)
        if depth == MAX_DEPTH:
            continue
        children = census.children(_row(census, number)[-1])
        ranked = heapq.nlargest(count, children, key=census.subtree_tokens.__getitem__)
        for rank, child in enumerate(ranked, 1):
            # Later siblings count for less, so that one wide fan does not crowd out the rest of the tree.
            weight = census.subtree_tokens[child] / rank
            heapq.heappush(frontier, (-weight, child, number, depth + 1))
    return shown


def _folded(census: Census, number: int, shown_children: list[int]) -> tuple[int, int]:
    """The nodes and the tokens that lie below a row, but not below one of its shown children."""
    last = _row(census, number)[-1]
    num_nodes = census.subtree_nodes[last] - 1
    num_tokens = census.subtree_tokens[last] - len(census.nodes[last].key) // WIDTH
    for child in shown_children:
        num_nodes -= census.subtree_nodes[child]
        num_tokens -= census.subtree_tokens[child]
    return num_nodes, num_tokens


def _node_view(census: Census, number: int, shown_children: list[int], depth: int, namespace: int) -> NodeView:
    row = _row(census, number)
    last = census.nodes[row[-1]]
    checkpoint = census.checkpoints.get(row[-1])
    key = b"".join([census.nodes[member].key for member in row])
    length = len(key) // WIDTH
    _, tenant = last.owner
    num_leases = Counter(ttl for _, ttl in (checkpoint or last).entries or ())
    folded_nodes, folded_tokens = _folded(census, number, shown_children)
    return NodeView(
        depth=depth,
        start=last.end - length,
        length=length,
        tokens=preview(key[: PREVIEW_TOKENS * WIDTH]),
        owner=tenant,
        namespace=namespace,
        location=_location(last),
        ref_count=census.num_sequences(row[-1]),
        leased=bool(last.pins),
        leases_5m=num_leases["5m"],
        leases_1h=num_leases["1h"],
        branches=census.branches(row[-1]),
        subtree_tokens=census.subtree_tokens[number],
        folded_nodes=folded_nodes,
        folded_tokens=folded_tokens,
        checkpoint=_checkpoint_view(checkpoint) if checkpoint else None,
    )


def _checkpoint_view(last: SeenNode) -> CheckpointView:
    return CheckpointView(location=_location(last), ref_count=last.ref_count, leased=bool(last.pins))


def _location(node: SeenNode) -> str:
    if node.slots:
        return "device"
    return "+".join(sorted(node.copies, reverse=True))  # "host" before "disk"


def _only_ends_a_chunk(node: SeenNode) -> bool:
    """Would this node look just like its only child, and be one node with it but for their chunks?"""
    if not isinstance(node, Node) or len(node.children) != 1 or node.entries:
        return False
    (child,) = node.children.values()
    return node.copies != child.copies and _appearance(node) == _appearance(child)


def _appearance(node: Node) -> object:
    return node.owner, node.ref_count, bool(node.pins), _location(node)
