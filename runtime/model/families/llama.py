"""Llama 2 and 3, and the many models of the same shape, such as SmolLM2."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


def describe(keys: Keys) -> Decoder:
    biased = keys.flag("attention_bias")
    attention = standard.attention(keys, qkv_bias=biased, output_bias=biased)
    mlp = standard.mlp(keys, bias=keys.flag("mlp_bias"))
    return standard.decoder(keys, standard.block(keys, attention, mlp))
