"""Says how many tokens a chat computed again that its conversation had computed before, why, and where."""

from collections import defaultdict
from typing import NamedTuple

from radix.tokens import BLOCK_TOKENS
from runtime.diagnosis.advice import ADVICE, Cause
from runtime.diagnosis.answers import Loss, Reason
from runtime.diagnosis.losses.changes import Decode, block_at, cause_at, find_change
from runtime.diagnosis.losses.history import History
from runtime.diagnosis.losses.matching import Match, find_match
from runtime.diagnosis.losses.turns import Divergence, NewTurn, PastTurn


class Diagnosis(NamedTuple):
    loss: Loss | None = None
    previous: PastTurn | None = None  # the turn that it goes on from
    only_appends: bool = False  # it has all of that turn's prompt, unchanged


class LossFinder:
    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._histories: defaultdict[str, History] = defaultdict(History)
        self._flushed: defaultdict[str, History] = defaultdict(History)  # as they were at the last flush

    def diagnose(self, new: NewTurn, hit: int, replica: int = 0) -> Diagnosis:
        """It changes nothing."""
        match = self._find(self._histories, new)
        is_flushed = False
        if not match:
            match = self._find(self._flushed, new)
            is_flushed = True
        if not match:
            return Diagnosis()
        old = match.old
        goes_on = match.appends and new.last_reply is not None and new.last_reply >= old.num_sent
        if is_flushed and not goes_on:  # all else is a fresh start
            return Diagnosis()
        if new.last_reply is None and not _is_retry(match, self._decode):
            return Diagnosis()
        loss = self._loss(match, hit, replica, is_flushed=is_flushed)
        if loss and loss.tokens_lost < BLOCK_TOKENS and new.last_reply is None:  # more likely another chat's "Hi"
            return Diagnosis()
        last_message = old.messages[old.num_sent - 1] if old.num_sent else old.system
        return Diagnosis(loss, old, only_appends=new.divergence(old).common >= last_message.end)

    def remember(self, turn: PastTurn, diagnosis: Diagnosis, *, was_flushed: bool) -> None:
        """Call this for a turn whose whole prompt was computed. `was_flushed`: a flush came while it ran."""
        histories = self._flushed if was_flushed else self._histories
        histories[turn.tenant].add(turn, diagnosis.previous)

    def flush(self) -> None:
        self._flushed |= self._histories
        self._histories.clear()

    @staticmethod
    def _find(histories: dict[str, History], new: NewTurn) -> Match | None:
        history = histories.get(new.tenant)
        return find_match(new, history.candidates(new)) if history else None

    def _loss(self, match: Match, hit: int, replica: int, *, is_flushed: bool) -> Loss | None:
        """A loss has two parts: the same tokens in the same place that were not hit, and known text behind a change."""
        new = match.new
        old = match.old
        fork = new.divergence(old)
        if new.prompt.checkpoints is None and fork.common <= hit < fork.limit:  # the hit tells the very token
            fork = Divergence(hit, hit + 1)
        not_hit = max(_reach(match, fork) - hit, 0)
        displaced = 0
        if fork.common < old.num_cached:
            displaced = min(match.known_tokens(max(fork.common, hit)), old.num_cached - fork.common)
        if not not_hit + displaced:
            return None

        def at_hit(reason: Reason, cause: Cause) -> Loss:
            return Loss(reason, not_hit + displaced, block_at(new, hit), hit, ADVICE[cause])

        if _is_in_other_namespace(new, old, fork):
            return at_hit("namespace_changed", "namespace")
        gone = _resumable(new, old, fork, hit) - hit  # the part of `not_hit` that the old turn had left usable
        if gone > 0 and gone >= displaced:
            if replica != old.replica:
                return at_hit("other_replica", "other_replica")
            return at_hit("evicted", "flushed" if is_flushed else "evicted")
        if not displaced:
            is_marked_inside = any(hit < marker.position <= fork.common for marker in new.markers)
            return at_hit("no_checkpoint", "new_marker" if is_marked_inside else "no_checkpoint")

        change = find_change(match, fork, self._decode)
        if change.cause == "respelt":
            # Models often split a word otherwise than their tokenizer. A few tokens for that are no news.
            if not_hit + displaced < BLOCK_TOKENS:
                return None
            if not_hit > displaced:
                return at_hit("no_checkpoint", "no_checkpoint")
        return Loss(change.reason, not_hit + displaced, change.block, fork.common, ADVICE[change.cause])


def _is_retry(match: Match, decode: Decode) -> bool:
    """For a first turn. Agents with other tools or another system prompt may well be given the same first message."""
    new = match.new
    old = match.old
    if new.head == old.head or match.has_same_key:
        return True
    if {tool.name for tool in new.tools} != {tool.name for tool in old.tools}:
        return False
    return new.system.content == old.system.content or cause_at(new, new.divergence(old), decode) == "timestamp"


def _reach(match: Match, fork: Divergence) -> int:
    """How far the prompt would have hit in a cache that forgets nothing, and can resume anywhere."""
    new = match.new
    reach = min(fork.common, new.num_tokens - 1)
    if new.prompt.checkpoints is None or fork.common == match.old.num_cached:
        return reach
    # No checkpoint is expected in the template's text, or in the first words of a new message that happen to be equal.
    equal_end = int(new.bounds[match.num_equal])
    return equal_end if equal_end < reach < equal_end + BLOCK_TOKENS else reach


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
