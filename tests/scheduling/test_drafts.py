"""When drafts are made, and how long they are. The harness checks that none changes the output."""

import random
from collections import deque

import pytest

from radix import pack
from runtime.config import Config
from runtime.drafting.draft import Draft
from runtime.drafting.row_cost import RowCost
from runtime.scheduling.request import Request, Sampled, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import PENDING, Limits, StepResult
from tests.support.drafters import Oracle, draft_with
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness

MODELS = {"dense": {}, "recurrent": {"checkpoint_slots": 5}, "window": {"checkpoint_slots": 8, "window": 4}}
PROMPT = [1, 2, 3, 4, 5]


def drafting(accuracy=1.0, most=4, **limits):
    """A harness whose requests' drafts have this accuracy, and a list of its steps."""
    harness = Harness(Config(speculative_num_draft_tokens=most), **{"capacity": 2000, "step_tokens": 64} | limits)
    oracle = Oracle([], VOCAB, accuracy)
    draft_with(harness.scheduler, oracle)
    steps = []
    submit, launch = harness.submit, harness.runner.launch

    def submit_and_tell(*args, **kwargs):
        outcome = submit(*args, **kwargs)
        oracle.texts.append(outcome.prompt + [logprob.token for logprob in outcome.expected_output])
        return outcome

    harness.submit = submit_and_tell
    harness.runner.launch = lambda step: steps.append(step) or launch(step)
    return harness, steps


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("accuracy", "num_steps", "accepted"), [(1, 6, 17), (0, 23, 0)])
def test_a_step_yields_what_its_draft_had_right_and_one_more(model, accuracy, num_steps, accepted):
    harness, steps = drafting(accuracy, **MODELS[model])
    events = []
    harness.on_event = lambda _, event: events.append(event)
    first = harness.run(PROMPT, 23)
    sampled = [event for event in events if isinstance(event, Sampled)]
    speculation = harness.scheduler.speculation
    assert len(steps) == sum(not event.is_gained for event in sampled) == num_steps
    assert speculation.accepted_tokens == accepted
    assert speculation.drafted_tokens == sum(event.num_drafted for event in sampled) > 0
    assert harness.scheduler.computed_tokens == 5 + 22
    assert harness.run([*PROMPT, *first.tokens, 0]).cached == 5 + 22


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_stop_token_within_a_draft_leaves_a_hit_for_the_next_turn(model, steps_in_flight):
    for stop in range(VOCAB):
        harness, _ = drafting(most=12, steps_in_flight=steps_in_flight, **MODELS[model])
        first = harness.run(PROMPT, 60, stop_token_ids=frozenset([stop]))
        assert harness.run([*PROMPT, *first.tokens, 0]).cached >= len(PROMPT) + len(first.tokens) - 1


@pytest.mark.parametrize("seen", [34, 41, 49])
def test_a_stop_string_within_a_draft_leaves_a_window_for_the_next_turn_even_in_a_full_pool(seen):
    harness, _ = drafting(most=15, checkpoint_slots=16, window=16)
    outcome = harness.submit(PROMPT, 100)
    for _ in range(6):  # the fourth writes the stop string, and the abort comes two steps late
        harness.step()
        harness.cache.evict(2000)
    assert len(outcome.output) == 81
    harness.abort(outcome, seen)
    assert harness.run([*PROMPT, *outcome.tokens[:seen], 0]).cached == len(PROMPT) + seen - 1


def test_a_draft_follows_a_token_in_flight_and_the_next_step_waits_for_it():
    harness, steps = drafting(steps_in_flight=2)
    outcome = harness.submit(PROMPT, 30)
    assert harness.launch() and harness.launch()
    assert steps[1].tokens.tolist() == [PENDING, *(logprob.token for logprob in outcome.expected_output[1:5])]
    harness.complete()
    assert not harness.launch()
    harness.complete()
    assert len(outcome.output) == 6
    harness.drain()


