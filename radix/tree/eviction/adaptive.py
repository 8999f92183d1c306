"""Eviction by the chance of reuse, learned from the traffic so far.

- Time is counted in ticks, one for each sequence that has used the cache.
- `Ghosts` tells which earlier prompts a sequence comes back to, and `ReuseModel` learns from that what a slot is worth.
- A leaf's worth changes with its age. So it is ranked when it becomes evictable, and again each time it enters the
  next age bin. That costs O(log n) each time, and never a scan.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from sortedcontainers import SortedList

from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from radix.tree.eviction.ghosts import Ghosts
from radix.tree.eviction.reuse_model import AGES, ReuseModel, Traits, age_bin, locate
from radix.tree.nodes import Node
from radix.tree.shape import set_forecast

_RANKS_PER_TICK = 16  # bounds the work of a tick: with many leaves, each is ranked less often
_NEVER = 0  # as a tick to rank a leaf again: the clock is past it


class Forecast:
    """A run of blocks that have had the same uses, and so have the same future."""

    __slots__ = ("born", "cells", "end_block", "leaf", "sample", "start_block", "traits", "used")

    def __init__(self, start_block: int, end_block: int, traits: Traits, now: int) -> None:
        self.start_block = start_block
        self.end_block = end_block
        self.traits = traits
        self.cells = locate(traits)
        self.used = now
        self.born = now  # its age counts from here: its last use, or when it was bypassed
        self.sample: int | None = None  # its name in the model, if the model watches it
        self.leaf: Node | None = None  # the ranked leaf that has this forecast


class _Rank(NamedTuple):
    """Sorts the least worthy leaf first. No two leaves have the same stamp, so nothing after it is compared."""

    worth: float
    stamp: int
    leaf: Node
    until: int  # the tick at which the leaf is ranked again


class Adaptive:
    """A `Learner`: see there for what each method is told."""

    def __init__(self, capacity: int) -> None:
        self.now = 0
        self.weigh: Callable[[Node], float] | None = None
        self.ghosts = Ghosts(capacity)
        self._model = ReuseModel()
        # Each evictable leaf is either in the first of these, or in all of the other three.
        self._unranked: dict[Node, None] = {}
        self._ranked: dict[Node, _Rank] = {}
        self._order: SortedList[_Rank] = SortedList()
        self._calendar: dict[int, dict[Node, None]] = {}  # by the tick at which they are ranked again

    def __iter__(self) -> Iterator[Node]:
        return iter([*self._unranked, *self._ranked])

    def add(self, leaf: Node) -> None:
        self._unranked[leaf] = None

    def remove(self, leaf: Node) -> None:
        self._unrank(leaf)
        del self._unranked[leaf]

    def victim(self) -> Node:
        self._rank()
        return self._order[0].leaf

    def observe(self, key: bytes, scope: Scope, since: int) -> list[tuple[int, Forecast]]:
        self._tick()
        path, known_blocks = self.ghosts.find(key, scope)
        known = [ghost for ghost in path if ghost.end <= known_blocks]
        turn, pace = self._learn_from_return(known, since + 1)
        self.ghosts.remember(path, known_blocks)

        num_tokens = len(key) // WIDTH
        new_tokens = max(num_tokens - known_blocks * BLOCK_TOKENS, 0)
        forecasts = []
        # The model sees only the order of magnitude of the uses, so ghosts that agree in it share one forecast.
        for _, group in groupby(path, lambda ghost: ghost.ref_count.bit_length()):
            ghosts = list(group)
            traits = Traits(ghosts[-1].ref_count, turn, num_tokens, new_tokens, pace)
            forecast = Forecast(ghosts[0].start, ghosts[-1].end, traits, self.now)
            self._watch(forecast)
            set_forecast(ghosts, forecast)
            forecasts.append((min(forecast.end_block * BLOCK_TOKENS, num_tokens), forecast))
        for ghost in self.ghosts.shrink():
            self._model.end(ghost.forecast.sample, self.now)
        self._model.learn(self.now)
        return forecasts

    def _tick(self) -> None:
        if len(self._unranked) > _RANKS_PER_TICK:  # or the first eviction would have to rank them all
            self._rank()
        self.now += 1
        for leaf in list(self._calendar.get(self.now, ())):
            self._unrank(leaf)

    def _learn_from_return(self, known: list[Node], when: int) -> tuple[int, int]:
        """Tell the model that a sequence came back to these ghosts. Returns its turn and its conversation's pace."""
        if not known:
            return 0, 0
        previous: Forecast = known[-1].forecast
        before = previous.traits
        reused_up_to = {ghost.forecast: ghost.end for ghost in known}
        for forecast, end_block in reused_up_to.items():
            self._model.end(forecast.sample, when, end_block - forecast.start_block)
            forecast.start_block = end_block
            forecast.sample = None
            if end_block < forecast.end_block:
                self._bypass(forecast)

        # A prefix with more uses than its conversation has had turns is shared, and a new conversation starts there.
        if known[-1].ref_count > before.turn + 1:
            return 0, 0
        idle = max(when - previous.used, 1)
        if not before.pace:
            return before.turn + 1, idle
        # A geometric mean, in which the pace so far counts twice.
        return before.turn + 1, round((before.pace**2 * idle) ** (1 / 3))

    def _bypass(self, forecast: Forecast) -> None:
        """A sequence turned off just before these blocks. That changes their chances, so they are watched anew."""
        num_tokens = (forecast.end_block - forecast.start_block) * BLOCK_TOKENS
        forecast.traits = forecast.traits._replace(tail=num_tokens, bypassed=True)
        forecast.cells = locate(forecast.traits)
        forecast.born = self.now
        self._watch(forecast)
        if forecast.leaf:
            self._unrank(forecast.leaf)

    def _watch(self, forecast: Forecast) -> None:
        num_blocks = forecast.end_block - forecast.start_block
        forecast.sample = self._model.watch(forecast.cells, num_blocks, self.now, len(self.ghosts))

    def _rank(self) -> None:
        """Rank all the unranked leaves, with one call to the model."""
        if not self._unranked:
            return
        leaves = list(self._unranked)
        self._unranked = {}
        for leaf in leaves:
            if not leaf.forecast:  # it was restored from an earlier run, and has not been used since
                traits = Traits(uses=1, turn=0, length=leaf.end, tail=leaf.length, pace=0)
                set_forecast([leaf], Forecast(0, 0, traits, self.now))
        bins = [age_bin(self.now - leaf.forecast.born) for leaf in leaves]
        worths = self._model.worth([leaf.forecast.cells for leaf in leaves], bins)
        soonest = self.now + len(self._ranked) // _RANKS_PER_TICK
        for leaf, bin, worth in zip(leaves, bins, worths, strict=True):
            is_last_bin = bin + 1 == len(AGES)
            until = _NEVER if is_last_bin else max(leaf.forecast.born + AGES[bin + 1], soonest)
            rank = _Rank(worth * self.weigh(leaf) if self.weigh else worth, leaf.stamp, leaf, until)
            leaf.forecast.leaf = leaf
            self._ranked[leaf] = rank
            self._order.add(rank)
            self._calendar.setdefault(until, {})[leaf] = None

    def _unrank(self, leaf: Node) -> None:
        rank = self._ranked.pop(leaf, None)
        if rank is None:
            return
        leaf.forecast.leaf = None
        self._order.remove(rank)
        del self._calendar[rank.until][leaf]
        if not self._calendar[rank.until]:
            del self._calendar[rank.until]
        self._unranked[leaf] = None
