"""A tiny model through the runner and the Triton kernels: on the card if there is one, else in the interpreter."""

import logging
import warnings

import numpy as np
import pytest
import torch

from radix.tokens import pack
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.scheduling.request import Finished, Request, SamplingParams
from tests.support.drafted_runs import assert_drafts_change_nothing, count_drafted
from tests.support.drafters import Oracle
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, GEMMA3, GEMMA4_SMALL, GPT_OSS, QWEN3_5, changed, write_case
from tests.support.models import make_checkpoint, make_config
from tests.support.triton_cases import ON_CARD, TRITON_MARKS, needs_card, order_products

pytest.importorskip("triton")
pytestmark = [*TRITON_MARKS, pytest.mark.slow]

PREFIX = random_prompt(600 if ON_CARD else 5)
JOBS = [
    ([*PREFIX, *random_prompt(1 + 2 * index, seed=1 + index)], {"max_new_tokens": 20 if ON_CARD else 3} | params)
    for index, params in enumerate([{}, {"temperature": 0.8, "top_p": 0.9, "seed": 3}, {"repetition_penalty": 1.3}])
]


def load(folder, backend="triton", **flags):
    sizes = {"max_total_tokens": 4000, "chunked_prefill_size": 2048, "max_running_requests": 8}
    return load_runner(Config(**sizes | flags, attention_backend=backend), folder)


def logprobs(outcomes):
    return np.array([entry.logprob for outcome in outcomes for entry in outcome.logprobs])


@pytest.fixture(scope="module", params=["qwen3-yarn", "qwen2_moe", "glm4_moe"] if ON_CARD else ["qwen2_moe"])
def folder(request, tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("family"), CASES[request.param])


@pytest.fixture(scope="module")
def runner(folder):
    return load(folder, dtype="float32", kv_cache_dtype="float32")


@pytest.mark.parametrize("padded", [True, False] if ON_CARD else [True], ids={True: "padded", False: "eager"}.get)
def test_generation_matches_the_torch_back_end(folder, runner, padded, monkeypatch):
    assert set(runner.graphs.captured) == (set(runner.graphs.sizes) if ON_CARD else set())
    if not padded:
        monkeypatch.setattr(runner, "graphs", None)
    expected = Driver(load(folder, "torch", device="cpu", kv_cache_dtype="float32")).batch(JOBS)
    driver = Driver(runner, steps_in_flight=2)

    actual = driver.batch(JOBS)

    assert [outcome.tokens for outcome in actual] == [outcome.tokens for outcome in expected]
    assert logprobs(actual) == pytest.approx(logprobs(expected), abs=1e-3)
    written = {slot for step in driver.steps for slot in step.slots.tolist()}
    touched = set(runner.pool[0, :, 0].isfinite().nonzero().flatten().tolist())
    assert touched - written == ({runner.info.limits.capacity} if padded else set())


