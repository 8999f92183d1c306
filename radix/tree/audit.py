"""Checks every invariant of an `Index`. It visits all nodes and slots, so it is for tests and idle moments."""

from collections import Counter
from collections.abc import Iterable

from radix.invariants import require
from radix.tokens import WIDTH, IntArray
from radix.tree.checkpoints import ends_a_checkpoint, hook_of
from radix.tree.index import Index
from radix.tree.leased_copies import LeasedCopies
from radix.tree.nodes import Node, descendants, is_mergeable, is_vacant, joined_slots, path_to
from radix.tree.panes import Panes


def audit(index: Index, sequence_ends: list[Node], tails: list[bytes], windows: Iterable[IntArray] = ()) -> None:
    """The open sequences hold the nodes in `sequence_ends`, the slots in `tails` and the panes in `windows`."""
    nodes = [node for root in (index.root, *index.flushed_roots) for node in descendants(root)]
    holds = Counter(sequence_ends) + index.borrowed
    for node in nodes:
        _audit_shape(node)
        _audit_residence(node)
        _audit_keepers(node, holds[node])
    resident = [node for node in nodes if node.slots]
    owned = [node.slots for node in resident if not (index.panes and node.is_checkpoint)] + tails
    if index.panes:
        owned.append(_audit_panes(index, index.panes, resident, windows, b"".join(owned)))
    index.allocator.check(b"".join(owned))
    require(set(index.policy) == set(filter(index.is_evictable, resident)), "the policy has just the evictable leaves")
    _audit_counters(index, nodes, resident)


def _audit_shape(node: Node) -> None:
    parent = node.parent
    require(parent and parent.children.get(node.edge) is node, "a node is its parent's child")
    require(parent and parent.end == node.start and node.key, "a node has tokens, which follow its parent's")
    for child in node.children.values():
        leaves_the_public = node.boundary and child.namespace == node.namespace
        require(child.owner == node.owner or leaves_the_public, "the owner changes only at a public boundary")
    if node.is_checkpoint:
        require(parent and parent.owner == node.owner, "a checkpoint has the owner of the node that it hangs on")
        require(len(node.children) <= 1 - ends_a_checkpoint(node), "a checkpoint is a chain, with nothing below it")
        require(all(child.is_checkpoint for child in node.children.values()), "no KV hangs on a checkpoint")
    require(not is_mergeable(node), "a node differs from its only child")
    require(not is_vacant(node), "a node has slots, a copy, a lease or a child")


def _audit_residence(node: Node) -> None:
    children = node.children.values()
    require(len(node.slots) in (0, len(node.key)), "a node has a slot for every token, or for none")
    require(bool(node.slots) == bool(node.stamp), "just the resident nodes have a stamp")
    require(node.num_resident == sum(bool(child.slots) for child in children), "a node counts its resident children")
    require(node.slots or not node.num_resident, "the parent of a resident node is resident")
    require(all(child.stamp <= node.stamp for child in children), "a node was used no earlier than its children")
    for chunk in node.copies.values():
        require(chunk.live and chunk.start <= node.start < chunk.end, "a node's copies are live, and cover it")


def _audit_keepers(node: Node, num_holds: int) -> None:
    children = node.children.values()
    require(node.ref_count == num_holds + sum(child.ref_count for child in children), "a node counts its holders")
    leases: Counter[str | None] = Counter(tenant for tenant, _ in node.entries or ())
    for child in children:
        leases.update(child.pins)
    require(leases <= Counter(node.pins), "a leased path is pinned all the way up")
    require(not node.anchored or (node.pins and node.slots), "an anchored node is leased and resident")
    require(node.anchored or not any(child.anchored for child in children), "a path is anchored all the way up")


def _audit_panes(
    index: Index, panes: Panes, resident: list[Node], windows: Iterable[IntArray], token_slots: bytes
) -> bytes:
    """Returns the slots of all panes."""
    assert index.checkpoints
    parts = [node for node in resident if node.is_checkpoint]
    for node in parts:
        hook = hook_of(node)
        window = panes.of_tokens(joined_slots(path_to(hook))[-index.checkpoints.window * WIDTH :])
        expected = panes.slots(window).ravel()[node.start - hook.end : node.end - hook.end]
        require(node.slots == expected.tobytes(), "a checkpoint has the panes of the tokens before it")
        require(node.length % panes.size == 0, "a checkpoint is cut between panes")
    return panes.check(windows, [(node.slots, index.keepers_of(node)) for node in parts], token_slots)


def _audit_counters(index: Index, nodes: list[Node], resident: list[Node]) -> None:
    def tokens(nodes: list[Node]) -> int:
        return sum(node.length for node in nodes)

    held = [node for node in nodes if node.ref_count]
    kept = [node for node in resident if node.ref_count or node.pins]
    pinned = [node for node in nodes if node.pins]
    anchored = [node for node in pinned if node.anchored]
    anchored_idle = [node for node in anchored if not node.ref_count]
    pinned_by: Counter[str | None] = Counter()
    leased_copies = LeasedCopies()
    for node in pinned:
        leased_copies.count(node, 1)
        pinned_by.update(dict.fromkeys(node.pins or (), node.length))
    require(index.resident == tokens(resident), "the count of resident tokens is right")
    require(index.num_checkpoints == sum(map(ends_a_checkpoint, resident)), "the count of checkpoints is right")
    require(index.held == tokens(held), "the count of tokens in use is right")
    require(index.kept == tokens(kept), "the count of tokens in use or leased is right")
    require(index.pinned == tokens(pinned), "the count of leased tokens is right")
    require(index.pinned_by == pinned_by, "each tenant's count of leased tokens is right")
    require(index.anchored == tokens(anchored), "the count of anchored tokens is right")
    require(index.anchored_idle == tokens(anchored_idle), "the count of idle anchored tokens is right")
    require(index.leased_copies == leased_copies, "each tier's count of leased copies is right")
