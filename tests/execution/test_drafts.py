"""Drafts in real runners change no token and no bit of a logprob, and leave nothing wrong in the tree.

The driver keeps every free slot at NaN, so reading the KV or the state of a rejected token cannot pass.
"""

import os
import random
from functools import cache, partial

import pytest

from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.prompt.grammars.constraints import with_bans
from runtime.scheduling.step import PENDING
from tests.support import driver
from tests.support.drafted_runs import (
    PENALIZED,
    SEEDED,
    assert_drafts_change_nothing,
    assert_next_turns_hit_and_equal_cold_ones,
    count_drafted,
    oracle,
)
from tests.support.drafters import Oracle
from tests.support.driver import grammar_of, random_prompt
from tests.support.families import CASES, WINDOW, write_case
from tests.support.models import EOS, VOCAB_SIZE

Driver = partial(driver.Driver, poisons=True)
slow = partial(pytest.param, marks=pytest.mark.slow)

NUM_WORLDS = 40 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 2
MODELS = {"recurrent": "qwen3_5_text-yarn", "window": "gemma4-small", "sinks": "gpt_oss", "experts": "qwen3_moe"}
TOKENWISE = {"attention_backend": "torch", "enable_deterministic_inference": True}
FEW_IDS = tuple((token, 8.0) for token in range(10, 16))  # a bias towards them makes repeats, for the penalties
WAYS = [
    {},
    SEEDED,
    PENALIZED | {"logit_bias": FEW_IDS},
    PENALIZED | SEEDED | {"logit_bias": FEW_IDS, "top_logprobs": 20},
    {"temperature": 1, "top_k": 9, "min_p": 0.05, "top_logprobs": None, "score_from": 1},
    SEEDED | {"logit_bias": FEW_IDS, "stop_token_ids": frozenset({10, 11}), "min_new_tokens": 9},
]


@pytest.fixture(scope="module")
def load(tiny_model, tmp_path_factory):
    @cache
    def folder_of(model):
        return write_case(tmp_path_factory.mktemp(model), CASES[MODELS[model]]) if model in MODELS else tiny_model

    @cache
    def load(model, **flags):
        sizes = {"max_total_tokens": 4000, "context_length": 400, "chunked_prefill_size": 128}
        return load_runner(Config(device="cpu", threads=1, max_running_requests=4, **sizes | flags), folder_of(model))

    return load


def random_jobs(rng):
    """The prompts end around a window's edge, and some are longer than a step."""
    lengths = 1, WINDOW - 9, WINDOW, 70
    return [
        (random_prompt(rng.choice(lengths), rng.getrandbits(32)), way | {"max_new_tokens": rng.randint(12, 24)})
        for way in rng.sample(WAYS, 3)
    ]


@pytest.mark.parametrize("model", ["dense", slow("recurrent"), slow("window")])
@pytest.mark.parametrize("world", range(NUM_WORLDS))
def test_right_wrong_and_random_drafts_change_no_bit(load, model, world):
    rng = random.Random(f"{model} {world}")
    runner = load(model)
    jobs = random_jobs(rng)
    plain = Driver(runner).batch(jobs)
    drafters = {
        "right": oracle(jobs, plain, 1, (3, 8), world),
        "wrong": oracle(jobs, plain, 0, seed=world),
        "random": Oracle([], VOCAB_SIZE, lengths=(0, 2, 8), seed=world),
        "partly right": oracle(jobs, plain, 0.7, (2, 8), world),
    }
    counts = {}
    for name, drafter in drafters.items():
        limits = {
            "steps_in_flight": rng.choice([1, 2]),
            "step_tokens": rng.choice([7, 64]),
            "max_rows": rng.choice([2, 4]),
        }
        drafting = Driver(runner, drafter=drafter, **limits)
        assert drafting.batch(jobs) == plain, (name, limits)
        counts[name] = count_drafted(drafting)
    assert counts["right"][0] > 10 and all(counts["partly right"]) and counts["random"][1] > 10
    assert counts["wrong"][0] == 0 < counts["wrong"][1]
    assert_next_turns_hit_and_equal_cold_ones(drafting, jobs, plain)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_every_way_of_sampling_gives_the_same_bits_in_one_batch(load, steps_in_flight):
    jobs = [(random_prompt(5, seed), way | {"max_new_tokens": 24}) for seed, way in enumerate(WAYS)]
    plain = Driver(load("dense")).batch(jobs)
    drafting = Driver(load("dense"), drafter=oracle(jobs, plain, 0.8), steps_in_flight=steps_in_flight)
    assert drafting.batch(jobs) == plain
    assert plain[-1].reason == "stop" and all(count_drafted(drafting))
    follows_unknown = [PENDING in step.tokens[step.num_decodes :] for step in drafting.steps]
    assert any(follows_unknown) == (steps_in_flight == 2)


