"""Gemma 4 as it is published: a text model beside encoders for images and sound."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys, invalid
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Gemma4ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    return with_images(keys, "gemma4_text")


def with_images(keys: Keys, text_type: str) -> Decoder:
    """The text model, and what it does differently for an image's features."""
    keys.pass_over("vision_soft_tokens_per_image")
    decoder = standard.unwrap(keys, text_type)
    text = keys.section("text_config")
    if text.get("use_bidirectional_attention", str, None) == "vision":  # unlike Gemma 3's, its full layers stay causal
        decoder = decoder.with_heads(lambda heads: replace(heads, sees_ahead=heads.window is not None))
    if not decoder.has_layer_inputs:
        return decoder
    pad_id = text.get("pad_token_id", int, 0)
    if pad_id not in range(decoder.vocabulary.size):
        raise invalid("text_config.pad_token_id must be an id below vocab_size")
    return decoder.with_vocabulary(pad_id=pad_id)
