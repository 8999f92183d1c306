"""GLM-4.5 and its successors: a few dense layers, then experts that are chosen by sigmoid scores, group by group."""

from dataclasses import replace

from radix_kernels.interface import Routing
from runtime.checkpoint.keys import Keys, Whole
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.experts import Experts, SharedExpert

ARCHITECTURE = "Glm4MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
}


def describe(keys: Keys) -> Decoder:
    attention = standard.attention(
        keys,
        standard.rope(keys, partial=True),
        qkv_bias=keys.flag("attention_bias"),
        qk_norm="each_head" if keys.flag("use_qk_norm") else None,
    )
    dense = standard.block(keys, attention, standard.mlp(keys))
    sparse = standard.block(keys, attention, _experts(keys))
    num_dense = keys.get("first_k_dense_replace", Whole, 1)
    layers = standard.layer_numbers(keys)
    decoder = standard.decoder(keys, [dense if layer < num_dense else sparse for layer in layers])

    # Extra layers after the last one predict further tokens, which plain decoding does not need.
    num_extra = keys.get(keys.spelling("num_nextn_predict_layers", "num_mtp_layers"), Whole, 1)
    extra_layers = [rf"^model\.layers\.{len(layers) + index}\." for index in range(num_extra)]
    return decoder.skipping(*extra_layers)


def _experts(keys: Keys) -> Experts:
    keys.expect("topk_method", "noaux_tc")
    routing = Routing(
        top_k=keys.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalize=keys.flag("norm_topk_prob", True),
        scale=keys.number("routed_scaling_factor", 1.0),
        num_groups=keys.count("n_group", 1),
        top_groups=keys.count("topk_group", 1),
    )
    width = keys.count("moe_intermediate_size")
    num_shared = keys.get("n_shared_experts", Whole, 1)
    shared = SharedExpert("shared_experts", standard.mlp(keys, width * num_shared)) if num_shared else None
    experts = standard.experts(keys, width, routing, default_count=128, shared=shared)
    return replace(experts, rank_bias="gate.e_score_correction_bias")
