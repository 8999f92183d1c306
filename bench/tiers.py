"""What the host and disk tiers give and cost."""

import asyncio
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any, Literal

import tyro

from bench.overheads import stopwatch
from radix.tiers.bookkeeping import Tiers
from runtime.config import DEFAULT_MODEL, Config
from runtime.core.loop import StepLoop
from runtime.core.startup import core_around
from runtime.execution.loading import load_runner
from runtime.front.job import Admission, Job
from runtime.front.service import Service
from runtime.model.config import resolve
from runtime.prompt.conversation import Conversation, Marker, Message, Text
from runtime.scheduling.request import SamplingParams

Part = Literal["restart", "working-set", "write-through", "start-up"]

_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
_ids = itertools.count()
_rng = random.Random(0)


def _text(length: int) -> list[int]:
    return _rng.choices(range(100, 40_000), k=length)


@asynccontextmanager
async def _serving(*, in_thread: bool = False, **flags: Any) -> AsyncIterator[Service]:
    """`in_thread` keeps the core in this process, where a stopwatch can reach it."""
    config = Config(speculative_algorithm="none", **flags)
    core = None
    if in_thread:
        core = core_around(load_runner(config, resolve(config.model_path, config.load_format)))
    service = await Service.start(config, core=core)
    try:
        yield service
    finally:
        await service.close()


async def _ask(service: Service, prompt: Conversation | list[int], num_output: int = 1) -> tuple[Admission, float]:
    params = SamplingParams(max_new_tokens=num_output, temperature=0)
    started = time.perf_counter()
    job = Job(id=str(next(_ids)), tenant="bench", prompt=prompt, params=params, ignore_eos=True)
    with await service.submit(job) as generation:
        while await generation.next():
            pass
        return await generation.admission(), time.perf_counter() - started


def _drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def restart(model: str, folder: str) -> None:
    """The time to the first token, cold and then after a restart with the prefix on disk."""
    prefix = _text(4000)
    async with _serving(model_path=model, cache_dir=folder) as service:
        _, cold_s = await _ask(service, prefix + _text(16))
    print(f"first token after 4,000 + 16 tokens, cold: {cold_s:.2f} s")
    for where in "the page cache", "the disk itself":
        if where == "the disk itself":
            _drop_from_page_cache(folder)
        async with _serving(model_path=model, cache_dir=folder) as service:
            admission, warm_s = await _ask(service, prefix + _text(16))
        assert admission.loaded_tokens == {"disk": 4000}
        print(f"after a restart, from {where}: {warm_s:.3f} s, {cold_s / warm_s:.0f} times shorter")


async def working_set(model: str, folder: str) -> None:
    """16 chats of 4 turns grow to 512 tokens each, 4 at a time. The pool holds 2,048."""
    chats = [_text(512) for _ in range(16)]
    prompts = [chat[:length] for length in (416, 448, 480, 512) for chat in chats]
    setups: dict[str, dict[str, Any]] = {
        "unlimited": {},
        "pool alone": {"max_total_tokens": 2048},
        "with host": {"max_total_tokens": 2048, "host_cache_tokens": 16384},
        "with disk": {"max_total_tokens": 2048, "cache_dir": folder},
    }
    rates = {}
    for name, flags in setups.items():
        async with _serving(model_path=model, **flags) as service:
            started = time.perf_counter()
            hits = 0
            for first in range(0, len(prompts), 4):
                replies = await asyncio.gather(*(_ask(service, prompt) for prompt in prompts[first : first + 4]))
                hits += sum(admission.cached_tokens for admission, _ in replies)
            seconds = time.perf_counter() - started
        rate = hits / sum(map(len, prompts))
        rates[name] = rate
        print(f"{name}: hit rate {rate:.1%}, {rate / rates['unlimited']:.1%} of unlimited, in {seconds:.1f} s")


async def write_through(model: str, folder: str) -> None:
    """Nothing is shared, so every token is written to both tiers and none is read."""
    calls: list[tuple[Any, list[str]]] = [(StepLoop, ["_start_copies", "_take_copies"]), (Tiers, ["save", "find"])]

    async def run(**flags: Any) -> tuple[float, float]:
        """The seconds of the whole run, and those that the step loop spent on the tiers."""
        async with _serving(in_thread=True, model_path=model, **flags) as service:
            with stopwatch(calls) as inside:
                started = time.perf_counter()
                await asyncio.gather(*(_ask(service, _text(384), 32) for _ in range(8)))
                return time.perf_counter() - started, inside.seconds

    plain_s = []
    tiered_s = []
    loop_s = 0.0
    for _ in range(3):
        seconds, _ = await run()
        plain_s.append(seconds)
        seconds, inside_s = await run(host_cache_tokens=16384, cache_dir=folder)
        tiered_s.append(seconds)
        loop_s += inside_s
    print(f"the step loop's time on writing through: {loop_s / sum(tiered_s):.2%}")
    print(f"the whole run, with the copying threads on the same cores: {median(tiered_s) / median(plain_s) - 1:+.1%}")


async def start_up(model: str, folder: str) -> None:
    """What 10,000 leases on disk add to the time of a start."""
    config = json.loads((resolve(model) / "config.json").read_text()) | _TINY | {"num_key_value_heads": 1}
    Path(folder, "config.json").write_text(json.dumps(config))
    flags: dict[str, Any] = {"model_path": folder, "load_format": "dummy", "min_cacheable_tokens": 16}

    def prompt(number: int) -> Conversation:
        return Conversation(messages=(Message("user", (Text(f"{number:05} " * 10, Marker("1h")),)),))

    async def start_s(cache_dir: str, must_hit: Iterable[int]) -> float:
        started = time.perf_counter()
        async with _serving(in_thread=True, cache_dir=cache_dir, **flags) as service:
            seconds = time.perf_counter() - started
            for number in must_hit:
                admission, _ = await _ask(service, prompt(number))
                assert admission.usage.cache_read_input_tokens
        return seconds

    async with _serving(in_thread=True, cache_dir=folder, **flags) as service:
        for first in range(0, 10_000, 100):
            await asyncio.gather(*(_ask(service, prompt(number)) for number in range(first, first + 100)))
    empty_s = []
    full_s = []
    for _ in range(3):
        empty_s.append(await start_s(f"{folder}/empty", ()))
        full_s.append(await start_s(folder, range(0, 10_000, 500)))
    num_files = len(list(Path(folder).rglob("*.safetensors")))
    print(f"10,000 entries in {num_files:,} files add {median(full_s) - median(empty_s):.2f} s to start-up")


def main(
    parts: tuple[Part, ...] = ("restart", "working-set", "write-through", "start-up"), model: str = DEFAULT_MODEL
) -> None:
    benchmarks = {"restart": restart, "working-set": working_set, "write-through": write_through, "start-up": start_up}
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(benchmarks[part](model, folder))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
