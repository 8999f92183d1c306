"""Granite 3: a Llama with constant factors on the embedding, the attention scores, each update and the logits."""

import math
from dataclasses import replace

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "GraniteForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


def describe(keys: Keys) -> Decoder:
    rope = standard.rope(keys)
    # The multiplier stands in the place of 1 / sqrt(head size), which the kernels apply.
    query_scale = keys.number("attention_multiplier", 1.0) * math.sqrt(rope.head_size)
    biased = keys.flag("attention_bias")
    attention = standard.attention(keys, replace(rope, query_scale=query_scale), qkv_bias=biased, output_bias=biased)
    mlp = standard.mlp(keys, bias=keys.flag("mlp_bias"))
    block = standard.block(keys, attention, mlp, scale=keys.number("residual_multiplier", 1.0))
    return standard.decoder(keys, block).with_vocabulary(
        embedding_scale=keys.number("embedding_multiplier", 1.0),
        logit_scale=1 / keys.number("logits_scaling", 1.0),
    )
