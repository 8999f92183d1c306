"""What requests hit when they score their prompts. The harness checks each score against a run with no cache."""

import random

import pytest

from radix import Breakpoint
from radix.tiers.copies import TierSpec
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness

MODELS = {"dense": {}, "recurrent": {"checkpoint_slots": 12}, "window": {"checkpoint_slots": 16, "window": 8}}
SCORED = {"score_from": 1, "top_logprobs": 1}

every_model = pytest.mark.parametrize("model", MODELS)


def text(seed, length):
    """Texts of different seeds, up to 6, differ in their first token."""
    return [seed % VOCAB, *random.Random(seed).choices(range(VOCAB), k=length - 1)]


def harness_of(model="dense", **options):
    return Harness(**{"capacity": 4000, "context_length": 400, "max_rows": 16} | MODELS[model] | options)


def choices(question):
    """As a multiple-choice task sends them: the examples, a question, and one token for the answer."""
    return [text(0, 100) + text(question, 30) + [answer] for answer in range(4)]


@every_model
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_choices_that_arrive_together_compute_what_they_share_once(model, steps_in_flight):
    harness = harness_of(model, steps_in_flight=steps_in_flight)
    outcomes = [harness.submit(prompt, **SCORED) for question in (1, 2, 3) for prompt in choices(question)]
    harness.drain()
    assert sorted(each.cached for each in outcomes) == [0, 99, 99] + [129] * 9


@every_model
def test_choices_that_come_one_by_one_hit_up_to_the_token_before_their_fork(model):
    harness = harness_of(model)
    hits = [[harness.run(prompt, **SCORED).cached for prompt in choices(question)] for question in (1, 2, 3)]
    assert [each[1:] for each in hits] == [[129] * 3] * 3
    assert hits[2][0] == 99


def test_prompts_that_share_little_do_not_wait_for_each_other():
    harness = harness_of(step_tokens=200)
    outcomes = [harness.submit(text(0, 5) + text(seed, 40), **SCORED) for seed in range(4)]
    harness.step()
    assert all(each.finish for each in outcomes)


@pytest.mark.parametrize(
    "first", [{}, {"score_from": 1}, {"score_from": 30, "top_logprobs": 1}, SCORED | {"tenant": "b"}]
)
def test_nobody_waits_for_scores_that_will_not_do(first):
    harness = harness_of(step_tokens=200)
    outcomes = [harness.submit(text(0, 50), **first), harness.submit(text(0, 50), **SCORED)]
    harness.step()
    assert all(each.finish for each in outcomes)


def test_kv_that_came_without_scores_is_scored_once():
    harness = harness_of()
    harness.run(text(0, 50))
    assert harness.scheduler.num_scored_tokens == 0
    assert [harness.run(text(0, 50), score_from=start).cached for start in (30, 40, 1, 1)] == [29, 49, 0, 49]


def test_scores_serve_those_who_ask_for_no_more_alternatives():
    harness = harness_of()
    counts = [2, 1, 0, 5, 2, 5, 20, 21, 21, 20]
    hits = [harness.run(text(0, 50), score_from=1, top_logprobs=count).cached for count in counts]
    assert hits == [0, 49, 49, 0, 49, 49, 0, 0, 0, 49]


def test_a_shorter_list_of_alternatives_does_not_replace_a_longer_one():
    harness = harness_of()
    harness.run(text(0, 50), score_from=30, top_logprobs=5)
    harness.run(text(0, 50), **SCORED)
    assert harness.run(text(0, 50), score_from=30, top_logprobs=5).cached == 49


def test_kv_from_a_tier_hits_with_its_scores():
    harness = harness_of(tiers=[TierSpec("host", 9000, 16)])
    harness.run(text(0, 100), **SCORED)
    harness.cache.evict(4000)
    again = harness.run(text(0, 100), **SCORED)
    assert (again.cached, again.loaded) == (99, {"host": 99})


def test_scores_are_private_even_within_a_public_prefix():
    harness = harness_of()
    public = {"breakpoints": [Breakpoint(48, scope="global")]} | SCORED
    assert [harness.run(text(0, 50), tenant=tenant, **public).cached for tenant in "abba"] == [0, 0, 49, 49]


def test_a_flush_forgets_scores_and_no_store_leaves_none():
    harness = harness_of()
    harness.run(text(0, 50), **SCORED)
    harness.submit(text(1, 50), **SCORED)
    harness.step()
    harness.scheduler.flush()
    harness.run(text(2, 50), store=False, **SCORED)
    assert harness.scheduler.num_scored_tokens == 0


def test_the_scores_in_use_outlast_a_flood_of_others():
    harness = harness_of(capacity=200, context_length=100)
    for seed in range(1, 7):
        assert harness.run(text(0, 50), **SCORED).cached == (49 if seed > 1 else 0)
        harness.run(text(seed, 80), **SCORED)
    assert harness.scheduler.num_scored_tokens == 200
