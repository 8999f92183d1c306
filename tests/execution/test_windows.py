"""Windows in a real runner: a resumed, chunked, forked, crowded or retracted request has the bits of a cold one.

The driver keeps every free slot at NaN, so reading one that was dropped cannot pass.
"""

from functools import cache, partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from radix import Scope
from radix_kernels.reference import TorchBackend
from runtime.config import Config
from runtime.execution.graphs import Graphs
from runtime.execution.loading import load_runner
from runtime.execution.runner import ModelRunner
from runtime.execution.warm_up import largest_step
from tests.support import driver
from tests.support.driver import random_prompt
from tests.support.families import CASES, WINDOW, change_tensors, changed, write_case

Driver = partial(driver.Driver, poisons=True)

PROMPT = random_prompt(4 * WINDOW)
EDGES = WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW
SEEDED = {"temperature": 0.9, "seed": 5, "max_new_tokens": 3}
TOKENWISE = {"attention_backend": "torch", "enable_deterministic_inference": True}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_case(tmp_path_factory.mktemp(name), CASES[name]))


def load(folder, **flags):
    sizes = {"max_total_tokens": 3000, "context_length": 700, "chunked_prefill_size": 128, "max_running_requests": 4}
    return load_runner(Config(device="cpu", threads=1, **sizes | flags), folder)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("gemma4-small", {}), id="shared-kv"),
        slow(("gpt_oss", {}), id="sinks"),
        slow(("mistral-window", {}), id="all-slide"),
        slow(("gemma4-small", TOKENWISE), id="torch"),
    ],
)
def runner(request, folder_of):
    name, flags = request.param
    return load(folder_of(name), **flags)


def test_chunks_on_either_side_of_the_edge_change_no_bit(runner):
    prompt = PROMPT[: 2 * WINDOW + 5]
    whole = Driver(runner).generate(prompt, score_from=1, **SEEDED)
    assert whole.reason == "length"
    for step_tokens in 1, *EDGES:
        assert Driver(runner, step_tokens=step_tokens).generate(prompt, score_from=1, **SEEDED) == whole
    assert Driver(runner).generate(prompt, score_from=WINDOW, **SEEDED).scores == whole.scores[WINDOW - 1 :]
    assert Driver(runner).generate(prompt, **SEEDED).logprobs == whole.logprobs  # fewer tokens in the last layers


@pytest.mark.parametrize("length", EDGES)
def test_a_retry_and_the_next_turn_hit_all_on_either_side_of_the_edge(runner, length):
    warm = Driver(runner, steps_in_flight=2)
    first = warm.generate(PROMPT[:length], **SEEDED)
    retry = warm.generate(PROMPT[:length], **SEEDED)
    assert (retry.cached, retry) == (length - 1, first)
    longer = PROMPT[:length] + first.tokens + PROMPT[:5]
    second = warm.generate(longer, **SEEDED)
    assert (second.cached, second) == (length + 2, Driver(runner).generate(longer, **SEEDED))


@pytest.mark.slow
@pytest.mark.parametrize("spare_windows", [40, 0], ids=["roomy", "tight"])
def test_a_fork_at_every_position_has_the_bits_of_a_miss(runner, spare_windows):
    """A fork of one token ends as the prompt that it equals would. A tight pool must drop and recompute windows."""
    limits = runner.info.limits
    expected = Driver(runner).generate(PROMPT, score_from=1, max_new_tokens=1).scores
    context = len(PROMPT) + 2
    capacity = min(context + (3 + spare_windows) * limits.checkpoint_slots, limits.capacity)
    warm = Driver(runner, step_tokens=WINDOW + 7, context_length=context, capacity=capacity)
    warm.generate(PROMPT, max_new_tokens=1)
    stride = 1 if runner.info.backend == "numba" or spare_windows else 11  # torch recomputes slowly
    hits = {}
    for length in np.random.default_rng(0).permutation(range(2, len(PROMPT), stride)).tolist():
        outcome = warm.generate(PROMPT[:length], max_new_tokens=1)
        assert outcome.logprobs[0].top == expected[length - 1].top
        hits[length] = outcome.cached
    warm.scheduler.check()
    assert all(cached == length - 1 for length, cached in hits.items()) == bool(spare_windows)


@pytest.mark.slow
def test_a_ring_that_wraps_gives_the_bits_of_one_that_does_not(runner):
    prompt = random_prompt(250)
    params = SEEDED | {"max_new_tokens": 12}
    assert runner.window_table.slots.shape[2] == 256
    wide = ModelRunner(runner.model, replace(runner.info, limits=replace(runner.info.limits, step_tokens=512)))
    warm = Driver(runner)
    first = warm.generate(prompt, **params)  # it wraps in a decode
    longer = prompt + first.tokens + PROMPT[:9]
    second = warm.generate(longer, **params)  # and in the window that it resumes from
    assert second.cached == 261
    scored = Driver(runner, step_tokens=100).generate(longer, score_from=len(prompt), **params)  # and in a chunk
    assert scored == Driver(wide).generate(longer, score_from=len(prompt), **params)
    assert second.logprobs == scored.logprobs
    assert [each.top for each in first.logprobs] == [each.top for each in scored.scores[:12]]


