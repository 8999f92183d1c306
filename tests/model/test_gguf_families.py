"""Every family as llama.cpp's own converter writes it. LLAMA_CPP_SOURCE names the folder of convert_hf_to_gguf.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runtime.checkpoint.gguf.config import _ARCHITECTURES
from runtime.checkpoint.gguf.header import read_header
from runtime.model.config import ModelConfig
from tests.support.families import CASES, change_tensors, changed, gemma, read_tensors, write_case
from tests.support.gguf_files import derived, logprobs, mixed_types, quantized_and_widened, read_gguf, write_gguf

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")]

# GGUF has no key for some options. These cases have the values that llama.cpp has built in.
GEMMA3 = changed(CASES["gemma3_text"], query_pre_attn_scalar=64, sliding_window_pattern=6, num_hidden_layers=7)
GEMMA3_27B = changed(GEMMA3, num_hidden_layers=62, hidden_size=32, intermediate_size=32, query_pre_attn_scalar=8)
GPT_OSS = {"swiglu_limit": 7.0}

FUSED = ["--fuse-qkv", "--fuse-gate-up-exps"]
AS_THEY_ARE = """
    llama llama-biases mistral mixtral ministral3 mistral3 smollm3 smollm3-defaults granite olmo2 olmo3 olmo3-saved
    qwen2 qwen3 qwen3-yarn qwen2_moe qwen3_moe qwen3_5 qwen3_5_text-yarn qwen3_5_moe-stacked qwen3_5_moe_text qwen3_next
    glm4 glm4_moe phi3-long phi3-short phi3-window phi4 phi4-mini gemma4_text gemma4-moe gemma4-small gemma4_unified
"""
CONVERSIONS = {name: (CASES[name], []) for name in AS_THEY_ARE.split()} | {
    "llama-linear": (changed(CASES["llama-linear-gelu"], hidden_act="silu"), []),
    "llama-fused": (CASES["llama-biases"], FUSED),
    "llama-split": (CASES["llama"], ["--split-max-tensors", "8", "--no-tensor-first-split"]),
    "gemma3_text": (changed(GEMMA3, final_logit_softcapping=3.0), []),
    "gemma3": (gemma(GEMMA3), FUSED),
    "gemma3-27b": (GEMMA3_27B, []),
    "gemma4-fused": (CASES["gemma4-small"], FUSED),
    "gpt_oss": (changed(CASES["gpt_oss"], **GPT_OSS), []),
    "gpt_oss-mxfp4": (changed(CASES["gpt_oss-mxfp4"], **GPT_OSS), []),
    "qwen3_5_moe-fused": (CASES["qwen3_5_moe-stacked"], FUSED),
    "qwen3_next-stacked": (changed(CASES["qwen3_next-stacked"], mlp_only_layers=[]), []),
    "qwen3_next-fused": (CASES["qwen3_next"], FUSED),
}


def next_token_layer(tensors):
    """Published hybrids have one, which `transformers` does not write."""
    layer = next(name for name in tensors if ".self_attn.q_proj." in name).partition("self_attn")[0]
    added = {"mtp.layers.0." + name.removeprefix(layer): tensors[name] for name in tensors if name.startswith(layer)}
    return added | {"mtp.fc.weight": torch.ones(128, 256)}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    runs = []
    for name, (case, flags) in CONVERSIONS.items():
        folder = write_case(root / name, case)
        if name.startswith(("qwen3_5", "qwen3_next")):
            change_tensors(folder, next_token_layer)
        runs.append([str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf"), *flags])
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/convert_to_gguf.py", SOURCE, json.dumps(runs)]
    env = {"HOME": str(root), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def files_of(folder):
    return sorted(folder.glob("*.gguf"))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_model_answers_as_its_original(converted, name):
    folder = derived(files_of(converted / name))
    assert ModelConfig.load(folder).unknown_keys == ()
    assert logprobs(folder) == pytest.approx(logprobs(converted / name), abs=1e-4)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_mix_of_types_answers_as_its_dequantized_values(converted, name, tmp_path):
    metadata, tensors = read_gguf(files_of(converted / name))
    quantized, widened = quantized_and_widened(tmp_path, metadata, tensors, mixed_types(tensors))
    assert logprobs(quantized) == pytest.approx(logprobs(widened), abs=1e-4)


def test_an_early_file_of_qwen3_next_has_one_input_matrix(converted, tmp_path):
    original = converted / "qwen3_next"
    metadata, tensors = read_gguf(files_of(original))
    for layer in range(3):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        matrix = read_tensors(original)[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = matrix.float().numpy()
    folder = derived(write_gguf(tmp_path / "early.gguf", metadata, tensors))
    assert logprobs(folder) == pytest.approx(logprobs(original), abs=1e-4)


def test_every_architecture_has_a_case(converted):
    written = {read_header(files_of(converted / name)).metadata["general.architecture"] for name in CONVERSIONS}
    assert written == set(_ARCHITECTURES)
