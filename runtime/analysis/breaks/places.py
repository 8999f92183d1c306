"""Finds where prefixes break: the places after which a tenant sends, uncached, text that it has sent before.

The chained hashes of a log tell how far a prompt could have hit. The hashes of its phrases tell which text beyond that
is not new. Memory is taken to be unlimited, so only the prompt can cause a break. Tenants are never compared.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from radix.tokens import common_length
from radix.tree.nodes import Node
from runtime.analysis.traces.item import TraceItem
from runtime.analysis.traces.trace import enter
from runtime.front.log_format import LogLine

_MIN_LOST_TOKENS = 128  # less may be boilerplate, such as the framing of a turn


class Occurrence(NamedTuple):
    lost: int  # tokens beyond the hit that were sent before
    offset: int  # where it first differs from `earlier`
    block: str | None
    item: TraceItem
    earlier: TraceItem  # the latest request that had the most of those tokens


class _RepeatedPhrase(NamedTuple):
    num_tokens: int
    first: int  # the index of the first request that had it
    latest: int


def find_breaks(items: list[TraceItem], grain: int) -> list[list[Occurrence]]:
    """The occurrences at each place, the worst place first. Each item must have its line of the log."""
    root = Node()
    senders: dict[str, dict[int, tuple[int, int]]] = {}  # by tenant and phrase: the first and the latest request
    places: dict[object, list[Occurrence]] = {}
    for index, item in enumerate(items):
        assert item.logged
        seen = senders.setdefault(item.scope.tenant, {})
        ends, phrases = np.frombuffer(item.logged.phrases, "<u4").reshape(-1, 2).T.tolist()
        _, hit = enter(root, item, grain)
        repeated = [
            _RepeatedPhrase(end - start, *seen[phrase])
            for start, end, phrase in zip([0, *ends], ends, phrases, strict=False)
            if start >= hit and phrase in seen
        ]
        lost = sum(each.num_tokens for each in repeated)
        if lost >= _MIN_LOST_TOKENS and not _is_healthy_turn(item):
            earlier = items[_main_sender(item, repeated, items)]
            offset = min(common_length(item.symbols, earlier.symbols) * grain, hit)
            # If the earlier prompt ends about there, this one continues it, and merely repeats some of its text.
            if earlier.num_tokens - offset >= _MIN_LOST_TOKENS:
                occurrence = Occurrence(lost, offset, _block_at(item.logged, offset), item, earlier)
                places.setdefault(_place_of(occurrence, repeated), []).append(occurrence)
        for phrase in phrases:
            first, _ = seen.get(phrase, (index, index))
            seen[phrase] = first, index
    return sorted(places.values(), key=lambda place: -sum(each.lost for each in place))


def is_diagnosed(item: TraceItem) -> bool:
    """Whether a line with no loss means that there was none. Older releases logged neither losses nor replies."""
    assert item.logged
    return bool(item.body or item.logged.replies or not item.logged.output_tokens)


def _is_healthy_turn(item: TraceItem) -> bool:
    """A later turn of a chat that lost nothing breaks no prefix, whatever text it shares with other chats."""
    assert item.logged
    is_later_turn = "messages.2.content.0" in item.logged.spans  # a question, a reply, and more
    return is_later_turn and is_diagnosed(item) and not item.logged.loss


def _main_sender(item: TraceItem, repeated: list[_RepeatedPhrase], items: list[TraceItem]) -> int:
    """The request that was the latest to send the most of these tokens.

    A turn with a loss is set beside its own conversation instead: the sender that starts most like it.
    """
    assert item.logged
    tokens: Counter[int] = Counter()
    for each in repeated:
        tokens[each.latest] += each.num_tokens
    senders = sorted(tokens, key=lambda request: (tokens[request], request), reverse=True)
    if not item.logged.loss:
        return senders[0]
    return max(senders, key=lambda request: common_length(item.symbols, items[request].symbols))


def _block_at(logged: LogLine, offset: int) -> str | None:
    return next((path for path, end in logged.spans.items() if end > offset), None)


def _place_of(occurrence: Occurrence, repeated: list[_RepeatedPhrase]) -> object:
    """A key that occurrences with one cause share: in the tools, in a conversation's history, or ahead of one text."""
    tenant = occurrence.item.scope.tenant
    block = occurrence.block or ""
    if block.startswith("tools"):
        return tenant, "tools"
    if re.match(r"messages\.[1-9]", block):
        return tenant, "history"
    # The text that follows the break is identified by the request that first sent it.
    first_sender = min(each.first for each in repeated[:8])
    return tenant, block, first_sender