@pytest.mark.slow
def test_decodes_on_a_shared_prefix_beside_a_prefill_have_the_bits_of_lone_ones(folder_of):
    runner = load(folder_of("gemma4-small"))
    prefix = random_prompt(600)
    jobs = [(prefix + random_prompt(1 + 15 * seed, seed), SEEDED | {"max_new_tokens": 9}) for seed in (1, 2, 3)]
    jobs.append((PROMPT, SEEDED))
    warm = Driver(runner, step_tokens=16)
    warm.generate(prefix, max_new_tokens=0)
    together = warm.batch(jobs)
    assert any(step.shared_prefixes and step.num_decodes < len(step.rows) for step in warm.steps)
    assert together == [Driver(runner).batch([job])[0] for job in jobs]


@pytest.mark.slow
def test_a_retracted_request_ends_as_if_it_had_run_alone(runner):
    context = 2 * WINDOW
    jobs = [(random_prompt(5, seed), SEEDED | {"max_new_tokens": context - 6}) for seed in range(4)]
    capacity = context + 3 * runner.info.limits.checkpoint_slots
    crowded = Driver(runner, capacity=capacity, context_length=context, steps_in_flight=2)
    together = crowded.batch(jobs)
    crowded.scheduler.check()
    retracted = next(index for index, outcome in enumerate(together) if outcome.retractions)
    assert [together[retracted]] == Driver(runner).batch([jobs[retracted]])


def test_the_layers_that_keep_nothing_run_only_on_the_tokens_that_are_wanted(folder_of, monkeypatch):
    runner = load(folder_of("gemma4-small"), attention_backend="torch")
    num_queries = []
    attend = TorchBackend.attend
    monkeypatch.setattr(
        TorchBackend, "attend", lambda ops, q, *rest: num_queries.append(len(q)) or attend(ops, q, *rest)
    )
    Driver(runner).generate(PROMPT[:20], max_new_tokens=1)
    assert num_queries == [20, 20, 20, 20, 1, 1]


@pytest.mark.slow
def test_a_window_that_never_slides_gives_the_same_bits_from_a_dense_pool(folder_of):
    sliding, dense = (load(folder_of("gemma4-small"), context_length=length) for length in (WINDOW + 1, WINDOW))
    assert (sliding.info.limits.window, dense.info.limits.checkpoint_slots) == (WINDOW, 0)
    assert Driver(sliding).generate(PROMPT[:20], **SEEDED) == Driver(dense).generate(PROMPT[:20], **SEEDED)


def test_padding_for_a_graph_writes_to_the_scratch_slot_and_not_to_those_of_the_step_before(folder_of):
    runner = load(folder_of("gemma4-small"), attention_backend="torch")
    seen = []

    def forward(tokens, plan):
        seen.append(plan[0].windows.slots.clone())
        return torch.zeros(len(tokens), runner.model.config.hidden_size)

    limits = runner.info.limits
    runner.graphs = Graphs(runner.model, forward, limits.capacity, limits.step_tokens, limits.window_slots)
    chunks = Driver(runner, step_tokens=16)
    chunks.generate(PROMPT[:29], max_new_tokens=1)
    assert (
        seen[1].flatten().tolist()
        == chunks.steps[1].window_slots.tolist() + [limits.capacity] * 3 * limits.window_slots
    )


def test_the_step_that_measures_a_cards_memory_runs_in_a_pool_of_one_slot(runner):
    limits = replace(runner.info.limits, capacity=1, step_tokens=8)
    small = ModelRunner(runner.model, replace(runner.info, limits=limits))
    assert len(small.launch(largest_step(limits))().tokens) == limits.max_samples


@pytest.mark.parametrize("flags", [pytest.param({}, id="numba"), slow(TOKENWISE, id="torch")])
def test_an_overflow_that_the_last_token_cannot_see_still_fails_the_chunk(tmp_path, flags):
    """Only token 1 has anything in the first dimension, from which the last layer makes a huge value."""
    write_case(tmp_path, changed(CASES["mistral-window"], tie_word_embeddings=False))

    def make_loud(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, 0] = 0
        embedding[1, 0] = 1000
        for name in "self_attn.o_proj", "mlp.down_proj":
            tensors[f"model.layers.0.{name}.weight"][0] = 0
        tensors["model.layers.1.self_attn.v_proj.weight"][0, 0] = 60_000
        return {}

    change_tensors(tmp_path, make_loud)
    runner = load(tmp_path, **flags)
    assert Driver(runner).generate(PROMPT, max_new_tokens=1).reason == "length"
    for position in 0, *(len(PROMPT) - 1 - edge for edge in EDGES):
        prompt = [*PROMPT[:position], 1, *PROMPT[position + 1 :]]
        for max_new_tokens in 0, 1:
            warm = Driver(runner)
            assert warm.generate(prompt, max_new_tokens=max_new_tokens).reason == "non_finite"
            assert not len(warm.scheduler.cache.peek(prompt, Scope("t")).slots)


def test_scored_choices_resume_before_their_fork_with_the_bits_of_a_miss(runner):
    jobs = [([*PROMPT[:30], answer], {"score_from": 1, "max_new_tokens": 1}) for answer in (5, 6)]
    cold = [Driver(runner).generate(prompt, **params) for prompt, params in jobs]
    together = Driver(runner).batch(jobs)
    assert (together, [each.cached for each in together]) == (cold, [0, 29])
