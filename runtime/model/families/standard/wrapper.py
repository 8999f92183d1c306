"""Finds the text model in the config of a model that also takes images or sound."""

from runtime.checkpoint.keys import Keys
from runtime.model import families
from runtime.model.decoder import Decoder

# For `Decoder.renaming`: the prefixes that `transformers` 4 and 5 give the text model's tensors.
UNWRAPPED_NAMES = (r"^language_model\.", ""), (r"^model\.language_model\.", "model.")


def unwrap(keys: Keys, text_type: str) -> Decoder:
    """The model that the family `text_type` makes of `text_config`."""
    keys.pass_over("vision_config", "audio_config", "language_model_only")
    text = keys.section("text_config")
    text.expect("model_type", text_type)
    text.pass_over("architectures")
    decoder = families.describe(families.find(text_type, ()), text)
    tied = keys.get("tie_word_embeddings", bool, decoder.vocabulary.tied)
    return decoder.with_vocabulary(tied=tied)
