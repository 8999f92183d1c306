"""Qwen2 and Qwen2.5: q, k and v have biases."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys, Whole
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


def describe(keys: Keys) -> Decoder:
    keys.pass_over("attention_bias")  # some fine-tunes state it, but the biases are there either way
    attention = standard.attention(keys, qkv_bias=True)
    decoder = standard.decoder(keys, standard.block(keys, attention, standard.mlp(keys)))
    return replace(decoder, window=standard.switched_window(keys, keys.get("max_window_layers", Whole, 28)))