def test_a_recurrent_hybrid_matches_the_torch_back_end_and_a_hit_gives_the_bits_of_a_miss(tmp_path, monkeypatch):
    order_products(monkeypatch)
    layer_types = ["linear_attention", "full_attention", "linear_attention"]
    sizes = {"num_hidden_layers": 3, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder = write_case(tmp_path, changed(QWEN3_5, layer_types=layer_types, **sizes))
    types = {"dtype": "float32", "kv_cache_dtype": "float32"}
    runner = load(folder, enable_deterministic_inference=True, **types)
    prompt = random_prompt(11)
    expected = Driver(load(folder, "torch", device="cpu", **types)).generate(prompt, max_new_tokens=2)

    cold = Driver(runner).generate(prompt, max_new_tokens=2)

    assert cold.tokens == expected.tokens
    assert logprobs([cold]) == pytest.approx(logprobs([expected]), abs=1e-3)

    driver = Driver(runner, step_tokens=7, steps_in_flight=2)
    driver.generate(prompt[:5], max_new_tokens=0)
    _, warm = driver.batch([(random_prompt(3, seed=1), {"max_new_tokens": 2}), (prompt, {"max_new_tokens": 2})])
    assert (warm.cached, warm) == (5, cold)
    assert any(
        step.saves and len(step.rows) > 1 and len(step.tokens) not in runner.graphs.sizes for step in driver.steps
    )


TWO_KINDS = ["sliding_attention", "full_attention"]
WINDOW_MODELS = {
    "gemma3": changed(GEMMA3, num_hidden_layers=3),
    "gemma4-small": changed(GEMMA4_SMALL, num_hidden_layers=4, layer_types=2 * TWO_KINDS),
    "gpt_oss": changed(GPT_OSS, num_hidden_layers=2, layer_types=TWO_KINDS),
}


@pytest.mark.parametrize("name", WINDOW_MODELS)
def test_a_window_model_matches_the_torch_back_end_and_a_hit_gives_the_bits_of_a_miss(name, tmp_path, monkeypatch):
    """Gemma 4's steps are eager, since only those make a second plan for the layers that share KV."""
    order_products(monkeypatch)
    folder = write_case(tmp_path, changed(WINDOW_MODELS[name], sliding_window=4))
    types = {"dtype": "float32", "kv_cache_dtype": "float32"}
    runner = load(folder, enable_deterministic_inference=True, disable_cuda_graph=name == "gemma4-small", **types)
    prompt = random_prompt(7)  # it is padded to 8
    expected = Driver(load(folder, "torch", device="cpu", **types)).generate(prompt, max_new_tokens=2)
    driver = Driver(runner, steps_in_flight=2)

    cold = driver.generate(prompt, max_new_tokens=2)
    warm = driver.generate(prompt, max_new_tokens=2)

    assert runner.info.limits.window
    assert cold.tokens == expected.tokens
    assert logprobs([cold]) == pytest.approx(logprobs([expected]), abs=1e-3)
    assert (warm.cached, warm) == (6, cold)


INT8_KV_MODELS = {
    "recurrent": changed(
        QWEN3_5, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], linear_num_key_heads=1
    ),
    "two-sizes": changed(WINDOW_MODELS["gemma4-small"], sliding_window=4),
}


@pytest.mark.parametrize("name", ["two-sizes", pytest.param("recurrent", marks=needs_card)])
def test_int8_kv_matches_the_torch_back_end_and_a_hit_gives_the_bits_of_a_miss(name, tmp_path, monkeypatch):
    order_products(monkeypatch)
    folder = write_case(tmp_path, INT8_KV_MODELS[name])
    flags = {"dtype": "float32", "kv_cache_dtype": "int8", "chunked_prefill_size": 2048 if ON_CARD else 6}
    driver = Driver(load(folder, enable_deterministic_inference=True, **flags), steps_in_flight=2)
    prompt = random_prompt(100 if ON_CARD else 6)
    expected = Driver(load(folder, "torch", device="cpu", **flags)).generate(prompt, max_new_tokens=1)

    cold = driver.generate(prompt, max_new_tokens=1)
    warm = driver.generate(prompt, max_new_tokens=1)

    assert logprobs([cold]) == pytest.approx(logprobs([expected]), abs=0.03)  # a few codes round the other way
    assert (warm.cached, warm) == (len(prompt) - 1, cold)


@pytest.mark.parametrize("name", ["recurrent", pytest.param("two-sizes", marks=needs_card)])
def test_in_deterministic_mode_padded_steps_with_drafts_change_no_bit(name, tmp_path, monkeypatch):
    order_products(monkeypatch)
    types = {"dtype": "float32", "kv_cache_dtype": "float32"}
    runner = load(write_case(tmp_path, INT8_KV_MODELS[name]), enable_deterministic_inference=True, **types)
    prompt = random_prompt(2)
    plain = Driver(runner).generate(prompt, max_new_tokens=4)
    wrong = (plain.tokens[2] + 1) % 512
    driver = Driver(runner, drafter=Oracle([[*prompt, *plain.tokens[:2], wrong]], vocab=512))

    assert driver.generate(prompt, max_new_tokens=4) == plain
    assert count_drafted(driver) == (1, 1) and len(driver.steps[1].tokens) not in runner.graphs.sizes
    if ON_CARD:
        assert_drafts_change_nothing(runner, 505, 40, steps_in_flight=2)  # the softmax restarts at 512


def test_a_failed_capture_warns_and_leaves_steps_eager(folder, monkeypatch, caplog):
    runner = load(folder, disable_cuda_graph=True)
    assert runner.graphs is None
    expected = Driver(runner).generate([5, 6, 7], max_new_tokens=2)
    embed = runner.model.backend.embed

    def embed_and_wait(matrix, tokens):
        tokens[0].item()  # which a capture forbids
        return embed(matrix, tokens)

    monkeypatch.setattr(runner.model.backend, "embed", embed_and_wait)
    with caplog.at_level(logging.WARNING, "radixserve"), torch.inference_mode():
        runner.use_graphs()
        if not ON_CARD:
            runner.graphs.capture(runner.table)
    assert "CUDA graphs could not be captured" in caplog.text and not runner.graphs.captured
    assert Driver(runner).generate([5, 6, 7], max_new_tokens=2).tokens == expected.tokens