def test_a_step_with_a_prompt_has_no_drafts():
    harness, steps = drafting()
    harness.submit(PROMPT, 60)
    harness.step(2)
    harness.submit([6] * 100, 60)
    harness.step(3)
    assert [step.lengths.tolist() for step in steps] == [[5], [5], [1, 63], [1, 37], [5, 5]]


@pytest.mark.parametrize("model", MODELS)
def test_an_overflow_in_a_draft_does_not_fail_the_request(model):
    harness, steps = drafting(0, **MODELS[model])
    outcome = harness.submit(PROMPT, 10)
    harness.step(2)
    harness.runner.overflows = 1
    harness.drain()
    assert outcome.finish.reason == "length"
    assert [len(step.sampled) for step in steps] == [1, 5, 5] + [1] * 8


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_nobody_is_retracted_for_the_sake_of_a_draft(model):
    def retractions(capacity, most):
        harness, _ = drafting(0, most, capacity=capacity, context_length=40, **MODELS[model])
        for first in range(3):
            harness.submit([first, *PROMPT], 30)
        harness.drain()
        return harness.scheduler.num_retractions

    capacities = range(100, 170, 10)
    assert [retractions(each, 12) for each in capacities] == [retractions(each, 0) for each in capacities]


class Guessing(Oracle):
    """Says 0 again and again. Each is right with the chance `accuracy`, and it knows so."""

    num_guesses = 0

    def propose(self, tokens, most, least_chance=0.0):
        self.num_guesses += 1
        chances = [chance for index in range(most) if (chance := self.accuracy ** (1 + index)) >= least_chance]
        return Draft([0] * len(chances), chances)


def linear(row_s):
    return lambda num_rows: 1 + row_s * (num_rows - 1)


def four_cheap_rows(num_rows):
    return 1 + 0.02 * (num_rows - 1) + 0.6 * max(num_rows - 4, 0)


def decode(num_requests, accuracy, step_s, algorithm="auto", launch_s=0.0):
    """On a virtual machine with a noisy clock. With a `launch_s`, two steps are in flight, as on a GPU.

    Returns the seconds that it took, and how often the drafter was asked.
    """
    rng = random.Random(0)
    in_flight = deque()
    limits = Limits(
        capacity=50_000, context_length=2000, max_rows=64, step_tokens=512, steps_in_flight=1 + (launch_s > 0)
    )
    scheduler = Scheduler(Config(speculative_algorithm=algorithm), limits)
    scheduler.speculation.drafter = drafter = Guessing([], VOCAB, accuracy)
    for id in range(num_requests):
        params = SamplingParams(max_new_tokens=300)
        scheduler.submit(Request(id=id, prompt=pack([id]), params=params, tenant="", namespace=""), 0)
    now = busy_until = 0.0
    while (step := scheduler.plan(now)) or in_flight:
        if step:
            now += launch_s
            busy_until = max(busy_until, now) + step_s(len(step.tokens)) * rng.uniform(0.97, 1.03)
            in_flight.append((step, busy_until))
        if not step or len(in_flight) == limits.steps_in_flight:
            step, ends_at = in_flight.popleft()
            now = max(now, ends_at)
            scheduler.complete(step, StepResult([int(rng.random() > accuracy) for _ in step.sampled]), now)
    return now, drafter.num_guesses


