"""The soak's tiny models. Their weights are random, with two exceptions.

- One token, which the model never samples, overflows float16 KV.
- Unless a grammar forbids it, the model says only a few words. So its replies repeat, and some drafts are right.
"""

import json
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from bench.rig import WORDS
from runtime.model.config import ModelConfig

Kind: TypeAlias = Literal["recurrent", "window", "dense"]

LOUD_TOKEN = 3  # a special token that no text of the soak has

_SPOKEN_WORDS = WORDS[:4]
_COMMON = {
    "vocab_size": 49152,
    "eos_token_id": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": False,
}
# The first layer is always full attention, since that is where the loud token overflows.
_CONFIGS: dict[Kind, dict[str, Any]] = {
    "recurrent": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "linear_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "window": {
        "model_type": "ministral",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 32,
    },
    "dense": {"model_type": "llama", "num_hidden_layers": 1},
}


def write_model(kind: Kind, folder: Path) -> None:
    """Write a config and weights beside the tokenizer that is in the folder."""
    (folder / "config.json").write_text(json.dumps(_COMMON | _CONFIGS[kind]))
    rng = np.random.default_rng(0)
    weights = {}
    for weight in ModelConfig.load(folder).decoder.weights():
        if weight.name.endswith("A_log"):
            values = np.full(weight.shape, -5)  # a state that fades slowly, so that a wrong one shows in the answer
        elif len(weight.shape) == 1:
            values = np.ones(weight.shape)
        else:
            values = rng.normal(0, 0.02, weight.shape)
        weights[weight.name] = values.astype(np.float32)

    # Only the loud token has anything in dimension 0, of which the first layer makes a huge value.
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[LOUD_TOKEN, 0] = 1
    weights["model.layers.0.self_attn.v_proj.weight"][0, 0] = 1e6

    # Every token has a constant in dimension 1, with which the head rules the loud one out and favours the words.
    embedding[:, 1] = 0.2
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    spoken = tokenizer.encode("".join(f" {word}" for word in _SPOKEN_WORDS)).ids
    head = weights["lm_head.weight"]
    head[LOUD_TOKEN, 1] = -100
    head[spoken, 1] = 4
    save_file(weights, folder / "model.safetensors")
