"""Times the drafter alone at several lengths of context, to show that a token's cost does not grow with it."""

import time
from array import array
from itertools import chain, cycle, islice
from pathlib import Path
from typing import NamedTuple

import tyro

from bench.speculation.replay import count_accepted, load
from runtime.config import DEFAULT_MODEL
from runtime.drafting.drafter import Drafter

_OUTPUT_TOKENS = 4000
_MAX_DRAFT = 8
_LEAST_CHANCE = 0.15
_REPEATS = 3  # the fastest counts


class Cost(NamedTuple):
    token_us: float
    draft_us: float
    first_ms: float  # the first draft, which indexes the prompt


def measure(context: list[int], output: list[int]) -> Cost:
    """`context` is both the request's prompt and its tenant's earlier output."""
    drafter = Drafter()
    drafter.open("tenant", "", 0).remember(context)
    guesser = drafter.open("tenant", "", len(context))
    tokens = array("i", context)
    times = []
    done = 0
    while done < len(output):
        started = time.thread_time()
        draft = guesser.propose(tokens, _MAX_DRAFT, _LEAST_CHANCE).tokens
        times.append(time.thread_time() - started)
        gained = count_accepted(draft, output, done) + 1
        tokens.extend(output[done : done + gained])
        done += gained
    first, *later = times
    return Cost(sum(later) / len(output) * 1e6, sum(later) / len(later) * 1e6, first * 1e3)


def main(
    file: tyro.conf.Positional[Path],
    lengths: tuple[int, ...] = (1_000, 10_000, 100_000, 1_000_000),
    model: str = DEFAULT_MODEL,
) -> None:
    """CPU time of the drafter for a token, as the prompt and the tenant's earlier output grow.

    Args:
        file: A trace, as for `replay`. Its inputs make the context, and its outputs are decoded.
        lengths: The tokens in the prompt, and in the earlier output.
        model: Only its tokenizer is used.
    """
    if min(lengths, default=0) < 1:
        raise SystemExit("--lengths takes one or more numbers of tokens, each at least 1")
    requests = load(file, model)
    output = list(islice(cycle(chain.from_iterable(request.output for request in requests)), _OUTPUT_TOKENS))
    inputs = [token for request in requests for token in request.prompt] or output
    texts = {"The trace": (inputs, output), "One token, repeated": ([7], [7] * _OUTPUT_TOKENS)}
    print("| Text | Context | µs a token | µs a draft | First draft, ms |\n|---|--:|--:|--:|--:|")
    for name, (filler, decoded) in texts.items():
        for length in lengths:
            context = list(islice(cycle(filler), length))
            cost = min(measure(context, decoded) for _ in range(_REPEATS))
            print(f"| {name} | {length:,} | {cost.token_us:.1f} | {cost.draft_us:.1f} | {cost.first_ms:.1f} |")
