"""The default model, with its trained weights, against `transformers` in float32.

ACCURACY_MODEL names another model to check.
"""

import os

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from runtime.config import DEFAULT_MODEL, Config
from runtime.execution.loading import load_runner
from runtime.model.config import resolve
from tests.support.oracle import compare

TEXT = (
    "<|im_start|>user\nA radix tree stores every prefix once. When two conversations begin with the same system "
    "prompt, the server computes its keys and values a single time, and both read them from the same slots. In 1968, "
    "Donald Morrison described such a tree under the name PATRICIA. Explain why this helps a chat service with 10,000 "
    "users, and write `def common_prefix(a, b):` in Python.<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def real_model():
    folder = resolve(os.environ.get("ACCURACY_MODEL", DEFAULT_MODEL))
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt


@pytest.mark.real_model
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-3), ("auto", 0.05)])
def test_a_trained_model_matches_transformers(real_model, kv_dtype, tolerance):
    folder, oracle, prompt = real_model
    runner = load_runner(Config(device="cpu", kv_cache_dtype=kv_dtype, max_total_tokens=512), folder)
    tokens, expected, error = compare(oracle, runner, prompt, 48)
    print(f"{len(prompt)} + 48 tokens, {runner.info.kv_dtype} KV: the largest logprob error is {error:.2g}")
    assert tokens == expected or kv_dtype != "float32"
    assert error < tolerance
