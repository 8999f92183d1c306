"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, routed experts, and a shared expert with a gate of its own."""

from radix_kernels.interface import Routing
from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.attention import Attention
from runtime.model.layers.experts import SharedExpert

ARCHITECTURE = "Qwen2MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def describe(keys: Keys) -> Decoder:
    attention = standard.attention(keys, qkv_bias=keys.flag("qkv_bias", True))
    shared_mlp = standard.mlp(keys, keys.count("shared_expert_intermediate_size"))
    shared = SharedExpert("shared_expert", shared_mlp, gate_name="shared_expert_gate")
    return with_experts(keys, attention, default_count=60, shared=shared)


def with_experts(
    keys: Keys, attention: Attention, *, default_count: int, shared: SharedExpert | None = None
) -> Decoder:
    """What Qwen's two generations have in common: the router, and which layers have experts."""
    routing = Routing(top_k=keys.count("num_experts_per_tok"), normalize=keys.flag("norm_topk_prob"))
    width = keys.count("moe_intermediate_size")
    experts = standard.experts(keys, width, routing, default_count=default_count, shared=shared)
    dense_layers = keys.get("mlp_only_layers", list[int], [])
    sparse_step = keys.count("decoder_sparse_step", 1)
    keys.pass_over("intermediate_size")  # it counts only if some layer is dense

    blocks = []
    for layer in standard.layer_numbers(keys):
        is_dense = layer in dense_layers or (layer + 1) % sparse_step != 0
        blocks.append(standard.block(keys, attention, standard.mlp(keys) if is_dense else experts))
    return standard.decoder(keys, blocks, window=standard.switched_window(keys))
