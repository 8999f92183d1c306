"""Which of the entries on its path a request reads, and the bill that follows."""

from typing import TypeAlias

from radix.contract.billing import Breakpoint, Shortfall, Usage
from radix.tree.checkpoints import Checkpoints
from radix.tree.nodes import Node
from radix.ttl import TTL

Entries: TypeAlias = dict[int, TTL]  # the entries on one path: the longest TTL at each position


def entries_on(path: list[Node], length: int, held: Entries, checkpoints: Checkpoints | None) -> Entries:
    """The entries within the first `length` tokens of a path, together with the one that a claim holds."""
    entries = dict(held)
    for node in path:
        listing = checkpoints.on(node) if checkpoints else node
        if listing and listing.entries and node.end <= length:
            has_1h = entries.get(node.end) == "1h" or any(ttl == "1h" for _, ttl in listing.entries)
            entries[node.end] = "1h" if has_1h else "5m"
    return entries


def is_within_lookback(position: int, points: tuple[Breakpoint, ...]) -> bool:
    return any(point.lookback_from <= position <= point.position for point in points)


def covers(entries: Entries, position: int, ttl: TTL) -> bool:
    """Is there an entry at or beyond `position` that lasts at least as long as `ttl`?"""
    return any(end >= position and its_ttl in (ttl, "1h") for end, its_ttl in entries.items())


def deepest_readable(entries: Entries, granted: tuple[Breakpoint, ...]) -> int:
    """Where the read ends. One who is about to get a new hour reads only 1h entries, or the hour would be free."""
    gets_new_hour = any(point.ttl == "1h" and not covers(entries, point.position, "1h") for point in granted)
    return max((end for end, ttl in entries.items() if ttl == "1h" or not gets_new_hour), default=0)


def usage_of(num_tokens: int, read: int, writes: tuple[Breakpoint, ...], shortfalls: list[Shortfall]) -> Usage:
    end_of_1h = max((point.position for point in writes if point.ttl == "1h"), default=read)
    end_of_5m = writes[-1].position if writes else read
    return Usage(
        cache_read_input_tokens=read,
        ephemeral_1h_input_tokens=end_of_1h - read,
        ephemeral_5m_input_tokens=end_of_5m - end_of_1h,
        input_tokens=num_tokens - end_of_5m,
        shortfalls=tuple(shortfalls),
    )
