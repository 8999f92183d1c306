"""On the CPU a hit gives the same bits as a miss. Outcomes are compared with ==, logprobs included."""

import pytest

from runtime.config import DEFAULT_MODEL, Config
from runtime.execution import runner as runner_module
from runtime.execution.loading import load_runner
from runtime.model.config import resolve
from runtime.scheduling.step import PENDING
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, write_case

PROMPT = random_prompt(300)
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def runner(tiny_model):
    return load_runner(Config(device="cpu", max_total_tokens=2048, threads=2), tiny_model)


@pytest.mark.slow
def test_every_hit_length_gives_the_bits_of_a_miss(runner):
    cold = Driver(runner).generate(PROMPT, max_new_tokens=2)
    assert cold != Driver(runner).generate([PROMPT[0] + 1, *PROMPT[1:]], max_new_tokens=2)
    for hit in range(1, len(PROMPT) + 1):
        driver = Driver(runner)
        driver.generate(PROMPT[:hit], max_new_tokens=0)
        warm = driver.generate(PROMPT, max_new_tokens=2)
        assert (warm.cached, warm) == (min(hit, len(PROMPT) - 1), cold)


@pytest.mark.parametrize("length", [1, 2, 64, 65])
def test_a_whole_prompt_hit_recomputes_one_token_and_leaves_the_shared_slots_alone(runner, length):
    longer, cold = (Driver(runner).generate(PROMPT[:n]) for n in (100, length))
    driver = Driver(runner, step_tokens=64)
    driver.generate(PROMPT[:100])
    for _ in range(2):
        warm = driver.generate(PROMPT[:length])
        assert (warm.cached, warm) == (length - 1, cold)
    assert driver.generate(PROMPT[:100]) == longer
    driver.scheduler.check()


@pytest.mark.parametrize("step_tokens", [1, 7, 128, 129])
def test_chunking_changes_no_bit_of_prompt_or_output_logprobs(runner, step_tokens, monkeypatch):
    whole = Driver(runner).generate(PROMPT, score_from=1, **SEEDED)
    assert [each.token for each in whole.scores] == PROMPT[1:]
    monkeypatch.setattr(runner_module, "_SCORED_LOGITS", 5 * 512)
    assert Driver(runner, step_tokens=step_tokens).generate(PROMPT, score_from=1, **SEEDED) == whole


@pytest.mark.parametrize("score_from", [1, 200, 299])
def test_prompt_logprobs_over_a_cached_prefix_equal_the_cold_ones(runner, score_from):
    driver = Driver(runner)
    cold = driver.generate(PROMPT, score_from=1)
    warm = driver.generate(PROMPT, score_from=score_from)
    assert (warm.cached, warm.scores) == (len(PROMPT) - 1, cold.scores[score_from - 1 :])
    driver = Driver(runner)
    driver.generate(PROMPT)
    unscored = driver.generate(PROMPT, score_from=score_from)
    assert (unscored.cached, unscored) == (score_from - 1, warm)


@pytest.mark.parametrize("num_top", [0, 1, 5, 20])
def test_kept_scores_give_the_bits_of_a_miss_and_its_order_of_ties(runner, num_top, monkeypatch):
    logits = runner.model.logits
    monkeypatch.setattr(runner.model, "logits", lambda states: logits(states).mul(8).round())
    fork = PROMPT[:60] + random_prompt(10, seed=1)
    cold = Driver(runner).generate(fork, score_from=1, top_logprobs=num_top)
    driver = Driver(runner)
    first = driver.generate(PROMPT[:80], score_from=1, top_logprobs=20)
    assert any(len(set(dict(each.top[:5]).values())) < 5 for each in first.scores)
    warm = driver.generate(fork, score_from=1, top_logprobs=num_top)
    assert (warm.cached, warm) == (59, cold)


def test_kv_that_decode_wrote_equals_kv_that_prefill_wrote(runner):
    driver = Driver(runner)
    first = driver.generate(PROMPT[:100], max_new_tokens=50)
    next_turn = PROMPT[:100] + first.tokens + PROMPT[100:150]
    warm = driver.generate(next_turn)
    cold = Driver(runner).generate(next_turn, score_from=100)
    assert (warm.cached, warm.logprobs) == (149, cold.logprobs)
    assert cold.scores[:50] == first.logprobs


def mixed_jobs():
    """Two groups on shared prefixes, a twin, and strangers, each with its own way of sampling."""
    other = random_prompt(140, seed=1)
    prompts = [PROMPT, PROMPT, PROMPT[:270] + other[:9], other, [*other[:135], 7], *(other[-n:] for n in (1, 17, 33))]
    ways = [SEEDED, {"score_from": 1}, {"temperature": 1, "top_k": 9}, {"top_logprobs": None, "logit_bias": ((9, 3),)}]
    return [(prompt, {**ways[i % 4], "seed": i, "max_new_tokens": 20 + i}) for i, prompt in enumerate(prompts)]


