"""Qwen3-Next: three recurrent layers for each one of gated attention, with Qwen2-MoE's experts."""

from collections.abc import Iterable
from dataclasses import replace

from radix_kernels.interface import DeltaHeads
from runtime.checkpoint.keys import Keys, invalid, unsupported
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.families.qwen2_moe import feed_forwards, gated_shared_expert
from runtime.model.layers.delta import GatedDelta
from runtime.model.layers.experts import Experts
from runtime.model.layers.mlp import Mlp

ARCHITECTURE = "Qwen3NextForCausalLM"
HYBRID_DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
DEFAULTS = HYBRID_DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

_RECURRENT = "linear_attention"


def describe(keys: Keys) -> Decoder:
    return hybrid(keys, feed_forwards(keys, default_count=512, shared=gated_shared_expert(keys)), grouped=True)


def hybrid(keys: Keys, feed_forward_parts: Iterable[Mlp | Experts], *, grouped: bool = False) -> Decoder:
    """What Qwen3-Next and Qwen3.5 have in common: the mixers, and norms that store their gains less 1."""
    kinds = _layer_kinds(keys)
    keys.expect("attn_output_gate", True)
    keys.pass_over("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    biased = keys.flag("attention_bias")
    attention = standard.attention(
        keys,
        standard.rope(keys, partial=True),
        qkv_bias=biased,
        output_bias=biased,
        qk_norm="each_head",
        layer_kinds=(standard.FULL, _RECURRENT),
    )
    attention = replace(attention, gated=True, gain_offset=1)
    recurrent = GatedDelta(
        hidden_size=attention.hidden_size, heads=_delta_heads(keys), eps=attention.eps, grouped=grouped
    )
    blocks = [
        standard.block(keys, attention if kind == standard.FULL else recurrent, feed_forward, gain_offset=1)
        for kind, feed_forward in zip(kinds, feed_forward_parts, strict=True)
    ]
    decoder = standard.decoder(keys, blocks, gain_offset=1)
    return decoder.skipping(r"^(model\.)?mtp\.")  # a layer that predicts further tokens


def _layer_kinds(keys: Keys) -> list[str]:
    layers = standard.layer_numbers(keys)
    interval = keys.count("full_attention_interval", 4)
    usual_kinds = [_RECURRENT if (layer + 1) % interval else standard.FULL for layer in layers]
    kinds = keys.get("layer_types", list[str], usual_kinds)
    if len(kinds) != len(layers):
        raise invalid(f"layer_types must have an entry for each of the {len(layers)} layers")
    if standard.FULL not in kinds:  # the pool's slots are those of the full layers' KV
        raise unsupported(f"a model with no {standard.FULL} layer (layer_types)", "one with at least one")
    return kinds


def _delta_heads(keys: Keys) -> DeltaHeads:
    keys.expect("hidden_act", "silu", "swish")  # it also follows the convolution
    keys.expect("output_gate_type", "silu", "swish")
    keys.pass_over("mamba_ssm_dtype")  # as in `transformers`, the state is float32 whatever this says
    heads = DeltaHeads(
        num_key=keys.count("linear_num_key_heads"),
        num_value=keys.count("linear_num_value_heads"),
        key_size=keys.count("linear_key_head_dim"),
        value_size=keys.count("linear_value_head_dim"),
        conv_width=keys.count("linear_conv_kernel_dim"),
    )
    if heads.num_value % heads.num_key:
        raise invalid("linear_num_key_heads must divide linear_num_value_heads")
    if heads.conv_width < 2:
        raise invalid("linear_conv_kernel_dim must be at least 2")
    return heads
