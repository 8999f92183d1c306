"""Finds the text model in the config of a model that also takes images or sound."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys
from runtime.model import families
from runtime.model.decoder import Decoder


def unwrap(keys: Keys, text_type: str) -> Decoder:
    keys.pass_over("vision_config", "audio_config", "language_model_only")
    text = keys.section("text_config")
    text.expect("model_type", text_type)
    text.pass_over("architectures")
    decoder = families.describe(families.find(text_type, ()), text)
    tied = keys.get("tie_word_embeddings", bool, decoder.vocabulary.tied)
    return replace(decoder, vocabulary=replace(decoder.vocabulary, tied=tied))
