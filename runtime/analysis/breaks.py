"""Finds where prefixes break: places beyond which a tenant sends, uncached, text that it has sent before.

Chained hashes tell how far a prompt could have hit, and the hashes of phrases tell what beyond that is not new. Memory
is taken to be unlimited, so a break is the prompt's own doing. Tenants are never compared with each other.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from radix.tokens import common_length
from radix.tree.nodes import Node
from runtime.analysis.sources import Item
from runtime.analysis.trace import enter
from runtime.front.log_format import LogLine

_MIN_LOST_TOKENS = 128  # less may be boilerplate, such as the framing of a turn


class Occurrence(NamedTuple):
    lost: int  # tokens beyond the hit that were sent before
    offset: int  # where it parts from `earlier`
    block: str | None
    item: Item
    earlier: Item  # the latest request that had the most of those tokens


def find_breaks(items: list[Item], grain: int) -> list[list[Occurrence]]:
    """The occurrences at each place, the worst place first. Each item has its line of the log."""
    root = Node()
    senders: dict[str, dict[int, tuple[int, int]]] = {}  # by tenant and phrase: the first and the latest request
    places: dict[object, list[Occurrence]] = {}
    for index, item in enumerate(items):
        assert item.logged
        seen = senders.setdefault(item.scope.tenant, {})
        ends, names = np.frombuffer(item.logged.phrases, "<u4").reshape(-1, 2).T.tolist()
        _, hit = enter(root, item, grain)
        repeated = [
            (end - start, *seen[name])
            for start, end, name in zip([0, *ends], ends, names, strict=False)
            if start >= hit and name in seen
        ]
        if (lost := sum(size for size, _, _ in repeated)) >= _MIN_LOST_TOKENS:
            votes: Counter[int] = Counter()
            for size, _, latest in repeated:
                votes[latest] += size
            earlier = items[max(votes, key=lambda latest: (votes[latest], latest))]
            offset = min(common_length(item.symbols, earlier.symbols) * grain, hit)
            if earlier.num_tokens - offset >= _MIN_LOST_TOKENS:  # or it goes on from there, and merely repeats itself
                occurrence = Occurrence(lost, offset, _block_at(item.logged, offset), item, earlier)
                places.setdefault(_name(occurrence, _origin(repeated)), []).append(occurrence)
        for name in names:
            seen[name] = seen.get(name, (index,))[0], index
    return sorted(places.values(), key=lambda place: -sum(each.lost for each in place))


def _block_at(logged: LogLine, offset: int) -> str | None:
    return next((path for path, end in logged.spans.items() if end > offset), None)


def _origin(repeated: list[tuple[int, int, int]]) -> int:
    """The request that first sent the text which follows the break."""
    return min(first for _, first, _ in repeated[:8])


def _name(occurrence: Occurrence, origin: int) -> object:
    """Occurrences of one name have one cause: in the tools, in the history of conversations, or ahead of one text."""
    tenant, block = occurrence.item.scope.tenant, occurrence.block or ""
    if block.startswith("tools"):
        return tenant, "tools"
    if re.match(r"messages\.[1-9]", block):
        return tenant, "history"
    return tenant, block, origin
