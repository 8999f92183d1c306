"""The shape of the radix tree: nodes, walks, splits and merges. Nothing here recurses.

- An edge holds a run of tokens and, while it is on the device, one slot for each. Both are packed.
- Children are keyed by (owner, first token), so a walk cannot even name another tenant's node.
- A split or a merge keeps the identity of the *deeper* node, so a reference to a node always means the same prefix.
- Holds, pins and recency apply to whole paths: a parent has at least those of its child.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from radix.tokens import WIDTH, Owner, Scope, common_length
from radix.ttl import TTL

if TYPE_CHECKING:
    from radix.tiers.copies import Chunk

_NO_COPIES: "dict[str, Chunk]" = {}


class Node:
    __slots__ = (
        "boundary",
        "children",
        "copies",
        "end",
        "entries",
        "forecast",
        "key",
        "num_resident",
        "owner",
        "parent",
        "pins",
        "ref_count",
        "slots",
        "stamp",
    )

    def __init__(self, parent: "Node | None" = None, owner: Owner = ("", None), key: bytes = b"", slots: bytes = b""):
        self.parent = parent
        self.owner = owner
        self.key = key
        self.slots = slots
        self.end: int = (parent.end if parent else 0) + len(key) // WIDTH  # the length of the prefix that ends here
        self.children: dict[tuple[Owner, bytes], Node] = {}
        self.num_resident = 0  # children that have slots
        self.copies = _NO_COPIES  # by tier; replaced and never changed, so that nodes may share it
        self.stamp = 0  # of the last use on the device; no two leaves have the same
        self.forecast: Any = None  # of the next use, if the eviction policy makes one
        self.ref_count = 0  # open sequences whose path runs through here
        self.pins: dict[str | None, int] | None = None  # leases whose path runs through here, by who pays
        self.entries: set[tuple[str, TTL]] | None = None  # leases that end here, as (tenant, ttl)
        self.boundary = False  # a public prefix was committed up to here, so a hit may end here
        if parent:
            parent.children[self.edge] = self

    @property
    def edge(self) -> tuple[Owner, bytes]:
        return self.owner, self.key[:WIDTH]

    @property
    def length(self) -> int:
        return len(self.key) // WIDTH

    @property
    def start(self) -> int:
        return self.end - len(self.key) // WIDTH


def walk(root: Node, key: bytes, scope: Scope) -> tuple[list[Node], int]:
    """The nodes that `key` enters, and how many tokens match. The match may end inside the last node."""
    path: list[Node] = []
    if scope.public_length:
        length = _follow(root, key[: scope.public_length * WIDTH], scope.public, path)
        if length < scope.public_length or path[-1].end > length:
            return path, length
        root = path[-1]
    return path, _follow(root, key, scope.private, path)


def _follow(node: Node, key: bytes, owner: Owner, path: list[Node]) -> int:
    offset = node.end * WIDTH
    while child := node.children.get((owner, key[offset : offset + WIDTH])):
        path.append(child)
        if not key.startswith(child.key, offset):
            return node.end + common_length(child.key, key, offset)
        offset += len(child.key)
        node = child
    return node.end


def find_hit(root: Node, key: bytes, scope: Scope, limit: int | None = None) -> tuple[list[Node], int]:
    """Like `walk`, but only as far as a request may reuse what is on the device.

    A public hit ends at a boundary. If it could end anywhere, timing would give away a prefix token by token.
    """
    path, length = walk(root, key, scope)
    while path and not path[-1].slots:
        length = path.pop().start
    if length <= scope.public_length:
        length = max((node.end for node in path if node.boundary and node.end <= length), default=0)
    elif limit is None or length <= limit:
        return path, length
    if limit is not None:
        length = min(length, limit)
    while path and path[-1].start >= length:
        path.pop()
    return path, length


def split(node: Node, position: int) -> Node:
    """The node that ends at `position`, which lies in `node`: itself, or a new upper half."""
    if position == node.end:
        return node
    cut = (position - node.start) * WIDTH
    upper = Node(node.parent, node.owner, node.key[:cut], node.slots[:cut])
    upper.stamp, upper.ref_count, upper.pins = node.stamp, node.ref_count, node.pins and dict(node.pins)
    upper.copies, upper.num_resident, upper.forecast = node.copies, int(bool(node.slots)), node.forecast
    node.parent, node.key, node.slots = upper, node.key[cut:], node.slots[cut:]
    upper.children[node.edge] = node
    return upper


def graft(root: Node, key: bytes, scope: Scope) -> tuple[list[Node], int]:
    """The path that ends with `key`, and how much of it was there. Nodes that have to be made have no slots."""
    path, length = walk(root, key, scope)
    if path:
        path[-1] = split(path[-1], length)
    node = path[-1] if path else root
    for owner, end in (scope.public, scope.public_length), (scope.private, len(key) // WIDTH):
        if node.end < end:
            path.append(node := Node(node, owner, key[node.end * WIDTH : end * WIDTH]))
    return path, length


def _mergeable(node: Node) -> bool:
    if len(node.children) != 1 or node.boundary:
        return False
    (child,) = node.children.values()
    same_use = child.stamp == node.stamp and child.ref_count == node.ref_count and child.forecast == node.forecast
    return same_use and child.owner == node.owner and child.pins == node.pins and child.copies == node.copies


def merge(node: Node) -> None:
    """Fold a node into its only child, if nothing tells the two apart."""
    if node.parent and _mergeable(node):
        (child,) = node.children.values()
        child.parent, child.key, child.slots = node.parent, node.key + child.key, node.slots + child.slots
        node.parent.children[child.edge] = child


def merge_path(node: Node) -> None:
    while parent := node.parent:
        if len(node.children) == 1:
            merge(node)
        node = parent


def joined_slots(path: list[Node]) -> bytes:
    return b"".join([node.slots for node in path])


def ancestry(node: Node) -> Iterator[Node]:
    """`node` and all above it but the root."""
    while parent := node.parent:
        yield node
        node = parent


def descendants(root: Node) -> list[Node]:
    """All nodes below `root`, parents first."""
    nodes = list(root.children.values())
    for node in nodes:
        nodes.extend(node.children.values())
    return nodes


def audit(roots: list[Node], held: list[Node]) -> list[Node]:
    """Assert the invariants of these trees, where open sequences end at `held`. Returns all nodes but the roots."""
    nodes = [node for root in roots for node in descendants(root)]
    holds = Counter(held)
    for node in nodes:
        parent, children = node.parent, node.children.values()
        assert parent and parent.children[node.edge] is node and parent.end == node.start
        assert node.key and len(node.slots) in (0, len(node.key)) and bool(node.slots) == bool(node.stamp)
        assert node.num_resident == sum(bool(child.slots) for child in children) and (
            node.slots or not node.num_resident
        )
        assert all(chunk.live and chunk.start <= node.start < chunk.end for chunk in node.copies.values())
        assert node.ref_count == holds[node] + sum(child.ref_count for child in children)
        assert all(child.stamp <= node.stamp for child in children)
        pins: Counter[str | None] = Counter(tenant for tenant, _ in node.entries or ())
        for child in children:
            pins.update(child.pins)
            assert child.owner == node.owner or (node.boundary and child.owner[0] == node.owner[0])
        assert pins <= Counter(node.pins), "a leased path is not pinned all the way up"
        assert not _mergeable(node), "a chain was left unmerged"
    return nodes
