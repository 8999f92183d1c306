"""The draft benchmarks' own logic: which steps they time, what the runner is told of those, and what they conclude."""

import random
import statistics

import numpy as np
import pytest

from bench.speculation.figures import Tally, compare, total
from bench.speculation.forcing import Forcing
from bench.speculation.replay import Recorded
from bench.speculation.stepper import Stepper
from bench.speculation.trace import Side, count_decoded, fitted, spread_windows
from radix.tokens import pack
from runtime.config import Config
from runtime.scheduling.request import Request, SamplingParams
from runtime.scheduling.step import Limits, StepResult

LIMITS = Limits(capacity=256, context_length=128, max_rows=2, step_tokens=32)
STOP = 0


class TableKeeper:
    """Keeps each row's slots as a runner does. All that it samples is wrong."""

    def __init__(self):
        self.table = np.full((LIMITS.max_rows, LIMITS.context_length), -1)
        self.steps = []

    def launch(self, step):
        self.steps.append(step)
        for write in step.table_writes:
            self.table[write.row, write.start : write.start + len(write.slots)] = write.slots
        self.table[step.rows[0], step.starts[0] : step.starts[0] + len(step.slots)] = step.slots
        return lambda: StepResult([9999] * len(step.sampled))


def phrases(rng, count):
    return [token for first in rng.choices(range(1, 60, 10), k=count) for token in range(first, first + 8)]


def test_a_step_that_runs_finds_the_slots_of_those_that_were_left_out():
    rng = random.Random(0)
    runner = TableKeeper()
    told_everything = TableKeeper()
    forcing = Forcing(runner.launch, LIMITS.context_length)
    stepper = Stepper(Config(), LIMITS)

    def launch(step):
        told_everything.launch(step)
        if rng.random() < 0.5:
            return forcing.skip(step)
        wait = forcing.run(step)
        used = step.rows[0], slice(step.starts[0] + len(step.slots))
        assert runner.table[used].tolist() == told_everything.table[used].tolist()
        return wait

    prompt = phrases(rng, 5)
    for id in range(4):  # all but the first hit the cache
        output = [*phrases(rng, 8), STOP]
        forcing.text = prompt + output
        params = SamplingParams(stop_token_ids=frozenset([STOP]))
        stepper.scheduler.submit(Request(id=id, prompt=pack(prompt), params=params, tenant="", namespace=""), 0.0)
        while not stepper.is_idle:
            stepper.step(launch, lambda _: 0.0)
        assert stepper.outputs[id] == output
    assert any(len(step.sampled) > 1 for step in runner.steps)


def test_windows_that_cover_a_trace_time_each_decode_step_once_and_no_prompt():
    rng = random.Random(1)
    lengths = [(20, 6), (0, 3), (3, 0), (4, 5)]  # a prompt that is too long, an empty one, and an empty output
    requests = [fitted(Recorded("a", phrases(rng, a), phrases(rng, b)), STOP, 128) for a, b in lengths]
    runner = TableKeeper()
    side = Side(Config(), LIMITS, runner.launch, requests)
    num_tokens = count_decoded(requests)
    timed = total(side.time_window(window) for window in spread_windows(num_tokens, 30, num_tokens))

    assert list(side.stepper.outputs.values()) == [request.output for request in requests]
    assert (timed.tokens, timed.steps) == (8 * 14, len(runner.steps))
    assert all(len(step.sampled) == len(step.tokens) for step in runner.steps)
    assert timed.drafted == sum(len(step.tokens) - 1 for step in runner.steps) > 0


def test_a_request_drafts_from_earlier_output_that_was_not_timed():
    request = fitted(Recorded("a", [1], list(range(2, 100))), STOP, 128)
    side = Side(Config(), LIMITS, TableKeeper().launch, [request, request])
    assert side.time_window(range(20, 30)).tokens_per_step == 1
    assert side.time_window(range(120, 130)).tokens_per_step > 2


def test_each_window_takes_the_runner_back_from_the_other_side():
    runner = TableKeeper()
    side = Side(Config(), LIMITS, runner.launch, [fitted(Recorded("a", [1], list(range(2, 9))), STOP, 128)])
    side.time_window(range(2))
    side.time_window(range(2, 4))
    assert [bool(step.bindings and step.table_writes) for step in runner.steps] == [True, False, True, False]


def test_windows_lie_in_the_middle_of_equal_parts():
    assert spread_windows(300, 3, 10) == [range(45, 55), range(145, 155), range(245, 255)]
    assert spread_windows(2, 3, 10) == [range(1), range(1, 2)]


def test_the_error_of_a_ratio_is_that_of_a_mean_when_only_the_tokens_vary():
    counts = [10, 25, 40, 13]
    figures = compare([(Tally(count, 5, 0, 1.0), Tally(10, 10, 0, 1.0)) for count in counts])
    assert figures["ratio"] == pytest.approx(statistics.mean(counts) / 10)
    assert figures["standard_error"] == pytest.approx(statistics.stdev(counts) / 10 / len(counts) ** 0.5)
    with pytest.raises(SystemExit, match="too few steps"):
        compare([(Tally(10, 5, 0, 1.0), Tally(10, 10, 0, 1.0)), (Tally(), Tally(1, 1, 0, 0.1))])
