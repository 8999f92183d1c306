"""Gemma 4 12B as it is published: a text model beside embedders for images and sound."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import gemma4

ARCHITECTURE = "Gemma4UnifiedForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    return gemma4.with_images(keys, "gemma4_unified_text")
