"""Frees slots for a prewarm: KV that nobody has asked for yet, and that may never be used.

Such KV may replace only what is worth less. Nothing here touches a lease, not even one that a tier keeps too.
"""

from radix.cache import RadixCache
from radix.tokens import Scope
from radix.tree.nodes import Node, find_hit, walk

STALE_SHARE = 1 / 8  # of the pool


class PrewarmEviction:
    """What is *stale* is next in the order of eviction, while others are evicting: it would soon go anyway.

    So each slot that others evict allows one more here, and at most `STALE_SHARE` of the pool can be saved up.
    """

    def __init__(self, cache: RadixCache) -> None:
        self._index = cache.index
        self._allowance = 0
        self._evicted_so_far = self._index.evicted_useful  # the allowance has taken account of these

    def evict_branch(self, key: bytes, scope: Scope, start: int, count: int) -> bool:
        """Evict one checkpoint, or up to `count` tokens, from the end of a path that will not be asked for again.

        Its first `start` tokens stay, and so does all that another path needs. Returns whether anything went.
        """
        path, length = walk(self._index.root, key, scope)
        resident = [node for node in path if node.slots]
        if not resident or not start < resident[-1].end <= length:
            return False
        leaf = _last_checkpoint_node(resident[-1])
        if leaf.pins or not self._index.is_evictable(leaf):
            return False
        self._index.evict_end(leaf, leaf.length if leaf.is_checkpoint else min(count, leaf.end - start))
        return True

    def evict_stale(self, count: int) -> bool:
        """Evict one checkpoint, or up to `count` tokens, of the policy's next victim. Returns whether anything went."""
        if next(iter(self._index.policy), None) is None:
            return False
        leaf = self._index.policy.victim()
        if leaf.pins:
            return False
        must_go_whole = leaf.is_checkpoint or leaf.boundary
        length = leaf.length if must_go_whole else min(count, leaf.length)
        if not self._index.is_abandoned(leaf):
            self._count_others()
            if self._allowance < (length if must_go_whole else 1):
                return False
            length = min(length, self._allowance)
            self._allowance -= length
        self._index.evict_end(leaf, length)
        return True

    def reset(self) -> None:
        """Call this after a flush. Nothing is stale until the pool is full again."""
        self._allowance = 0
        self._evicted_so_far = self._index.evicted_useful

    def _count_others(self) -> None:
        earned = self._index.evicted_useful - self._evicted_so_far
        self._evicted_so_far += earned
        self._allowance = min(self._allowance + earned, int(self._index.capacity * STALE_SHARE))


def resident_length(cache: RadixCache, key: bytes, scope: Scope) -> int:
    """How many leading tokens have KV on the device, whether or not a sequence could resume from there."""
    return find_hit(cache.index.root, key, scope)[1]


def _last_checkpoint_node(node: Node) -> Node:
    """The resident end of the checkpoint that hangs on a node. If there is none, the node itself."""
    while parts := [child for child in node.children.values() if child.is_checkpoint and child.slots]:
        (node,) = parts
    return node
