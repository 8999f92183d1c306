"""The text model of Qwen3.5 and 3.6 with experts, such as 35B-A3B. Every layer has them."""

from radix_kernels.interface import Routing
from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.families.qwen2_moe import gated_shared_expert
from runtime.model.families.qwen3_5_text import text_model
from runtime.model.families.qwen3_next import HYBRID_DEFAULTS

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
DEFAULTS = HYBRID_DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(keys: Keys) -> Decoder:
    keys.pass_over("intermediate_size")  # no layer is dense
    routing = Routing(top_k=keys.count("num_experts_per_tok"), normalize=True)
    width = keys.count("moe_intermediate_size")
    experts = standard.experts(keys, width, routing, default_count=256, shared=gated_shared_expert(keys))
    return text_model(keys, experts)
