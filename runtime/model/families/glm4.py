"""GLM-4 (0414): RoPE on adjacent pairs in half of each head, and norms both before and after each layer."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Glm4ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
}


def describe(keys: Keys) -> Decoder:
    rope = replace(standard.rope(keys, partial=True), adjacent_pairs=True)
    attention = standard.attention(keys, rope, qkv_bias=keys.flag("attention_bias", True))
    mlp = standard.mlp(keys, fused=True)
    block = standard.block(keys, attention, mlp, norms_after=("post_self_attn_layernorm", "post_mlp_layernorm"))
    return standard.decoder(keys, block)
