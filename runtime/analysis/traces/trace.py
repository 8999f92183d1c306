"""A trace that is ready to replay. Each prompt is a list of *pieces*: edges in the radix tree of all the prompts.

A piece stands for one run of tokens, after one prefix, of one owner. The replay makes up a prompt's tokens by repeating
each piece's number for the piece's length. These prompts share exactly the prefixes that the real ones did.
The replies and the prewarms of a log are in the same tree, so later prompts can hit them.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radix.tokens import WIDTH, IntArray, Scope
from radix.tree.nodes import Node, ancestry, descendants
from radix.tree.shape import dismantle, graft
from runtime.analysis.traces.item import Source, TraceItem
from runtime.config import Config


class Visit(NamedTuple):
    """One sequence that goes through the cache: a request's prompt, or what it leaves there afterwards."""

    request: int
    pieces: IntArray
    is_prompt: bool


class Trace:
    def __init__(self, source: Source) -> None:
        self.items = source.items
        self.is_exact = source.speller is not None  # it is a log with replies
        self.grain = 1 if self.is_exact else source.grain
        self.num_tokens = sum(item.num_tokens for item in self.items)
        logged = self.items[0].logged
        self.min_cacheable_tokens = logged.min_cacheable_tokens if logged else Config.min_cacheable_tokens

        root = Node()
        last_nodes = [self._enter_all(root, item, source) for item in self.items]
        nodes = descendants(root)
        numbers = {node: number for number, node in enumerate(nodes)}

        def pieces_to(node: Node) -> IntArray:
            return np.array([numbers[each] for each in ancestry(node)][::-1], np.int32)

        # By request. A reply has its prompt ahead of it, and lacks its last token, which gets no KV.
        self.pieces = [pieces_to(prompt) for prompt, _, _ in last_nodes]
        self.replies = [list(map(pieces_to, replies)) for _, replies, _ in last_nodes]
        self.prewarms = [list(map(pieces_to, prewarms)) for _, _, prewarms in last_nodes]

        # By piece, in tokens.
        self.starts = np.array([node.start * self.grain for node in nodes])
        self.ends = np.array([node.end * self.grain for node in nodes])
        for item, pieces in zip(self.items, self.pieces, strict=True):
            last = pieces[-1]  # it may end in a partial block
            self.ends[last] = min(self.ends[last], item.num_tokens)
        self.sizes = self.ends - self.starts
        self.distinct_tokens = int(self.sizes.sum())
        self.longest = int(self.ends.max())
        with_outputs = (item.num_tokens + max(item.longest_output, 1) for item in self.items)
        self.longest_sequence = max(self.longest + self.is_exact, *with_outputs)  # the context that all of it needs
        self.visits = list(self._visits())
        dismantle(root)

    def tokens(self, index: int) -> bytes:
        return self.spell(self.pieces[index])

    def spell(self, pieces: IntArray) -> bytes:
        return pieces.repeat(self.sizes[pieces]).tobytes()

    def scope(self, visit: Visit) -> Scope:
        return self.items[visit.request].scope.up_to(int(self.ends[visit.pieces[-1]]))

    def likely_forks(self, item: TraceItem) -> list[int]:
        """Where a prompt asks for checkpoints, or else its end. Of a partial block, a trace tells nothing."""
        ends = [end - end % self.grain for end in item.checkpoints or [item.num_tokens]]
        return sorted(set(ends) - {0})

    def known(self) -> list[int]:
        """For each prompt, the longest prefix that an earlier request left: its hit in a cache without limit."""
        seen = np.zeros(len(self.sizes), np.bool_)
        lengths = []
        for request, pieces, is_prompt in self.visits:
            if is_prompt:
                lengths.append(int(self.sizes[pieces] @ seen[pieces]))
            seen[pieces] |= self.items[request].store
        return lengths

    def next_uses(self) -> list[NDArray[np.int32]]:
        """For each piece of each visit, the index of the next prompt that has it; the number of prompts if none."""
        upcoming = np.full(len(self.sizes), len(self.items), np.int32)
        uses = []
        for request, pieces, is_prompt in reversed(self.visits):
            uses.append(upcoming[pieces])
            if is_prompt:
                upcoming[pieces] = request
        return uses[::-1]

    @cached_property
    def answered_by(self) -> list[int | None]:
        """For each prompt, the request whose reply it goes on from, and so cannot have been sent without."""
        authors = np.full(len(self.sizes), -1)  # of the pieces that were first seen in a reply or a prewarm
        seen = np.zeros(len(self.sizes), np.bool_)
        latest: list[int | None] = []
        for request, pieces, is_prompt in self.visits:
            if is_prompt:
                author = int(authors[pieces].max())
                latest.append(author if author >= 0 else None)
            else:
                authors[pieces[~seen[pieces]]] = request
            seen[pieces] = True
        return latest

    def _enter_all(self, root: Node, item: TraceItem, source: Source) -> tuple[Node, list[Node], list[Node]]:
        """Returns the last node of its prompt, and those of its replies and its prewarms."""
        speller = source.speller
        if not speller:
            return enter(root, item, self.grain)[0][-1], [], []

        def last_node(symbols: bytes) -> Node:
            return graft(root, symbols, item.scope.up_to(len(symbols) // WIDTH))[0][-1]

        prompt = speller.spell_prompt(item)
        replies = speller.spell_replies(item, prompt)
        return last_node(prompt), list(map(last_node, replies)), list(map(last_node, speller.spell_prewarms(item)))

    def _visits(self) -> Iterator[Visit]:
        for index, item in enumerate(self.items):
            yield Visit(index, self.pieces[index], is_prompt=True)
            if item.store:
                yield from (Visit(index, each, is_prompt=False) for each in self.replies[index] + self.prewarms[index])


def enter(root: Node, item: TraceItem, grain: int) -> tuple[list[Node], int]:
    """Add a prompt to a tree of symbols. Returns its path, and how many tokens were there already."""
    scope = item.scope._replace(public_length=item.scope.public_length // grain)
    path, known = graft(root, item.symbols, scope)
    return path, min(known * grain, item.num_tokens)
