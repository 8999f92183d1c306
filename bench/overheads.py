"""What the cache and the scheduler cost, and what `lpm` achieves."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median
from typing import Any, Literal
from unittest.mock import patch

import tyro

from radix import Breakpoint, PromptCache, RadixCache, Sequence, pack
from radix.tiers.bookkeeping import Tiers
from runtime import wire
from runtime.config import DEFAULT_MODEL, Config
from runtime.model.config import resolve
from runtime.scheduling import batching
from runtime.scheduling.request import Admitted, Event, Request, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, Runner, Step, StepResult

Part = Literal["host", "lpm", "cache-time", "full-pool"]

_rng = random.Random(0)
_NO_DRAFTS = Config(speculative_algorithm="none")  # these outputs repeat, and a step must be one token a request

# Every way into the radix package from the scheduler.
_CACHE_CALLS: list[tuple[Any, list[str]]] = [
    (RadixCache, ["open", "peek", "grow_each"]),
    (Sequence, ["grow", "commit", "close"]),
    (PromptCache, ["claim", "admit", "publish", "close", "expire"]),
    (Tiers, ["find", "save"]),
    (batching, ["shared_prefixes"]),
]


def _text(length: int) -> list[int]:
    return _rng.choices(range(100, 40_000), k=length)


def _submit(scheduler: Scheduler, prompts: list[list[int]], num_output: int) -> None:
    params = SamplingParams(max_new_tokens=num_output, temperature=0)
    for id, prompt in enumerate(prompts):
        scheduler.submit(Request(id=id, prompt=pack(prompt), params=params, tenant="bench", namespace=""), 0.0)


def _no_model(step: Step) -> StepResult:
    return StepResult([1] * len(step.sampled))


def _steps(scheduler: Scheduler, run: Callable[[Step], StepResult]) -> Iterator[tuple[Step, list[Event]]]:
    while step := scheduler.plan(0.0):
        scheduler.complete(step, run(step), 0.0)
        yield step, scheduler.take_events()


def host_work() -> None:
    """Plan, complete, and encode the events, with a full pool, so that every step also evicts."""
    for context in 250, 4_000, 32_000:
        limits = Limits(capacity=256 * (context + 400), context_length=context + 400, max_rows=256, step_tokens=2**17)
        scheduler = Scheduler(_NO_DRAFTS, limits)
        while scheduler.cache.stats().free:
            scheduler.cache.insert(_text(1) * min(context, scheduler.cache.stats().free))
        _submit(scheduler, [[first] * context for first in range(256)], 350)
        times = []
        started = time.perf_counter()
        for step, events in _steps(scheduler, _no_model):
            wire.frame(wire.Events(events))
            if step.num_decodes == 256:
                times.append(time.perf_counter() - started)
            started = time.perf_counter()
        print(f"host work for a decode step of 256 requests at {context:,} tokens: {median(times) * 1e3:.2f} ms")


def lpm_hit_rate() -> None:
    """A shuffled batch on a two-level tree of prefixes. At best, each distinct token is computed once."""
    prompts = []
    for _ in range(16):
        system = _text(1000)
        for _ in range(4):
            document = system + _text(500)
            prompts += [document + _text(50) for _ in range(8)]
    _rng.shuffle(prompts)
    unlimited = RadixCache(10**6)
    total = sum(map(len, prompts))
    best = sum(map(unlimited.insert, prompts)) / total
    for policy in "lpm", "fcfs":
        limits = Limits(capacity=8192, context_length=2048, max_rows=64, step_tokens=512)
        scheduler = Scheduler(replace(_NO_DRAFTS, schedule_policy=policy), limits)
        _submit(scheduler, prompts, 32)
        events = [event for _, events in _steps(scheduler, _no_model) for event in events]
        rate = sum(event.cached_tokens for event in events if isinstance(event, Admitted)) / total
        print(
            f"{policy}: hit rate {rate:.1%}, {rate / best:.1%} of the best ({best:.1%}), "
            f"in a pool of {limits.capacity:,} for {unlimited.stats().evictable:,} distinct tokens"
        )


class Stopwatch:
    """Sums the time inside some functions. Where they call each other, only the outermost call counts."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._depth = 0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth:
                    self.seconds += time.perf_counter() - started

        return timed


@contextmanager
def stopwatch(calls: list[tuple[Any, list[str]]]) -> Iterator[Stopwatch]:
    """Time the named functions of each class or module, while the block runs."""
    watch = Stopwatch()
    with ExitStack() as patches:
        for owner, names in calls:
            for name in names:
                patches.enter_context(patch.object(owner, name, watch.around(getattr(owner, name))))
        yield watch


def cache_time(runner: Runner) -> None:
    """The share of the time that is spent in the cache, when nothing is shared and so the cache gains nothing."""
    for num_requests, num_prompt, num_output in (32, 256, 64), (1, 64, 256):
        scheduler = Scheduler(_NO_DRAFTS, runner.info.limits)
        _fill(scheduler, leased=False)
        prompts = [_text(num_prompt) for _ in range(num_requests)]
        started = time.perf_counter()
        with stopwatch(_CACHE_CALLS) as inside:
            _submit(scheduler, prompts, num_output)
            for _ in _steps(scheduler, lambda step: runner.launch(step)()):
                pass
        share = inside.seconds / (time.perf_counter() - started)
        print(f"time in the cache, {num_requests} x ({num_prompt} in, {num_output} out), pool full: {share:.3%}")


def _fill(scheduler: Scheduler, *, leased: bool) -> None:
    """Fill the pool: with leases until the budget refuses one, if `leased`, and then with evictable KV."""
    while leased and not scheduler.contract.bill(_text(1024), [Breakpoint(1024)], now=0.0).shortfalls:
        pass
    while free := scheduler.cache.stats().free:
        scheduler.cache.insert(_text(min(100, free)))


def full_pool(runner: Runner, rounds: int) -> None:
    """Whether decoding slows down once the pool is full."""
    rates: dict[str, list[float]] = {"empty": [], "full of evictable KV": [], "full, with the lease budget full": []}
    for _ in range(rounds):
        for state, samples in rates.items():
            scheduler = Scheduler(_NO_DRAFTS, runner.info.limits)
            if state != "empty":
                _fill(scheduler, leased="lease" in state)
            _submit(scheduler, [_text(64) for _ in range(16)], 64)
            steps = _steps(scheduler, lambda step: runner.launch(step)())
            ends = [time.perf_counter() for step, _ in steps if step.num_decodes == 16]
            samples.append(16 * (len(ends) - 1) / (ends[-1] - ends[0]))
    for state, samples in rates.items():
        rate = median(samples)
        print(f"decode of 16 sequences, pool {state}: {rate:.0f} tok/s ({rate / median(rates['empty']):.1%})")


def main(
    parts: tuple[Part, ...] = ("host", "lpm", "cache-time", "full-pool"), model: str = DEFAULT_MODEL, rounds: int = 3
) -> None:
    if "host" in parts:
        host_work()
    if "lpm" in parts:
        lpm_hit_rate()
    if "cache-time" in parts or "full-pool" in parts:
        from runtime.execution.loading import load_runner

        runner = load_runner(Config(model_path=model), resolve(model))
        runner.pool.zero_()  # a server whose pool is full has touched its pages
        if "cache-time" in parts:
            cache_time(runner)
        if "full-pool" in parts:
            full_pool(runner, rounds)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
