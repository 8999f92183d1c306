"""Runs the drafter without a scheduler, on outputs that are known."""

import random
from array import array

from radix.tokens import pack


def noise(seed, count):
    """Tokens that next to never repeat."""
    rng = random.Random(seed)
    return [rng.randrange(100_000) for _ in range(count)]


def decode(drafter, prompt, output, owner=("a", ""), prediction=(), most=8, least_chance=0.0):
    """Run one request to its end. For each step: how much was output before it, its draft, and how much was right."""
    guesser = drafter.open(*owner, len(prompt), pack(prediction))
    tokens = array("i", prompt)
    steps = []
    while (done := len(tokens) - len(prompt)) < len(output):
        draft = guesser.propose(tokens, most, least_chance)
        ahead = output[done : done + len(draft.tokens) + 1]
        right = next((i for i, token in enumerate(ahead) if draft.tokens[i : i + 1] != [token]), len(ahead))
        steps.append((done, draft, right))
        tokens.extend(ahead[: right + 1])
    guesser.remember(tokens)
    return steps


def remember(drafter, output, owner=("a", "")):
    drafter.open(*owner, 0).remember(output)


def recalls(drafter, output, owner=("a", "")):
    """Whether the start of an earlier output brings back what followed. It adds nothing to the history."""
    return drafter.open(*owner, 8).propose(output[:8], 4).tokens == output[8:12]
