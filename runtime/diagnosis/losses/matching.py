"""Finds the earlier turn of a new turn's conversation, and which of the new turn's tokens that one had computed.

Requests do not say which conversation they are of, so this goes by their messages:

1. A turn whose messages lead up to the new turn's last reply is the one. This is how chats that only append, retries
   and branches are found, and why chats side by side are never compared with each other.
2. Otherwise the history may have been edited, and the turn is the one that has most of it, given enough evidence.
3. A first turn begins a new conversation, unless it repeats one that has not gone on yet: then it is a retry.
"""

from collections import Counter
from functools import cached_property

import numpy as np

from radix.tokens import BLOCK_TOKENS
from runtime.diagnosis.losses.hashes import KnownText
from runtime.diagnosis.losses.turns import NewTurn, PastTurn

_ALIKE = 0.5  # a text with this share of known phrases is an edit of an old one; with less, it is new
_MAX_COMPARED = 6  # candidates of each of the first two kinds

# Any two chats may have so much in common: "Hi", "OK", "Go on", and the template's text around those.
_STOCK_TOKENS = 32
_GUESSABLE_REPLY_TOKENS = 3


class Match:
    """A new turn beside an old one. Whatever takes longer than a lookup is worked out when it is first asked for."""

    def __init__(self, new: NewTurn, old: PastTurn) -> None:
        self.new = new
        self.old = old
        self.num_equal = new.equal_messages(old)  # leading ones
        self.has_same_key = new.key == old.key != 0
        self.has_other_key = bool(new.key and old.key and new.key != old.key)
        self.appends = self.num_equal >= old.num_sent  # it has all messages of the old prompt
        self.has_whole_reply = self.num_equal == len(old.messages) > old.num_sent  # and what the model answered

    @cached_property
    def moved(self) -> frozenset[int]:
        """The new turn's messages behind an edit that the old turn has too."""
        new = self.new
        if self.appends or new.last_reply is None or self.num_equal > new.last_reply:
            return frozenset()
        left = Counter(part.content for part in self.old.messages[self.num_equal :])
        moved = set()
        for index, part in enumerate(new.messages[self.num_equal :], self.num_equal):
            if left[part.content]:
                left[part.content] -= 1
                moved.add(index)
        return frozenset(moved)

    @cached_property
    def system_likeness(self) -> float:
        """From 0 to 1, without the tools."""
        new = self.new
        if new.system.content == self.old.system.content:
            return 1.0
        return float(self._in_all.share(new.tools_end, new.system.end))

    def known_tokens(self, start: int) -> int:
        """How many of the new turn's tokens from `start` on the old turn had computed, in whatever place."""
        new = self.new
        count = self._known_in_messages(start)
        if start < new.system.end:
            is_same = (new.system.content, new.tools) == (self.old.system.content, self.old.tools)
            share = 1.0 if is_same else float(self._in_all.share(start, new.system.end))
            count += share * (new.system.end - start)
        return round(count)

    @cached_property
    def _in_all(self) -> KnownText:
        return KnownText(self.new.phrases, self.old.phrases)

    def _known_in_messages(self, start: int) -> float:
        new = self.new
        starts, ends = np.maximum(new.bounds[:-1], start), np.maximum(new.bounds[1:], start)
        lengths = ends - starts
        shares = np.zeros(len(lengths))

        # A message ahead of the last reply may be an edit of an old one, and the reply an edit of the model's.
        # What follows it is new, however like older text it is.
        first = self.num_equal
        if new.last_reply is not None and first <= new.last_reply and first < len(self.old.messages):
            reply = first if self.appends else new.last_reply
            if first < reply:
                shares[first:reply] = self._in_all.share(starts[first:reply], ends[first:reply])
            is_resent = not self.appends and len(new.messages) == self.old.num_sent
            known = self._in_all if is_resent else KnownText(new.phrases, self.old.reply_phrases)
            shares[reply] = known.share(starts[reply], ends[reply])
            shares[(shares < _ALIKE) | (lengths < BLOCK_TOKENS)] = 0

        shares[:first] = 1
        shares[list(self.moved)] = 1
        return float(shares @ lengths)


