"""Recurrent states in a real runner: a resumed, chunked, crowded or retracted request has the bits of a cold one.

The driver fills the pool with NaN, so reading a state that was never written cannot pass.
"""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.execution.runner import ModelRunner
from runtime.execution.warm_up import largest_step
from runtime.scheduling.request import SamplingParams
from runtime.scheduling.step import MAX_SAVES, Binding, Save, Step, TableWrite
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, write_case

PROMPT = random_prompt(40)
SEEDED = {"temperature": 0.9, "seed": 5, "max_new_tokens": 6}
GREEDY = SamplingParams(temperature=0, top_logprobs=3)
TOKENWISE = {"attention_backend": "torch", "enable_deterministic_inference": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("hybrid"), CASES["qwen3_5_text-yarn"])


def load(folder, **flags):
    sizes = {"max_total_tokens": 2400, "context_length": 400, "max_running_requests": 4, "threads": 1}
    return load_runner(Config(device="cpu", **sizes | flags), folder)


@pytest.fixture(
    scope="module", params=[pytest.param({}, id="numba"), pytest.param(TOKENWISE, id="torch", marks=pytest.mark.slow)]
)
def runner(request, folder):
    return load(folder, **request.param)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("step_tokens", [1, 2, 3])
def test_chunks_shorter_than_the_convolution_change_no_bit(runner, step_tokens):
    whole = Driver(runner).generate(PROMPT[:11], score_from=1, **SEEDED)
    assert whole.reason == "length"
    assert Driver(runner, step_tokens=step_tokens).generate(PROMPT[:11], score_from=1, **SEEDED) == whole


def test_each_turn_resumes_where_the_last_one_stopped_and_a_retry_before_its_last_token(runner):
    driver = Driver(runner, steps_in_flight=2)
    turns = []
    prompt = PROMPT[:1]
    computed = 0
    for seed in range(3):
        outcome = driver.generate(prompt, **SEEDED)
        retry = driver.generate(prompt, **SEEDED)
        assert (outcome.cached, retry.cached, retry) == (computed, len(prompt) - 1, outcome)
        turns.append((prompt, outcome))
        computed = len(prompt) + len(outcome.tokens) - 1
        prompt = prompt + outcome.tokens + random_prompt(5, seed)
    for prompt, outcome in turns:
        assert Driver(runner).generate(prompt, **SEEDED) == outcome


def test_a_checkpoint_that_is_taken_beside_decodes_is_whole(runner):
    cold = Driver(runner).generate(PROMPT, **SEEDED)
    driver = Driver(runner, step_tokens=8)
    talkers = [(random_prompt(2, seed), {"max_new_tokens": 12}) for seed in (1, 2)]
    driver.batch([*talkers, (PROMPT, SEEDED)])
    assert any(step.num_decodes == 2 and step.saves for step in driver.steps)
    for warm in driver.batch([(PROMPT, SEEDED)] * 2):
        assert (warm.cached, warm) == (39, cold)


def test_a_retracted_request_ends_as_if_it_had_run_alone(runner):
    size = runner.info.limits.checkpoint_slots
    jobs = [(random_prompt(5, seed), SEEDED | {"max_new_tokens": 2 * size}) for seed in range(3)]
    driver = Driver(runner, capacity=7 * size, context_length=3 * size, steps_in_flight=2)
    together = driver.batch(jobs)
    driver.scheduler.check()
    retracted = next(index for index, outcome in enumerate(together) if outcome.retractions)
    assert [together[retracted]] == Driver(runner).batch([jobs[retracted]])


