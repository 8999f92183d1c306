"""The nodes of the radix tree, and the walks that read it. Only `index` and `shape` change a node.

- An edge holds a run of tokens and, while it is on the device, one slot for each. Both are packed.
- Children are keyed by (owner, first token), so a walk cannot even name another tenant's node.
- Holds, pins and recency apply to whole paths: a parent has at least those of its child.
- No walk recurses, since a tree can be as deep as a prompt is long.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Final, NamedTuple, TypeAlias

from radix.tokens import WIDTH, Owner, Scope, common_length
from radix.ttl import TTL

Edge: TypeAlias = tuple[Owner, bytes]  # what a parent finds a child by: its owner and its first token
Entry: TypeAlias = tuple[str, TTL]  # a lease, as the node where it ends lists it: its tenant and its TTL
Payer: TypeAlias = str | tuple[()] | None  # a tenant; None for an unpaid pin; or `EVERYBODY`

EVERYBODY: Final = ()  # stands for all payers together, which is what the budget is charged

_NO_COPIES: "dict[str, Chunk]" = {}


class Hold(IntEnum):
    """How firmly something is kept on the device."""

    NONE = 0
    EVICTABLE = 1
    LEASED_IN_A_TIER = 2  # so it may leave the device too
    LEASED = 3
    IN_USE = 4


class Keepers(NamedTuple):
    """What the panes of a window's checkpoint know of one of its nodes."""

    hold: Hold = Hold.NONE
    payers: frozenset[Payer] = frozenset()  # of its leases, if only the device keeps those


class Node:
    """A run of tokens. A reference to a node always stands for the prefix that ends with it."""

    __slots__ = (
        "anchored",
        "boundary",
        "children",
        "copies",
        "end",
        "entries",
        "forecast",
        "foreign",
        "key",
        "num_resident",
        "owner",
        "parent",
        "pins",
        "ref_count",
        "slots",
        "stamp",
    )

    is_checkpoint = False

    def __init__(self, parent: "Node | None" = None, owner: Owner = ("", None), key: bytes = b"", slots: bytes = b""):
        """With no arguments, this is the root of an empty tree."""
        start = parent.end if parent else 0
        self.parent = parent
        self.owner = owner
        self.key = key
        self.slots = slots  # empty while its KV is not on the device
        self.end: int = start + len(key) // WIDTH  # the length of the prefix that ends here
        self.children: dict[Edge, Node] = {}
        self.num_resident = 0  # how many of its children have slots
        self.copies = _NO_COPIES  # by tier; the dict is replaced and never changed, so nodes can share one
        self.stamp = 0  # when it was last used on the device; no two leaves have the same
        self.forecast: Any = None  # what the eviction policy expects of its next use, if the policy learns
        self.ref_count = 0  # how many open sequences run through it
        self.pins: dict[str | None, int] | None = None  # how many leases run through it, by the tenant that pays
        self.entries: set[Entry] | None = None  # the leases that end here
        self.boundary = False  # a public prefix was committed up to here, so a public hit may end here
        self.anchored = False  # its lease must stay on the device, since the tier that should keep it has failed to
        self.foreign = False  # its KV on the device was made by other arithmetic than ours, or computed from such KV

    @property
    def edge(self) -> Edge:
        return self.owner, self.key[:WIDTH]

    @property
    def length(self) -> int:
        return len(self.key) // WIDTH

    @property
    def start(self) -> int:
        return self.end - len(self.key) // WIDTH

    @property
    def namespace(self) -> str:
        return self.owner[0]

    @property
    def tenant(self) -> str | None:
        """None for a public node."""
        return self.owner[1]


class CheckpointNode(Node):
    """All or part of a checkpoint; see `radix.tree.checkpoints`. All but `told` count only in its last node."""

    __slots__ = ("ends_a_prompt", "is_left_behind", "num_resumes", "told")

    is_checkpoint = True

    def __init__(self, parent: Node, owner: Owner, key: bytes, slots: bytes = b""):
        super().__init__(parent, owner, key, slots)
        self.told = Keepers()  # in a window model: what its panes were told last
        self.ends_a_prompt = False  # what follows it in the tree began as a reply
        self.num_resumes = 0  # how many sequences have gone on from its position
        self.is_left_behind = False  # its one conversation has a later checkpoint by now


