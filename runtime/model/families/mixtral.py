"""Mixtral: Mistral's attention, and routed experts whose weights always add up to 1."""

from radix_kernels.interface import Routing
from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "MixtralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8}

_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def describe(keys: Keys) -> Decoder:
    routing = Routing(top_k=keys.count("num_experts_per_tok", 2), normalize=True)
    experts = standard.experts(keys, keys.count("intermediate_size"), routing, default_count=8)
    block = standard.block(keys, standard.attention(keys), experts)
    decoder = standard.decoder(keys, block, windows=standard.windows(keys))
    return decoder.renaming(*_RENAMES)
