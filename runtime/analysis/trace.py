"""A trace that is ready to replay. Each prompt is a list of *pieces*: edges in the radix tree of all the prompts.

A piece stands for one run of tokens, after one prefix, of one owner. The replay makes up a prompt's tokens by repeating
each piece's number for the piece's length. These prompts share exactly the prefixes that the real ones did.
"""

import numpy as np
from numpy.typing import NDArray

from radix.tokens import IntArray
from radix.tree.nodes import Node, ancestry, descendants
from radix.tree.shape import dismantle, graft
from runtime.analysis.trace_item import Source, TraceItem


class Trace:
    def __init__(self, source: Source) -> None:
        self.items = source.items
        self.grain = source.grain
        self.num_tokens = sum(item.num_tokens for item in self.items)
        self.longest = max(item.num_tokens for item in self.items)
        logged = self.items[0].logged
        self.min_cacheable_tokens = logged.min_cacheable_tokens if logged else 1024

        root = Node()
        last_nodes = []
        for item in self.items:
            path, _ = enter(root, item, self.grain)
            last_nodes.append(path[-1])
        nodes = descendants(root)
        numbers = {node: number for number, node in enumerate(nodes)}
        self.pieces: list[IntArray] = []  # for each prompt
        for last_node in last_nodes:
            upwards = [numbers[node] for node in ancestry(last_node)]
            self.pieces.append(np.array(upwards[::-1], np.int32))

        # By piece, in tokens.
        self.starts = np.array([node.start * self.grain for node in nodes])
        self.ends = np.array([node.end * self.grain for node in nodes])
        for item, pieces in zip(self.items, self.pieces, strict=True):
            last = pieces[-1]  # it may end in a partial block
            self.ends[last] = min(self.ends[last], item.num_tokens)
        self.sizes = self.ends - self.starts
        self.distinct_tokens = int(self.sizes.sum())
        dismantle(root)

    def tokens(self, index: int) -> bytes:
        pieces = self.pieces[index]
        return pieces.repeat(self.sizes[pieces]).tobytes()

    def likely_forks(self, item: TraceItem) -> list[int]:
        """Where a prompt asks for checkpoints, or else its end. Of a partial block, a trace tells nothing."""
        ends = [end - end % self.grain for end in item.checkpoints or [item.num_tokens]]
        return sorted(set(ends) - {0})

    def known(self) -> list[int]:
        """For each prompt, the longest prefix that an earlier one had: its hit in a cache without limit."""
        seen = np.zeros(len(self.sizes), np.bool_)
        lengths = []
        for item, pieces in zip(self.items, self.pieces, strict=True):
            lengths.append(int(self.sizes[pieces] @ seen[pieces]))
            seen[pieces] |= item.store
        return lengths

    def next_uses(self) -> list[NDArray[np.int32]]:
        """For each piece of each prompt, the index of the next prompt that has it; the number of prompts if none."""
        upcoming = np.full(len(self.sizes), len(self.items), np.int32)
        uses = []
        for index in reversed(range(len(self.items))):
            uses.append(upcoming[self.pieces[index]])
            upcoming[self.pieces[index]] = index
        return uses[::-1]


def enter(root: Node, item: TraceItem, grain: int) -> tuple[list[Node], int]:
    """Add a prompt to a tree of symbols. Returns its path, and how many tokens were there already."""
    scope = item.scope._replace(public_length=item.scope.public_length // grain)
    path, known = graft(root, item.symbols, scope)
    return path, min(known * grain, item.num_tokens)