@dataclass(slots=True, eq=False)
class Chunk:
    """A copy, in one tier, of the KV of positions `start` to `end` of some path. The nodes there point to it."""

    id: int
    tier: str
    start: int
    end: int
    cost: int  # what it takes of the tier's capacity
    ready: bool = False  # its write has finished
    live: bool = True  # False once it is discarded, although a load may still be reading it
    num_readers: int = 0
    foreign: bool = False  # as for a node
    synced: bool = False  # once it is written, it outlives a power cut. That is slow, so only leases get it
    node: Node | None = field(default=None, repr=False)  # the deepest node that it covers

    @property
    def length(self) -> int:
        return self.end - self.start

    def nodes(self) -> Iterator[Node]:
        """The nodes that it covers, the deepest first."""
        node = self.node
        while node and node.end > self.start:
            yield node
            node = node.parent


def walk(root: Node, key: bytes, scope: Scope) -> tuple[list[Node], int]:
    """The nodes that `key` enters, and how many tokens match. The match may end inside the last node."""
    path: list[Node] = []
    if not scope.public_length:
        return path, _follow(root, key, scope.private, path)
    length = _follow(root, key[: scope.public_length * WIDTH], scope.public, path)
    # Private nodes hang only where a public node ends, and only the whole public part leads to them.
    if length < scope.public_length or path[-1].end > length:
        return path, length
    return path, _follow(path[-1], key, scope.private, path)


def _follow(node: Node, key: bytes, owner: Owner, path: list[Node]) -> int:
    """Go down from `node` through one owner's nodes, and add them to `path`. Returns how many tokens match."""
    offset = node.end * WIDTH
    while child := node.children.get((owner, key[offset : offset + WIDTH])):
        path.append(child)
        if not key.startswith(child.key, offset):
            return node.end + common_length(child.key, key, offset)
        offset += len(child.key)
        node = child
    return node.end


def find_hit(root: Node, key: bytes, scope: Scope, limit: int | None = None) -> tuple[list[Node], int]:
    """Like `walk`, but only as far as a request may reuse what is on the device, and no further than `limit`.

    A public hit ends at a boundary. If it could end anywhere, timing would give away a prefix token by token.
    """
    path, length = walk(root, key, scope)
    while path and not path[-1].slots:
        length = path.pop().start
    if length <= scope.public_length:
        length = max((node.end for node in path if node.boundary and node.end <= length), default=0)
    if limit is not None:
        length = min(length, limit)
    while path and path[-1].end > length and path[-1].start >= length:
        path.pop()
    return path, length


def is_mergeable(node: Node) -> bool:
    """Does nothing tell this node from its only child?"""
    if len(node.children) != 1 or node.boundary:
        return False
    (child,) = node.children.values()
    return (
        child.stamp == node.stamp
        and child.ref_count == node.ref_count
        and child.forecast == node.forecast
        and child.owner == node.owner
        and child.pins == node.pins
        and child.anchored == node.anchored
        and child.copies == node.copies
        and child.is_checkpoint == node.is_checkpoint
    )


def is_vacant(node: Node) -> bool:
    """Has this node no reason to stay in the tree? The root always stays."""
    return not (node.slots or node.children or node.copies or node.pins or node.parent is None)


def joined_keys(path: list[Node]) -> bytes:
    return b"".join([node.key for node in path])


def joined_slots(path: list[Node]) -> bytes:
    return b"".join([node.slots for node in path])


def ancestry(node: Node) -> Iterator[Node]:
    """`node` and all above it but the root, the deepest first."""
    while parent := node.parent:
        yield node
        node = parent


def path_to(node: Node) -> list[Node]:
    """The nodes from a child of the root down to `node`."""
    return list(ancestry(node))[::-1]


def descendants(root: Node, enters: Callable[[Node], object] | None = None) -> list[Node]:
    """All nodes below `root`, parents first. A node that fails `enters` is left out, with all below it."""
    nodes = list(filter(enters, root.children.values()))
    for node in nodes:
        nodes.extend(filter(enters, node.children.values()))
    return nodes


def scope_of(path: list[Node]) -> Scope:
    """The scope whose walk takes this path. If all of it is public, the tenant is the empty string."""
    last = path[-1]
    public_length = max((node.end for node in path if node.tenant is None), default=0)
    return Scope(last.tenant or "", last.namespace, public_length)