@pytest.mark.parametrize("limits", [{}, {"step_tokens": 50, "steps_in_flight": 2}, {"max_rows": 3}], ids=str)
def test_a_request_gets_the_same_bits_alone_or_in_a_batch(runner, limits):
    alone = [Driver(runner).generate(prompt, **params) for prompt, params in mixed_jobs()]
    driver = Driver(runner, **limits)
    assert driver.batch(mixed_jobs()) == alone
    assert any(step.shared_prefixes for step in driver.steps)
    assert any(PENDING in step.tokens for step in driver.steps) == ("steps_in_flight" in limits)


def test_the_number_of_threads_changes_no_bit(runner, tiny_model):
    single = load_runner(Config(device="cpu", max_total_tokens=2048, threads=1), tiny_model)
    assert Driver(single).batch(mixed_jobs()) == Driver(runner).batch(mixed_jobs())


@pytest.mark.slow
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_retraction_early_or_late_leaves_the_stream_as_it_was(runner, steps_in_flight):
    jobs = [(random_prompt(10, seed), {**SEEDED, "max_new_tokens": 30}) for seed in (1, 2)]
    undisturbed = Driver(runner).batch(jobs)
    for capacity in range(41, 78, 3):
        outcomes = Driver(runner, capacity=capacity, context_length=41, steps_in_flight=steps_in_flight).batch(jobs)
        assert outcomes == undisturbed
        assert outcomes[1].retractions


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-yarn", "olmo2", "qwen2_moe", "glm4_moe"])
def test_the_torch_back_end_gives_the_same_bits_in_deterministic_mode(family, tmp_path):
    flags = {"device": "cpu", "attention_backend": "torch", "max_total_tokens": 512, "kv_cache_dtype": "float32"}
    folder = write_case(tmp_path, CASES[family])
    prompt, params = PROMPT[:45], {**SEEDED, "max_new_tokens": 6}
    usual = Driver(load_runner(Config(**flags), folder)).generate(prompt, score_from=1, **params)
    runner = load_runner(Config(**flags, enable_deterministic_inference=True, threads=2), folder)

    cold = Driver(runner).generate(prompt, score_from=1, **params)
    assert [each.logprob for each in cold.scores] == pytest.approx([each.logprob for each in usual.scores], abs=1e-4)
    assert Driver(runner, step_tokens=7).generate(prompt, score_from=1, **params) == cold
    for hit in 1, 18, 44:
        driver = Driver(runner)
        driver.generate(prompt[:hit], max_new_tokens=0)
        *_, warm = driver.batch([(prompt[3:8], params), ([*prompt[:hit], 7], params), (prompt, params)])
        assert (warm.cached, warm.tokens, warm.logprobs) == (hit, cold.tokens, cold.logprobs)
    prefilled = Driver(runner).generate(prompt + cold.tokens, score_from=len(prompt), max_new_tokens=0)
    assert prefilled.scores == cold.logprobs


@pytest.mark.real_model
def test_the_default_model_gives_the_same_bits_cold_warm_chunked_and_batched():
    runner = load_runner(Config(device="cpu", max_total_tokens=1024), resolve(DEFAULT_MODEL))
    prompt, params = random_prompt(140, vocab=49152), {"temperature": 1, "seed": 3, "max_new_tokens": 6}
    cold = Driver(runner).generate(prompt, **params)
    driver = Driver(runner, step_tokens=37)
    driver.generate(prompt[:61], max_new_tokens=0)
    warm, _, _ = driver.batch([(prompt, params), (prompt[:133], params), (prompt[5:9], params)])
    assert (warm.cached, warm) == (61, cold)
    assert driver.generate(prompt + cold.tokens, score_from=140, max_new_tokens=0).scores == cold.logprobs


def test_a_tokens_rank_is_its_place_among_all(runner):
    scores = Driver(runner).generate(PROMPT[:20], score_from=1, top_logprobs=512).scores
    assert [each.rank for each in scores] == [1 + list(dict(each.top)).index(each.token) for each in scores]


def test_prompts_that_are_scored_in_one_step_get_their_own_scores(runner, monkeypatch):
    counts = 1, 1, 30, 1, 0, 0
    jobs = [(random_prompt(4 + i, seed=i), {"score_from": 2, "top_logprobs": count}) for i, count in enumerate(counts)]
    alone = [Driver(runner).generate(prompt, **params) for prompt, params in jobs]
    monkeypatch.setattr(runner_module, "_SCORED_LOGITS", 4 * 512)
    driver = Driver(runner)
    assert driver.batch(jobs) == alone
    assert len(driver.steps[0].scorings) == len(jobs)
