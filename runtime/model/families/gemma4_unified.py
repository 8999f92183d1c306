"""Gemma 4 12B as it is published: a text model beside embedders for images and sound."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Gemma4UnifiedForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    keys.pass_over("vision_soft_tokens_per_image")
    return standard.unwrap(keys, "gemma4_unified_text")