def test_every_row_may_resume_and_leave_the_most_checkpoints_in_one_step(runner):
    limits = runner.info.limits
    rows = np.arange(limits.max_rows, dtype=np.int32)
    cold = [Driver(runner).generate(PROMPT[: 2 + index], max_new_tokens=1).logprobs for index in range(MAX_SAVES + 1)]
    runner.pool.fill_(torch.nan)
    free = iter(np.random.default_rng(0).permutation(limits.capacity))

    def take(count=limits.checkpoint_slots):
        return np.fromiter(free, np.int32, count)

    def run(rows, kv, length, source, saves):
        """Each row goes on from the same KV and checkpoint. Returns the logprobs, and the last row's KV."""
        slots = take(len(rows) * length)
        step = Step(
            rows=rows,
            starts=np.full_like(rows, len(kv)),
            lengths=np.full_like(rows, length),
            num_decodes=0,
            sampled=np.arange(len(rows), dtype=np.int32),
            tokens=ints(*PROMPT[len(kv) : len(kv) + length] * len(rows)),
            slots=slots,
            bindings=[Binding(row, GREEDY, ints(*PROMPT), len(PROMPT), states[row], source) for row in rows],
            table_writes=[TableWrite(row, 0, kv) for row in rows],
            saves=[Save(token, slots) for token, slots in enumerate(saves)],
        )
        return list(runner.launch(step)().logprobs.values()), np.concatenate([kv, slots[-length:]])

    states = [take() for _ in rows]
    first = take()
    _, kv = run(rows[:1], ints(), 1, None, [first])
    checkpoints = [take() for _ in range(len(rows) * MAX_SAVES)]
    logprobs, kv = run(rows, kv, MAX_SAVES, first, checkpoints)
    assert logprobs == cold[MAX_SAVES - 1] * len(rows)
    for position, checkpoint in enumerate([first, *checkpoints[-MAX_SAVES:]], 1):
        assert run(rows[1:2], kv[:position], 1, checkpoint, [])[0] == cold[position - 1]


def test_the_step_that_measures_a_cards_memory_runs_in_a_pool_of_one_slot(runner):
    limits = replace(runner.info.limits, capacity=1, step_tokens=8)
    small = ModelRunner(runner.model, replace(runner.info, limits=limits))
    assert len(small.launch(largest_step(limits))().tokens) == limits.max_samples


@pytest.mark.parametrize("kv_dtype", ["float16", "bfloat16", "float32"])
def test_the_mover_keeps_every_pattern_of_bits(folder, kv_dtype):
    runner = load(folder, kv_cache_dtype=kv_dtype)
    slots = np.arange(256, dtype=np.int32)
    written, read = (runner.mover.buffer(len(slots)) for _ in range(2))
    written.view(np.uint16).flat = np.arange(2**16)
    runner.mover.load(slots[::-1] + 9, written, slots)
    runner.mover.save(slots[::-1] + 9, read, slots)
    assert np.array_equal(read, written)


@pytest.mark.parametrize("params", [{}, {"max_new_tokens": 0}], ids=["sampled", "warming"])
def test_a_state_that_overflows_fails_its_request_alone_and_leaves_no_checkpoint(tmp_path, params):
    """Only token 1 has anything in the first dimension, from which the first recurrent layer makes a huge value."""
    write_case(tmp_path, CASES["qwen3_next"])
    for path in tmp_path.glob("*.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in weights.items():
            if "embed_tokens" in name:
                tensor[:, 0] = 0
                tensor[1, 0] = 10
            elif "layers.0.linear_attn.in_proj_qkvz" in name:
                tensor[40, 0] = 60_000
        save_file(weights, path)
    runner = load(tmp_path)
    calm = PROMPT[20:], {"logit_bias": ((1, -100),)}
    loud = [*PROMPT[:5], 1, *PROMPT[:9]], params
    driver = Driver(runner)
    failed, neighbour = driver.batch([loud, calm])
    again = driver.generate(loud[0])
    assert (failed.reason, again.reason, again.cached) == ("non_finite", "non_finite", 0)
    assert "--kv-cache-dtype bfloat16" in failed.message
    assert [neighbour] == Driver(runner).batch([calm]) and neighbour.reason == "length"
    assert Driver(load(tmp_path, kv_cache_dtype="bfloat16")).generate(loud[0]).reason == "length"


def test_scored_choices_resume_before_their_fork_with_the_bits_of_a_miss(runner):
    jobs = [([*PROMPT[:30], answer], {"score_from": 1, "max_new_tokens": 1}) for answer in (5, 6)]
    cold = [Driver(runner).generate(prompt, **params) for prompt, params in jobs]
    together = Driver(runner).batch(jobs)
    assert (together, [each.cached for each in together]) == (cold, [0, 29])
