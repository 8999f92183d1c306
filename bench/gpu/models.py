"""The shapes of the models that are measured. Their weights are random, so nothing is downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runtime import Engine

_COMMON = {"hidden_act": "silu", "head_dim": 128, "num_key_value_heads": 8, "dtype": "bfloat16", "eos_token_id": 2}

LLAMA_8B: dict[str, Any] = _COMMON | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}

QWEN_06B: dict[str, Any] = _COMMON | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}


def bytes_per_decode(shape: dict[str, Any]) -> int:
    """Of the matrices that one step must read: every layer's and the head's, but not the embedding."""
    attention = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"]) * shape["head_dim"]
    rows = shape["num_hidden_layers"] * (attention + 3 * shape["intermediate_size"]) + shape["vocab_size"]
    return int(2 * rows * shape["hidden_size"])


@contextmanager
def dummy_engine(shape: dict[str, Any], **flags: Any) -> Iterator[Engine]:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        with Engine(folder, load_format="dummy", **flags) as engine:
            yield engine
