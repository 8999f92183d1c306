"""Finds the prefixes that hold the most tokens, so that one chat is one row, however many nodes its turns have made.

- A row is a prefix and all that lies below it. A few shared tokens, such as a template's first, make no row.
- Where several chats share a prefix, the largest are its parts. What forks after a chat's first reply has begun is
  still that chat: a reply that the template rewrote, a retry, an edit.
- Prefixes that differ only at their start, as with a clock in a system prompt, are one row of near-copies.
"""

import heapq
from collections import Counter
from dataclasses import dataclass

from radix.tokens import WIDTH
from radix.views.census import ROOT, Census
from radix.views.occupancy import count_nodes
from radix.views.preview import preview

MAX_PREFIXES = 8
MAX_PARTS = 3
PREVIEW_TOKENS = 40
MIN_SHARED_TOKENS = 32

# A branch is a near-copy of another if these of its tokens come anywhere in the other's first ones.
_SAMPLE = slice(24 * WIDTH, 72 * WIDTH)
_MIN_SAMPLE_TOKENS = 24
_SEARCHED_TOKENS = 128
_MAX_COMPARED = 512  # the largest branches, each of which is compared with the first few rows
_MAX_ORIGINALS = 8


@dataclass(frozen=True, slots=True)
class PrefixView:
    tokens: tuple[int, ...]  # the first few of one of its paths; for a part, from where it leaves the shared prefix
    is_cut: bool  # more tokens follow those
    owner: str | None  # a tenant, or None for the public
    num_tokens: int  # of the prefix and all below it. The next four add up to this
    evictable: int
    leased: int
    in_use: int
    off_device: int
    num_chats: int  # or prompts, where they were sent as plain text
    num_copies: int  # the near-copies that those are spread over, or 0. Chats on one copy do share it
    leases_5m: int
    leases_1h: int
    num_checkpoints: int
    shared_tokens: int  # how many all its parts start with; 0 if it has none
    parts: "tuple[PrefixView, ...]"
    replica: int | None = None


def largest_prefixes(census: Census, reply_opener: bytes) -> tuple[PrefixView, ...]:
    """`reply_opener` has the tokens that the chat template puts between a user's message and the reply, if any."""
    finder = _Finder(census, reply_opener)
    return tuple(finder.row(group) for group in finder.grouped(finder.tops(), MAX_PREFIXES))


