"""How the eviction policies compare, and what they and the simulator cost.

python -m bench.eviction traces FOLDER [--scale 2]    hit rates on the three public traces
python -m bench.eviction generated [--seed 1]         hit rates on made-up workloads
python -m bench.eviction replay TRACE [--policy P]    time and memory of simulate, on a trace and on ten of it
python -m bench.eviction leaves                       time of one insertion into a full cache, by its size
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from bench.workloads import WORKLOADS, generate
from radix import RadixCache
from runtime import simulate
from runtime.analysis.sources import TraceLike

CAPACITIES = {
    "mooncake_conversation": [1e6, 3e6, 1e7],
    "mooncake_synthetic": [1e6, 3e6, 1e7],
    "coding_agents": [5e5, 1e6, 3e6],
}


def compare(cases: Iterable[tuple[str, TraceLike, list[int]]]) -> None:
    gains, gaps = [], []
    print(f"{'trace':22} {'capacity':>10} {'lru':>6} {'adaptive':>8} {'belady':>6}")
    for name, trace, capacities in cases:
        rows = simulate(trace, capacities, ["lru", "adaptive", "belady"]).rows
        for capacity in capacities:
            lru, adaptive, belady = (100 * row.hit_rate for row in rows if row.capacity == capacity)
            print(f"{name:22} {capacity:10,} {lru:6.1f} {adaptive:8.1f} {belady:6.1f}", flush=True)
            gains.append(adaptive - lru)
            gaps.append(belady - lru)
    print(f"adaptive closes {sum(gains) / sum(gaps):.1%} of the summed gap; its worst is {min(gains):+.2f} points")


def traces(folder: tyro.conf.Positional[Path], scale: float = 1) -> None:
    """The public traces, at `scale` times the usual capacities."""
    compare(
        (name, folder / f"{name}.jsonl", [int(size * scale) for size in sizes]) for name, sizes in CAPACITIES.items()
    )


def generated(requests: int = 4000, seed: int = 0) -> None:
    """The workloads of bench/workloads.py."""
    compare((name, generate(name, requests, seed), [20_000, 60_000, 200_000]) for name in WORKLOADS)


def replay(trace: tyro.conf.Positional[Path], policy: str = "lru", capacity: str = "3M", times: int = 10) -> None:
    """A Mooncake trace, then `times` copies of it end to end, each with ids of its own."""
    records = [json.loads(line) for line in trace.read_text().splitlines()]
    num_ids, duration = max(max(record["hash_ids"]) for record in records) + 1, records[-1]["timestamp"]
    for copies in dict.fromkeys([1, times]):
        with tempfile.NamedTemporaryFile("w") as file:
            for copy in range(copies):
                for record in records:
                    ids = [id + copy * num_ids for id in record["hash_ids"]]
                    moved = record | {"timestamp": record["timestamp"] + copy * duration, "hash_ids": ids}
                    print(json.dumps(moved), file=file)
            file.flush()
            command = ["-m", "runtime", "simulate", file.name, "--capacity", capacity, "--policy", policy]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
        wall_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        print(f"{copies * len(records):,} requests: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB")


def leaves(counts: tuple[int, ...] = (200, 2000, 20_000)) -> None:
    """Prompts of 64 tokens, half of them seen before."""
    policies: list[Literal["lru", "adaptive"]] = ["lru", "adaptive"]
    for policy in policies:
        for count in counts:
            cache, rng, times = RadixCache(64 * count, policy), np.random.default_rng(0), []
            for number in range(2 * count + 5000):
                key = np.full(64, number - (number % 2 and rng.integers(count)), np.int32).tobytes()
                started = time.thread_time()
                cache.insert(key)
                times.append(1e6 * (time.thread_time() - started))
            full = times[-5000:]
            print(
                f"{policy:8} {count:6,} leaves: mean {np.mean(full):4.0f} us, p99.9 {np.quantile(full, 0.999):5.0f} us"
            )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"traces": traces, "generated": generated, "replay": replay, "leaves": leaves})
