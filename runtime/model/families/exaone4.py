"""EXAONE 4: norms after each layer and none before. In a model with a window, the full layers have no RoPE."""

from dataclasses import replace

from runtime.checkpoint.keys import Count, Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.attention import Attention
from runtime.model.layers.block import Block

ARCHITECTURE = "Exaone4ForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "num_key_value_heads": 32, "sliding_window": 4096}


def describe(keys: Keys) -> Decoder:
    attention = standard.attention(keys, qk_norm="each_head")
    with_rope = _block(keys, attention)
    if keys.get("sliding_window", Count, None) is None:
        keys.pass_over("sliding_window_pattern")
        return standard.decoder(keys, with_rope, windows=standard.windows(keys))

    without_rope = _block(keys, replace(attention, rope=replace(attention.rope, num_rotated=0)))
    windows = standard.windows(keys, standard.all_but_every(_period(keys)))
    blocks = [with_rope if window else without_rope for window in windows]
    return standard.decoder(keys, blocks, windows=windows)


def _period(keys: Keys) -> int:
    if keys.get("layer_types", list[str], []):  # the list decides, and the pattern may then be letters, like LLLG
        keys.pass_over("sliding_window_pattern")
        return 4
    return keys.count("sliding_window_pattern", 4)


def _block(keys: Keys, attention: Attention) -> Block:
    return standard.block(
        keys,
        attention,
        standard.mlp(keys),
        norms_before=(None, None),
        norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