def test_penalties_inside_a_draft_follow_their_definitions(load):
    """Logprobs are logits less a constant, so they serve to work out the penalties that subtract."""
    params = {"frequency_penalty": 0.4, "presence_penalty": 0.7, "logit_bias": FEW_IDS, "top_logprobs": VOCAB_SIZE}
    jobs = [([10, 11, 12], params | {"max_new_tokens": 30})]
    drafter = oracle(jobs, Driver(load("dense")).batch(jobs), 0.8, (8,))
    drafting = Driver(load("dense"), drafter=drafter)
    (outcome,) = drafting.batch(jobs)
    assert all(count_drafted(drafting))
    for position, logprob in enumerate(outcome.logprobs):
        before = outcome.tokens[:position]
        scores = {
            token: value + dict(FEW_IDS).get(token, 0) - 0.4 * before.count(token) - 0.7 * (token in before)
            for token, value in logprob.top
        }
        assert logprob.token == max(scores, key=scores.get)


@pytest.mark.parametrize("model", ["dense", slow("recurrent"), slow("window")])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_reply_may_end_at_any_place_of_a_right_draft(load, model, steps_in_flight):
    runner = load(model)
    prompt = random_prompt(WINDOW - 3)
    endless = Driver(runner).generate(prompt, **SEEDED, max_new_tokens=12)
    drafter = Oracle([prompt + endless.tokens], VOCAB_SIZE, lengths=(3,))
    for length in range(2, 7):
        ways = {
            "stop": ({"stop_token_ids": frozenset(endless.tokens[length - 1 : length])}, {}),
            "length": ({"max_new_tokens": length}, {}),
            "context": ({}, {"context_length": len(prompt) + length}),
        }
        for reason, (params, limits) in ways.items():
            jobs = [(prompt, SEEDED | {"max_new_tokens": 12} | params)]
            drafting = Driver(runner, drafter=drafter, steps_in_flight=steps_in_flight, **limits)
            (outcome,) = drafting.batch(jobs)
            assert (outcome.reason, outcome.logprobs) == (reason, endless.logprobs[:length])
            assert count_drafted(drafting)[0] or length < 4
            if reason == "stop":
                assert_next_turns_hit_and_equal_cold_ones(drafting, jobs, [outcome])


@pytest.mark.parametrize("model", ["dense", slow("recurrent"), slow("window")])
def test_a_request_that_is_retracted_between_drafts_ends_as_if_it_had_run_alone(load, model):
    runner = load(model)
    size = runner.info.limits.checkpoint_slots
    length, capacity = {"dense": (30, 70), "recurrent": (2 * size, 7 * size), "window": (WINDOW + 9, 4 * size)}[model]
    jobs = [(random_prompt(5, seed), SEEDED | PENALIZED | {"max_new_tokens": length}) for seed in range(4)]
    plain = Driver(runner).batch(jobs)
    limits = {"capacity": capacity, "context_length": length + 6, "steps_in_flight": 2}
    drafting = Driver(runner, drafter=oracle(jobs, plain), **limits)
    outcomes = drafting.batch(jobs)
    drafting.scheduler.check()
    assert outcomes == plain
    assert any(outcome.retractions for outcome in outcomes) and all(count_drafted(drafting))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("experts", {}),
        ("sinks", {"kv_cache_dtype": "int8"}),
        ("recurrent", {"kv_cache_dtype": "int8", "quantization": "int8"}),
        ("dense", {"quantization": "int4"}),
        ("recurrent", TOKENWISE),
    ],
    ids=str,
)
def test_drafts_change_no_bit_with_other_kernels(load, model, flags):
    assert_drafts_change_nothing(load(model, **flags), WINDOW - 5, 10, poisons=True)


@pytest.mark.slow
def test_drafts_that_wrap_a_windows_ring_change_no_bit(load):
    runner = load("window")
    assert_drafts_change_nothing(runner, runner.window_table.slots.shape[2] - 6, poisons=True)


@pytest.mark.slow
def test_drafts_under_a_grammar_change_no_bit(load, tiny_model):
    schema = {"properties": {"weather": {"type": "boolean"}, "city": {"type": "string", "maxLength": 9}}}
    grammars = (
        grammar_of("json_schema", schema | {"type": "object", "required": ["weather", "city"]}),
        with_bans(grammar_of("regex", "[xy ]{20}"), ["xx", "y y"], []),
        None,
    )
    params = SEEDED | PENALIZED | {"max_new_tokens": 30, "stop_token_ids": frozenset({EOS})}
    jobs = [(random_prompt(5, seed), params | {"grammar": grammar}) for seed, grammar in enumerate(grammars)]
    plain = Driver(load("dense"), tiny_model).batch(jobs)
    drafting = Driver(load("dense"), tiny_model, drafter=oracle(jobs, plain), steps_in_flight=2)
    assert drafting.batch(jobs) == plain
    assert any(len(step.masks) > 2 for step in drafting.steps) and all(count_drafted(drafting))
