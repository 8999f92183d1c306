"""The order of eviction. A policy knows only the evictable leaves, so it never scans the tree."""

from collections.abc import Iterator
from typing import Any, Protocol

from sortedcontainers import SortedList

from radix.tokens import Scope
from radix.tree import Node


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
    """A leaf leaves this list before its stamp changes, and returns afterwards."""

    def __init__(self) -> None:
        self._stamps: SortedList[int] = SortedList()
        self._leaves: dict[int, Node] = {}

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves.values())

    def add(self, leaf: Node) -> None:
        self._leaves[leaf.stamp] = leaf
        self._stamps.add(leaf.stamp)

    def remove(self, leaf: Node) -> None:
        del self._leaves[leaf.stamp]
        self._stamps.remove(leaf.stamp)

    def victim(self) -> Node:
        return self._leaves[self._stamps[0]]
