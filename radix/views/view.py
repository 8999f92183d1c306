"""A picture of the tree, for people: flat, bounded, and made of plain values, so it can cross to another process."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from radix.tokens import DEFAULT_SCOPE
from radix.views import draw
from radix.views.draw import Row, State, printable
from radix.views.preview import as_ids, as_text

_LABEL_CELLS = 46
_OWNER_CELLS = 20


@dataclass(frozen=True, slots=True)
class CheckpointView:
    """The checkpoint at the end of a node. It is evicted, held and leased apart from the node's KV."""

    location: str  # these three are as for a node
    ref_count: int
    leased: bool


@dataclass(frozen=True, slots=True)
class NodeView:
    depth: int  # 0 for a child of the root
    start: int  # the position of its first token
    length: int
    tokens: tuple[int, ...]  # the first few, with `preview.IMAGE` for each position of an image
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
    checkpoint: CheckpointView | None = None


@dataclass(frozen=True, slots=True, repr=False)
class TreeView:
    """Draws itself: as text in a terminal, and as a picture in Jupyter."""

    nodes: tuple[NodeView, ...]  # depth first, the heaviest sibling first
    capacity: int
    tenant: str | None  # whose view this is; None for the whole tree
    num_nodes: int
    num_tokens: int
    evictable_tokens: int  # these three are on the device, as in `CacheStats`, and so include checkpoints
    leased_tokens: int
    in_use_tokens: int
    folded_nodes: int  # in the subtrees of the root's children that are not shown
    folded_tokens: int
    complete: bool  # if not, the tree was too large to count, and sums are lower bounds
    num_checkpoints: int = 0  # on the device
    num_checkpoint_slots: int = 0  # what checkpoints take of the device, parts of them included
    num_window_slots: int = 0  # those in no checkpoint: open sequences' and spare ones. A tenant's view has none

    def with_text(self, decode: Callable[[list[int]], str]) -> Self:
        """The same view, showing text in place of token ids."""
        nodes = tuple(replace(node, text=as_text(node.tokens, decode)) for node in self.nodes)
        return replace(self, nodes=nodes)

    def svg(self) -> str:
        return draw.svg(_title(self), _rows(self))

    def __repr__(self) -> str:
        return draw.text(_title(self), _rows(self))

    def _repr_svg_(self) -> str:
        return self.svg()


def _title(view: TreeView) -> str:
    title = "Radix tree"
    if view.tenant is not None:
        title += f" as {printable(view.tenant, _OWNER_CELLS)} sees it"
    nodes = _count(view.num_nodes, "node")
    if not view.complete:
        nodes = f"over {nodes}"
    resident = view.evictable_tokens + view.leased_tokens + view.in_use_tokens
    title += f": {nodes}, {resident:,} of {_count(view.capacity, 'slot')}"
    parts = []
    if view.num_checkpoints:
        parts.append(f"{view.num_checkpoint_slots:,} in {_count(view.num_checkpoints, 'checkpoint')}")
    if view.num_window_slots:
        parts.append(
            f"{view.num_window_slots:,} in other windows" if parts else f"{view.num_window_slots:,} in windows"
        )
    if parts:
        title += f" ({', '.join(parts)})"
    off_device = view.num_tokens - (resident - view.num_checkpoint_slots - view.num_window_slots)
    if off_device > 0:
        title += f", and {_count(off_device, 'token')} off the device"
    return title


def _rows(view: TreeView) -> list[Row]:
    """One row for each node, and after a node's last shown child, one for all its other children."""
    show_owners = view.tenant is not None or any(node.owner != DEFAULT_SCOPE.tenant for node in view.nodes)
    show_namespaces = any(node.namespace for node in view.nodes)
    rows: list[Row] = []
    ancestors: list[TreeView | NodeView] = [view]

    def close_subtrees(depth: int) -> None:
        while len(ancestors) > depth:
            parent = ancestors.pop()
            if parent.folded_nodes:
                rows.append(_fold(parent, len(ancestors), view.complete))

    for node in view.nodes:
        close_subtrees(node.depth + 1)
        notes = _notes(node, show_owners, show_namespaces)
        size = f"{node.length:,}"
        mark = _state(node.checkpoint) if node.checkpoint else None
        rows.append(Row(node.depth, _label(node), size, notes, _state(node), node.start, node.length, mark))
        ancestors.append(node)
    close_subtrees(0)
    return rows


def _fold(parent: TreeView | NodeView, depth: int, complete: bool) -> Row:
    or_more = "" if complete else "+"
    noun = "node" if parent.folded_nodes == 1 else "nodes"
    return Row(depth, f"… {parent.folded_nodes:,}{or_more} more {noun}", f"{parent.folded_tokens:,}{or_more}")


def _label(node: NodeView) -> str:
    content = as_text(node.tokens, as_ids) if node.text is None else node.text
    if node.length > len(node.tokens):
        content += "…"
    return printable(content, _LABEL_CELLS)


def _notes(node: NodeView, show_owner: bool, show_namespace: bool) -> str:
    notes = []
    is_top = node.depth == 0
    if node.replica is not None and is_top:
        notes.append(f"replica {node.replica}")
    if show_owner:
        notes.append("(public)" if node.owner is None else printable(node.owner, _OWNER_CELLS))
    if node.location != "device":
        notes.append(f"on {node.location}" if node.location else "no KV")
    if node.ref_count:
        notes.append(f"ref {node.ref_count}")
    for ttl, count in ("1h", node.leases_1h), ("5m", node.leases_5m):
        if count:
            notes.append(f"{ttl} lease" if count == 1 else f"{count:,} leases of {ttl}")
    if node.leased and not (node.leases_1h or node.leases_5m):
        notes.append("leased")
    if node.checkpoint:
        notes.append(_checkpoint_note(node.checkpoint))
    if show_namespace and is_top:
        notes.append(f"namespace {node.namespace + 1}")
    return ", ".join(notes)


def _checkpoint_note(checkpoint: CheckpointView) -> str:
    if checkpoint.location != "device":
        return f"checkpoint on {checkpoint.location}" if checkpoint.location else "checkpoint lost"
    state = _state(checkpoint)
    return "checkpoint" if state == "evictable" else f"checkpoint {state}"


def _state(node: NodeView | CheckpointView) -> State:
    if node.location != "device":
        return "off the device"
    if node.ref_count:
        return "in use"
    return "leased" if node.leased else "evictable"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
