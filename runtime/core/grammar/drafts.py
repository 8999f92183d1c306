"""Drafts under a grammar: the tokens that it forces, and a guess as far as it allows that, with a mask after each.

A draft is walked on a copy of the request's guide, by the very calls that decoding would make. So its masks are the
same. The walk runs on a thread, because a call into llguidance cannot be interrupted: a mask that is slow, or that
fails, then only ends the draft. The model may never reach that position.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import NamedTuple

from runtime.core.grammar.guide import Guide
from runtime.drafting.draft import Draft
from runtime.scheduling.masks import Masked

# Forced text ends in a token such as ` "`, which the model could also join with what follows. It seldom does.
_LIKELY_CHANCE = 0.8


class Position(NamedTuple):
    token: int
    chance: float
    guide: Guide  # once it has taken in the token


class Progress:
    """How far a request has come in its grammar, and the positions of its last draft."""

    def __init__(self, guide: Guide) -> None:
        guide.next_mask(None)
        self.guide = guide
        self.ahead: deque[Position] = deque()

    def take(self, token: int) -> None:
        """Take in a token that was kept. If it was drafted, its mask has been computed already."""
        if self.ahead and self.ahead[0].token == token:
            self.guide = self.ahead.popleft().guide
        else:
            self.ahead.clear()
            self.guide.next_mask(token)

    def masked(self) -> Masked:
        masks = [self.guide.mask, *(each.guide.mask for each in self.ahead)]
        return Masked(masks, Draft([each.token for each in self.ahead], [each.chance for each in self.ahead]))


class Walker:
    """Walks one draft at a time, for all the requests of a process."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def walk(self, guide: Guide, guess: Draft, most: int, until_s: float) -> list[Position]:
        """The positions that are ready when `time.process_time()` reaches `until_s`."""
        is_busy = self._last is not None and not self._last.done()  # with a slow mask of an earlier draft
        if is_busy or not most or not (guess.tokens or guide.has_few_choices) or time.process_time() >= until_s:
            return []
        positions: list[Position] = []

        def collect(own: Guide) -> None:
            for position in islice(_positions(own, guess), most):
                positions.append(position)
                if time.process_time() >= until_s:
                    return

        self._last = self._thread.submit(collect, guide.copy())  # an error stays in the future, unread
        while not self._last.done() and (left_s := until_s - time.process_time()) > 0:
            wait([self._last], left_s)
        return positions.copy()


def _positions(guide: Guide, guess: Draft) -> Iterator[Position]:
    """Moves `guide` along the draft. An ending token is left out, since nothing needs to be sampled after it."""
    guessed = _with_own_chances(guess)
    chance = 1.0
    while True:
        guessed_token, guessed_chance = next(guessed, (None, 0.0))
        token = guide.forced_token()
        if token is None and guessed_token is not None and guide.allows(guessed_token):
            token = guessed_token
            chance *= guessed_chance
        elif token is None:
            token = guide.likely_token()
            chance *= _LIKELY_CHANCE
        if token is None or guide.is_ending(token):
            return
        if token != guessed_token:
            guessed = iter(())  # the rest of the guess follows another token
        guide.next_mask(token)
        yield Position(token, chance, guide.copy())


def _with_own_chances(guess: Draft) -> Iterator[tuple[int, float]]:
    """Each token, and its chance given that those before it are right."""
    before = 1.0
    for token, chance in zip(guess.tokens, guess.chances, strict=True):
        yield token, (min(chance / before, 1.0) if before else 0.0)
        before = chance
