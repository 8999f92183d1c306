"""Lists what a cache has, for a router that has not seen the requests that put it there."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from radix.contract.prompt_cache import PromptCache
from radix.tokens import Scope
from radix.tree.checkpoints import ends_a_checkpoint, hook_of
from radix.tree.nodes import Node, descendants, joined_keys, path_to, scope_of
from radix.ttl import TTL


class KeptPrefix(NamedTuple):
    """A prefix that is in the tree, on the device or not."""

    key: bytes
    scope: Scope
    is_leaf: bool  # no longer prefix in the tree starts with it
    leases: list[tuple[str, TTL, float]]  # the tenant, TTL and deadline of each that ends here
    checkpoints: list[int]  # the positions of those on its path


def kept_prefixes(contract: PromptCache) -> Iterator[KeptPrefix]:
    """Every prefix that a request can resume from, and that is a leaf or has a lease. This visits every node."""
    index = contract.cache.index
    nodes = descendants(index.root)
    ends = [node for node in nodes if not node.children]
    if index.checkpoints:
        ends = list(filter(ends_a_checkpoint, ends))
    has_end_beyond = _strict_ancestors(map(hook_of, ends))
    for node in ends if index.checkpoints else nodes:
        last = hook_of(node)
        if node.entries or last not in has_end_beyond:
            path = path_to(last)
            leases = [(tenant, ttl, contract.leases.deadline(node, tenant, ttl)) for tenant, ttl in node.entries or ()]
            positions = [position for position, _ in index.checkpoints.above(last)] if index.checkpoints else []
            yield KeptPrefix(joined_keys(path), scope_of(path), last not in has_end_beyond, leases, positions)


def _strict_ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node.parent and node.parent not in found:
            node = node.parent
            found.add(node)
    return found
