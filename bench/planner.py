"""How well `simulate` agrees with the server whose log it replays.

python -m bench.planner [--seeds N] [--only WORD]

Each case runs the real server with a scripted model: once with ample memory, and once with a pool that is too small.
It prints the server's hit rate in percent, and by how many points the default and the timed replay differ from it.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product

from runtime import simulate
from tests.support.logged_traffic import SHAPES, Traffic, serve

AMPLE = 200_000
_BASE = Traffic(chats=8)
# The traffic, and a pool in which it evicts.
CASES = {
    "long chats": (replace(_BASE, reply=250), 5000),
    "short chats": (replace(_BASE, chats=20, turns=2, system=6, question=6, reply=8), 600),
    "tool loops": (replace(_BASE, tools=True), 5000),
    "three choices, retries": (replace(_BASE, n=3, retries=0.3), 5000),
    "cut replies": (replace(_BASE, ending="mixed"), 2400),
    "markers": (replace(_BASE, marked=True), 3000),
    "rewriting, no prewarm": (replace(_BASE, rewrites=True, prewarm=False), 3000),
    "rewriting, prewarm": (replace(_BASE, rewrites=True), 3000),
    "rewriting, no pauses": (replace(_BASE, rewrites=True, waits_for_prewarm=False, step_s=0.0003), 3000),
    "four clients": (replace(_BASE, chats=3, clients=4, step_s=0.0003), 5000),
    "four clients, rewriting": (replace(_BASE, chats=3, clients=4, rewrites=True, waits_for_prewarm=False), 5000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="", help="only the cases whose names have this")
    args = parser.parse_args()
    print(f"{'':36}{'ample':>8}{'default':>8}{'timed':>8}{'evicting':>10}{'default':>8}{'timed':>8}")
    for (name, (traffic, small)), shape, seed in product(CASES.items(), SHAPES, range(args.seeds)):
        if args.only not in f"{name}, {shape}":
            continue
        line = f"{f'{name}, {shape}':36}"
        for capacity, width in (AMPLE, 8), (small + 8 * SHAPES[shape].get("checkpoint_slots", 0), 10):
            with tempfile.TemporaryDirectory() as folder:
                log, served = serve(folder, traffic, capacity, shape, seed)
                line += f"{100 * served:{width}.2f}"
                for timed in False, True:
                    line += f"{100 * (simulate(log, capacity, timed=timed).rows[0].hit_rate - served):+8.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
