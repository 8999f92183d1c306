"""The memory that long conversations take in a window model, beside keeping every layer's KV.

    python -m bench.windows MODEL [--gigabytes 40]

MODEL needs only its config.json. The real scheduler runs with no model, so nothing is timed.
Each conversation marks its system prompt for an hour, and the end of each prompt for five minutes.
"""

import argparse
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from radix import Breakpoint, pack
from radix.contract.billing import effective
from radix.ttl import TTL_S
from runtime.analysis.sizes.model_costs import DENSE, CheckpointShape, model_costs
from runtime.config import Config
from runtime.scheduling.request import Admitted, Request, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import STATES_PER_SEQUENCE, Limits, StepResult

LENGTH = 100_000
SYSTEM_TOKENS = 4000
TURN_TOKENS = 4000
REPLY_TOKENS = 200
TURN_S = 240  # so an entry is still there when the next turn reads it
CPU_STEP_TOKENS = 512  # the defaults of --chunked-prefill-size
GPU_STEP_TOKENS = 8192
_OUTPUT_TOKEN = 1


@dataclass
class Outcome:
    """Of slots it counts those that cannot be evicted."""

    at_rest: int = 0  # once a lone conversation has only its last two breakpoints live
    between_steps: int = 0  # the most, with the entries of earlier turns and the window of the running request
    in_a_step: int = 0  # the most, with the window slots of a chunk of a prompt too
    hits_all: bool = True  # each turn hit all that the one before had computed
    is_all_granted: bool = True


def converse(
    shape: CheckpointShape,
    capacity: int,
    num_conversations: int,
    budget: int | None = None,
    step_tokens: int = GPU_STEP_TOKENS,
) -> Outcome:
    """The conversations take turns, one request at a time, until each has `LENGTH` tokens."""
    limits = Limits(
        capacity=capacity,
        context_length=LENGTH,
        max_rows=1,
        step_tokens=step_tokens,
        checkpoint_slots=shape.slots,
        window=shape.window,
    )
    scheduler = Scheduler(Config(lease_budget_tokens=budget, speculative_algorithm="none"), limits)
    texts = np.random.default_rng(0).integers(2, 2**18, (num_conversations, LENGTH), np.int32)
    outcome = Outcome()
    now = 0.0
    for end in range(SYSTEM_TOKENS + TURN_TOKENS, LENGTH + 1, TURN_TOKENS):
        now += TURN_S
        texts[:, end - REPLY_TOKENS : end] = _OUTPUT_TOKEN
        for text in texts:
            admitted = _run(scheduler, text[: end - REPLY_TOKENS], now, outcome)
            computed_before = end - TURN_TOKENS - 1 if end > SYSTEM_TOKENS + TURN_TOKENS else 0
            outcome.hits_all &= admitted.cached_tokens == computed_before
            outcome.is_all_granted &= not admitted.usage.shortfalls
    # The entry that the last turn read was renewed as that began, so it ends just before the one that it wrote.
    scheduler.contract.expire(now + TTL_S["5m"])
    outcome.at_rest = scheduler.cache.stats().leased
    return outcome


def _run(scheduler: Scheduler, prompt: np.ndarray, now: float, outcome: Outcome) -> Admitted:
    at_most = len(prompt) - 1 if scheduler.limits.checkpoint_slots else None
    markers = effective([Breakpoint(SYSTEM_TOKENS, "1h"), Breakpoint(len(prompt))], len(prompt), 1024, at_most=at_most)
    params = SamplingParams(max_new_tokens=REPLY_TOKENS)
    request = Request(id=0, prompt=pack(prompt), params=params, tenant="a", namespace="", breakpoints=markers)
    scheduler.submit(request, now)
    while step := scheduler.plan(now):
        outcome.in_a_step = max(outcome.in_a_step, scheduler.cache.capacity - scheduler.cache.available)
        scheduler.complete(step, StepResult([_OUTPUT_TOKEN] * len(step.sampled)), now + 1)
        outcome.between_steps = max(outcome.between_steps, scheduler.cache.capacity - scheduler.cache.available)
    return next(event for event in scheduler.take_events() if isinstance(event, Admitted))


def most_conversations(shape: CheckpointShape, capacity: int) -> tuple[int, int, int]:
    """How many hit all on every turn; how many also have every breakpoint granted; and that with the largest budget."""
    largest_budget = capacity - LENGTH - STATES_PER_SEQUENCE * shape.slots
    if largest_budget < 0:
        return 0, 0, 0

    def most(budget: int | None, *, with_leases: bool) -> int:
        def fails(number: int) -> bool:
            outcome = converse(shape, capacity, number, budget)
            return not outcome.hits_all or (with_leases and not outcome.is_all_granted)

        return bisect_left(range(1, capacity // LENGTH + 1), True, key=fails)

    return most(None, with_leases=False), most(None, with_leases=True), most(largest_budget, with_leases=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gigabytes", type=float, default=40)
    args = parser.parse_args()
    token_bytes, shape, _ = model_costs(args.model)
    if not shape.window:
        parser.error(f"{args.model} has no window layers")

    ideal = LENGTH + 2 * shape.slots
    everything = LENGTH * (1 + shape.window_slots)
    ample = 3 * everything  # in a full pool the chunks would be shorter, and hold less
    alone = converse(shape, ample, 1)
    assert alone.hits_all and alone.is_all_granted
    sizes = {
        "ideal": ideal,
        "at rest": alone.at_rest,
        "between steps": alone.between_steps,
        "in a CPU's step": converse(shape, ample, 1, step_tokens=CPU_STEP_TOKENS).in_a_step,
        "in a GPU's step": alone.in_a_step,
        "every layer's KV": everything,
    }
    for name, slots in sizes.items():
        print(f"{name:>17}: {slots * token_bytes / 2**30:6.2f} GiB, {slots / ideal:5.3f} times the ideal")

    capacity = int(args.gigabytes * 1e9) // token_bytes
    print(f"conversations in {args.gigabytes:g} GB that hit all, are leased too, are leased with the largest budget:")
    print("with windows:", *most_conversations(shape, capacity))
    print("with every layer's KV:", *most_conversations(DENSE, capacity // (1 + shape.window_slots)))


if __name__ == "__main__":
    main()
