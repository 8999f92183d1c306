"""Records what a release stores and answers, so that every later version can be held to it.

    PYTHONPATH=RELEASE:RELEASE/kernels python tests/release/record.py tests/release/NAME

RELEASE is a checkout of the released commit. This file uses only its public names and its tiny checkpoints.
Record each release once, in a folder of its own, and never record it again.
"""

import json
import random
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from llvmlite import binding

import runtime
from radix_kernels.cpu.target import TILE_NAME
from tests.support.models import make_checkpoint, make_config

SMALL = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 80, "head_dim": 24}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
DUMMIES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "mistral": {"dtype": "float16"},
    "qwen2": {"tie_word_embeddings": True},
}

FLAGS = {"device": "cpu", "max_total_tokens": 1024, "min_cacheable_tokens": 16, "served_model_name": "recorded"}
CENTURY = {"ttl_scale": 1e6}  # an hour's lease outlives the project

TENANTS = """\
[[tenant]]
name = "acme"
keys = ["acme-key"]
lease_quota_tokens = 400

[[tenant]]
name = "other"
keys = ["other-key"]
share_global = true
"""

# The name of a setup -> the folder of its model (None: the default model), and its flags.
SETUPS = {
    "stored": ("model", {}),
    "stored_torch": ("model", {"attention_backend": "torch", "threads": 1}),
    "stored_ranks": ("model", {"tp_size": 2}),
    **{f"dummy_{name}": (f"dummy_{name}", {"load_format": "dummy"}) for name in DUMMIES},
    "default": (None, {}),
}

PROMPT = random.Random(0).choices(range(3, 500), k=150)
REQUESTS = [
    (PROMPT, {"temperature": 0}),
    (PROMPT[:140] + PROMPT[:9], {"temperature": 0.8, "top_p": 0.9, "sampling_seed": 1}),
    (PROMPT[70:], {"temperature": 1, "top_k": 20, "repetition_penalty": 1.2, "sampling_seed": 2}),
]


def machine():
    """What the last bits of an answer depend on."""
    return {"cpu": binding.get_host_cpu_name(), "tile": TILE_NAME, "torch": torch.__version__}


def start(folder, setup, **more_flags):
    model, flags = SETUPS[setup]
    return runtime.Engine(model and str(folder / model), **FLAGS, **flags, **more_flags)


def generate(engine):
    """The replies to the seeded requests."""
    return [
        engine.generate(
            input_ids=prompt,
            sampling_params=params | {"max_new_tokens": 8, "ignore_eos": True},
            return_logprob=True,
        )
        for prompt, params in REQUESTS
    ]


def answers(replies):
    """For each reply its tokens, and their logprobs in a spelling that keeps every bit."""
    return [
        {
            "tokens": reply["output_ids"],
            "logprobs": [logprob.hex() for logprob, *_ in reply["meta_info"]["output_token_logprobs"]],
        }
        for reply in replies
    ]


def chat(engine, tenant):
    """A chat with a prefix that tenants share, and a private part after it. Both are leased."""
    shared = {"type": "ephemeral", "ttl": "1h", "scope": "global"}
    private = {"type": "ephemeral", "ttl": "5m"}
    return engine.messages(
        tenant=tenant,
        betas=["prompt-caching-scope-2026-01-05"],
        max_tokens=6,
        temperature=0,
        system=[
            {"type": "text", "text": "You are a helpful assistant. " * 8, "cache_control": shared},
            {"type": "text", "text": "The quick brown fox jumps over the lazy dog. " * 4, "cache_control": private},
        ],
        messages=[{"role": "user", "content": "What is the capital of France?"}],
    )


def analysis(log):
    """What `explain` and `simulate` make of a request log."""
    explanation = runtime.explain(log)
    return {
        "tenants": [asdict(row) for row in explanation.tenants],
        "reasons": [asdict(row) for row in explanation.reasons],
        "hit_rates": [row.hit_rate for row in runtime.simulate(log, [200, 2000]).rows],
    }


def record(folder):
    make_checkpoint(folder / "model", "qwen3", attention_bias=True, **SMALL)
    for name, overrides in DUMMIES.items():
        make_config(folder / f"dummy_{name}", name, **SMALL | overrides)
    (folder / "tenants.toml").write_text(TENANTS)

    recorded = {"machine": machine(), "answers": {}}
    for setup in SETUPS:
        with start(folder, setup) as engine:
            recorded["answers"][setup] = answers(generate(engine))

    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "requests.jsonl")  # its key stays behind: reading a log does not need it
        stores = {"cache_dir": str(folder / "cache"), "request_log": str(log), "tenants": str(folder / "tenants.toml")}
        with start(folder, "stored", **stores, **CENTURY) as engine:
            recorded["chats"] = [chat(engine, tenant) for tenant in ("acme", "acme", "other")]
            generate(engine)
        (folder / "requests.jsonl").write_bytes(log.read_bytes())
    recorded["analysis"] = analysis(folder / "requests.jsonl")
    (folder / "cache" / "radixserve-v1" / "lock").unlink()
    (folder / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
