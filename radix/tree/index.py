"""The tree together with its slots, its counters and its order of eviction.

Every change to a node is made here, or in `radix.tree.shape`.

- The nodes that have slots are *resident*, and the parent of a resident node is resident.
- A sequence or a copy in flight *holds* its path, and a lease *pins* it. Either keeps it from eviction.
- Where a tier keeps the leases, a pin does not keep its path on the device, unless that is also *anchored*.
- The policy has exactly the resident leaves that may be evicted.
- A node that is not resident stays only while it has a copy in a tier, a lease or a child.
- A split or a merge keeps the identity of the *deeper* node, so a reference to a node always means the same prefix.
- In a window model the nodes of checkpoints share slots, which `panes` owns. It is told how firmly each node is held.
"""

from collections import Counter
from typing import Protocol

from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import Checkpoints, ends_a_checkpoint, hook_of
from radix.tree.eviction.policy import LRU, Learner
from radix.tree.eviction.weighted import CheckpointEviction
from radix.tree.leased_copies import LeasedCopies
from radix.tree.nodes import (
    EVERYBODY,
    CheckpointNode,
    Hold,
    Keepers,
    Node,
    ancestry,
    descendants,
    is_vacant,
    joined_slots,
    path_to,
    walk,
)
from radix.tree.panes import Panes
from radix.tree.shape import detach, graft_with_checkpoint, mark_boundary, merge, merge_path, prune, split
from radix.tree.slots import SlotAllocator
from radix.ttl import TTL


class Listener(Protocol):
    """Is told which prefixes are on the device."""

    def changed(self, node: Node, start: int, stored: bool) -> None:
        """The tokens of `node` from position `start` on have entered the device, or are about to leave it."""

    def cleared(self) -> None:
        """The cache was flushed."""


