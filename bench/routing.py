"""Routing across replicas: what it costs, and how near it comes to one pooled cache.

python -m bench.routing policy            # time for one prompt, and the index's memory
python -m bench.routing front             # what a request and a token cost the front, with one replica and with two
python -m bench.routing traces FOLDER     # hit rates; the folder has the traces that are named below
"""

import argparse
import asyncio
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np

from bench.rig import Server, cpu_s, serving
from radix import Breakpoint, Usage, pack
from runtime import simulate
from runtime.routing.router import ReplicaRouter
from runtime.scheduling.request import Admitted, Finished, Request, SamplingParams

PROMPT_TOKENS = 8000
REPLICA_TOKENS = 400_000
CAPACITIES = {"mooncake_conversation": "10M", "mooncake_synthetic": "10M", "coding_agents": "3M"}


def _turns(marked: bool) -> Iterator[Request]:
    """Two turns of each chat, all with one system prompt. The second turn has `PROMPT_TOKENS`."""
    rng = np.random.default_rng(0)
    ids = count()
    system = rng.integers(50_000, size=2048)
    while True:
        tokens = np.concatenate([system, rng.integers(50_000, size=PROMPT_TOKENS - len(system))])
        for length in PROMPT_TOKENS - 480, PROMPT_TOKENS:
            points = (Breakpoint(len(system)), Breakpoint(length)) if marked else ()
            prompt = pack(tokens[:length])
            params = SamplingParams()
            yield Request(id=next(ids), prompt=prompt, params=params, tenant="a", namespace="", breakpoints=points)


def _serve(router: ReplicaRouter, request: Request) -> float:
    """The seconds of all that the router does for a request."""
    usage = Usage(0, 0, len(request.prompt) // 4, 0)
    start = time.perf_counter()
    router.route([request], 0)
    router.observe(Admitted(request.id, 0, usage), 0)
    router.observe(Finished(request.id, "stop"), 0)
    return time.perf_counter() - start


def _router(replicas: int) -> ReplicaRouter:
    router = ReplicaRouter()
    for replica in range(replicas):
        router.add(replica, REPLICA_TOKENS, 4096)
    return router


def policy() -> None:
    print(f"| replicas | markers | median for {PROMPT_TOKENS:,} tokens | p99 |\n|---|---|---|---|")
    for replicas in 8, 64, 1000:
        for marked in False, True:
            router = _router(replicas)
            times = [_serve(router, request) for request in islice(_turns(marked), 3000)]
            second_turns = times[1001::2]  # after 1,000 requests, which warm up the index
            p50, p99 = np.percentile(second_turns, [50, 99]) * 1000
            print(f"| {replicas} | {'2' if marked else 'none'} | {p50:.2f} ms | {p99:.2f} ms |", flush=True)
    tracemalloc.start()
    router = _router(8)
    for request in islice(_turns(False), 1500):
        _serve(router, request)
    index_bytes, _ = tracemalloc.get_traced_memory()
    print(f"A full index takes {index_bytes / (8 * REPLICA_TOKENS):.2f} bytes for each token of capacity.")


async def _front_costs(server: Server) -> tuple[float, float, float]:
    """In seconds: a short request's latency, the front's CPU time for it, and that for one streamed token."""
    rng = np.random.default_rng(0)

    async def ask(prompt_tokens: int, new_tokens: int) -> float:
        params = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
        prompt = rng.integers(40_000, size=prompt_tokens).tolist()
        reply = await server.call("/v1/completions", {"prompt": prompt} | params, "a")
        reply.check()
        return reply.seconds

    await asyncio.gather(*(ask(16, 4) for _ in range(16)))  # a warm-up
    start = cpu_s(server.front)
    latency_s = statistics.median([await ask(16, 1) for _ in range(300)])
    request_s = (cpu_s(server.front) - start) / 300

    start = cpu_s(server.front)
    await asyncio.gather(*(ask(16, 400) for _ in range(64)))
    token_s = (cpu_s(server.front) - start - 64 * request_s) / (64 * 400)
    return latency_s, request_s, token_s


def front() -> None:
    print("| flags | a one-token request | front CPU for it | front CPU for a streamed token |\n|---|---|---|---|")
    for flags in "--dp-size 1", "--dp-size 2":
        with serving(["a"], f"{flags} --speculative-algorithm none") as server:
            latency_s, request_s, token_s = asyncio.run(_front_costs(server))
            server.process.terminate()
            server.process.wait()
        print(f"| {flags} | {latency_s * 1e3:.1f} ms | {request_s * 1e3:.1f} ms | {token_s * 1e6:.0f} µs |", flush=True)


def traces(folder: Path, names: list[str], sizes: list[int], routing: str) -> None:
    print("| trace | replicas | routing | hit rate | busiest: requests, tokens | refused |\n|---|---|---|---|---|---|")
    for name in names:
        for replicas in sizes:
            path = folder / f"{name}.jsonl"
            for row in simulate(path, CAPACITIES[name], timed=True, replicas=replicas, routing=routing).rows:
                assert row.timing
                busiest = ", ".join(f"{ratio:.2f}" for ratio in (row.timing.busiest or {}).values())
                cells = name, replicas, row.routing, f"{row.hit_rate:.1%}", busiest, row.timing.refused
                print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("policy")
    parts.add_parser("front")
    replay = parts.add_parser("traces")
    replay.add_argument("folder", type=Path)
    replay.add_argument("--names", nargs="+", choices=CAPACITIES, default=list(CAPACITIES))
    replay.add_argument("--replicas", nargs="+", type=int, default=[8])
    replay.add_argument("--routing", default="all")
    args = parser.parse_args()
    if args.part == "traces":
        traces(args.folder, args.names, args.replicas, args.routing)
    elif args.part == "front":
        front()
    else:
        policy()


if __name__ == "__main__":
    main()
