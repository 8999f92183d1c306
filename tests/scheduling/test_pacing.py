"""Steps stay short while replies stream. The clock is virtual, and follows a model of what a step costs."""

from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from radix import pack
from runtime.config import Config
from runtime.scheduling.request import Request, Sampled, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, StepResult

LIMITS = Limits(capacity=40_000, context_length=20_000, max_rows=4, step_tokens=512, doubling_position=4000)


def seconds(step):
    """A fixed part, and a part for each token. Attention is dearer than the limits say."""
    positions = step.starts + step.lengths / 2
    return 0.01 + 0.0007 * np.sum(step.lengths * (1 + positions / 3000))


def prefill(length, *, streaming, config=None, limits=LIMITS):
    """The steps that compute a prompt."""
    scheduler = Scheduler(config or Config(), limits)
    now = 0.0

    def submit(id, length, reply):
        params = SamplingParams(max_new_tokens=reply)
        scheduler.submit(Request(id=id, prompt=pack([id] * length), params=params, tenant="", namespace=""), now)

    def run():
        nonlocal now
        step = scheduler.plan(now)
        now += seconds(step)
        scheduler.complete(step, StepResult([0] * len(step.sampled)), now)
        return step

    submit(1, 10, 5000 if streaming else 1)
    run()
    submit(2, length, 1)
    steps = [run()]
    while scheduler.num_running > streaming:
        steps.append(run())
    return steps


def test_a_long_prompt_pauses_a_stream_for_under_a_quarter_second_and_is_hardly_slower():
    alone = list(map(seconds, prefill(12_000, streaming=False)))
    beside = list(map(seconds, prefill(12_000, streaming=True)))
    assert max(beside) < 0.25 < 1.5 < max(alone)
    assert sum(beside) < 1.15 * sum(alone)


@pytest.mark.parametrize(
    "arguments",
    [
        {"streaming": False},
        {"streaming": True, "config": Config(chunked_prefill_size=512)},
        {"streaming": True, "limits": replace(LIMITS, doubling_position=0)},
    ],
    ids=["nobody streams", "the size was chosen", "simulated"],
)
def test_otherwise_steps_are_full(arguments):
    assert {len(step.tokens) for step in prefill(5000, **arguments)[:-1]} == {512}


@pytest.mark.parametrize("neighbour", ["another", "the same"])
def test_a_large_batch_takes_turns_if_that_keeps_another_tenants_stream_going(neighbour):
    scheduler = Scheduler(Config(), replace(LIMITS, max_rows=129))
    for id, tenant in enumerate([neighbour] + ["the same"] * 128):
        params = SamplingParams(max_new_tokens=1000)
        scheduler.submit(Request(id=id, prompt=pack([id]), params=params, tenant=tenant, namespace=""), 0)
    now = 0.0
    durations = []
    for _ in range(41):
        step = scheduler.plan(now)
        durations.append(0.01 + 0.003 * len(step.tokens))
        now += durations[-1]
        scheduler.complete(step, StepResult([0] * len(step.sampled)), now)
    lengths = Counter(event.id for event in scheduler.take_events() if isinstance(event, Sampled))
    assert lengths.pop(0) == 41
    assert len(lengths) == 128 and max(lengths.values()) - min(lengths.values()) <= 1
    assert (max(durations[1:]) < 0.15) == (neighbour == "another")
