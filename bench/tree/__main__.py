"""The tree's cost in microseconds, beside SGLang's Python and Rust trees if SGLang is installed."""

import gc
import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Protocol

import tyro

from radix import RadixCache, pack

_KEY_TOKENS = 8192
_LEAF_TOKENS = 16
_MAX_PEER_LEAVES = 20_000  # their cost grows with the tree, and a larger one would take minutes


class Tree(Protocol):
    def insert(self, tokens: Sequence[int]) -> None: ...
    def matcher(self, tokens: Sequence[int]) -> Callable[[], int]: ...
    def evictor(self, count: int) -> Callable[[], int]: ...


class OurTree:
    def __init__(self, capacity: int) -> None:
        self._cache = RadixCache(capacity)

    def insert(self, tokens: Sequence[int]) -> None:
        self._cache.insert(tokens)

    def matcher(self, tokens: Sequence[int]) -> Callable[[], int]:
        key, match = pack(tokens), self._cache.match_prefix
        return lambda: match(key).length

    def evictor(self, count: int) -> Callable[[], int]:
        return partial(self._cache.evict, count)


def matching(make: Callable[[int], Tree], depth: int, /) -> Callable[[], float]:
    """A path of `depth` nodes, each with a sibling. A match counts as a use; no tree gathers the slots."""
    tree, tokens = make(2 * _KEY_TOKENS), list(range(_KEY_TOKENS))
    tree.insert(tokens)
    for level in range(1, depth):
        tree.insert([*tokens[: level * _KEY_TOKENS // depth], 10**6])
    match = tree.matcher(tokens)
    assert match() == _KEY_TOKENS

    def measure() -> float:
        started = time.perf_counter()
        for _ in range(200):
            match()
        return (time.perf_counter() - started) / 200

    return measure


def evicting(make: Callable[[int], Tree], num_leaves: int, /) -> Callable[[], float]:
    """One call frees one leaf. The tree is refilled, untimed, after each."""
    tree, firsts = make((num_leaves + 1) * _LEAF_TOKENS), iter(range(2**31))
    for _ in range(num_leaves):
        tree.insert([next(firsts)] * _LEAF_TOKENS)
    evict = tree.evictor(_LEAF_TOKENS)

    def measure() -> float:
        total = 0.0
        for _ in range(10):
            started = time.perf_counter()
            freed = evict()
            total += time.perf_counter() - started
            assert freed == _LEAF_TOKENS
            tree.insert([next(firsts)] * _LEAF_TOKENS)
        return total / 10

    return measure


def main(rounds: int = 15) -> None:
    trees: dict[str, Callable[[int], Tree]] = {"radixserve": OurTree}
    if importlib.util.find_spec("sglang"):
        from bench.tree.sglang import SGLangTree

        trees |= {"SGLang Python": partial(SGLangTree, rust=False), "SGLang Rust": partial(SGLangTree, rust=True)}
    rows = [
        *((f"Match 8,192 tokens over {depth} nodes", matching, depth) for depth in (8, 64)),
        *((f"Evict one of {count:,} leaves", evicting, count) for count in (200, 20_000, 200_000)),
    ]
    print("| µs |", " | ".join(trees), "|\n|---|" + "--:|" * len(trees))
    for title, prepare, size in rows:
        measures = [prepare(make, size) for make in (trees.values() if size <= _MAX_PEER_LEAVES else [OurTree])]
        gc.collect()
        ours, *theirs = map(median, zip(*([measure() for measure in measures] for _ in range(rounds)), strict=True))
        cells = [f"{ours * 1e6:.1f}", *(f"{other * 1e6:,.1f} ({other / ours:,.1f}x)" for other in theirs)]
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
