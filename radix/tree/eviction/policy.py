"""What an eviction policy is told, and LRU. A policy knows only the evictable leaves, so it never scans the tree."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from sortedcontainers import SortedList

from radix.tokens import Scope
from radix.tree.nodes import Node


class Learner(Protocol):
    """A policy that is also told of every sequence, and forecasts when its tokens will be used next."""

    now: int  # its clock, which counts sequences
    weigh: Callable[[Node], float] | None  # if it is set, a factor for the worth of each leaf

    def __iter__(self) -> Iterator[Node]:
        """The leaves that it was given, in any order."""

    def add(self, leaf: Node) -> None:
        """This leaf may be evicted from now on."""

    def remove(self, leaf: Node) -> None:
        """This leaf is evicted, or may no longer be."""

    def victim(self) -> Node:
        """The leaf to evict next."""

    def observe(self, key: bytes, scope: Scope, since: int) -> list[tuple[int, Any]]:
        """A sequence that was opened at `since` has ended. Returns its path in parts, as (end, `Node.forecast`)."""


class LRU:
    """Evicts the leaf with the oldest stamp. A leaf is removed before its stamp changes, and added again afterwards.

    Most leaves that are added are used again at once. So the latest few are kept aside, and sorted in only when a
    victim is needed.
    """

    _MAX_UNSORTED = 32

    def __init__(self) -> None:
        self._leaves: dict[int, Node] = {}  # by stamp
        self._stamps: SortedList[int] = SortedList()
        self._unsorted: set[int] = set()

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves.values())

    def __len__(self) -> int:
        return len(self._leaves)

    def add(self, leaf: Node) -> None:
        self._leaves[leaf.stamp] = leaf
        self._unsorted.add(leaf.stamp)
        if len(self._unsorted) > self._MAX_UNSORTED:
            self._sort()

    def remove(self, leaf: Node) -> None:
        del self._leaves[leaf.stamp]
        if leaf.stamp in self._unsorted:
            self._unsorted.remove(leaf.stamp)
        else:
            self._stamps.remove(leaf.stamp)

    def victim(self) -> Node:
        self._sort()
        return self._leaves[self._stamps[0]]

    def _sort(self) -> None:
        while self._unsorted:
            self._stamps.add(self._unsorted.pop())