@pytest.mark.parametrize(
    ("num_requests", "accuracy", "step_s", "launch_s", "least_speedup"),
    [
        (1, 0.98, linear(0.1), 0, 4.5),  # the best length gives 5.5
        (1, 0.7, linear(0.1), 0, 1.8),  # 1.98, and the longest draft 1.33
        (1, 0.3, linear(0.05), 0, 1.15),  # 1.26
        (1, 0.98, four_cheap_rows, 0, 3),  # 3.66, and the longest draft 1.62
        (1, 0.98, linear(0.01), 0.9, 4.5),
        (1, 0.3, linear(0.9), 0, 0.98),  # from here on, no draft pays
        (16, 0.3, linear(0.4), 0, 0.98),
        (16, 0.7, linear(0.4), 0, 0.98),
        (1, 0.4, linear(0.01), 0.9, 0.97),  # rows are nearly free, but the next launch has to wait
    ],
)
def test_the_length_follows_the_chances_and_the_cost_of_a_row(num_requests, accuracy, step_s, launch_s, least_speedup):
    plain_s, _ = decode(num_requests, accuracy, step_s, "none", launch_s)
    drafting_s, _ = decode(num_requests, accuracy, step_s, "auto", launch_s)
    assert plain_s / drafting_s >= least_speedup


def test_useless_guesses_are_made_less_often_only_where_steps_are_short():
    _, in_slow_steps = decode(8, 0.01, lambda _: 0.1)
    _, in_fast_steps = decode(8, 0.01, lambda _: 0.002)
    assert in_slow_steps > 8 * 290
    assert in_slow_steps / 8 < in_fast_steps < in_slow_steps / 3


@pytest.mark.parametrize(("step_s", "has_guess"), [(0.1, True), (0.0002, False)])
def test_under_a_grammar_a_guess_must_also_pay_for_its_masks(step_s, has_guess):
    harness = Harness(Config())
    harness.scheduler.speculation.drafter = Guessing([], VOCAB, 0.5)
    harness.submit(PROMPT, 20, grammar="g")
    for _ in range(4):
        harness.answer_masks()
        harness.launch()
        harness.now += step_s
        harness.complete()
    [order] = harness.scheduler.masks.take_orders()
    assert bool(order.guess.tokens) == has_guess


def test_the_cost_of_a_row_is_found_in_a_pipeline_whose_batches_differ():
    cost = RowCost()
    for index in range(6):
        cost.measured(1, index % 2, 1 + 0.7 * (index % 2))
        cost.measured(2, 0, 5)
    assert cost.slowdown(1, 1) == pytest.approx(1.7)


def test_the_cost_of_a_row_is_found_though_steps_slow_down_and_some_are_held_up():
    cost = RowCost()
    for index in range(60):
        num_drafted = 8 * (index % 3)
        held_up_s = 50 * (index % 11 == 0)
        cost.measured(4, num_drafted, 1.005**index * (1 + 0.35 * num_drafted / 4) + held_up_s)
    assert cost.slowdown(4, 8) == pytest.approx(1 + 0.35 * 2, abs=0.04)
    assert cost.slowdown(4, 16) == pytest.approx(1 + 0.35 * 4, abs=0.08)


def test_drafts_that_were_too_dear_are_tried_again_later():
    cost = RowCost()
    for index in range(20):
        cost.measured(1, index % 2, 1 + index % 2)
    assert cost.slowdown(1, 1) == 2
    for _ in range(600):
        cost.measured(1, 0, 1)
    assert cost.slowdown(1, 1) < 1.7


def steps_of_a_repeat(between=lambda harness: None, config=None, first=None, **second):
    """How many steps the real drafter needs for an answer that was given before."""
    harness = Harness(config or Config(), capacity=1000)
    harness.run(PROMPT, 100, **first or {})
    between(harness)
    before = harness.num_steps
    harness.run(PROMPT, 100, **second)
    return harness.num_steps - before


def test_earlier_output_speeds_up_only_its_own_tenant_and_namespace_until_a_flush():
    unaided = steps_of_a_repeat(first={"tenant": "b", "seed": 5})
    assert steps_of_a_repeat() < unaided / 3
    assert steps_of_a_repeat(tenant="b") == unaided
    assert steps_of_a_repeat(namespace="salted") == unaided
    assert steps_of_a_repeat(first={"store": False}) == unaided
    assert steps_of_a_repeat(config=Config(disable_radix_cache=True)) == unaided
    assert steps_of_a_repeat(lambda harness: harness.scheduler.flush()) == unaided
