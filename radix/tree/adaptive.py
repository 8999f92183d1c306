"""Eviction by the chance of reuse, learned from the traffic so far.

- Time is counted in ticks, one for each sequence that has used the cache.
- The ghosts are a second radix tree, of one checksum for each block, that remembers prefixes long after their KV has
  gone. It has the same owners as the first, so one tenant's prompt is never taken for the return of another's.
  It is bounded by the cache's capacity, and forgets what was used least recently.
- A leaf is ranked when it is listed, and again each time its age grows by half an octave: O(log n) each time, and
  never a scan.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from sortedcontainers import SortedList

from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from radix.tree.hazard import AGES, ReuseModel, Traits, age_bin, locate
from radix.tree.nodes import Node, graft

_GHOST_BYTES_PER_SLOT = 32  # a slot's KV takes thousands of times as much
_MIN_GHOST_BYTES = 4 << 20
_NODE_BYTES = 800  # roughly, with its forecast
_RANKS_PER_TICK = 16  # with many leaves, each is ranked less often
_MULTIPLIERS = np.cumprod(np.full(BLOCK_TOKENS, 0x9E3779B1), dtype=np.uint32)


class Forecast:
    """A run of blocks, from `start` to `end`, that have had the same uses, and so have the same future."""

    __slots__ = ("born", "cells", "end", "leaf", "sample", "start", "traits", "used")

    def __init__(self, start: int, end: int, traits: Traits, now: int) -> None:
        self.start = start
        self.end = end
        self.traits = traits
        self.cells = locate(traits)
        self.used = now
        self.born = now  # its age counts from here: the last use, or when it was bypassed
        self.sample: int | None = None
        self.leaf: Node | None = None  # the ranked leaf that has this forecast


class Adaptive:
    def __init__(self, capacity: int) -> None:
        self.now = 0
        self._model = ReuseModel()
        self._ghosts = Node()  # here `ref_count` counts the sequences that have ever run through a node
        self._ends: OrderedDict[Node, None] = OrderedDict()  # where sequences ended, least recent first
        self._nodes: set[Node] = set()
        self._key_bytes = 0
        self._max_ghost_bytes = max(capacity * _GHOST_BYTES_PER_SLOT, _MIN_GHOST_BYTES)
        self._unranked: dict[Node, None] = {}
        self._order: SortedList[tuple[float, int, Node]] = SortedList()
        self._ranked: dict[Node, tuple[tuple[float, int, Node], int]] = {}  # its place, and until which tick
        self._calendar: dict[int, dict[Node, None]] = {}  # the ranked leaves, by that tick

    def __iter__(self) -> Iterator[Node]:
        return iter([*self._unranked, *self._ranked])

    def add(self, leaf: Node) -> None:
        self._unranked[leaf] = None

    def remove(self, leaf: Node) -> None:
        self._unrank(leaf)
        del self._unranked[leaf]

    def victim(self) -> Node:
        self._rank()
        return self._order[0][2]

    def observe(self, key: bytes, scope: Scope, since: int) -> list[tuple[int, Forecast]]:
        if len(self._unranked) > _RANKS_PER_TICK:  # or the first eviction would have to rank them all
            self._rank()
        self.now += 1
        for leaf in list(self._calendar.get(self.now, ())):
            self._unrank(leaf)

        num_tokens = len(key) // WIDTH
        path, known = graft(
            self._ghosts, _checksums(key), scope._replace(public_length=scope.public_length // BLOCK_TOKENS)
        )
        turn, pace = self._returned([node for node in path if node.end <= known], since + 1)
        for node in path:
            node.ref_count += 1
        self._nodes.update(path)
        self._key_bytes += (path[-1].end - known) * WIDTH
        self._ends[path[-1]] = None
        self._ends.move_to_end(path[-1])

        forecasts = []
        tail = max(num_tokens - known * BLOCK_TOKENS, 0)
        for _, group in groupby(path, lambda node: node.ref_count.bit_length()):
            nodes = list(group)
            traits = Traits(nodes[-1].ref_count, turn, num_tokens, tail, pace)
            forecast = Forecast(nodes[0].start, nodes[-1].end, traits, self.now)
            self._watch(forecast)
            for node in nodes:
                node.forecast = forecast
            forecasts.append((min(forecast.end * BLOCK_TOKENS, num_tokens), forecast))
        self._forget()
        self._model.learn(self.now)
        return forecasts

    def _returned(self, known: list[Node], when: int) -> tuple[int, int]:
        """Learn from the ghosts that a sequence came back to. Returns its turn and its conversation's pace."""
        if not known:
            return 0, 0
        previous: Forecast = known[-1].forecast
        before, idle = previous.traits, max(when - previous.used, 1)
        for forecast, end in {node.forecast: node.end for node in known}.items():
            self._model.end(forecast.sample, when, end - forecast.start)
            forecast.start, forecast.sample = end, None
            if end < forecast.end:
                forecast.traits = forecast.traits._replace(tail=(forecast.end - end) * BLOCK_TOKENS, bypassed=True)
                forecast.cells, forecast.born = locate(forecast.traits), self.now
                self._watch(forecast)
                if forecast.leaf:
                    self._unrank(forecast.leaf)
        # A prefix with more uses than the conversation has had turns is shared, and a new one starts there.
        if known[-1].ref_count > before.turn + 1:
            return 0, 0
        return before.turn + 1, round((before.pace**2 * idle) ** (1 / 3)) if before.pace else idle

    def _watch(self, forecast: Forecast) -> None:
        forecast.sample = self._model.watch(forecast.cells, forecast.end - forecast.start, self.now, len(self._nodes))

    def _forget(self) -> None:
        while self._key_bytes + _NODE_BYTES * len(self._nodes) > self._max_ghost_bytes:
            node, _ = self._ends.popitem(last=False)
            while (parent := node.parent) and not node.children and node not in self._ends:
                self._model.end(node.forecast.sample, self.now)
                self._nodes.remove(node)
                self._key_bytes -= len(node.key)
                del parent.children[node.edge]
                node = parent

    def _rank(self) -> None:
        if not self._unranked:
            return
        leaves, self._unranked = list(self._unranked), {}
        for leaf in leaves:
            if not leaf.forecast:  # restored from an earlier run, and not used since
                leaf.forecast = Forecast(0, 0, Traits(1, 0, leaf.end, leaf.length, 0), self.now)
        bins = [age_bin(self.now - leaf.forecast.born) for leaf in leaves]
        worths = self._model.worth([leaf.forecast.cells for leaf in leaves], bins)
        soonest = self.now + len(self._ranked) // _RANKS_PER_TICK
        for leaf, bin, worth in zip(leaves, bins, worths, strict=True):
            place = worth, leaf.stamp, leaf
            until = max(leaf.forecast.born + AGES[bin + 1], soonest) if bin + 1 < len(AGES) else 0
            leaf.forecast.leaf = leaf
            self._order.add(place)
            self._ranked[leaf] = place, until
            self._calendar.setdefault(until, {})[leaf] = None

    def _unrank(self, leaf: Node) -> None:
        if entry := self._ranked.pop(leaf, None):
            place, until = entry
            leaf.forecast.leaf = None
            self._order.remove(place)
            del self._calendar[until][leaf]
            if not self._calendar[until]:
                del self._calendar[until]
            self._unranked[leaf] = None


def _checksums(key: bytes) -> bytes:
    """One for each block, the last partial one included. A collision costs a poor forecast and nothing else."""
    padded = key + b"\xff" * (-len(key) % (BLOCK_TOKENS * WIDTH))
    return (np.frombuffer(padded, np.uint32).reshape(-1, BLOCK_TOKENS) @ _MULTIPLIERS).tobytes()
