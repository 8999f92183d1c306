"""Replays a trace through a cache alone: one prompt at a time, each followed by the replies that the trace knows.

Each function yields the hit of each prompt, in tokens.

Here the capacity is what may be kept *between* prompts. The prompt at hand has room of its own, and is then a candidate
for eviction like any other. That is the usual way to count, and the one for which Belady's rule is the optimum.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Literal

import numpy as np
from sortedcontainers import SortedList

from radix.cache import RadixCache
from radix.sequence import fill, states_of
from radix.tokens import WIDTH, Scope
from radix.tree.checkpoints import STATES_PER_SEQUENCE
from radix.tree.eviction.adaptive import Adaptive
from radix.tree.eviction.policy import Learner
from radix.tree.nodes import Node
from runtime.analysis.replays.block_cache import BlockCache
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.analysis.traces.trace import Trace
from runtime.scheduling.step import MAX_SAVES


class Belady:
    """Evicts the leaf whose next use is furthest away. A leaf's forecast is the index of the next prompt with it."""

    def __init__(self, trace: Trace) -> None:
        self.now = 0  # the index of the visit at hand, which the replay sets
        self.weigh: Callable[[Node], float] | None = None  # never set: the optimum is that for tokens alone
        self._trace = trace
        self._next_uses = trace.next_uses()
        self._order: SortedList[tuple[int, int, Node]] = SortedList()

    def __iter__(self) -> Iterator[Node]:
        return (leaf for _, _, leaf in self._order)

    def add(self, leaf: Node) -> None:
        self._order.add((leaf.forecast or 0, leaf.stamp, leaf))

    def remove(self, leaf: Node) -> None:
        self._order.remove((leaf.forecast or 0, leaf.stamp, leaf))

    def victim(self) -> Node:
        return self._order[-1][2]

    def observe(self, key: bytes, scope: Scope, since: int) -> list[tuple[int, int]]:
        """The forecasts along the current prompt: the end of each stretch that has one next use, and that use."""
        ends = np.minimum(self._trace.ends[self._trace.visits[self.now].pieces], len(key) // WIDTH)
        last_ends = dict(zip(self._next_uses[self.now].tolist(), ends.tolist(), strict=True))
        return [(end, use) for use, end in last_ends.items()]


def radix_hits(trace: Trace, capacity: int, policy: str) -> Iterator[int]:
    oracle = Belady(trace) if policy == "belady" else None
    room = min(capacity, trace.distinct_tokens) + trace.longest
    if oracle:
        cache = RadixCache(room, policy=oracle)
    elif policy == "adaptive":
        cache = RadixCache(room, policy=Adaptive(capacity))
    else:
        cache = RadixCache(room)
    for index, visit in enumerate(trace.visits):
        if oracle:
            oracle.now = index
        tokens = trace.spell(visit.pieces)
        if trace.items[visit.request].store:
            hit = cache.insert(tokens, trace.scope(visit))
        else:
            hit = cache.match_prefix(tokens, trace.scope(visit)).length
        if visit.is_prompt:
            yield hit
        cache.evict(cache.stats().evictable - capacity)


def checkpoint_hits(
    trace: Trace, capacity: int, shape: CheckpointShape, policy: str, grid: int | None = None
) -> Iterator[int]:
    """Each prompt leaves checkpoints where a server would, or else at every multiple of `grid`."""
    most_new = trace.longest // grid if grid else MAX_SAVES
    room = trace.longest + (most_new + STATES_PER_SEQUENCE) * shape.slots
    everything = trace.distinct_tokens * (1 + shape.window_slots) + len(trace.visits) * most_new * shape.slots
    order: Learner | Literal["lru"] = Adaptive(capacity) if policy == "adaptive" else "lru"
    cache = RadixCache(min(capacity, everything) + room + 1, order, checkpoint_slots=shape.slots, window=shape.window)
    for visit in trace.visits:
        item = trace.items[visit.request]
        scope = trace.scope(visit)
        with cache.open(trace.spell(visit.pieces), scope) as sequence:
            if grid:
                positions = list(range(grid, len(sequence.tokens) + 1, grid))
            else:
                positions = [scope.public_length, sequence.fork, *trace.likely_forks(item)][:most_new]
            if item.store:
                earliest = max(states_of(sequence).earliest_checkpoint, scope.public_length)
                fill(sequence, [position for position in positions if position >= earliest])
                sequence.commit()
        if visit.is_prompt:
            yield sequence.hit
        cache.evict(cache.stats().evictable - capacity)


def block_hits(trace: Trace, capacity: int, block_size: int, shape: CheckpointShape) -> Iterator[int]:
    """If the model needs checkpoints, each block has one at its end. Of a window it has only its own tokens."""
    checkpoint_slots = min(shape.slots, block_size * shape.window_slots) if shape.window else shape.slots
    cache = BlockCache(capacity // (block_size + checkpoint_slots))
    # Each block is numbered under the piece in which it ends. That implies its whole prefix, as a chained hash would.
    counts = trace.ends // block_size - trace.starts // block_size
    lasts = counts.cumsum()
    names = [range(last - count, last) for last, count in zip(lasts.tolist(), counts.tolist(), strict=True)]
    for request, pieces, is_prompt in trace.visits:
        hashes: list[int] = []
        for piece in pieces.tolist():
            hashes += names[piece]
        if not trace.items[request].store:
            hashes = list(takewhile(cache.__contains__, hashes))
        num_hit = cache.acquire(hashes)
        if is_prompt:
            yield num_hit * block_size
        cache.release(hashes)
