"""Gemma 4 as it is published: a text model beside encoders for images and sound."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Gemma4ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    keys.pass_over("vision_soft_tokens_per_image")
    return standard.unwrap(keys, "gemma4_text")
