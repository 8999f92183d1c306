"""SmolVLM and Idefics3: a Llama beside an image encoder."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Idefics3ForConditionalGeneration"
DEFAULTS: dict[str, object] = {"tie_word_embeddings": False}

_TEXT_NAMES = r"^model\.text_model\.", "model."
_ENCODER = r"^model\.(vision_model|connector)\."

# The published text configs hold the settings of the code that trained them, and every attribute that a config had in
# `transformers` 4. It uses none of them.
_LEFTOVERS = (
    *("neftune_noise_alpha", "perceiver_config", "pixel_shuffle_factor", "use_resampler"),
    *("tf_legacy_loss", "tie_encoder_decoder", "torchscript", "use_bfloat16"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "max_length", "min_length"),
    *("diversity_penalty", "length_penalty", "repetition_penalty", "early_stopping", "num_beams", "num_beam_groups"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences", "remove_invalid_values"),
    *("output_scores", "return_dict_in_generate"),
)


def describe(keys: Keys) -> Decoder:
    keys.pass_over("scale_factor", "vocab_size", "image_seq_len", "use_reentrant_checkpointing")
    text = keys.section("text_config")
    text.pass_over(*_LEFTOVERS)
    text.expect("qk_layer_norms", False)
    return standard.unwrap(keys, "llama").renaming(_TEXT_NAMES).skipping(_ENCODER)
