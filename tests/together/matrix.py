"""The pairwise matrix: a short list of cases in which each value of a feature meets each value of every other.

`python -m tests.together.matrix` prints it.
"""

import os
import random
from itertools import combinations, product
from typing import NamedTuple

RUNS_ALL = os.environ.get("TOGETHER") == "all"  # `make together` sets it


class Case(NamedTuple):
    kind: str
    weights: str
    kv: str
    drafts: str
    tier: str
    ranks: str
    replicas: str
    protocol: str

    def __str__(self):
        return "-".join(self)


# For ranks and replicas the first value is the one that starts no process.
VALUES = Case(
    kind=("dense", "experts", "recurrent", "window", "vision"),
    weights=("w16", "int8", "int4", "gguf", "fp8", "compressed", "awq", "gptq", "mxfp4", "nvfp4"),
    kv=("kv16", "kv8"),
    drafts=("drafts", "nodrafts"),
    tier=("notier", "host", "disk"),
    ranks=("rank1", "tp2", "pp2"),
    replicas=("dp1", "dp2"),
    protocol=("messages", "chat", "responses", "completions", "generate"),
)

# test_refusals.py shows what a user who tries one of these is told.
IMPOSSIBLE = {
    frozenset({"vision", "gguf"}): "a GGUF file holds only the language model, and its mmproj file is refused",
    frozenset({"vision", "completions"}): "a completion's body has no place for an image",
}

# The ordinary suite runs only these. Every value is in one of them.
SAMPLE = [
    Case("dense", "gguf", "kv8", "drafts", "disk", "rank1", "dp1", "completions"),
    Case("dense", "awq", "kv16", "nodrafts", "host", "rank1", "dp2", "responses"),
    Case("experts", "fp8", "kv16", "drafts", "notier", "rank1", "dp1", "messages"),
    Case("experts", "int4", "kv8", "nodrafts", "disk", "rank1", "dp1", "generate"),
    Case("recurrent", "w16", "kv8", "drafts", "host", "pp2", "dp1", "chat"),
    Case("recurrent", "gptq", "kv16", "drafts", "disk", "rank1", "dp1", "responses"),
    Case("recurrent", "nvfp4", "kv16", "nodrafts", "notier", "rank1", "dp1", "completions"),
    Case("window", "int8", "kv8", "drafts", "host", "tp2", "dp1", "chat"),
    Case("window", "mxfp4", "kv8", "drafts", "disk", "rank1", "dp1", "generate"),
    Case("vision", "compressed", "kv8", "drafts", "disk", "rank1", "dp1", "chat"),
]

_STARTS_PROCESSES = {"tp2", "pp2", "dp2", "vision"}
_TRIES = 40


def pairs_in(values):
    return set(map(frozenset, combinations(values, 2)))


def all_pairs():
    return [frozenset(pair) for one, other in combinations(VALUES, 2) for pair in product(one, other)]


def generate():
    """Add to the sample, case by case, the best of a few that are built around a pair which is still missing."""
    rng = random.Random(0)
    cases = list(SAMPLE)
    missing = set(all_pairs()).difference(IMPOSSIBLE, *map(pairs_in, cases))
    for pair in all_pairs():
        if pair in missing:
            tries = [_case_around(pair, missing, rng) for _ in range(_TRIES)]
            cases.append(max(tries, key=lambda case: _worth(case, missing)))
            missing -= pairs_in(cases[-1])
    return cases


def _case_around(pair, missing, rng):
    """Give the other features their values in a random order, each time the one that is worth most."""
    chosen = set(pair)
    for values in rng.sample(VALUES, len(VALUES)):
        if chosen.isdisjoint(values):
            options = [chosen | {value} for value in rng.sample(values, len(values))]
            possible = [option for option in options if pairs_in(option).isdisjoint(IMPOSSIBLE)]
            chosen = max(possible, key=lambda option: _worth(option, missing))
    return Case(*(value for values in VALUES for value in values if value in chosen))


def _worth(values, missing):
    """The new pairs, and then the fewest processes."""
    return len(pairs_in(values) & missing), -len(_STARTS_PROCESSES.intersection(values))


if __name__ == "__main__":
    print(*generate(), sep="\n")
