"""The router's memory of which replicas were sent which prefixes.

- A replica's names cover at most as many tokens as it can hold. The least recently used go first, as they do there.
- A token has a *warmth* of 1 when it is used, and cools with every prompt. A replica's sum is its working set.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from runtime.routing.paths import Name, PromptPath, Stop

_COOLING_PROMPTS = 16  # after this many prompts for each replica, a token is 1/e as warm

ReplicaSet: TypeAlias = int  # bit i stands for replica i


def members(replicas: ReplicaSet) -> Iterator[int]:
    while replicas:
        highest = replicas.bit_length() - 1
        yield highest
        replicas ^= 1 << highest


def contains(replicas: ReplicaSet, replica: int) -> bool:
    return bool(replicas >> replica & 1)


class ReplicaMatch(NamedTuple):
    """The deepest prefix of a prompt that these replicas have."""

    position: int
    name: Name
    holders: ReplicaSet


class _Contents:
    """What one replica is thought to hold."""

    __slots__ = ("names", "room", "warmth")

    def __init__(self, capacity: int) -> None:
        # For each name, the tokens since the stop before it, and when it was last used. The oldest is first.
        self.names: OrderedDict[Name, tuple[int, float]] = OrderedDict()
        self.room = capacity
        self.warmth = 0.0


class PrefixIndex:
    """Maps the name of a prefix to the replicas that are thought to have it."""

    def __init__(self) -> None:
        self._holders: dict[Name, ReplicaSet] = {}
        self._forks: Counter[Name] = Counter()
        self._replicas: dict[int, _Contents] = {}
        self._clock = 0.0  # in one unit of this time, warmth falls to 1/e

    def __len__(self) -> int:
        return len(self._holders)

    def add_replica(self, replica: int, capacity: int) -> None:
        self._replicas[replica] = _Contents(capacity)

    def remove_replica(self, replica: int) -> None:
        for name in self._replicas.pop(replica).names:
            self._drop(name, replica)

    def find(self, path: PromptPath) -> list[ReplicaMatch]:
        """The deepest first. Each replica is among the holders of at most one: its own deepest."""
        holders = self._holders
        stops = list(takewhile(lambda stop: stop[1] in holders, path.stops))
        misses_public = path.scope.public_length and not stops
        if len(stops) < len(path.stops) and not misses_public:
            # An earlier prompt may have ended inside the next segment, where it was named block by block.
            matched = stops[-1][0] if stops else 0
            stops += path.blocks_after(matched)

        matches = []
        seen: ReplicaSet = 0
        for position, name in reversed(stops):
            new = holders.get(name, 0) & ~seen
            if new:
                matches.append(ReplicaMatch(position, name, new))
                seen |= new
        return matches

    def forks(self, name: Name) -> int:
        """How many prompts matched just this far. A chat moves on, so it adds one; a shared prefix gets many."""
        return self._forks[name]

    def add_fork(self, name: Name) -> None:
        self._forks[name] += 1

    def working_sets(self, matches: list[ReplicaMatch]) -> dict[int, float]:
        """Each replica's warm tokens, without those of the prompt that has these matches."""
        warmth = {replica: contents.warmth for replica, contents in self._replicas.items()}
        for position, name, holders in matches:
            for replica in members(holders):
                _, used_at = self._replicas[replica].names[name]
                own = position * math.exp(used_at - self._clock)
                warmth[replica] = max(warmth[replica] - own, 0)
        return warmth

    def insert(self, stops: list[Stop], replica: int) -> None:
        """Note that a prompt was sent to a replica, and forget what that pushes out of it."""
        now = self._tick()
        contents = self._replicas[replica]
        names = contents.names
        for index in reversed(range(len(stops))):  # from the end, so that a prefix outlives what follows it
            position, name = stops[index]
            if name in names:
                size, used_at = names.pop(name)
                contents.warmth -= size * math.exp(used_at - now)
            else:
                start = stops[index - 1][0] if index else 0
                size = position - start
                self._holders[name] = self._holders.get(name, 0) | 1 << replica
                contents.room -= size
            names[name] = size, now
            contents.warmth += size
        while contents.room < 0:
            name, (size, used_at) = names.popitem(last=False)
            self._drop(name, replica)
            contents.room += size
            contents.warmth -= size * math.exp(used_at - now)

    def _tick(self) -> float:
        """Let the time of one prompt pass. Returns the new time."""
        elapsed = 1 / (_COOLING_PROMPTS * len(self._replicas))
        cooling = math.exp(-elapsed)
        for contents in self._replicas.values():
            contents.warmth *= cooling
        self._clock += elapsed
        return self._clock

    def _drop(self, name: Name, replica: int) -> None:
        others = self._holders[name] & ~(1 << replica)
        if others:
            self._holders[name] = others
        else:
            del self._holders[name]
            self._forks.pop(name, None)
