"""Drafters that know what a request will say, and get as much of it wrong as a test likes."""

import random
from itertools import takewhile

from runtime.drafting.draft import Draft


class FreeRows:
    """In place of the measured cost of a row, so that every draft pays."""

    last_step_s = 0.0

    def __init__(self, plans_ahead=False):
        pass

    def least(self, num_decodes):
        return 1e-6

    def slowdown(self, num_decodes, num_drafted):
        return 0.5

    def measured(self, num_decodes, num_drafted, seconds):
        pass


def draft_with(scheduler, drafter):
    scheduler.speculation.drafter = drafter
    scheduler.speculation.row_cost = FreeRows()


class Oracle:
    """Drafts from `texts`: lists of a prompt's tokens and then its output's. Any other sequence gets random drafts.

    Each token is right with the chance `accuracy`, and otherwise sure to be wrong. `lengths` are chosen from at random.
    """

    def __init__(self, texts, vocab, accuracy=1.0, lengths=(99,), seed=0):
        self.texts = texts
        self.vocab = vocab
        self.accuracy = accuracy
        self.lengths = lengths
        self.rng = random.Random(seed)

    def open(self, tenant, namespace, num_prompt, prediction=b""):
        return self

    def flush(self):
        pass

    def remember(self, tokens):
        pass

    def propose(self, tokens, most, least_chance=0.0):
        known = list(tokens)
        length = min(self.rng.choice(self.lengths), most)
        text = next((text for text in reversed(self.texts) if text[: len(known)] == known), [])
        right = list(takewhile(lambda token: token >= 0, text[len(known) : len(known) + length]))  # up to an image
        right += [self.rng.randrange(self.vocab) for _ in range(length - len(right))]
        return Draft([self._blur(token) for token in right], [1.0] * length)

    def _blur(self, token):
        if self.rng.random() < self.accuracy:
            return token
        return (token + self.rng.randrange(1, self.vocab)) % self.vocab
