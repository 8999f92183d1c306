"""A caller's prediction of the reply: its tokens, and how many of them appear in what the model wrote.

The count depends only on the two lists of tokens. So it is the same under any load, whatever was drafted.
"""

from collections.abc import Sequence

from radix.tokens import WIDTH, pack
from runtime.prompt.budget import CHARACTERS_PER_TOKEN
from runtime.prompt.marks import well_formed
from runtime.prompt.tokenizer import SLICE_CHARACTERS, Tokenizer

# Long runs are matched first, so that a chance match cannot break one up. Runs below the last length are chance.
_RUN_LENGTHS = 12, 3


def encode_prediction(
    tokenizer: Tokenizer, text: str, max_tokens: int, *, starts_reply: bool
) -> tuple[list[int], bool]:
    """The first tokens of the text, and whether it has more. Control strings in it are plain text."""
    head = well_formed(text[: CHARACTERS_PER_TOKEN * max_tokens])
    overflow = tokenizer.find_overflow(head, max_tokens) if len(head) > SLICE_CHARACTERS else None
    end = overflow[0] if overflow else len(head)
    ids = tokenizer.encode_plain(head[:end], is_first=starts_reply)
    is_cut = len(ids) > max_tokens or len(text) > CHARACTERS_PER_TOKEN * max_tokens or end < len(head)
    return ids[:max_tokens], is_cut


def count_accepted(prediction: bytes, outputs: Sequence[Sequence[int]]) -> int:
    """The predicted tokens that appear in each output, added up. The time is linear in the number of all tokens."""
    num_predicted = len(prediction) // WIDTH
    if not num_predicted:
        return 0
    indexes = [_RunIndex(prediction, min(length, num_predicted)) for length in _RUN_LENGTHS]
    total = 0
    for output in outputs:
        pairing = _Pairing(prediction, pack(output))
        for index in indexes:
            pairing.add_runs(index)
        total += pairing.num_pairs
    return total


def _run(tokens: bytes, start: int, length: int) -> bytes:
    return tokens[start * WIDTH : (start + length) * WIDTH]


class _RunIndex:
    """Where each run of `length` tokens starts in the prediction. Its places form a chain, in order."""

    def __init__(self, prediction: bytes, length: int) -> None:
        self.length = length
        self.first: dict[bytes, int] = {}
        self.next: list[int | None] = [None] * (len(prediction) // WIDTH - length + 1)
        for start in reversed(range(len(self.next))):
            run = _run(prediction, start, length)
            self.next[start] = self.first.get(run)
            self.first[run] = start


class _Pairing:
    """Pairs tokens of one output with equal ones of the prediction. No token is in two pairs."""

    def __init__(self, prediction: bytes, output: bytes) -> None:
        self.num_pairs = 0
        self._prediction = prediction
        self._output = output
        self._is_paired_prediction = bytearray(len(prediction) // WIDTH)
        self._is_paired_output = bytearray(len(output) // WIDTH)

    def add_runs(self, index: _RunIndex) -> None:
        """Pair each unpaired run of the output with its first unpaired place in the prediction, and extend it."""
        length = index.length
        places: dict[bytes, int | None] = {}  # how far each chain has been used up, so that none is walked twice
        for start in range(len(self._is_paired_output) - length + 1):
            if 1 in self._is_paired_output[start : start + length]:
                continue
            run = _run(self._output, start, length)
            place = places.get(run, index.first.get(run))
            while place is not None and 1 in self._is_paired_prediction[place : place + length]:
                place = index.next[place]
            places[run] = place
            if place is not None:
                self._pair_from(place, start)

    def _pair_from(self, place: int, start: int) -> None:
        places = range(place, len(self._is_paired_prediction))
        positions = range(start, len(self._is_paired_output))
        for predicted, written in zip(places, positions, strict=False):
            is_taken = self._is_paired_prediction[predicted] or self._is_paired_output[written]
            if is_taken or _run(self._prediction, predicted, 1) != _run(self._output, written, 1):
                return
            self._is_paired_prediction[predicted] = self._is_paired_output[written] = 1
            self.num_pairs += 1
