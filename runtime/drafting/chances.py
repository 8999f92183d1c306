"""Estimates the chance that a drafted token is accepted: a logistic regression that learns as the output arrives.

A token's log-odds start from the length of the match before it. To that are added learned weights: for the source at
that length, for how the match was found, for the token, for the token before it, and for the source in this request.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum
from math import log, tanh

from runtime.drafting.draft import NO_DRAFT, Draft


class Source(IntEnum):
    PREDICTION = 0
    HISTORY = 1
    PROMPT = 2
    OUTPUT = 3


class Support(IntEnum):
    """What speaks for a match, besides its length."""

    FOLLOWED = 0  # nothing was looked up: the match goes on
    RESUMED = 1  # it lies just after the place where a long match broke
    CONTESTED = 2  # another match goes on differently
    ALONE = 3
    CONFIRMED = 4  # other matches go on in the same way


LONG_MATCH = 8  # a match this long speaks for itself, and is followed without a look for a better one

_LONGEST = 511  # longer matches count as this long
_EVEN_LENGTH = 3.0  # before anything is learned, a match of this length goes on half of the time
_PRIOR = [log((length + 0.25) / _EVEN_LENGTH) for length in range(_LONGEST + 1)]
_RATE = 0.1  # how far one outcome moves a weight

# Where each kind of weight lies in the array. Tokens share slots, which keeps a small history small.
_TOKEN_SLOTS = 512
_LENGTH_SLOTS = _LONGEST.bit_length() + 1
_BY_PREVIOUS = _TOKEN_SLOTS
_BY_SUPPORT = _BY_PREVIOUS + _TOKEN_SLOTS
_BY_LENGTH = _BY_SUPPORT + len(Support)


def new_weights() -> "array[float]":
    """What is learned for one tenant and namespace."""
    weights = array("f", [0.0]) * (_BY_LENGTH + len(Source) * _LENGTH_SLOTS)
    weights[_BY_SUPPORT + Support.RESUMED] = 1.0  # a copy mostly goes on after an edit
    return weights


class ChanceModel:
    """Rates the guesses of one request. It learns from every token that it rated, even if no step checked that."""

    __slots__ = ("_biases", "_rated", "_source")

    def __init__(self) -> None:
        self._biases = [0.0] * len(Source)
        self._source = Source.PROMPT
        self._rated: list[tuple[int, float, int, int, int, int]] = []  # a token, its chance, and its four slots

    def rate(
        self,
        weights: "array[float]",
        guess: Sequence[int],
        previous: int,
        source: Source,
        length: int,
        support: Support,
        least_chance: float,
    ) -> Draft:
        """The part of `guess` that is likely enough. It follows a match of `length` tokens, the last `previous`."""
        self._source = source
        self._rated = rated = []
        bias = self._biases[source]
        lengths = _BY_LENGTH + source * _LENGTH_SLOTS
        by_support = _BY_SUPPORT + support
        supported = LONG_MATCH if support is Support.RESUMED else 0  # other support is for the first token only
        tokens = []
        chances = []
        chance_of_all = 1.0
        for token in guess:
            if token < 0:
                break
            if length > _LONGEST:
                length = _LONGEST
            by_length = lengths + length.bit_length()
            by_token = token % _TOKEN_SLOTS
            by_previous = _BY_PREVIOUS + previous % _TOKEN_SLOTS
            learned = weights[by_length] + weights[by_support] + weights[by_token] + weights[by_previous]
            chance = 0.5 + 0.5 * tanh(0.5 * (_PRIOR[length] + bias + learned))  # a sigmoid that cannot overflow
            rated.append((token, chance, by_length, by_support, by_token, by_previous))
            chance_of_all *= chance
            if chance_of_all < least_chance:
                break
            tokens.append(token)
            chances.append(chance_of_all)
            previous = token
            length += 1
            if length >= supported:
                by_support = _BY_SUPPORT  # that of FOLLOWED
        return Draft(tokens, chances) if tokens else NO_DRAFT

    def learn(self, weights: "array[float]", actual: Sequence[int]) -> None:
        """`actual` came after the last guess. What was guessed beyond the first wrong token tells nothing."""
        for (token, chance, by_length, by_support, by_token, by_previous), right in zip(self._rated, actual):  # noqa: B905
            step = _RATE * ((token == right) - chance)
            weights[by_length] += step
            weights[by_support] += step
            weights[by_token] += step
            weights[by_previous] += step
            self._biases[self._source] += step
            if token != right:
                break
        self._rated = []
