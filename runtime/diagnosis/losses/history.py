"""One tenant's recent turns, bounded in number and in bytes. A lookup looks at a few dozen, however many there are."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice

from runtime.diagnosis.losses.turns import NewTurn, PastTurn, Turn

MAX_TURNS = 8192
MAX_BYTES = 32 << 20  # about 150 conversations of 128k tokens

_NEWEST_PER_CLUE = 4
_FILED_MESSAGES = 4  # a turn is filed under so many of its last messages
_SOUGHT_MESSAGES = 8


class History:
    def __init__(self) -> None:
        # These dicts serve as sets that keep their order, oldest first.
        self._turns: dict[PastTurn, None] = {}
        self._by_clue: dict[Hashable, dict[PastTurn, None]] = {}
        self._openings: set[PastTurn] = set()  # first turns that have not gone on, so that they may be retried
        self._num_bytes = 0

    def candidates(self, new: NewTurn) -> list[PastTurn]:
        """The turns that may be of the same conversation, the likeliest first. A rare clue counts for more."""
        # An earlier prompt ended ahead of the last reply, or is this very one.
        ends = [len(new.messages)] if new.last_reply is None else [new.last_reply, len(new.messages)]
        weights: defaultdict[PastTurn, float] = defaultdict(float)
        for clue in _clues(new, ends, _SOUGHT_MESSAGES):
            turns = self._by_clue.get(clue, {})
            for turn in islice(reversed(turns), _NEWEST_PER_CLUE):
                if new.last_reply is not None or turn in self._openings:
                    weights[turn] += 1 / len(turns)
        return sorted(weights, key=lambda turn: -weights[turn])

    def add(self, turn: PastTurn, previous: PastTurn | None) -> None:
        """A turn replaces the previous one if it has all of that, so a conversation mostly takes the room of one."""
        if previous and turn.last_reply is not None:
            self._openings.discard(previous)
        if previous and previous in self._turns and _contains(turn, previous):
            self._drop(previous)
            turn = replace(turn, checkpoints=turn.checkpoints | previous.checkpoints)
        if turn.num_bytes > MAX_BYTES:
            return
        self._turns[turn] = None
        if turn.last_reply is None:
            self._openings.add(turn)
        self._num_bytes += turn.num_bytes
        for clue in _clues(turn, [turn.num_sent], _FILED_MESSAGES):
            self._by_clue.setdefault(clue, {})[turn] = None
        while len(self._turns) > MAX_TURNS or self._num_bytes > MAX_BYTES:
            self._drop(next(iter(self._turns)))

    def _drop(self, turn: PastTurn) -> None:
        del self._turns[turn]
        self._openings.discard(turn)
        self._num_bytes -= turn.num_bytes
        for clue in _clues(turn, [turn.num_sent], _FILED_MESSAGES):
            del self._by_clue[clue][turn]
            if not self._by_clue[clue]:
                del self._by_clue[clue]


def _clues(turn: Turn, prompt_ends: list[int], num_last: int) -> list[Hashable]:
    """What two turns of a conversation may have in common. `prompt_ends` counts messages."""
    clues: list[Hashable] = []
    for end in prompt_ends:
        clues += [turn.chain[end + 1 : end + 2], (turn.chain[end], turn.head, turn.setting.namespace), turn.chain[end]]
    clues += [message.content for message in (*reversed(turn.messages[-num_last:]), *turn.messages[:1])]
    clues += [turn.key, turn.head, turn.system.content, *turn.likenesses]
    return [clue for clue in dict.fromkeys(clues) if clue]


def _contains(turn: PastTurn, previous: PastTurn) -> bool:
    is_same_setting = (turn.head, turn.setting, turn.key) == (previous.head, previous.setting, previous.key)
    return is_same_setting and turn.chain[: len(previous.chain)] == previous.chain
