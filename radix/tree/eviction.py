"""The order of eviction. A policy knows only the evictable leaves, so it never scans the tree."""

from collections.abc import Iterator
from typing import Any, Protocol

from sortedcontainers import SortedList

from radix.tokens import Scope
from radix.tree.nodes import Node


class Learner(Protocol):
    """A policy that is also told of every sequence, and forecasts when its tokens will be used next."""

    now: int  # its own count of sequences

    def __iter__(self) -> Iterator[Node]: ...

    def add(self, leaf: Node) -> None: ...

    def remove(self, leaf: Node) -> None: ...

    def victim(self) -> Node: ...

    def observe(self, key: bytes, scope: Scope, since: int) -> list[tuple[int, Any]]:
        """A sequence that was opened at `since` has ended. Returns its path in parts, as (end, `Node.forecast`)."""


class LRU:
    """A leaf leaves this list before its stamp changes, and returns afterwards.

    Most leaves that come back are used again at once, so the latest few are sorted in only when that is needed.
    """

    _MAX_UNSORTED = 32

    def __init__(self) -> None:
        self._stamps: SortedList[int] = SortedList()
        self._unsorted: set[int] = set()
        self._leaves: dict[int, Node] = {}

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves.values())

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