def find_match(new: NewTurn, candidates: list[PastTurn]) -> Match | None:
    """The likeliest candidates must come first."""
    direct: list[Match] = []
    others: list[Match] = []
    for old in candidates:
        match = Match(new, old)
        if _may_know(match):
            (direct if _leads_up_to(match) else others).append(match)

    best = _best_direct(new, direct)
    if new.last_reply is None:
        return best
    if not (best and best.num_equal > new.last_reply):
        # A turn in which the model wrote that very reply is better than one that only starts alike.
        answered = [match for match in direct + others if _wrote_last_reply(match)][:_MAX_COMPARED]
        best = max(answered, key=_closeness, default=best)
    if best and best.old.system.content == new.system.content:
        return best

    # The same messages under another system prompt may be another chat's, while this chat's own history was edited.
    edited = [match for match in others if not (best and match.appends)][:_MAX_COMPARED]
    least_tokens = best.known_tokens(new.system.end) / 3 if best else 0
    edited = [match for match in edited if _is_edit(match) and match.known_tokens(new.system.end) >= least_tokens]
    rivals = [best, *edited] if best else edited
    return max(rivals, key=lambda match: (*_setting_closeness(match), match.known_tokens(0)), default=None)


def _best_direct(new: NewTurn, direct: list[Match]) -> Match | None:
    # Chats that ask the same are told apart by what the model answered.
    if any(match.has_whole_reply and not match.old.messages[-1].is_short for match in direct):
        direct = [match for match in direct if match.num_equal != new.last_reply]
    matches = [match for match in direct if match.old.head == new.head]
    if not matches:
        matches = [match for match in direct[:_MAX_COMPARED] if _is_same_chat_under_other_head(match)]
    return max(matches, key=_closeness, default=None)


def _may_know(match: Match) -> bool:
    """A salt keeps a tenant's users apart. One must not learn what another has asked, unless it has the answer too."""
    if match.new.setting.salt == match.old.setting.salt:
        return True
    if not match.has_whole_reply:
        return False
    replies = (part for part in match.old.messages if part.role == "assistant")
    return match.old.num_reply_tokens >= _GUESSABLE_REPLY_TOKENS or not all(part.is_short for part in replies)


def _leads_up_to(match: Match) -> bool:
    new = match.new
    if new.last_reply is None:
        is_sent_again = match.num_equal >= max(min(len(new.messages), match.old.num_sent), 1)
        return is_sent_again and not match.has_other_key
    return match.num_equal > new.last_reply or (match.num_equal == new.last_reply and not match.has_other_key)


def _is_same_chat_under_other_head(match: Match) -> bool:
    """Equal messages under other tools or another system prompt: has a chat changed those, or is this another chat?"""
    new = match.new
    is_short = new.system.end - new.tools_end < _STOCK_TOKENS  # too short to tell
    if match.has_same_key or is_short or match.system_likeness >= _ALIKE:
        return True
    if new.last_reply is None:
        return False
    return match.has_whole_reply or new.bounds[match.num_equal] - new.system.end >= _STOCK_TOKENS


def _is_edit(match: Match) -> bool:
    new = match.new
    assert new.last_reply is not None
    if match.has_same_key or _wrote_last_reply(match):
        return True
    if match.has_other_key:
        return False
    if match.num_equal >= min(match.old.num_sent, 2):
        return match.old.head == new.head or _is_same_chat_under_other_head(match)
    if len(new.messages) < match.old.num_sent and all(new.messages[index].is_short for index in match.moved):
        return False  # it only quotes a longer chat

    # The last reply and what follows it are not expected in the old turn, but count if they are there.
    expected = match.moved.union(range(new.last_reply))
    num_known = match.known_tokens(new.system.end)
    has_most_tokens = 2 * num_known > sum(new.messages[index].num_tokens for index in expected)
    has_most_messages = 2 * (match.num_equal + len(match.moved)) > len(expected)
    if has_most_tokens and has_most_messages:
        return num_known >= _STOCK_TOKENS // 2
    if match.old.head != new.head:
        return False
    num_stock = sum(new.messages[index].num_tokens for index in match.moved if new.messages[index].is_short)
    return (has_most_tokens or has_most_messages) and num_known - num_stock >= _STOCK_TOKENS


def _wrote_last_reply(match: Match) -> bool:
    """Whether the new turn's last reply is what the model answered in the old one, and no stock phrase."""
    new = match.new
    old = match.old
    assert new.last_reply is not None
    reply = new.messages[new.last_reply]
    return len(old.messages) > old.num_sent and reply.content == old.messages[-1].content and not reply.is_short


def _setting_closeness(match: Match) -> tuple[float, ...]:
    """Many chats may have the same messages, each under its own system prompt or in its own namespace."""
    new = match.new
    old = match.old
    return (
        new.setting.namespace == old.setting.namespace,
        new.head == old.head,
        new.system.content == old.system.content,
        round(match.system_likeness, 1),
        new.setting == old.setting,
    )


def _closeness(match: Match) -> tuple[float, ...]:
    """The setting comes first. Among its turns, the best has the most messages, and none that the new turn lacks."""
    return *_setting_closeness(match), match.num_equal, match.appends, match.new.divergence(match.old).common
