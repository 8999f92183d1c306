"""Gemma 4's text model. It differs from Gemma 3 in its norms, and in full layers that have fewer and wider heads.

26B-A4B has experts beside each MLP. The small ones have per-layer inputs, and their last layers share earlier KV.
"""

import math
from dataclasses import replace

from radix_kernels.interface import Routing
from runtime.checkpoint.keys import Count, Keys, Whole, invalid, unsupported
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.families.gemma3_text import (
    GEMMA_DEFAULTS,
    NORMS_AFTER,
    NORMS_BEFORE,
    text_model,
    use_hidden_activation,
)
from runtime.model.layers.attention import Attention
from runtime.model.layers.block import Block
from runtime.model.layers.layer_input import LayerInput
from runtime.model.layers.mlp import Mlp
from runtime.model.layers.mlp_and_experts import MlpAndExperts

ARCHITECTURE = "Gemma4ForCausalLM"
DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        standard.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        standard.SLIDING: {"rope_theta": 1e4},
    },
}
_UNSTACKED_EXPERTS = r"\.moe\.experts\.", ".experts."  # as some quantizers name them


def describe(keys: Keys) -> Decoder:
    use_hidden_activation(keys)
    keys.expect("use_bidirectional_attention", "vision")  # that is, only within an image
    keys.expect("rope_scaling")
    kinds = standard.attention_kinds(keys, standard.all_but_every(6))
    kinds[-1] = standard.FULL  # as in `transformers`, whatever the config says
    sources = _kv_sources(keys, kinds)
    width = keys.count("intermediate_size")
    width_if_shared = 2 * width if keys.flag("use_double_wide_mlp") else width

    blocks = []
    for layer, kind in enumerate(kinds):
        attention = replace(_attention(keys, layer, kind), reads_layer=sources.get(layer))
        mlp = standard.mlp(keys, width_if_shared if layer in sources else width)
        block = _block(keys, attention, mlp)
        blocks.append(replace(block, layer_input=_layer_input(keys, layer, mlp, attention.eps), scalar="layer_scalar"))
    keys.section("per_layer_config").refuse_unread()  # it names a layer that the model does not have
    windows = [standard.window(keys) if kind == standard.SLIDING else None for kind in kinds]
    decoder = text_model(keys, blocks, windows)

    # Some checkpoints store these for every layer.
    unused = [rf"\.layers\.{layer}\.self_attn\.(k_proj|v_proj|k_norm)\." for layer in sources]
    return decoder.skipping(*unused).renaming(_UNSTACKED_EXPERTS)


def _kv_sources(keys: Keys, kinds: list[str]) -> dict[int, int]:
    """Each of the last layers reads the KV of the last layer of its kind that has its own."""
    first_shared = max(len(kinds) - keys.get("num_kv_shared_layers", Whole, 0), 0)
    last_of_kind = {kind: layer for layer, kind in enumerate(kinds[:first_shared])}
    if lacking := set(kinds) - last_of_kind.keys():
        raise invalid(f"num_kv_shared_layers leaves no {min(lacking)} layer with KV of its own")
    return {layer: last_of_kind[kinds[layer]] for layer in range(first_shared, len(kinds))}


def _attention(keys: Keys, layer: int, kind: str) -> Attention:
    is_full = kind == standard.FULL
    values_from_keys = keys.flag("attention_k_eq_v") and is_full
    size, num_kv_heads = _head_overrides(keys, layer, is_full)
    rope = standard.layer_rope(keys, kind, 1e6 if is_full else 1e4, size)
    # Its scores are not scaled, so this undoes the kernels' scale.
    rope = replace(rope, query_scale=math.sqrt(rope.head_size))
    biased = keys.flag("attention_bias")
    attention = standard.attention(
        keys, rope, qkv_bias=biased, output_bias=biased, qk_norm="each_head", num_kv_heads=num_kv_heads
    )
    return replace(attention, norms_values=True, values_from_keys=values_from_keys)


def _head_overrides(keys: Keys, layer: int, is_full: bool) -> tuple[int | None, int | None]:
    """A layer's own head size and KV heads. `transformers` saves the two published keys as a `per_layer_config`."""
    keys.pass_over("head_dim", "num_key_value_heads", "global_head_dim", "num_global_key_value_heads")
    stated = keys.get("per_layer_config", dict[str, dict], None)
    if stated is None:
        if not is_full:
            return None, None
        num_kv_heads = keys.get("num_global_key_value_heads", Count, None) if keys.flag("attention_k_eq_v") else None
        return keys.count("global_head_dim", 512), num_kv_heads

    sections = keys.section("per_layer_config")
    name = next((name for name in stated if name.isdecimal() and int(name) == layer), str(layer))  # as in "05"
    overrides = sections.section(name)
    size = overrides.get("head_dim", Count, None)
    num_kv_heads = overrides.get("num_key_value_heads", Count, None)
    overrides.refuse_unread()
    return size, num_kv_heads


def _block(keys: Keys, attention: Attention, mlp: Mlp) -> Block:
    block = standard.block(keys, attention, mlp, norms_before=NORMS_BEFORE, norms_after=NORMS_AFTER)
    keys.pass_over("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    if not keys.flag("enable_moe_block"):
        return block
    routing = Routing(top_k=keys.count("top_k_experts"), normalize=True)
    width = keys.count(keys.spelling("moe_intermediate_size", "expert_intermediate_size"))
    experts = standard.experts(keys, width, routing, top_k_key="top_k_experts")
    experts = replace(experts, router="router.proj", expert_scales="router.per_expert_scale")
    return replace(
        block,
        feed_forward=MlpAndExperts(mlp=mlp, experts=experts, eps=attention.eps),
        feed_forward_branch=replace(block.feed_forward_branch, norm_before=None, sums=False),
    )


def _layer_input(keys: Keys, layer: int, mlp: Mlp, eps: float) -> LayerInput | None:
    keys.pass_over("vocab_size_per_layer_input")
    width = keys.get("hidden_size_per_layer_input", Whole, 0)
    if not width:
        return None
    vocab_size = keys.count("vocab_size_per_layer_input")
    if vocab_size < keys.count("vocab_size"):
        raise invalid("vocab_size_per_layer_input must be at least vocab_size")
    if mlp.activation != "gelu_tanh":
        raise unsupported(f"{mlp.activation} (hidden_activation) on per-layer inputs", "a model with gelu_pytorch_tanh")
    num_layers = len(standard.layer_numbers(keys))
    return LayerInput(
        hidden_size=mlp.hidden_size, width=width, vocab_size=vocab_size, eps=eps, layer=layer, num_layers=num_layers
    )
