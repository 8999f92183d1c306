"""python -m tests.support.simulation STEPS [FIRST_SEED [dense | recurrent | window]] [--plain]

Each seed is a world of 1,000 steps. The seed chooses its model, unless one is given, and whether it has prewarms, and
images too. So `1000 SEED` replays one. A world that breaks an invariant is reported, and the others still run.
With `--plain` no world has prewarms or images, which take twice as long.
"""

import argparse
import sys
import traceback
from collections import Counter

from tests.support.simulation import simulate
from tests.support.simulation.coverage import NAMES
from tests.support.simulation.images import ImageWorld
from tests.support.simulation.prewarm import PrewarmWorld
from tests.support.simulation.world import MODELS, World

_WORLD_STEPS = 1000
_KINDS = World, PrewarmWorld, World, ImageWorld  # their number has no factor in common with that of the models
_SEEDS_PER_REPORT = 500


def main(arguments=None):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("model", choices=MODELS, nargs="?")
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args(arguments)
    if options.steps < _WORLD_STEPS:
        parser.error(f"STEPS must be at least {_WORLD_STEPS}")

    models = [options.model] if options.model else MODELS
    kinds = [World] if options.plain else _KINDS
    counts = {model: Counter() for model in models}
    seeds = range(options.first_seed, options.first_seed + options.steps // _WORLD_STEPS)
    failed = []
    for num_done, seed in enumerate(seeds, 1):
        model = models[seed % len(models)]
        try:
            simulate(seed, _WORLD_STEPS, model=model, kind=kinds[seed % len(kinds)], counts=counts[model])
        except Exception:
            traceback.print_exc()
            failed.append(seed)
        if num_done % _SEEDS_PER_REPORT == 0 or num_done == len(seeds):
            verdict = f"seeds {failed} FAILED" if failed else "no invariant was broken"
            print(f"{num_done * _WORLD_STEPS:,} steps, in seeds {seeds[0]} to {seed}: {verdict}")
            print(_table(counts), end="\n\n", flush=True)
    return 1 if failed else 0


def _table(counts):
    width = max(map(len, NAMES))
    lines = [" " * width + "".join(f"{model:>12}" for model in counts)]
    for name in NAMES:
        lines.append(name.ljust(width) + "".join(f"{each[name]:>12,}" for each in counts.values()))
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
