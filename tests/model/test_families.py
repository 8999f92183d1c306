"""What must hold for every family. A new one needs only a case in `tests/support/families/cases.py`."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig

from runtime.checkpoint.files import tensor_headers
from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.model import families
from runtime.model.config import ModelConfig
from runtime.parallel.layout import check_layout
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, CONTEXT, WINDOW_CASES, load_oracle, write_case
from tests.support.oracle import compare
from tests.support.thread_ranks import ThreadRanks, prompt_logits

PROMPT = random_prompt(150)
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "max_new_tokens": 6}
NOT_TEXT_WEIGHTS = "vision|audio|multi_modal|visual|connector|_scales$"

TORCH = {"device": "cpu", "attention_backend": "torch"}
NUMBA = {"device": "cpu", "attention_backend": "numba"}
TRITON = {"device": "cuda", "attention_backend": "triton", "enable_deterministic_inference": True}
ON_A_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]


def marked(names):
    """Between them, these two window models have nearly every new layer. The others run only in the full suite."""
    slow = WINDOW_CASES.keys() - {"gemma4_text-all-saved", "gpt_oss-mxfp4"}
    return [pytest.param(name, marks=[pytest.mark.slow] if name in slow else []) for name in names]


@pytest.fixture(scope="module", params=marked(CASES))
def folder(request, tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("family"), CASES[request.param])


def load(folder, **flags):
    pool_tokens = 4000 if ModelConfig.load(folder).for_context(CONTEXT).window else 700
    sizes = {"context_length": CONTEXT, "max_total_tokens": pool_tokens, "chunked_prefill_size": 64, "threads": 1}
    return load_runner(Config(**sizes | flags), folder)


def test_every_family_has_a_case():
    assert {case.config["model_type"] for case in CASES.values()} == set(families.model_types())


@pytest.mark.parametrize(
    "kernels",
    [
        pytest.param(TORCH, id="torch", marks=pytest.mark.slow),
        pytest.param(NUMBA, id="numba"),
        pytest.param(TRITON | {"dtype": "float32"}, id="triton", marks=ON_A_CARD),
    ],
)
def test_logprobs_match_transformers(folder, kernels):
    runner = load(folder, kv_cache_dtype="float32", **kernels)
    if runner.info.quantized and kernels is NUMBA:
        pytest.skip("rounded activations can choose other experts; test_formats.py has a model that uses them all")
    tokens, expected, error = compare(load_oracle(folder), runner, PROMPT, 8, pad_to=CONTEXT)
    print(f"the largest logprob error is {error:.2g}")
    assert tokens == expected
    assert error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", [pytest.param(NUMBA, id="numba"), pytest.param(TRITON, id="triton", marks=ON_A_CARD)]
)
def test_a_hit_gives_the_bits_of_a_miss_whatever_the_chunks_and_the_batch(folder, kernels):
    runner = load(folder, **kernels)
    cold = Driver(runner).generate(PROMPT, **SEEDED)
    neighbours = [(random_prompt(20 + 9 * seed, seed), SEEDED) for seed in range(1, 4)]
    for hit, step_tokens in (1, 64), (67, 37), (150, 64):
        driver = Driver(runner, step_tokens=step_tokens)
        driver.generate(PROMPT[:hit], max_new_tokens=0)
        *_, warm = driver.batch([*neighbours, (PROMPT, SEEDED)])
        assert (warm.cached, warm) == (min(hit, 149), cold)
    if window := runner.info.limits.window:
        check_the_edge_of_the_window(runner, window, cold)


def check_the_edge_of_the_window(runner, window, cold):
    """Hits, chunks and forks that end just before it, at it, and just after it."""
    for length in window - 1, window, window + 1:
        for earlier in PROMPT[:length], PROMPT[:length] + random_prompt(2 * window, seed=9):
            driver = Driver(runner, step_tokens=length)
            driver.generate(earlier, max_new_tokens=0)
            warm = driver.generate(PROMPT, **SEEDED)
            assert (warm.cached, warm) == (length, cold)


def test_the_config_alone_tells_the_number_of_weights_and_has_no_key_that_we_do_not_know(folder):
    headers = tensor_headers(folder)
    text_tensors = [name for name in headers if not re.search(NOT_TEXT_WEIGHTS, name)]
    num_stored = sum(math.prod(headers[name].shape) * (2 if "_blocks" in name else 1) for name in text_tensors)
    model = ModelConfig.load(folder)
    assert model.num_parameters == num_stored
    assert model.unknown_keys == ()


@pytest.mark.parametrize("model_type", families.model_types())
def test_a_key_that_is_left_out_has_the_default_of_transformers(tmp_path, model_type):
    sizes = {"vocab_size": 512, "hidden_size": 1024, "intermediate_size": 96, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if model_type in ("mistral", "mistral3"):  # as released, its KV heads default to all heads
        sizes["num_key_value_heads"] = 4
    is_wrapper = any("text_config" in case.config for case in CASES.values() if case.config["model_type"] == model_type)
    if model_type.startswith("gemma"):  # their published configs leave out even the sizes
        sizes = {}
    config = {"text_config": sizes, "tie_word_embeddings": True} if is_wrapper else sizes
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": model_type, **config}))
    ours = ModelConfig.load(tmp_path).decoder
    path.write_text(AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False))
    assert ours == ModelConfig.load(tmp_path).decoder


@pytest.mark.slow
def test_tensor_and_pipeline_ranks_compute_what_one_rank_does(folder):
    check_layout(Config(tp_size=2, pp_size=2), ModelConfig.load(folder))
    with ThreadPoolExecutor(4) as threads:
        *_, first, second = threads.map(lambda ranks: prompt_logits(folder, ranks), ThreadRanks.make_all(2, 2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, prompt_logits(folder, None), atol=1e-3, rtol=0)
