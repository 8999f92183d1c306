"""Random weights in which one token, which the model never samples, overflows float16 KV."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from runtime.model.config import ModelConfig

LOUD_TOKEN = 3  # a special token that no text of the soak has


def write_weights(folder: Path) -> None:
    """The model must have a head of its own."""
    rng = np.random.default_rng(0)
    weights = {}
    for weight in ModelConfig.load(folder).decoder.weights():
        is_norm = len(weight.shape) == 1
        values = np.ones(weight.shape) if is_norm else rng.normal(0, 0.02, weight.shape)
        weights[weight.name] = values.astype(np.float32)

    # Only the loud token has anything in dimension 0, of which the first layer makes a huge value.
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[LOUD_TOKEN, 0] = 1
    weights["model.layers.0.self_attn.v_proj.weight"][0, 0] = 1e6
    # Every token has a constant in dimension 1, with which the head rules the loud one out.
    embedding[:, 1] = 0.2
    weights["lm_head.weight"][LOUD_TOKEN, 1] = -100
    save_file(weights, folder / "model.safetensors")
