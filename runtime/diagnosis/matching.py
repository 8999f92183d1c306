"""Finds the earlier turn of a new turn's conversation, and which of the new turn's messages that one had computed.

Requests do not say which conversation they are of, so this goes by their messages:

1. A turn whose messages lead up to the new turn's last reply is the one. This is how chats that only append, retries
   and branches are found, and why chats side by side are never compared with each other.
2. If there is none, the history was edited, and the turn is the one that has most of it, given enough evidence.
3. A first turn begins a new conversation, unless it repeats one that has not gone on yet: then it is a retry.
"""

from collections import Counter
from typing import NamedTuple

from radix.tokens import BLOCK_TOKENS
from runtime.diagnosis.parts import Part
from runtime.diagnosis.turns import NewTurn, PastTurn

_ALIKE = 0.5  # a text with this share of known phrases is an edit of an old one; with less, it is new
_MAX_COMPARED = 4  # of the candidates for an edited history
_TELLING_QUESTION_TOKENS = 24
_TELLING_REPLY_TOKENS = 8  # a shorter reply, with the template's text ahead of it, may be anybody's


class Match(NamedTuple):
    old: PastTurn
    num_equal: int  # leading messages
    moved: frozenset[int]  # the new turn's later messages that the old one has too


def find_match(new: NewTurn, candidates: list[PastTurn]) -> Match | None:
    counted = [(old, new.equal_messages(old)) for old in candidates]
    direct = [_match(new, old, count) for old, count in counted if _leads_up_to(new, old, count)]
    if direct := [match for match in direct if _may_know(new, match)]:
        return max(direct, key=lambda match: _closeness(new, match))
    if new.last_reply is None:
        return None
    edited = [_match(new, old, count) for old, count in counted[:_MAX_COMPARED]]
    edited = [match for match in edited if _is_edit(new, match) and _may_know(new, match)]
    return max(edited, key=lambda match: (known_tokens(new, match, 0), *_closeness(new, match)), default=None)


def known_tokens(new: NewTurn, match: Match, start: int) -> int:
    """How many of the new turn's tokens from `start` on the old turn had computed, in whatever place."""
    old = match.old

    def beyond(part: Part) -> int:
        return max(part.end - max(part.start, start), 0)

    same = [*new.messages[: match.num_equal], *(new.messages[index] for index in match.moved)]
    count = float(sum(map(beyond, same)))
    if beyond(new.system):
        is_same = (new.system.content, new.tools) == (old.system.content, old.tools)
        count += beyond(new.system) * (1 if is_same else new.share_known(start, new.system.end, old.phrases))

    # What follows the last reply is new. Ahead of it, a message may be an edit of one that the old turn had.
    is_appended = match.num_equal >= old.num_sent
    last = match.num_equal if is_appended else new.last_reply or 0
    for index, part in enumerate(new.messages[match.num_equal : last + 1], match.num_equal):
        if index in match.moved or beyond(part) < BLOCK_TOKENS or match.num_equal == len(old.messages):
            continue
        is_reply = is_appended or (index == new.last_reply and len(new.messages) > old.num_sent)
        share = new.share_known(max(part.start, start), part.end, old.reply_phrases if is_reply else old.phrases)
        if share >= _ALIKE and new.last_reply is not None:
            count += share * beyond(part)
    return round(count)


def has_its_reply(new: NewTurn, match: Match) -> bool:
    """Whether the new turn holds what the model really answered in the old one."""
    old = match.old
    if len(old.messages) == old.num_sent:
        return False
    if match.num_equal == len(old.messages):
        return True
    moved = (new.messages[index] for index in match.moved)
    return any(part.content == old.messages[-1].content and part.num_tokens >= _TELLING_REPLY_TOKENS for part in moved)


def _match(new: NewTurn, old: PastTurn, num_equal: int) -> Match:
    moved = set()
    is_history_intact = new.last_reply is None or num_equal > new.last_reply
    if not is_history_intact and num_equal < old.num_sent:
        left = Counter(part.content for part in old.messages[num_equal:])
        for index, part in enumerate(new.messages[num_equal:], num_equal):
            if left[part.content]:
                left[part.content] -= 1
                moved.add(index)
    return Match(old, num_equal, frozenset(moved))


def _leads_up_to(new: NewTurn, old: PastTurn, num_equal: int) -> bool:
    if new.last_reply is not None:
        return num_equal > new.last_reply or (num_equal == new.last_reply and not _has_other_key(new, old))
    is_sent_again = num_equal >= max(min(len(new.messages), old.num_sent), 1)
    if not is_sent_again or _has_other_key(new, old):
        return False
    if _has_same_key(new, old):
        return True
    # Two agents may be given the same first message, above all if it is "Hi".
    is_telling = new.messages[-1].num_tokens >= _TELLING_QUESTION_TOKENS if new.messages else False
    has_like_tools = new.tools == old.tools or {tool.name for tool in new.tools} & {tool.name for tool in old.tools}
    has_like_system = new.system.content == old.system.content or _is_system_alike(new, old)
    return has_like_system and (is_telling or bool(has_like_tools))


def _is_system_alike(new: NewTurn, old: PastTurn) -> bool:
    start = max((span.end for span in new.prompt.spans[: len(new.tools)]), default=0)
    return new.share_known(start, new.system.end, old.phrases) >= _ALIKE


def _is_edit(new: NewTurn, match: Match) -> bool:
    """Whether two turns have more in common than unrelated chats do, such as "Go on" and "OK"."""
    old = match.old
    if _has_same_key(new, old) or has_its_reply(new, match):
        return True
    if _has_other_key(new, old):
        return False
    if match.num_equal >= min(old.num_sent, 2):
        return True
    if not match.moved:
        return False
    assert new.last_reply is not None
    # The last reply and what follows it are not expected in the old turn, but count if they are there.
    expected = match.moved.union(range(new.last_reply))
    num_tokens = sum(new.messages[index].num_tokens for index in expected)
    num_known = known_tokens(new, match, new.system.end)
    return 2 * (match.num_equal + len(match.moved)) > len(expected) or 2 * num_known > num_tokens


def _may_know(new: NewTurn, match: Match) -> bool:
    """A salt keeps a tenant's users apart. One must not learn what another has asked, unless it has the answer too."""
    return new.setting.salt == match.old.setting.salt or has_its_reply(new, match)


def _closeness(new: NewTurn, match: Match) -> tuple[int, ...]:
    old = match.old
    return (
        new.setting.namespace == old.setting.namespace,
        (new.head, new.setting) == (old.head, old.setting),
        match.num_equal,
        match.num_equal >= old.num_sent,
        new.divergence(old).common,
    )


def _has_same_key(new: NewTurn, old: PastTurn) -> bool:
    return new.key == old.key != 0


def _has_other_key(new: NewTurn, old: PastTurn) -> bool:
    return bool(new.key and old.key and new.key != old.key)
