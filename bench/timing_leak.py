"""Does the time to first token tell what another tenant has sent? `python -m bench.timing_leak`.

In each trial a sender posts either a secret or a decoy, in random order, and a prober then times its guess at the
secret. A two-sided Mann-Whitney test compares the two sets of times. The status is 1 if it finds a difference where
none may be, or none where one must be.
"""

import asyncio
import math
import random
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import tyro

from bench.rig import WORDS, Server, serving

_ALPHA = 0.001
_BETA = "prompt-caching-scope-2026-01-05"
_NUM_WORDS = 512
_GUESSED = 480  # the words that a partial guess has right

Words = list[str]


def _body(words: Words, scope: str) -> dict[str, Any]:
    system = [{"type": "text", "text": " ".join(words), "cache_control": {"type": "ephemeral", "scope": scope}}]
    return {"system": system, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


class Probe(NamedTuple):
    name: str
    sender: str
    scope: str
    guess: Callable[[Words], Words]  # what the prober sends, given the secret
    is_visible: bool  # whether the contract lets the prober see a hit


_PROBES = [
    Probe("Another tenant's prompt", "victim", "org", list, False),
    Probe("Its global prefix, with a wrong end", "victim", "global", lambda w: w[:_GUESSED] + ["no"] * 32, False),
    Probe("Its global prefix, cut short", "victim", "global", lambda w: w[:_GUESSED], False),
    Probe("Its whole global prefix", "victim", "global", list, True),
    Probe("The prober's own prompt", "prober", "org", list, True),
]


def mann_whitney(first: list[float], second: list[float]) -> float:
    """The two-sided p value, by the normal approximation. Times have no ties."""
    pairs = len(first) * len(second)
    wins = int(np.greater.outer(first, second).sum())
    variance = pairs * (len(first) + len(second) + 1) / 12
    return math.erfc(abs(wins - pairs / 2) / math.sqrt(2 * variance))


async def _times(server: Server, probe: Probe, trials: int, rng: random.Random) -> tuple[list[float], list[float]]:
    """The prober's times in milliseconds: where the secret was sent before, and where a decoy was."""
    await server.call("/flush_cache")
    times: dict[bool, list[float]] = {True: [], False: []}
    for is_sent in rng.sample([True, False] * trials, 2 * trials):
        secret = rng.choices(WORDS, k=_NUM_WORDS)
        decoy = rng.choices(WORDS, k=_NUM_WORDS)
        sent = _body(secret if is_sent else decoy, probe.scope)
        guess = _body(probe.guess(secret), probe.scope)
        reply = await server.call("/v1/messages", sent, probe.sender, beta=_BETA)
        reply.check()
        reply = await server.call("/v1/messages", guess, "prober", beta=_BETA)
        reply.check()
        times[is_sent].append(reply.seconds * 1000)
    return times[True], times[False]


def main(trials: int = 200, seed: int = 0) -> None:
    """`--trials` is the size of each sample."""
    rng = random.Random(seed)
    as_promised = True
    flags = f"--min-cacheable-tokens 64 --max-total-tokens {5 * trials * _NUM_WORDS}"
    with serving(["victim", "prober"], flags, num_hidden_layers=2, intermediate_size=256) as server:
        print("| The prober guesses | Sent, ms | Not sent, ms | p | Detected |\n|---|--:|--:|--:|---|")
        for probe in _PROBES:
            sent, unsent = asyncio.run(_times(server, probe, trials, rng))
            p = mann_whitney(sent, unsent)
            as_promised &= (p < _ALPHA) == probe.is_visible
            verdict = "yes" if p < _ALPHA else "no"
            print(f"| {probe.name} | {median(sent):.2f} | {median(unsent):.2f} | {p:.2g} | {verdict} |", flush=True)
    raise SystemExit(not as_promised)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
