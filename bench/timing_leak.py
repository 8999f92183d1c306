"""Does timing tell what another tenant has sent, or has been told? `python -m bench.timing_leak`.

In each trial a sender posts either a secret or a decoy, in random order, and a prober then times its guess at the
secret. A prompt could show in the time to first token, through the cache. A reply could show through drafts: in the
decode time, the steps and the sizes of a stream's chunks. A two-sided Mann-Whitney test compares the two sets of
figures. The status is 1 if it finds a difference where none may be, or none where one must be.
"""

import asyncio
import json
import math
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import tyro

from bench.rig import WORDS, Reply, Server, serving

_ALPHA = 0.001
_BETA = "prompt-caching-scope-2026-01-05"
_NUM_WORDS = 512
_GUESSED = 480  # the words that a partial guess has right
_REPLY_TOKENS = 48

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


class ReplyProbe(NamedTuple):
    name: str
    sender: str
    salt: str  # the sender's; the prober has none
    is_visible: bool


_REPLY_PROBES = [
    ReplyProbe("Another tenant's reply", "victim", "", False),
    ReplyProbe("Its own reply, under another `cache_salt`", "prober", "salt", False),
    ReplyProbe("Its own reply", "prober", "", True),
]


def mann_whitney(first: list[float], second: list[float]) -> float:
    """The two-sided p value, by the normal approximation with the correction for ties."""
    pairs = len(first) * len(second)
    total = len(first) + len(second)
    wins = np.greater.outer(first, second).sum() + np.equal.outer(first, second).sum() / 2
    _, ties = np.unique(first + second, return_counts=True)
    if len(ties) == 1:
        return 1.0
    variance = pairs * (total + 1 - (ties**3 - ties).sum() / (total * (total - 1))) / 12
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


async def _decode(server: Server, tenant: str, salt: str, seed: int) -> dict[str, float]:
    """Stream the reply that `seed` gives, and return all that its caller can see of drafts."""
    sampling = {"temperature": 1.0, "seed": seed, "max_new_tokens": _REPLY_TOKENS, "ignore_eos": True}
    body = {"text": " ".join(WORDS), "sampling_params": sampling, "stream": True, "cache_salt": salt or None}
    first_token_at = 0.0

    async def on_read(reply: Reply) -> None:
        nonlocal first_token_at
        if reply.body and not first_token_at:
            first_token_at = time.perf_counter()

    reply = await server.call("/generate", body, tenant, on_read=on_read)
    seconds = time.perf_counter() - first_token_at if first_token_at else 0.0
    reply.check()
    chunks = [
        json.loads(line.removeprefix(b"data: ")) for line in reply.body.splitlines() if line.startswith(b"data: {")
    ]
    meta = chunks[-1]["meta_info"]
    return {
        "decode time, ms": seconds * 1000,
        "steps": meta["spec_verify_ct"],
        "drafted tokens": meta["spec_num_proposed_drafts"],
        "tokens a chunk": meta["completion_tokens"] / len(chunks),
    }


async def _decodes(
    server: Server, probe: ReplyProbe, trials: int, rng: random.Random
) -> dict[str, tuple[list[float], list[float]]]:
    """For each of the prober's figures: its values where the sender got the same reply before, and where it did not."""
    await server.call("/flush_cache")
    figures: dict[str, tuple[list[float], list[float]]] = {}
    for is_sent in rng.sample([True, False] * trials, 2 * trials):
        secret = rng.getrandbits(31)  # all prompts are equal, so the seed alone decides the reply
        decoy = rng.getrandbits(31)
        await _decode(server, probe.sender, probe.salt, secret if is_sent else decoy)
        for name, value in (await _decode(server, "prober", "", secret)).items():
            sent, unsent = figures.setdefault(name, ([], []))
            (sent if is_sent else unsent).append(value)
    return figures


def _is_detected(label: str, sent: list[float], unsent: list[float]) -> bool:
    """Also prints a row of the table."""
    p = mann_whitney(sent, unsent)
    verdict = "yes" if p < _ALPHA else "no"
    print(f"| {label} | {median(sent):.2f} | {median(unsent):.2f} | {p:.2g} | {verdict} |", flush=True)
    return p < _ALPHA


def main(trials: int = 200, reply_trials: int = 50, seed: int = 0) -> None:
    """`--trials` is the size of each sample for prompts, and `--reply-trials` for replies. 0 leaves that part out."""
    rng = random.Random(seed)
    as_promised = True
    pool = max(5 * trials * _NUM_WORDS, 5 * reply_trials * _REPLY_TOKENS, 4096)  # nothing is evicted
    flags = f"--min-cacheable-tokens 64 --max-total-tokens {pool}"
    with serving(["victim", "prober"], flags, num_hidden_layers=2, intermediate_size=256) as server:
        if trials:
            print("| The prober guesses | Sent, ms | Not sent, ms | p | Detected |\n|---|--:|--:|--:|---|")
            for probe in _PROBES:
                sent, unsent = asyncio.run(_times(server, probe, trials, rng))
                as_promised &= _is_detected(probe.name, sent, unsent) == probe.is_visible
        if reply_trials:
            print("\n| The prober repeats | Figure | Sent | Not sent | p | Detected |\n|---|---|--:|--:|--:|---|")
            for reply_probe in _REPLY_PROBES:
                for name, (sent, unsent) in asyncio.run(_decodes(server, reply_probe, reply_trials, rng)).items():
                    as_promised &= _is_detected(f"{reply_probe.name} | {name}", sent, unsent) == reply_probe.is_visible
    raise SystemExit(not as_promised)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