class _Finder:
    """Nodes go by their numbers in the census. A *group* is a node and its near-copies."""

    def __init__(self, census: Census, reply_opener: bytes) -> None:
        self._census = census
        self._nodes = census.nodes
        self._parents: dict[int, int] = {}
        self._chats: set[int] = set()  # the nodes in which a first reply begins, and the leaves that have none
        pending = [(ROOT, b"")]
        for number, before in pending:
            children = census.children(number)
            key = before + self._nodes[number].key
            if not children or (reply_opener and reply_opener in key):
                self._chats.add(number)
                continue
            overlap = key[-len(reply_opener) :] if reply_opener else b""  # the opener may lie across two nodes
            pending += [(child, overlap) for child in children]
            self._parents.update(dict.fromkeys(children, number))

    def tops(self) -> list[int]:
        """The first node of each path that reaches far enough to make a row."""
        tops = []
        pending = list(self._census.children(ROOT))
        for number in pending:
            if number in self._chats or self._nodes[number].end >= MIN_SHARED_TOKENS:
                tops.append(number)
            else:
                pending += self._census.children(number)
        return tops

    def grouped(self, numbers: list[int], count: int) -> list[list[int]]:
        """The `count` largest groups."""
        sizes = self._census.subtree_tokens
        groups: list[tuple[bytes, list[int]]] = []
        for number in heapq.nlargest(_MAX_COMPARED, numbers, key=sizes.__getitem__):
            opening = self._opening(number, _SEARCHED_TOKENS)
            sample = opening[_SAMPLE]
            is_telling = len(sample) >= _MIN_SAMPLE_TOKENS * WIDTH
            owner = self._nodes[number].owner
            for original, group in groups[:_MAX_ORIGINALS]:
                if is_telling and sample in original and self._nodes[group[0]].owner == owner:
                    group.append(number)
                    break
            else:
                groups.append((opening, [number]))
        members = [group for _, group in groups]
        return heapq.nlargest(count, members, key=lambda group: sum(sizes[number] for number in group))

    def row(self, group: list[int]) -> PrefixView:
        fork = self._fork(group[0]) if len(group) == 1 else None
        if fork is None:
            return self._view(group, ROOT)
        branches = self.grouped(list(self._census.children(fork)), MAX_PARTS)
        is_all_copies = len(branches) == 1 and len(branches[0]) > 1
        if is_all_copies:
            return self._view(group, ROOT, copies=branches[0])
        parts = tuple(self._view(branch, fork) for branch in branches)
        return self._view(group, ROOT, parts=parts, shared_tokens=self._nodes[fork].end)

    def _fork(self, number: int) -> int | None:
        """The last node that all chats below this one share, or None if there is only one."""
        while number not in self._chats:
            children = self._census.children(number)
            if len(children) > 1 or self._nodes[children[0]].owner != self._nodes[number].owner:
                return number
            number = children[0]
        return None

    def _opening(self, number: int, count: int) -> bytes:
        """The first tokens of a node, and of the largest path below it."""
        key = self._nodes[number].key[: count * WIDTH]
        while len(key) < count * WIDTH and (children := self._census.children(number)):
            number = max(children, key=self._census.subtree_tokens.__getitem__)
            key += self._nodes[number].key[: count * WIDTH - len(key)]
        return key

    def _count_copies(self, group: list[int]) -> int:
        """A copy may fork into several soon after it starts, as at each digit of a clock."""
        count = 0
        pending = [(number, self._nodes[number].end - len(self._nodes[number].key) // WIDTH) for number in group]
        for number, start in pending:
            if number in self._chats or self._nodes[number].end - start >= MIN_SHARED_TOKENS:
                count += 1
            else:
                pending += [(child, start) for child in self._census.children(number)]
        return count

    def _between(self, upper: int, lower: int) -> list[int]:
        """The nodes on the way down, without these two."""
        path = []
        while (lower := self._parents[lower]) != upper:
            path.append(lower)
        return path[::-1]

    def _view(
        self,
        group: list[int],
        below: int,
        *,
        copies: list[int] | None = None,
        parts: tuple[PrefixView, ...] = (),
        shared_tokens: int = 0,
    ) -> PrefixView:
        """Counts the subtrees of a group, and the way to them from the node `below`.

        `copies` are near-copies further down, if the group is their shared start.
        """
        members = list(group)
        for number in members:
            members += self._census.children(number)
        members += {number for top in group for number in self._between(below, top)}
        nodes = [self._nodes[number] for number in members]
        checkpoints = [last for number in members if (last := self._census.checkpoints.get(number))]
        leases = Counter(ttl for node in nodes + checkpoints if node.entries for _, ttl in node.entries)
        num_tokens = sum(len(node.key) for node in nodes) // WIDTH
        on_device = count_nodes(nodes)
        copies = copies or group
        typical = group[len(group) // 2]  # the largest may be the one original among many copies
        way = b"".join(self._nodes[number].key for number in self._between(below, typical))
        opening = way + self._opening(typical, PREVIEW_TOKENS + 1)
        return PrefixView(
            tokens=preview(opening[: PREVIEW_TOKENS * WIDTH]),
            is_cut=len(opening) > PREVIEW_TOKENS * WIDTH,
            owner=self._nodes[group[0]].owner[1],
            num_tokens=num_tokens,
            evictable=on_device.evictable,
            leased=on_device.leased,
            in_use=on_device.in_use,
            off_device=num_tokens - sum(on_device),
            num_chats=len(self._chats.intersection(members)),
            num_copies=self._count_copies(copies) if len(copies) > 1 else 0,
            leases_5m=leases["5m"],
            leases_1h=leases["1h"],
            num_checkpoints=len(checkpoints),
            shared_tokens=shared_tokens,
            parts=parts,
        )
