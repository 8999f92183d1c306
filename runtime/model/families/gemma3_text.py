"""Gemma 3's text model: five window layers for each full one, and norms both before and after each layer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from runtime.checkpoint.keys import Keys, Positive
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.block import Block

ARCHITECTURE = "Gemma3ForCausalLM"
GEMMA_DEFAULTS = {  # the published configs of the larger models leave out most keys
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}

NORMS_BEFORE = "input_layernorm", "pre_feedforward_layernorm"
NORMS_AFTER = "post_attention_layernorm", "post_feedforward_layernorm"

_ENCODERS = r"^(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector)\."


def describe(keys: Keys) -> Decoder:
    use_hidden_activation(keys)
    slides = standard.all_but_every(keys.count("sliding_window_pattern", 6))
    blocks = {
        standard.FULL: _block(keys, standard.FULL, keys.number("rope_theta", 1e6)),
        standard.SLIDING: _block(keys, standard.SLIDING, keys.number("rope_local_base_freq", 1e4)),
    }
    kinds = standard.attention_kinds(keys, slides)
    return text_model(keys, [blocks[kind] for kind in kinds], standard.windows(keys, slides), gain_offset=1)


def _block(keys: Keys, kind: str, theta: float) -> Block:
    rope = standard.layer_rope(keys, kind, theta)
    # The scalar stands in the place of the head size, by whose root the kernels divide.
    rope = replace(rope, query_scale=math.sqrt(rope.head_size / keys.count("query_pre_attn_scalar")))
    biased = keys.flag("attention_bias")
    attention = standard.attention(keys, rope, qkv_bias=biased, output_bias=biased, qk_norm="each_head")
    return standard.block(
        keys,
        replace(attention, gain_offset=1),
        standard.mlp(keys),
        norms_before=NORMS_BEFORE,
        norms_after=NORMS_AFTER,
        gain_offset=1,
    )


def use_hidden_activation(keys: Keys) -> None:
    """That is Gemma's name for `hidden_act`."""
    keys.add_defaults({"hidden_act": keys.get("hidden_activation", str, "gelu_pytorch_tanh")})


def text_model(
    keys: Keys, blocks: Iterable[Block], windows: Sequence[int | None], *, gain_offset: float = 0.0
) -> Decoder:
    """What Gemma's generations have in common: a scaled embedding, a cap on the logits, and their tensors' prefixes."""
    decoder = standard.decoder(keys, blocks, windows=windows, gain_offset=gain_offset)
    decoder = decoder.with_vocabulary(
        embedding_scale=math.sqrt(decoder.vocabulary.hidden_size),
        rounds_scale=True,
        logit_cap=keys.get("final_logit_softcapping", Positive, None),
    )
    # Even when it is saved alone, a text model's tensors may have the names that they had beside the encoders.
    decoder = decoder.renaming(*standard.UNWRAPPED_NAMES).skipping(_ENCODERS)
    return replace(decoder, outgrows_float16=True)
