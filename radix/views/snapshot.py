"""A snapshot of the tree, for people: flat, bounded, and made of plain values, so it can cross to another process.

- Taking one changes nothing, and counts at most `MAX_COUNTED` nodes, however large the tree is.
- The heaviest subtrees are shown. The rest are folded into counts, which add up to the whole.
- A tenant's view is a function of its own traffic: its own nodes, and the public prefixes that lead to them,
  without the holds, leases and split points that other tenants have left on those.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Self, TypeAlias

from radix.tokens import WIDTH, unpack
from radix.tree.nodes import Node, ancestry
from radix.views import draw

if TYPE_CHECKING:
    from radix.cache import RadixCache

MAX_NODES = 32  # shown by default
MAX_DEPTH = 12
MAX_COUNTED = 12_000
PREVIEW_TOKENS = 32

_Children: TypeAlias = dict[Node, list[Node]]  # where a tenant sees other children than the tree has


@dataclass(frozen=True, slots=True)
class NodeView:
    depth: int  # 0 for a child of the root
    start: int  # the position of its first token
    length: int
    tokens: tuple[int, ...]  # the first few
    owner: str | None  # a tenant, or None for the public
    namespace: int  # numbered in order of appearance, since a namespace may hold a secret salt
    location: str  # "device", else the tiers that have a copy, such as "host+disk"; empty if its KV is nowhere
    ref_count: int
    leased: bool  # a lease ends here or further down
    leases_5m: int  # those that end here
    leases_1h: int
    branches: int  # its children, shown or not
    subtree_tokens: int  # its own, and all below
    folded_nodes: int  # in the subtrees of its children that are not shown
    folded_tokens: int
    text: str | None = None  # `tokens`, decoded
    replica: int | None = None  # where there are several, each of which numbers its own namespaces


@dataclass(frozen=True, slots=True, repr=False)
class TreeView:
    """Draws itself: as text in a terminal, and as a picture in Jupyter."""

    nodes: tuple[NodeView, ...]  # depth first, the heaviest sibling first
    capacity: int
    tenant: str | None  # whose view this is; None for the whole tree
    num_nodes: int
    num_tokens: int
    evictable_tokens: int  # these three are on the device, as in `CacheStats`
    leased_tokens: int
    in_use_tokens: int
    folded_nodes: int  # in the subtrees of the root's children that are not shown
    folded_tokens: int
    complete: bool  # if not, the tree was too large to count, and sums are lower bounds

    def with_text(self, decode: Callable[[list[int]], str]) -> Self:
        """The same view, showing text in place of token ids."""
        return replace(self, nodes=tuple(replace(node, text=decode(list(node.tokens))) for node in self.nodes))

    def __repr__(self) -> str:
        return draw.text(self)

    def _repr_svg_(self) -> str:
        return draw.svg(self)


def snapshot(cache: "RadixCache", tenant: str | None = None, max_nodes: int = MAX_NODES) -> TreeView:
    """The whole tree, or what `tenant` may see of it, folded to at most `max_nodes` nodes."""
    if max_nodes < 0:
        raise ValueError(f"max_nodes cannot be negative, but it is {max_nodes}")
    root, children = (cache._index.root, {}) if tenant is None else _as_seen_by(cache, tenant)
    census = _Census(root, children)
    shown = census.heaviest(max_nodes)

    def folded(index: int) -> tuple[int, int]:
        last = census.run(index)[-1]
        return (
            census.sizes[last] - 1 - sum(census.sizes[child] for child in shown[index]),
            census.weights[last] - census.nodes[last].length - sum(census.weights[child] for child in shown[index]),
        )

    views = []
    namespaces: dict[str, int] = {}
    stack = [(0, index) for index in reversed(shown[0])]
    while stack:
        depth, index = stack.pop()
        stack += [(depth + 1, child) for child in reversed(shown[index])]
        run = [census.nodes[each] for each in census.run(index)]
        node, key = run[-1], b"".join([each.key for each in run])
        ttls = Counter(ttl for _, ttl in node.entries or ())
        folded_nodes, folded_tokens = folded(index)
        views.append(
            NodeView(
                depth=depth,
                start=run[0].start,
                length=len(key) // WIDTH,
                tokens=tuple(unpack(key[: PREVIEW_TOKENS * WIDTH]).tolist()),
                owner=node.owner[1],
                namespace=namespaces.setdefault(node.owner[0], len(namespaces)),
                location="device" if node.slots else "+".join(sorted(node.copies, reverse=True)),
                ref_count=node.ref_count,
                leased=bool(node.pins),
                leases_5m=ttls["5m"],
                leases_1h=ttls["1h"],
                branches=len(children.get(node, node.children)),
                subtree_tokens=census.weights[index],
                folded_nodes=folded_nodes,
                folded_tokens=folded_tokens,
            )
        )
    totals = census.sizes[0] - 1, census.weights[0], *_tokens_by_state(census.nodes)
    return TreeView(tuple(views), cache.capacity, tenant, *totals, *folded(0), census.complete)


def _tokens_by_state(nodes: list[Node]) -> tuple[int, int, int]:
    evictable = leased = in_use = 0
    for node in nodes:
        if node.ref_count:
            in_use += len(node.slots)
        elif node.pins:
            leased += len(node.slots)
        else:
            evictable += len(node.slots)
    return evictable // WIDTH, leased // WIDTH, in_use // WIDTH


class _Census:
    """The top of a tree, breadth first, with the nodes (`sizes`) and the tokens (`weights`) of each subtree."""

    def __init__(self, root: Node, children: _Children) -> None:
        self.nodes = nodes = [root]
        self.complete = True
        self._children: dict[int, slice] = {}
        for index, node in enumerate(nodes):
            below: Collection[Node] = children[node] if node in children else node.children.values()
            if below:
                first = len(nodes)
                nodes += islice(below, MAX_COUNTED + 1 - first)
                self._children[index] = slice(first, len(nodes))
                if len(nodes) - first < len(below):
                    self.complete = False
                    break
        self.sizes = [1] * len(nodes)
        self.weights = [len(node.key) // WIDTH for node in nodes]
        for index, span in reversed(self._children.items()):
            self.sizes[index] += sum(self.sizes[span])
            self.weights[index] += sum(self.weights[span])

    def run(self, index: int) -> list[int]:
        """The nodes that make one row: tiers cut an edge wherever a chunk ends, which is of no interest here."""
        run = [index]
        while (span := self._children.get(run[-1])) and _is_chunk_end(self.nodes[run[-1]], self.nodes[span.start]):
            run.append(span.start)
        return run

    def heaviest(self, count: int) -> dict[int, list[int]]:
        """Choose `count` nodes that hang together. Returns the chosen children of each, and of the root."""
        shown: dict[int, list[int]] = {}
        frontier = [(0.0, 0, 0, 0)]  # priority, node, parent, depth
        while frontier and len(shown) <= count:
            _, index, parent, depth = heapq.heappop(frontier)
            shown[index] = []
            if index:
                shown[parent].append(index)
            if (span := self._children.get(self.run(index)[-1])) and depth < MAX_DEPTH:
                ranked = heapq.nlargest(count, range(span.start, span.stop), key=self.weights.__getitem__)
                for rank, child in enumerate(ranked, 1):
                    # Later siblings count for less, so that one wide fan does not crowd out the rest of the tree.
                    heapq.heappush(frontier, (-self.weights[child] / rank, child, index, depth + 1))
        return shown


def _is_chunk_end(node: Node, child: Node) -> bool:
    def looks(each: Node) -> object:
        return each.owner, each.ref_count, bool(each.pins), bool(each.slots) or each.copies.keys()

    return len(node.children) == 1 and node.copies != child.copies and not node.entries and looks(node) == looks(child)


def _as_seen_by(cache: "RadixCache", tenant: str) -> tuple[Node, _Children]:
    """A copy of the public part of the tree as if `tenant` alone had built it, with its real nodes hung below."""
    ends = Counter(sequence._node for sequence in cache._sequences if sequence.scope.tenant == tenant)
    holds = Counter(node for last in ends.elements() for node in ancestry(last) if node.owner[1] is None)
    public, below = [cache._index.root], {}
    for node in public:
        below[node] = [child for child in node.children.values() if child.owner[1] is None]
        public += below[node]

    copies: dict[Node, Node] = {}
    children: _Children = {}
    for node in reversed(public):
        # Sorted, because the order of public children tells who came first.
        shared = sorted((copies[child] for child in below[node] if child in copies), key=lambda copy: copy.edge)
        own = [child for child in node.children.values() if child.owner[1] == tenant]
        entries = {entry for entry in node.entries or () if entry[0] == tenant}
        if own or entries or len(shared) > 1 or node in ends or node.parent is None:
            copy = copies[node] = Node(None, node.owner, node.key, node.slots)
            copy.end, copy.copies, copy.ref_count, copy.entries = node.end, node.copies, holds[node], entries
            children[copy] = shared + own
            # Not `node.pins`: a queued request pins public tokens just as far as somebody else has leased them.
            if node.pins and (entries or any(child.pins for child in children[copy])):
                copy.pins = {tenant: 1}
        elif shared:
            copy = copies[node] = shared[0]
            copy.key, copy.slots = node.key + copy.key, copy.slots and node.slots + copy.slots
    return copies[cache._index.root], children
