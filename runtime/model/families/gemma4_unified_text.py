"""The text model of Gemma 4 12B: that of Gemma 4, without experts or per-layer inputs."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import gemma4_text

ARCHITECTURE = "Gemma4UnifiedForCausalLM"
DEFAULTS = gemma4_text.DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}


def describe(keys: Keys) -> Decoder:
    keys.expect("enable_moe_block", False)
    keys.expect("hidden_size_per_layer_input", 0)
    return gemma4_text.describe(keys)
