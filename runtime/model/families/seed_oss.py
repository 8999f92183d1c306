"""Seed-OSS: a Llama with one switch for the biases of q, k and v, and another for that of the output."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "SeedOssForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 524288,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
}


def describe(keys: Keys) -> Decoder:
    attention = standard.attention(
        keys, qkv_bias=keys.flag("attention_bias"), output_bias=keys.flag("attention_out_bias")
    )
    block = standard.block(keys, attention, standard.mlp(keys, bias=keys.flag("mlp_bias")))
    return standard.decoder(keys, block)
