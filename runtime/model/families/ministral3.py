"""Ministral 3's text model: a Mistral with YaRN, whose queries grow with the position."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys, NotNegative
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.rope import QueryGrowth

ARCHITECTURE = "Ministral3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


def describe(keys: Keys) -> Decoder:
    settings = standard.rope_settings(keys)
    rate = settings.get("llama_4_scaling_beta", NotNegative)
    growth = QueryGrowth(rate, period=standard.trained_context(keys, settings))
    rope = replace(standard.rope(keys), query_growth=growth)
    block = standard.block(keys, standard.attention(keys, rope), standard.mlp(keys))
    return standard.decoder(keys, block, windows=standard.windows(keys))
