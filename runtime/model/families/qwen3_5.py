"""Dense Qwen3.5 and 3.6 as they are published: a text model beside an image encoder."""

from dataclasses import replace

from runtime.checkpoint.keys import Keys, Whole
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Qwen3_5ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}


def describe(keys: Keys) -> Decoder:
    return with_images(keys, "qwen3_5_text")


def with_images(keys: Keys, text_type: str) -> Decoder:
    """The text model, with the axis by which each pair of its RoPE turns inside an image.

    Time, row and column take turns, until row and column have their shares. The other pairs go by time. As in
    `transformers`, that is so whatever `mrope_interleaved` says.
    """
    decoder = standard.unwrap(keys, text_type)
    settings = standard.rope_settings(keys.section("text_config"))
    shares = settings.get("mrope_section", tuple[Whole, Whole, Whole], (11, 11, 10))
    (rope,) = decoder.ropes
    pair_axes = []
    for pair in range(rope.num_rotated // 2):
        turn, axis = divmod(pair, 3)
        pair_axes.append(axis if turn < shares[axis] else 0)
    return replace(decoder, pair_axes=tuple(pair_axes))
