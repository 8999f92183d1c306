"""Counts how much of each tier the leases take, so that a grant can be checked against its room without a walk."""

from collections import Counter
from dataclasses import dataclass, field

from radix.tree.nodes import Node


@dataclass(slots=True)
class LeasedCopies:
    """Both counts are by tier."""

    tokens: Counter[str] = field(default_factory=Counter)  # leased, and with a copy there
    cost: Counter[str] = field(default_factory=Counter)  # of the chunks that have any leased token

    def count(self, node: Node, sign: int) -> None:
        """Add the copies of a leased node, or with a sign of -1 take them away."""
        for tier, chunk in node.copies.items():
            self.tokens[tier] += sign * node.length
            if node.start == chunk.start:  # a lease covers a whole path, so a leased chunk's first node is leased
                self.cost[tier] += sign * chunk.cost
