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
from typing import Any, Literal

import numpy as np
import tyro

from bench.workloads import WORKLOADS, generate
from radix import RadixCache
from runtime import simulate
from runtime.analysis.traces.sources import TraceLike

CAPACITIES = {
    "mooncake_conversation": [1e6, 3e6, 1e7],
    "mooncake_synthetic": [1e6, 3e6, 1e7],
    "coding_agents": [5e5, 1e6, 3e6],
}
_PROMPT_TOKENS = 64
_TIMED_INSERTIONS = 5000


def compare(cases: Iterable[tuple[str, TraceLike, list[int]]]) -> None:
    """Print each policy's hit rate for each (name, trace, capacities)."""
    gains = []  # of adaptive over LRU
    gaps = []  # between LRU and the optimum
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


def _write_copies(records: list[dict[str, Any]], copies: int, path: Path) -> None:
    """Write a trace several times end to end. Each copy has ids of its own, so it hits no other."""
    num_ids = max(max(record["hash_ids"]) for record in records) + 1
    duration = records[-1]["timestamp"]
    with path.open("w") as file:
        for copy in range(copies):
            for record in records:
                ids = [id + copy * num_ids for id in record["hash_ids"]]
                moved = record | {"timestamp": record["timestamp"] + copy * duration, "hash_ids": ids}
                print(json.dumps(moved), file=file)


def replay(trace: tyro.conf.Positional[Path], policy: str = "lru", capacity: str = "3M", times: int = 10) -> None:
    """A Mooncake trace, then `times` copies of it end to end, each with ids of its own."""
    records = [json.loads(line) for line in trace.read_text().splitlines()]
    for copies in sorted({1, times}):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.jsonl")
            _write_copies(records, copies, path)
            command = ["-m", "runtime", "simulate", str(path), "--capacity", capacity, "--policy", policy]
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            wall_s = time.perf_counter() - started
        assert status == 0
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"{copies * len(records):,} requests: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB")


def _insertions_us(cache: RadixCache, count: int) -> list[float]:
    """Fill a cache that holds `count` prompts, and then time more insertions."""
    rng = np.random.default_rng(0)
    times = []
    for number in range(2 * count + _TIMED_INSERTIONS):
        looks_back = rng.integers(count) if number % 2 else 0
        key = np.full(_PROMPT_TOKENS, number - looks_back, np.int32).tobytes()
        started = time.thread_time()
        cache.insert(key)
        times.append(1e6 * (time.thread_time() - started))
    return times[-_TIMED_INSERTIONS:]


def leaves(counts: tuple[int, ...] = (200, 2000, 20_000)) -> None:
    """Prompts of 64 tokens, half of them seen before."""
    policies: list[Literal["lru", "adaptive"]] = ["lru", "adaptive"]
    for policy in policies:
        for count in counts:
            times = _insertions_us(RadixCache(_PROMPT_TOKENS * count, policy), count)
            slowest = np.quantile(times, 0.999)
            print(f"{policy:8} {count:6,} leaves: mean {np.mean(times):4.0f} us, p99.9 {slowest:5.0f} us")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"traces": traces, "generated": generated, "replay": replay, "leaves": leaves})
