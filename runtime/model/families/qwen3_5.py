"""Dense Qwen3.5 and 3.6 as they are published: a text model beside an image encoder, which is not loaded."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys
from runtime.model import families
from runtime.model.decoder import Decoder

ARCHITECTURE = "Qwen3_5ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    return unwrap(keys, "qwen3_5_text")


def unwrap(keys: Keys, text_type: str) -> Decoder:
    keys.pass_over("vision_config", "language_model_only")
    text = keys.section("text_config")
    text.expect("model_type", text_type)
    text.pass_over("architectures")
    decoder = families.describe(families.find(text_type, ()), text)
    tied = keys.get("tie_word_embeddings", bool, decoder.vocabulary.tied)
    return replace(decoder, vocabulary=replace(decoder.vocabulary, tied=tied))