class Index:
    def __init__(self, capacity: int, learner: Learner | None = None, checkpoints: Checkpoints | None = None) -> None:
        self.capacity = capacity
        self.root = Node()
        self.flushed_roots: list[Node] = []  # trees that a flush could not free yet; no walk reaches them
        self.allocator = SlotAllocator(capacity)
        self.learner = learner
        self.checkpoints = checkpoints
        pane_size = checkpoints.pane_size if checkpoints else 0
        self.panes = Panes(self.allocator, capacity, pane_size) if pane_size else None
        self.policy = CheckpointEviction(checkpoints, learner) if checkpoints else learner or LRU()
        self.listener: Listener | None = None
        self.leases_spill = False  # a larger tier keeps the leases, so they need not stay on the device
        self.leases_in_tier = False  # some tier keeps the leases, instead of the device or for the next run
        self.borrowed: Counter[Node] = Counter()  # where the paths end that copies hold
        self._clock = 0

        # Counts of tokens, kept current so that nothing has to walk the tree. A checkpoint counts as all its slots.
        self.resident = 0
        self.held = 0  # resident and in use
        self.kept = 0  # resident, and in use or leased
        self.pinned = 0  # leased, whether resident or not
        self.pinned_by: Counter[str | None] = Counter()  # the same, by the tenant that pays
        self.anchored = 0
        self.anchored_idle = 0  # anchored, and not in use
        self.leased_copies = LeasedCopies()
        self.evicted = 0  # since the start
        self.evicted_useful = 0  # the lengths of what `evict` took that somebody might still have hit
        self.num_checkpoints = 0  # whole, and resident

    @property
    def available(self) -> int:
        return self.allocator.num_free + self.reclaimable

    @property
    def reclaimable(self) -> int:
        """How many slots eviction could free."""
        must_stay = self.held + self.anchored_idle if self.leases_spill else self.kept
        unkept = self.resident - must_stay
        if not self.panes:
            return unkept
        return unkept + self.panes.correction(Hold.EVICTABLE) - self.panes.correction(Hold.LEASED)

    def is_evictable(self, node: Node) -> bool:
        """Is this a resident leaf that nothing keeps on the device?"""
        if not node.slots or node.num_resident or node.ref_count:
            return False
        return not self.is_kept_by_lease(node)

    def is_abandoned(self, leaf: Node) -> bool:
        """Nobody can resume from this leaf, or it is a checkpoint that its conversation has moved on from."""
        if isinstance(leaf, CheckpointNode):
            return leaf.is_left_behind or not ends_a_checkpoint(leaf)
        return self.checkpoints is not None

    def is_kept_by_lease(self, node: Node) -> bool:
        return bool(node.pins) and (node.anchored or not self.leases_spill)

    def keepers_of(self, node: Node) -> Keepers:
        if not node.slots:
            return Keepers()
        payers = frozenset([EVERYBODY, *node.pins] if node.pins and not self.leases_in_tier else [])
        if node.ref_count:
            return Keepers(Hold.IN_USE, payers)
        if node.pins:
            return Keepers(Hold.LEASED if self.is_kept_by_lease(node) else Hold.LEASED_IN_A_TIER, payers)
        return Keepers(Hold.EVICTABLE)

    def free(self, slots: bytes) -> None:
        """Free slots that have no other owner."""
        if self.panes:
            self.panes.detach(slots)
        self.allocator.free(slots)

    # Using and holding

    def touch(self, path: list[Node], length: int) -> Node:
        """Stamp a resident path as used up to `length`, and return the node that ends there."""
        if not path:
            return self.root
        last = path[-1] = split(path[-1], length)
        evictable = self.is_evictable(last)
        if evictable:
            self.policy.remove(last)
        stamp = self._clock = self._clock + 1
        for node in path:
            node.stamp = stamp
        if evictable:
            self.policy.add(last)
        return last

    def publish(self, key: bytes, slots: bytes, scope: Scope) -> tuple[Node, bytes]:
        """Make a prefix resident, and hold it. Returns its node, and the slots that the tree had for it already."""
        path = graft_with_checkpoint(self.root, key, scope, self.checkpoints)
        known_slots = joined_slots(path)
        mark_boundary(path, scope.public_length)
        for node in path:
            if not node.slots:
                self._place(node, slots[node.start * WIDTH : node.end * WIDTH])
        last = self.touch(path, path[-1].end)
        self.hold(last)
        return last, known_slots

    def hold(self, last: Node) -> None:
        """Keep the resident path to `last` on the device, until `unhold`."""
        self._unlist(last)
        for node in ancestry(last):
            if not node.ref_count:
                length = node.length
                self.held += length
                if not node.pins:
                    self.kept += length
                elif node.anchored:
                    self.anchored_idle -= length
            node.ref_count += 1
        if self.panes:
            self._tell_panes(last)

    def unhold(self, last: Node) -> None:
        for node in ancestry(last):
            node.ref_count -= 1
            if not node.ref_count:
                length = node.length
                self.held -= length
                if not node.pins:
                    self.kept -= length
                elif node.anchored:
                    self.anchored_idle += length
        if self.panes:
            self._tell_panes(last)
        self._list(last)
        self.tidy(last)

    def borrow(self, last: Node) -> None:
        """Hold a path for a copy to a tier, which has no sequence to hold it."""
        self.borrowed[last] += 1
        self.hold(last)

    def give_back(self, last: Node) -> None:
        self.borrowed[last] -= 1
        if not self.borrowed[last]:
            del self.borrowed[last]
        self.unhold(last)

    # Leases

    def pin(self, key: bytes, scope: Scope, position: int, payer: str | None) -> Node:
        """Put a prefix of the tree under lease, without counting that as a use. Returns the node to unpin."""
        path, length = walk(self.root, key[: position * WIDTH], scope)
        assert length == position > 0
        last = split(path[-1], position)
        if not self.leases_spill:
            self._unlist(_last_resident(last))
        for node in ancestry(last):
            if node.pins is None:
                node.pins = {}
                self.pinned += node.length
                self.leased_copies.count(node, 1)
                if node.slots and not node.ref_count:
                    self.kept += node.length
            if payer not in node.pins:
                self.pinned_by[payer] += node.length
            node.pins[payer] = node.pins.get(payer, 0) + 1
        self._tell_panes(last)
        return last

    def unpin(self, last: Node, payer: str | None) -> None:
        for node in ancestry(last):
            assert node.pins
            node.pins[payer] -= 1
            if not node.pins[payer]:
                del node.pins[payer]
                self.pinned_by[payer] -= node.length
            if not node.pins:
                node.pins = None
                self.pinned -= node.length
                self.leased_copies.count(node, -1)
                if node.anchored:
                    self._drop_anchor(node)
                if node.slots and not node.ref_count:
                    self.kept -= node.length
        self._tell_panes(last)
        if not self.leases_spill:
            self._list(_last_resident(last))
        self.tidy(last)

    def anchor(self, last: Node) -> None:
        """Keep a resident, pinned path on the device, until its leases end or `drop_anchors`."""
        assert self.leases_spill and last.slots and last.pins
        self.hold(last)
        for node in ancestry(last):
            if not node.anchored:
                node.anchored = True
                self.anchored += node.length
        self.unhold(last)

    def drop_anchors(self) -> None:
        for node in descendants(self.root, lambda node: node.anchored)[::-1]:
            self._drop_anchor(node)
            self._tell_panes(node)
            merge(node)

    def graft_path(self, key: bytes, scope: Scope) -> None:
        """Make the nodes for a lease from an earlier run, whose KV may be lost. It must be pinned next."""
        path = graft_with_checkpoint(self.root, key, scope, self.checkpoints)
        mark_boundary(path, scope.public_length)

    def add_entry(self, key: bytes, scope: Scope, position: int, ttl: TTL) -> Node:
        """Pin a prefix for the tenant's lease, unless that lease is there already. Returns the node that lists it."""
        node = self.pin(key, scope, position, scope.tenant)
        entry = scope.tenant, ttl
        if node.entries is None:
            node.entries = set()
        if entry in node.entries:
            self.unpin(node, scope.tenant)
        node.entries.add(entry)
        node.boundary = position <= scope.public_length
        return node

    def remove_entry(self, node: Node, tenant: str, ttl: TTL) -> None:
        assert node.entries
        node.entries.remove((tenant, ttl))
        if not node.entries:
            node.entries = None
        self.unpin(node, tenant)

    # What the eviction policy is told

    def observe(self, last: Node, key: bytes, scope: Scope, since: int) -> None:
        """Tell the learner of a sequence that used this held path, and give the nodes the forecasts that it makes."""
        assert self.learner
        remaining = list(ancestry(last))  # the shallowest is last
        for end, forecast in self.learner.observe(key, scope, since):
            while remaining and remaining[-1].end <= end:
                remaining.pop().forecast = forecast
            if remaining and remaining[-1].start < end:
                split(remaining[-1], end).forecast = forecast
        self._forecast_checkpoints(last)

    def use_checkpoint(self, checkpoint: Node) -> None:
        """Stamp a resident checkpoint, and the path to it, as used."""
        merge_path(self.touch(path_to(checkpoint), checkpoint.end))

    def note_resumes(self, checkpoint: Node, *, is_left_behind: bool, count: int) -> None:
        """Tell the policy more of a checkpoint. One that several sequences went on from is never left behind."""
        assert isinstance(checkpoint, CheckpointNode)
        self._unlist(checkpoint)
        checkpoint.num_resumes += count
        checkpoint.is_left_behind = is_left_behind and checkpoint.num_resumes < 2
        self._list(checkpoint)

    def note_prompt_end(self, checkpoint: Node) -> None:
        assert isinstance(checkpoint, CheckpointNode)
        checkpoint.ends_a_prompt = checkpoint.tenant is not None  # many conversations go on from a public one

    def pass_on_forecast(self, last: Node) -> None:
        """Give the new end of a held path the forecast of the node that it hangs on, without telling the learner."""
        for node in path_to(last):
            if node.parent and not node.forecast:
                node.forecast = node.parent.forecast
        self._forecast_checkpoints(last)

    def _forecast_checkpoints(self, last: Node) -> None:
        for _, checkpoint in self.checkpoints.above(last) if self.checkpoints else ():
            if not checkpoint.is_left_behind:
                self._unlist(checkpoint)
                checkpoint.forecast = hook_of(checkpoint).forecast
                self._list(checkpoint)

    # Evicting

    def evict(self, count: int) -> int:
        """Free `count` slots, or as many as can be. Returns how many: more, if a leaf had to go whole."""
        freed = 0
        while freed < count and self.reclaimable:
            if self.panes and self.panes.spare_slots:
                freed += self.panes.evict_spare(count - freed)
                continue
            leaf = self.policy.victim()
            # A leaf cannot be shortened if something refers to its end.
            must_go_whole = leaf.boundary or leaf.children or leaf.copies or leaf.pins or leaf.is_checkpoint
            length = leaf.length
            if not self.is_abandoned(leaf):
                self.evicted_useful += length if must_go_whole else min(length, count - freed)
            if length > count - freed and not must_go_whole:
                self._trim(leaf, count - freed)
                freed = count
            else:
                self._evict_whole(leaf)
                if not (self.panes and leaf.is_checkpoint):  # a window's panes only become spare, and go next
                    freed += length
        self.evicted += freed
        return freed

    def evict_end(self, leaf: Node, count: int) -> None:
        """Evict the last `count` tokens of an evictable leaf, out of turn."""
        free_before = self.allocator.num_free
        if count < leaf.length:
            split(leaf, leaf.end - count)
        self._evict_whole(leaf)
        self.evicted += self.allocator.num_free - free_before

    def flush(self) -> None:
        """Start again from an empty root. What is in use stays under the old root, until its last holder lets go."""
        for node in reversed(descendants(self.root)):
            if self.is_evictable(node):
                self._displace(node)
            if is_vacant(node):
                detach(node)
            else:
                merge(node)
        self.flushed_roots = [root for root in (*self.flushed_roots, self.root) if root.children]
        self.root = Node()
        if self.listener:
            self.listener.cleared()

    def tidy(self, node: Node) -> None:
        """After a path has lost a hold, a lease or a copy: drop what has no reason to stay, and merge."""
        if self._is_flushed(node):
            for flushed in ancestry(node):
                if self.is_evictable(flushed):
                    self._displace(flushed)
            node = prune(node)
            self.flushed_roots = [root for root in self.flushed_roots if root.children]
        merge_path(prune(node))

    # Steps that those share

    def _is_flushed(self, node: Node) -> bool:
        if not self.flushed_roots or not node.parent:
            return False
        return path_to(node)[0].parent is not self.root

    def _list(self, node: Node) -> None:
        """Call this after a change that may have made a node evictable."""
        if self.is_evictable(node):
            self.policy.add(node)

    def _unlist(self, node: Node) -> None:
        """Call this before a change that makes a node no longer evictable."""
        if self.is_evictable(node):
            self.policy.remove(node)

    def _tell_panes(self, node: Node | None) -> None:
        """Call this after a change to how a path is held, and before any merge."""
        while self.panes and isinstance(node, CheckpointNode):
            keepers = self.keepers_of(node)
            if keepers != node.told:
                self.panes.change_node(node.slots, node.told, keepers)
                node.told = keepers
            node = node.parent

    def _drop_anchor(self, node: Node) -> None:
        node.anchored = False
        self.anchored -= node.length
        if not node.ref_count:
            self.anchored_idle -= node.length
        self._list(node)

    def _place(self, node: Node, slots: bytes) -> None:
        """Make a node resident."""
        assert node.parent
        self._unlist(node.parent)
        node.parent.num_resident += 1
        node.slots = slots
        node.foreign = node.parent.foreign
        self._clock += 1
        node.stamp = self._clock
        self.resident += node.length
        if node.is_checkpoint:
            self.num_checkpoints += ends_a_checkpoint(node)
            self._tell_panes(node)
        if node.pins:
            self.kept += node.length
        self._list(node)
        if self.listener:
            self._announce(node, node.start, stored=True)

    def _displace(self, leaf: Node) -> None:
        """Free the slots of an evictable leaf. The node stays in the tree."""
        assert leaf.parent
        self.policy.remove(leaf)
        if self.listener:
            self._announce(leaf, leaf.start, stored=False)
        if self.panes and isinstance(leaf, CheckpointNode):
            self.panes.change_node(leaf.slots, leaf.told, Keepers())
            leaf.told = Keepers()
        else:
            self.free(leaf.slots)
        leaf.slots = b""
        leaf.stamp = 0
        self.resident -= leaf.length
        if leaf.is_checkpoint:
            self.num_checkpoints -= ends_a_checkpoint(leaf)
        if leaf.pins:
            self.kept -= leaf.length
        leaf.parent.num_resident -= 1
        self._list(leaf.parent)

    def _evict_whole(self, leaf: Node) -> None:
        self._displace(leaf)
        survivor = prune(leaf)
        above = survivor.parent
        merge(survivor)
        if above and not survivor.slots:
            merge(above)

    def _trim(self, leaf: Node, count: int) -> None:
        """Evict the last `count` tokens of a leaf."""
        if self.listener:
            self._announce(leaf, leaf.end - count, stored=False)
        cut = len(leaf.key) - count * WIDTH
        self.free(leaf.slots[cut:])
        leaf.key = leaf.key[:cut]
        leaf.slots = leaf.slots[:cut]
        leaf.end -= count
        self.resident -= count

    def _announce(self, node: Node, start: int, *, stored: bool) -> None:
        """Tell the listener of real tokens, unless they are in a flushed tree, which it has forgotten already."""
        if self.listener and not node.is_checkpoint and not self._is_flushed(node):
            self.listener.changed(node, start, stored)


def _last_resident(node: Node) -> Node:
    while not node.slots and node.parent:
        node = node.parent
    return node
