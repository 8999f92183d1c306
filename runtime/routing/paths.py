"""How the router names prefixes, since it keeps no tokens.

A *name* is a chained hash of a prefix, its owners and its namespace, so the router shares just what a tree would.
A prompt is named at the end of each segment, and at each block of its last segment. So a long prompt takes few names,
and yet the next turn of a chat is told from its neighbours by a single block. For a model that resumes from
checkpoints, a prompt is also named at the last block ahead of each, since that is where later prompts leave it.
"""

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from radix.contract.billing import floor_to_block
from radix.contract.holdings import kept_prefixes
from radix.contract.prompt_cache import PromptCache
from radix.hashing import SEGMENT_TOKENS, SegmentChain
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from radix.ttl import TTL

Name: TypeAlias = bytes
Stop: TypeAlias = tuple[int, Name]  # a position in a prompt, and the name of the prefix that ends there


class PromptPath(SegmentChain):
    """The names of one prompt. A public prefix is named only as a whole, since that is how it can be hit."""

    def __init__(self, key: bytes, scope: Scope) -> None:
        super().__init__(key, scope)
        self.scope = scope
        self.num_tokens = len(key) // WIDTH
        public = scope.public_length
        segment_ends = range(0, self.num_tokens + 1, SEGMENT_TOKENS)
        self.stops: list[Stop] = [(public, self.name(public))] if public else []
        self.stops += [(end, name) for end, name in zip(segment_ends, self.links, strict=True) if end > public]
        self.stops += self.blocks_after(max(segment_ends[-1], public))

    def stops_with(self, checkpoints: Collection[int]) -> list[Stop]:
        """The stops, and one more for each of these positions."""
        if not checkpoints:
            return self.stops
        ends = [end for end in map(floor_to_block, checkpoints) if end > self.scope.public_length]
        return sorted({*self.stops, *[(end, self.name(end)) for end in ends]})

    def blocks_after(self, start: int) -> list[Stop]:
        """The blocks from `start` to the end of its segment."""
        segment_end = start - start % SEGMENT_TOKENS + SEGMENT_TOKENS
        end = min(segment_end, self.num_tokens)
        return [(position, self.name(position)) for position in range(start + BLOCK_TOKENS, end + 1, BLOCK_TOKENS)]


class HeldLease(NamedTuple):
    name: Name
    anchor: Name
    tenant: str
    ttl: TTL
    left_s: float


class Holdings(NamedTuple):
    """What a replica has when it starts, which is what its disk tier kept."""

    paths: list[list[Stop]]
    leases: list[HeldLease]


def holdings_of(contract: PromptCache, now: float) -> Holdings:
    holdings = Holdings([], [])
    for prefix in kept_prefixes(contract):
        path = PromptPath(prefix.key, prefix.scope)
        if prefix.is_leaf:
            holdings.paths.append(path.stops_with(prefix.checkpoints))
        end = path.num_tokens
        for tenant, ttl, deadline in prefix.leases:
            holdings.leases.append(HeldLease(path.name(end), path.anchor(end), tenant, ttl, deadline - now))
    return holdings
