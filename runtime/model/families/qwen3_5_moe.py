"""Qwen3.5 and 3.6 with experts, as they are published: a text model beside an image encoder."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import qwen3_5

ARCHITECTURE = "Qwen3_5MoeForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    return qwen3_5.with_images(keys, "qwen3_5_moe_text")
