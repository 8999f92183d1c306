"""Every architecture, and the default model, against `transformers` in float32."""

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from runtime.config import DEFAULT_MODEL, Config
from runtime.execution.runner import load_runner
from runtime.model.config import resolve
from tests.support.driver import Driver, random_prompt
from tests.support.models import make_checkpoint

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

VARIANTS = {
    "llama": ("llama", {}),
    "llama3_sharded": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "num_shards": 3}),
    "llama_biased_float32": ("llama", {"attention_bias": True, "num_key_value_heads": 4, "dtype": "float32"}),
    "mistral_float16": ("mistral", {"num_key_value_heads": 1, "dtype": "float16", "rms_norm_eps": 0.01}),
    "qwen2_tied": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 531, "num_attention_heads": 14}),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
}

TEXT = (
    "<|im_start|>user\nA radix tree stores every prefix once. When two conversations begin with the same system "
    "prompt, the server computes its keys and values a single time, and both read them from the same slots. In 1968, "
    "Donald Morrison described such a tree under the name PATRICIA. Explain why this helps a chat service with 10,000 "
    "users, and write `def common_prefix(a, b):` in Python.<|im_end|>\n<|im_start|>assistant\n"
)


def compare(oracle, runner, prompt, num_new):
    """Our greedy tokens, the oracle's choices after the same tokens, and the largest error of any logprob."""
    outcome = Driver(runner).generate(prompt, max_new_tokens=num_new, score_from=1, top_logprobs=5)
    sequence = prompt + outcome.tokens
    with torch.inference_mode():
        expected = oracle(torch.tensor([sequence[:-1]])).logits[0].double().log_softmax(1)
    logprobs = outcome.scores + outcome.logprobs
    assert [each.token for each in logprobs] == sequence[1:]
    error = max(
        abs(value - row[token].item())
        for each, row in zip(logprobs, expected, strict=True)
        for token, value in [(each.token, each.logprob), *each.top]
    )
    return outcome.tokens, expected[-num_new:].argmax(1).tolist(), error


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_matches_transformers(tmp_path, variant, backend):
    architecture, overrides = VARIANTS[variant]
    folder = make_checkpoint(tmp_path, architecture, **overrides)
    sizes = {"max_total_tokens": 400, "chunked_prefill_size": 64, "threads": 1}
    config = Config(device="cpu", attention_backend=backend, kv_cache_dtype="float32", **sizes)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, expected, error = compare(oracle, load_runner(config, folder), random_prompt(150), 8)
    assert tokens == expected
    assert error < 1e-3


@pytest.fixture(scope="module")
def real_model():
    folder = resolve(DEFAULT_MODEL)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt


@pytest.mark.real_model
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-3), ("auto", 0.05)])
def test_the_default_model_matches_transformers(real_model, kv_dtype, tolerance):
    folder, oracle, prompt = real_model
    runner = load_runner(Config(device="cpu", kv_cache_dtype=kv_dtype, max_total_tokens=512), folder)
    tokens, expected, error = compare(oracle, runner, prompt, 48)
    print(f"{len(prompt)} + 48 tokens, {runner.info.kv_dtype} KV: the largest logprob error is {error:.2g}")
    assert tokens == expected or kv_dtype != "float32"
    assert error < tolerance
