"""What the contract keeps for one request, from when it is queued until its writes are leased."""

from typing import NamedTuple

from radix.contract.billing import Breakpoint
from radix.contract.entries import Entries
from radix.tokens import Scope
from radix.tree.nodes import Node


class Claim:
    """One request's stake in the contract.

    Until its writes are leased, the budget for them is secured in two parts. The start of its path that is leased
    already gets one more pin, and the tokens from there to its last write are reserved. So are the checkpoints of its
    writes, each until it is leased; from then on it is pinned too.
    """

    __slots__ = ("breakpoints", "held_entry", "key", "leased_to", "pinned", "pinned_to", "reserved", "scope", "writes")

    def __init__(self, key: bytes, breakpoints: tuple[Breakpoint, ...], scope: Scope) -> None:
        self.key = key
        self.breakpoints = breakpoints
        self.scope = scope
        self.held_entry: Entries = {}  # what it may read, even if that expires while it is queued
        self.writes: tuple[Breakpoint, ...] = ()  # granted, and leased as their KV is published
        self.leased_to = 0  # the position of the last of those that is leased
        self.pinned_to = 0
        self.pinned: list[tuple[Node, str | None]] = []  # each pinned node, and the tenant that pays for it
        self.reserved = 0  # tokens

    @property
    def write_end(self) -> int:
        return self.writes[-1].position if self.writes else 0

    @property
    def unleased_writes(self) -> frozenset[int]:
        """Their positions."""
        return frozenset(point.position for point in self.writes if point.position > self.leased_to)


class OwedCheckpoints(NamedTuple):
    """The positions where a request must leave a checkpoint, unless there is one, so that each entry has its own."""

    writes: frozenset[int] = frozenset()
    lost: frozenset[int] = frozenset()  # the entry that it reads, if a tier has lost that one's checkpoint

    @property
    def all(self) -> frozenset[int]:
        return self.writes | self.lost
