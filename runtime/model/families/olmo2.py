"""OLMo 2: norms after each layer and none before, and a norm of q and of k that spans all heads."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Olmo2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def describe(keys: Keys) -> Decoder:
    biased = keys.flag("attention_bias")
    block = standard.block(
        keys,
        standard.attention(keys, qkv_bias=biased, output_bias=biased, qk_norm="all_heads"),
        standard.mlp(keys),
        norms_before=(None, None),
        norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
    return standard.decoder(keys, block)