@needs_card
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_bfloat16_logprobs_are_close_to_transformers(architecture, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = make_checkpoint(tmp_path, architecture)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for (prompt, _), outcome in zip(JOBS, Driver(load(folder)).batch(JOBS), strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + outcome.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(logits)), outcome.tokens]
        assert logprobs([outcome]) == pytest.approx(expected.numpy(), abs=0.15)


@needs_card
def test_in_deterministic_mode_a_hit_gives_the_bits_of_a_miss(folder):
    runner = load(folder, enable_deterministic_inference=True)
    prompt = random_prompt(1500)
    params = {"temperature": 0.9, "top_k": 50, "seed": 7, "max_new_tokens": 30}
    cold = Driver(runner).generate(prompt, **params)
    for hit in 1, 63, 511, 512, 1025, 1499:
        driver = Driver(runner, step_tokens=97 + hit)
        driver.generate(prompt[:hit], max_new_tokens=1)
        warm, *_ = driver.batch([(prompt, params), ([*prompt[:1200], 3], params), (random_prompt(40, 1), params)])
        assert warm == cold and warm.cached >= hit
    continued = driver.generate(prompt + cold.tokens, **params)
    assert continued.cached == 1529  # on KV that decode wrote
    assert continued == Driver(runner).generate(prompt + cold.tokens, **params)


@needs_card
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_quantized_weights_match_the_torch_back_end_and_a_hit_gives_the_bits_of_a_miss(folder, quantization):
    flags = {"dtype": "float32", "kv_cache_dtype": "float32", "quantization": quantization}
    expected = Driver(load(folder, "torch", device="cpu", **flags)).generate(PREFIX)
    driver = Driver(load(folder, enable_deterministic_inference=True, **flags))

    cold = driver.generate(PREFIX)
    warm = driver.generate(PREFIX)

    assert cold.tokens == expected.tokens
    assert logprobs([cold]) == pytest.approx(logprobs([expected]), abs=1e-3)
    assert (warm.cached, warm) == (len(PREFIX) - 1, cold)


@needs_card
def test_launching_a_step_never_waits_for_the_card(runner, monkeypatch):
    launch = runner.launch

    def strict_launch(step):
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(runner, "launch", strict_launch)
    edits = {"logit_bias": ((4, 1.0),), "min_new_tokens": 2, "stop_token_ids": frozenset([2]), "score_from": 1}
    outcomes = Driver(runner).batch([*JOBS, (random_prompt(1500, 9), edits)])
    assert runner.info.limits.steps_in_flight == 2
    assert {outcome.reason for outcome in outcomes} == {"length"}


@needs_card
def test_the_result_of_a_step_that_samples_nothing_still_waits_for_its_kv(runner):
    scheduler = Driver(runner, step_tokens=100).scheduler
    scheduler.submit(Request(id=0, prompt=pack(PREFIX), params=SamplingParams(), tenant="t", namespace=""), 0)
    step = scheduler.plan(0)
    torch.cuda._sleep(10**9)  # cycles
    assert runner.launch(step)().tokens == []
    assert torch.cuda.current_stream().query()


@needs_card
def test_running_out_of_memory_fails_the_step_and_publishes_nothing(tmp_path):
    make_config(tmp_path, intermediate_size=65_536)
    runner = load(tmp_path, load_format="dummy")
    prompt = random_prompt(1900)
    expected = Driver(runner).generate(prompt)
    driver = Driver(runner)
    driver.scheduler.submit(Request(id=0, prompt=pack(prompt), params=SamplingParams(), tenant="t", namespace=""), 0)
    step = driver.scheduler.plan(0)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError) as failure:
            runner.launch(step)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    driver.scheduler.complete(step, failure.value, 0)

    last = driver.scheduler.take_events()[-1]
    assert isinstance(last, Finished) and last.reason == "error"
    again = driver.generate(prompt)
    assert again == expected and again.cached == 0


@needs_card
def test_a_step_that_can_never_fit_is_refused_at_the_start(tmp_path):
    make_config(tmp_path, intermediate_size=1 << 20)
    with pytest.raises(ConfigError, match="lower --chunked-prefill-size"):
        load(tmp_path, load_format="dummy", chunked_prefill_size=200_000, max_running_requests=200)
