"""gpt-oss: window and full layers in turn, attention sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from radix_kernels.interface import ClampedGate, Routing
from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard
from runtime.model.layers.clamped_experts import ClampedExperts

ARCHITECTURE = "GptOssForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
}

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(keys: Keys) -> Decoder:
    if not keys.get(keys.spelling("rope_scaling", "rope_parameters"), dict, None):
        standard.rope_settings(keys).add_defaults(_YARN)
    keys.pass_over("initial_context_length")  # OpenAI's own name for YaRN's trained context
    biased = keys.flag("attention_bias", True)
    attention = replace(standard.attention(keys, qkv_bias=biased, output_bias=biased), sinks=True)
    block = standard.block(keys, attention, _experts(keys))
    decoder = standard.decoder(keys, block, windows=standard.windows(keys, standard.all_but_every(2)))
    return replace(decoder, outgrows_float16=True)


def _experts(keys: Keys) -> ClampedExperts:
    top_k = keys.count("num_experts_per_tok", 4)
    keys.expect("experts_per_token", top_k)
    keys.expect("hidden_act", "silu", "swish")
    routing = Routing(top_k=top_k, normalize=True)  # that is a softmax over the chosen ones alone
    plain = standard.experts(keys, keys.count("intermediate_size"), routing, default_count=128)
    return ClampedExperts(
        count=plain.count,
        expert=plain.expert,
        routing=routing,
        router="router",
        logit_bias="router.bias",
        gate=ClampedGate(keys.number("swiglu_limit", 7.0), keys.number("swiglu_alpha", 1.702)),
    )
