"""Dense Qwen3: each head of q and k is normalized."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys, Whole
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096, "head_dim": 128}


def describe(keys: Keys) -> Decoder:
    biased = keys.flag("attention_bias")
    attention = standard.attention(keys, qkv_bias=biased, output_bias=biased, qk_norm="each_head")
    decoder = standard.decoder(keys, standard.block(keys, attention, standard.mlp(keys)))
    return replace(decoder, window=standard.switched_window(keys, keys.get("max_window_layers", Whole, 28)))
