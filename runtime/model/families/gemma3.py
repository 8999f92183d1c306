"""Gemma 3 from 4B up, as it is published: a text model beside an image encoder."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Gemma3ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    keys.pass_over("mm_tokens_per_image")
    keys.section("text_config").expect("final_logit_softcapping")  # `transformers` applies it only in the text class
    return standard.unwrap(keys, "gemma3_text").with_heads(lambda heads: replace(heads, sees_ahead=True))
