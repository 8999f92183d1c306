"""The tree together with its slots, its counters and its order of eviction. Every change to a node is made here.

- The nodes that have slots are *resident*, and the parent of a resident node is resident.
- The policy holds exactly the resident leaves that may be evicted.
- A node that is not resident stays only while it has a copy in a tier, a lease or a child.
"""

from collections import Counter
from typing import Protocol

from radix.tokens import WIDTH, Scope
from radix.tree.eviction import LRU, Learner
from radix.tree.nodes import Node, ancestry, audit, descendants, graft, joined_slots, merge, merge_path, split, walk
from radix.tree.slots import SlotAllocator


class Listener(Protocol):
    def changed(self, root: Node, node: Node, start: int, stored: bool) -> None:
        """The tokens of `node` from `start` on have entered the device, or are about to leave it."""

    def cleared(self) -> None: ...


class Index:
    def __init__(self, capacity: int, learner: Learner | None = None) -> None:
        self.root = Node()
        self.allocator = SlotAllocator(capacity)
        self.leases_spill = False  # a larger tier keeps the leases, so they need not stay on the device
        self.resident = 0  # tokens
        self.held = 0  # of the resident tokens, those in use
        self.kept = 0  # those in use or leased
        self.pinned = 0  # leased tokens, resident or not
        self.pinned_by: Counter[str | None] = Counter()
        self.evicted = 0
        self.listener: Listener | None = None
        self.learner = learner
        self._policy = learner or LRU()
        self._clock = 0
        self._borrowed: Counter[Node] = Counter()
        self._flushed_roots: list[Node] = []  # what a flush could not free yet; no walk reaches it

    @property
    def reclaimable(self) -> int:
        return self.resident - (self.held if self.leases_spill else self.kept)

    def touch(self, path: list[Node], length: int) -> Node:
        """Stamp a resident path as used up to `length`, and return the node that ends there."""
        if not path:
            return self.root
        last = path[-1] = split(path[-1], length)
        listed = self._is_listed(last)
        if listed:
            self._policy.remove(last)
        stamp = self._clock = self._clock + 1
        for node in path:
            node.stamp = stamp
        if listed:
            self._policy.add(last)
        return last

    def observe(self, last: Node, key: bytes, scope: Scope, since: int) -> None:
        """Tell the policy of a sequence that used this held path, and give the nodes their forecasts."""
        assert self.learner
        path = list(ancestry(last))
        for end, forecast in self.learner.observe(key, scope, since):
            while path and path[-1].end <= end:
                path.pop().forecast = forecast
            if path and path[-1].start < end:
                split(path[-1], end).forecast = forecast

    def publish(self, key: bytes, slots: bytes, scope: Scope) -> tuple[Node, bytes]:
        """Make a prefix resident, and hold it. Returns its node, and the slots that it had already."""
        path, _ = graft(self.root, key, scope)
        known = joined_slots(path)
        for node in path:
            node.boundary |= node.end == scope.public_length
            if not node.slots:
                self._place(node, slots[node.start * WIDTH : node.end * WIDTH])
        self.hold(last := self.touch(path, path[-1].end))
        return last, known

    def hold(self, last: Node) -> None:
        self._unlist(last)
        for node in ancestry(last):
            if not node.ref_count:
                self.held += node.length
                self.kept += 0 if node.pins else node.length
            node.ref_count += 1

    def unhold(self, last: Node) -> None:
        for node in ancestry(last):
            node.ref_count -= 1
            if not node.ref_count:
                self.held -= node.length
                self.kept -= 0 if node.pins else node.length
        self._list(last)
        self.tidy(last)

    def borrow(self, last: Node) -> None:
        """Hold a path for a copy, where there is no sequence to hold it."""
        self._borrowed[last] += 1
        self.hold(last)

    def give_back(self, last: Node) -> None:
        self._borrowed[last] -= 1
        if not self._borrowed[last]:
            del self._borrowed[last]
        self.unhold(last)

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
                self.kept += node.length if node.slots and not node.ref_count else 0
            if payer not in node.pins:
                self.pinned_by[payer] += node.length
            node.pins[payer] = node.pins.get(payer, 0) + 1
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
                self.kept -= node.length if node.slots and not node.ref_count else 0
        if not self.leases_spill:
            self._list(_last_resident(last))
        self.tidy(last)

    def evict(self, count: int) -> int:
        freed = 0
        while freed < count and self.reclaimable:
            leaf = self._policy.victim()
            divisible = not (leaf.boundary or leaf.children or leaf.copies or leaf.pins)
            if divisible and leaf.length > count - freed:
                self._trim(leaf, count - freed)
                freed = count
            else:
                freed += leaf.length
                self._displace(leaf)
                survivor = _prune(leaf)
                above = survivor.parent
                merge(survivor)
                if above and not survivor.slots:
                    merge(above)
        self.evicted += freed
        return freed

    def flush(self) -> None:
        for node in reversed(descendants(self.root)):
            if self._is_listed(node):
                self._displace(node)
            if _is_vacant(node):
                _detach(node)
            else:
                merge(node)
        self._flushed_roots = [root for root in (*self._flushed_roots, self.root) if root.children]
        self.root = Node()
        if self.listener:
            self.listener.cleared()

    def tidy(self, node: Node) -> None:
        """After a path has lost a hold, a lease or a copy: drop what has no reason to stay, and merge."""
        if self._flushed_roots and node.parent and list(ancestry(node))[-1].parent is not self.root:
            for flushed in ancestry(node):
                if self._is_listed(flushed):
                    self._displace(flushed)
            node = _prune(node)
            self._flushed_roots = [root for root in self._flushed_roots if root.children]
        merge_path(_prune(node))

    def check(self, held: list[Node], tails: list[bytes]) -> None:
        """Assert the invariants, given where the open sequences end and the slots of their tails."""
        nodes = audit([self.root, *self._flushed_roots], [*held, *self._borrowed.elements()])
        resident = [node for node in nodes if node.slots]
        self.allocator.check(b"".join([node.slots for node in resident] + tails))
        assert set(self._policy) == set(filter(self._is_listed, resident))
        assert not any(map(_is_vacant, nodes))
        assert self.resident == sum(node.length for node in resident)
        assert self.held == sum(node.length for node in nodes if node.ref_count)
        assert self.kept == sum(node.length for node in resident if node.ref_count or node.pins)
        assert self.pinned == sum(node.length for node in nodes if node.pins)
        pinned_by: Counter[str | None] = Counter()
        for node in nodes:
            pinned_by.update(dict.fromkeys(node.pins or (), node.length))
        assert self.pinned_by == pinned_by

    def _is_listed(self, node: Node) -> bool:
        return bool(node.slots) and not (node.num_resident or node.ref_count or (node.pins and not self.leases_spill))

    def _list(self, node: Node) -> None:
        if self._is_listed(node):
            self._policy.add(node)

    def _unlist(self, node: Node) -> None:
        if self._is_listed(node):
            self._policy.remove(node)

    def _place(self, node: Node, slots: bytes) -> None:
        assert node.parent
        self._unlist(node.parent)
        node.parent.num_resident += 1
        node.slots = slots
        node.stamp = self._clock = self._clock + 1
        self.resident += node.length
        self.kept += node.length if node.pins else 0
        self._list(node)
        if self.listener:
            self.listener.changed(self.root, node, node.start, True)

    def _displace(self, leaf: Node) -> None:
        assert leaf.parent
        self._policy.remove(leaf)
        if self.listener:
            self.listener.changed(self.root, leaf, leaf.start, False)
        self.allocator.free(leaf.slots)
        leaf.slots, leaf.stamp = b"", 0
        self.resident -= leaf.length
        self.kept -= leaf.length if leaf.pins else 0
        leaf.parent.num_resident -= 1
        self._list(leaf.parent)

    def _trim(self, leaf: Node, count: int) -> None:
        if self.listener:
            self.listener.changed(self.root, leaf, leaf.end - count, False)
        cut = -count * WIDTH
        self.allocator.free(leaf.slots[cut:])
        leaf.key, leaf.slots = leaf.key[:cut], leaf.slots[:cut]
        leaf.end -= count
        self.resident -= count


def _last_resident(node: Node) -> Node:
    while not node.slots and node.parent:
        node = node.parent
    return node


def _is_vacant(node: Node) -> bool:
    return not (node.slots or node.children or node.copies or node.pins or node.parent is None)


def _detach(node: Node) -> Node:
    assert node.parent
    del node.parent.children[node.edge]
    return node.parent


def _prune(node: Node) -> Node:
    """Remove vacant nodes from here up, and return the first that stays."""
    while _is_vacant(node):
        node = _detach(node)
    return node
