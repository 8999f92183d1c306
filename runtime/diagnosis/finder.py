"""Says how many tokens a chat computed again that its conversation had computed before, why, and where.

- Each tenant has a bounded history of its own, so nobody's traffic shows in another's, or pushes it out.
- It keeps hashes and counts, never text or tokens, and reads no clock.
- It only explains. Nothing here changes what is cached or charged.
"""

from collections import defaultdict
from typing import NamedTuple

from radix.tokens import BLOCK_TOKENS
from runtime.diagnosis.advice import ADVICE
from runtime.diagnosis.changes import Decode, Finding, block_at, find_change
from runtime.diagnosis.history import History
from runtime.diagnosis.loss import Loss
from runtime.diagnosis.matching import Match, find_match, has_its_reply, known_tokens
from runtime.diagnosis.turns import Divergence, NewTurn, PastTurn

_OPENING_TOKENS = 2 * BLOCK_TOKENS


class Diagnosis(NamedTuple):
    loss: Loss | None = None
    previous: PastTurn | None = None  # the turn that it goes on from
    only_appends: bool = False  # it has all of that turn's prompt, unchanged


class LossFinder:
    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._histories: defaultdict[str, History] = defaultdict(History)
        self._flushed: dict[str, History] = {}  # the histories as they were at the last flush

    def diagnose(self, new: NewTurn, hit: int, replica: int = 0) -> Diagnosis:
        """It changes nothing."""
        match = self._find(self._histories, new)
        is_flushed = False
        if not match:
            match = self._find(self._flushed, new)
            is_flushed = True
        # After a flush, all is a fresh start but a chat that really goes on from before it.
        if not match or (is_flushed and not has_its_reply(new, match)):
            return Diagnosis()
        old = match.old
        loss = self._loss(new, match, hit, replica, is_flushed=is_flushed)
        last_message = old.messages[old.num_sent - 1] if old.num_sent else old.system
        return Diagnosis(loss, old, only_appends=new.divergence(old).common >= last_message.end)

    def remember(self, turn: PastTurn, diagnosis: Diagnosis) -> None:
        """Call this for a turn that has left its prompt in the cache."""
        self._histories[turn.tenant].add(turn, diagnosis.previous)

    def flush(self) -> None:
        self._flushed |= self._histories
        self._histories.clear()

    @staticmethod
    def _find(histories: dict[str, History], new: NewTurn) -> Match | None:
        history = histories.get(new.tenant)
        return find_match(new, history.candidates(new)) if history else None

    def _loss(self, new: NewTurn, match: Match, hit: int, replica: int, *, is_flushed: bool) -> Loss | None:
        """A loss has two parts: the same tokens in the same place that were not hit, and known text behind a change."""
        old = match.old
        fork = new.divergence(old)
        if new.prompt.checkpoints is None and fork.common <= hit < fork.limit:  # the hit tells the very token
            fork = Divergence(hit, hit + 1)
        not_hit = max(_reach(new, match, fork) - hit, 0)
        displaced = 0
        if fork.common < old.num_cached:
            displaced = min(known_tokens(new, match, max(fork.common, hit)), old.num_cached - fork.common)
        if not not_hit + displaced:
            return None

        offset = hit
        if _is_in_other_namespace(new, old, fork):
            finding = Finding("namespace_changed", "namespace", block_at(new, hit))
        else:
            gone = max(_resumable(new, old, fork, hit) - hit, 0)
            if gone and gone >= displaced and replica != old.replica:
                finding = Finding("other_replica", "other_replica", block_at(new, hit))
            elif gone and gone >= displaced:
                finding = Finding("evicted", "flushed" if is_flushed else "evicted", block_at(new, hit))
            elif displaced:
                finding = find_change(new, match, fork, self._decode)
                offset = fork.common
            else:
                finding = Finding("no_checkpoint", "no_checkpoint", block_at(new, hit))
        # Models often split a word otherwise than their tokenizer. A few tokens for that are no news.
        if finding.cause == "respelt" and not_hit + displaced < BLOCK_TOKENS:
            return None
        return Loss(finding.reason, not_hit + displaced, finding.block, offset, ADVICE[finding.cause])


def _reach(new: NewTurn, match: Match, fork: Divergence) -> int:
    """How far the prompt would have hit in a cache that forgets nothing, and can resume anywhere."""
    reach = min(fork.common, new.num_tokens - 1)
    if new.prompt.checkpoints is None or fork.common == match.old.num_cached:
        return reach
    # No checkpoint is expected in the template's text, or in the first words of a new message that happen to be equal.
    equal_end = new.messages[match.num_equal - 1].end if match.num_equal else new.system.end
    return equal_end if equal_end < reach < equal_end + _OPENING_TOKENS else reach


def _resumable(new: NewTurn, old: PastTurn, fork: Divergence, hit: int) -> int:
    """How far it would have hit if all that the old turn left were still there."""
    if fork.common < max(new.setting.public_length, old.setting.public_length):
        return 0  # a public prefix is hit whole, or not at all
    reach = min(fork.common, new.num_tokens - 1)
    if new.prompt.checkpoints is None:
        return reach
    # A request resumes no later than its first marker that has no checkpoint.
    owed = [marker.position for marker in new.markers if marker.position > hit]
    reach = min([reach, *(position for position in owed if position not in old.checkpoints)])
    return max((position for position in old.checkpoints if position <= reach), default=0)


def _is_in_other_namespace(new: NewTurn, old: PastTurn, fork: Divergence) -> bool:
    if new.setting.namespace != old.setting.namespace:
        return True
    # If the public part itself was edited, the cause is the edit, and not the boundary that it moved.
    lengths = new.setting.public_length, old.setting.public_length
    return lengths[0] != lengths[1] and fork.common >= max(lengths)
