"""The text model of dense Qwen3.5 and 3.6: Qwen3-Next's mixers, with plain MLPs."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.families.qwen3_next import HYBRID_DEFAULTS, hybrid
from runtime.model.layers.experts import Experts
from runtime.model.layers.mlp import Mlp

ARCHITECTURE = "Qwen3_5ForCausalLM"
DEFAULTS = HYBRID_DEFAULTS | {"num_key_value_heads": 4}


def describe(keys: Keys) -> Decoder:
    return text_model(keys, standard.mlp(keys))


def text_model(keys: Keys, feed_forward: Mlp | Experts) -> Decoder:
    """Even when it is saved alone, its tensors may have the names that they had beside the image encoder."""
    # These divide the frequencies among time, row and column, which differ only inside an image.
    standard.rope_settings(keys).pass_over("mrope_section", "mrope_interleaved")
    decoder = hybrid(keys, [feed_forward] * len(standard.layer_numbers(keys)))
    return decoder.renaming((r"^model\.language_model\.", "model.")).skipping(r"^model\.visual\.")
