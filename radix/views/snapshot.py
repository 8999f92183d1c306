"""Takes a `TreeView` of the tree.

- Taking one changes nothing, and counts at most `MAX_COUNTED` nodes, however large the tree is.
- The heaviest subtrees are shown. The rest are folded into counts, which add up to the whole.
"""

import heapq
from collections import Counter
from itertools import islice

from radix.tokens import WIDTH, unpack
from radix.tree.nodes import Node
from radix.views.tenant import SeenNode, as_seen_by
from radix.views.view import NodeView, TreeView

MAX_NODES = 32  # shown by default
MAX_DEPTH = 12
MAX_COUNTED = 12_000
PREVIEW_TOKENS = 32

_ROOT = 0  # its number in a census


def snapshot(root: Node, capacity: int, tenant: str | None, sequence_ends: list[Node], max_nodes: int) -> TreeView:
    """The whole tree, or what `tenant` may see of it, folded to at most `max_nodes` nodes.

    `sequence_ends` has the node that each of the tenant's open sequences holds.
    """
    if max_nodes < 0:
        raise ValueError(f"max_nodes cannot be negative, but it is {max_nodes}")
    census = _Census(root if tenant is None else as_seen_by(tenant, root, sequence_ends))
    shown = census.heaviest(max_nodes)

    views = []
    namespaces: dict[str, int] = {}
    stack = [(number, 0) for number in reversed(shown[_ROOT])]
    while stack:
        number, depth = stack.pop()
        stack += [(child, depth + 1) for child in reversed(shown[number])]
        namespace, _ = census.nodes[number].owner
        namespace_number = namespaces.setdefault(namespace, len(namespaces))
        views.append(_node_view(census, number, shown[number], depth, namespace_number))

    evictable, leased, in_use = _tokens_by_state(census.nodes)
    folded_nodes, folded_tokens = census.folded(_ROOT, shown[_ROOT])
    return TreeView(
        nodes=tuple(views),
        capacity=capacity,
        tenant=tenant,
        num_nodes=census.subtree_nodes[_ROOT] - 1,
        num_tokens=census.subtree_tokens[_ROOT],
        evictable_tokens=evictable,
        leased_tokens=leased,
        in_use_tokens=in_use,
        folded_nodes=folded_nodes,
        folded_tokens=folded_tokens,
        complete=census.complete,
    )


class _Census:
    """Numbers the top of a tree breadth first, and counts the nodes and the tokens of each subtree."""

    def __init__(self, root: SeenNode) -> None:
        self.nodes = [root]
        self.complete = True
        self._children: dict[int, range] = {}  # by the number of their parent
        for number, node in enumerate(self.nodes):
            if not node.children:
                continue
            first = len(self.nodes)
            below = node.children.values() if isinstance(node, Node) else node.children
            self.nodes += islice(below, MAX_COUNTED + 1 - first)
            self._children[number] = range(first, len(self.nodes))
            if len(self._children[number]) < len(node.children):
                self.complete = False
                break

        self.subtree_nodes = [1] * len(self.nodes)
        self.subtree_tokens = [len(node.key) // WIDTH for node in self.nodes]
        for number, children in reversed(self._children.items()):
            self.subtree_nodes[number] += sum(self.subtree_nodes[children.start : children.stop])
            self.subtree_tokens[number] += sum(self.subtree_tokens[children.start : children.stop])

    def row(self, number: int) -> list[int]:
        """The nodes that are shown as one. Tiers cut an edge wherever a chunk ends, which is of no interest here."""
        row = [number]
        while self._children.get(row[-1]) and _only_ends_a_chunk(self.nodes[row[-1]]):
            row.append(self._children[row[-1]][0])
        return row

    def heaviest(self, count: int) -> dict[int, list[int]]:
        """Choose `count` nodes that hang together. Returns the chosen children of each, and of the root."""
        shown: dict[int, list[int]] = {}
        frontier = [(0.0, _ROOT, _ROOT, 0)]  # priority, node, parent, depth
        while frontier and len(shown) <= count:
            _, number, parent, depth = heapq.heappop(frontier)
            shown[number] = []
            if number != _ROOT:
                shown[parent].append(number)
            if depth == MAX_DEPTH:
                continue
            children = self._children.get(self.row(number)[-1], ())
            ranked = heapq.nlargest(count, children, key=self.subtree_tokens.__getitem__)
            for rank, child in enumerate(ranked, 1):
                # Later siblings count for less, so that one wide fan does not crowd out the rest of the tree.
                weight = self.subtree_tokens[child] / rank
                heapq.heappush(frontier, (-weight, child, number, depth + 1))
        return shown

    def folded(self, number: int, shown_children: list[int]) -> tuple[int, int]:
        """The nodes and the tokens that lie below a row, but not below one of its shown children."""
        last = self.row(number)[-1]
        num_nodes = self.subtree_nodes[last] - 1
        num_tokens = self.subtree_tokens[last] - len(self.nodes[last].key) // WIDTH
        for child in shown_children:
            num_nodes -= self.subtree_nodes[child]
            num_tokens -= self.subtree_tokens[child]
        return num_nodes, num_tokens


def _node_view(census: _Census, number: int, shown_children: list[int], depth: int, namespace: int) -> NodeView:
    row = [census.nodes[member] for member in census.row(number)]
    last = row[-1]
    key = b"".join([node.key for node in row])
    length = len(key) // WIDTH
    _, tenant = last.owner
    tiers = sorted(last.copies, reverse=True)  # "host" before "disk"
    num_leases = Counter(ttl for _, ttl in last.entries or ())
    folded_nodes, folded_tokens = census.folded(number, shown_children)
    return NodeView(
        depth=depth,
        start=last.end - length,
        length=length,
        tokens=tuple(unpack(key[: PREVIEW_TOKENS * WIDTH]).tolist()),
        owner=tenant,
        namespace=namespace,
        location="device" if last.slots else "+".join(tiers),
        ref_count=last.ref_count,
        leased=bool(last.pins),
        leases_5m=num_leases["5m"],
        leases_1h=num_leases["1h"],
        branches=len(last.children),
        subtree_tokens=census.subtree_tokens[number],
        folded_nodes=folded_nodes,
        folded_tokens=folded_tokens,
    )


def _tokens_by_state(nodes: list[SeenNode]) -> tuple[int, int, int]:
    """The resident tokens that are evictable, leased and in use."""
    evictable = leased = in_use = 0
    for node in nodes:
        if node.ref_count:
            in_use += len(node.slots)
        elif node.pins:
            leased += len(node.slots)
        else:
            evictable += len(node.slots)
    return evictable // WIDTH, leased // WIDTH, in_use // WIDTH


def _only_ends_a_chunk(node: SeenNode) -> bool:
    """Would this node look just like its only child, and be one node with it but for their chunks?"""
    if not isinstance(node, Node) or len(node.children) != 1 or node.entries:
        return False
    (child,) = node.children.values()
    return node.copies != child.copies and _appearance(node) == _appearance(child)


def _appearance(node: Node) -> object:
    location = "device" if node.slots else sorted(node.copies)
    return node.owner, node.ref_count, bool(node.pins), location
