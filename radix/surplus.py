"""Frees slots for KV that nobody has asked for yet, and that may never be used.

Such KV may replace only what is worth less. Nothing here touches a lease, not even one that a tier keeps too.
"""

from radix.cache import RadixCache
from radix.tokens import Scope
from radix.tree.nodes import Node, find_hit, walk


def resident_length(cache: RadixCache, key: bytes, scope: Scope) -> int:
    """How many leading tokens have KV on the device, whether or not a sequence could resume from there."""
    return find_hit(cache.index.root, key, scope)[1]


def evict_branch(cache: RadixCache, key: bytes, scope: Scope, start: int, count: int) -> bool:
    """Evict one checkpoint, or up to `count` tokens, from the end of a path that will not be asked for again.

    Its first `start` tokens stay, and so does all that another path needs. Returns whether anything went.
    """
    path, length = walk(cache.index.root, key, scope)
    resident = [node for node in path if node.slots]
    if not resident or not start < resident[-1].end <= length:
        return False
    leaf = _last_checkpoint_node(resident[-1])
    if leaf.pins or not cache.index.is_evictable(leaf):
        return False
    cache.index.evict_end(leaf, leaf.length if leaf.is_checkpoint else min(count, leaf.end - start))
    return True


def evict_stale(cache: RadixCache, count: int) -> bool:
    """Evict from the policy's next victim, if requests have just evicted its like. Returns whether anything went."""
    index = cache.index
    if next(iter(index.policy), None) is None:
        return False
    leaf = index.policy.victim()
    if leaf.pins or not index.is_stale(leaf):
        return False
    index.evict_end(leaf, leaf.length if leaf.is_checkpoint or leaf.boundary else count)
    return True


def _last_checkpoint_node(node: Node) -> Node:
    """The resident end of the checkpoint that hangs on a node. If there is none, the node itself."""
    while parts := [child for child in node.children.values() if child.is_checkpoint and child.slots]:
        (node,) = parts
    return node
