"""The shapes of the models that are measured. Their weights are random, so nothing is downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from radix_kernels.interface import Activation, ClampedGate, DeltaHeads, Heads
from radix_kernels.layouts import Factor, Layout
from runtime import Engine
from runtime.checkpoint.gguf.types import BLOCK_TYPES

_COMMON = {"hidden_act": "silu", "head_dim": 128, "num_key_value_heads": 8, "dtype": "bfloat16", "eos_token_id": 2}

LLAMA_8B: dict[str, Any] = _COMMON | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}

QWEN_06B: dict[str, Any] = _COMMON | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}

QWEN_30B_A3B: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}

# Few enough layers for four copies to share a card, one of them in float32.
QWEN_30B_A3B_CUT = QWEN_30B_A3B | {"num_hidden_layers": 4}

_QWEN35 = _COMMON | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248_320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 262_144,
}

# With random weights, bfloat16's rounding alone moves this model's logprobs by more than the check allows.
QWEN35_08B_FLOAT16: dict[str, Any] = _QWEN35 | {
    "dtype": "float16",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}

QWEN35_27B: dict[str, Any] = _QWEN35 | {
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "tie_word_embeddings": False,
}

_SLIDING, _FULL = "sliding_attention", "full_attention"

# Gemma and gpt-oss stay in bfloat16, because with their real weights they can overflow float16.
GEMMA4_26B_A4B: dict[str, Any] = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "dtype": "bfloat16",
    "eos_token_id": 1,
    "vocab_size": 262_144,
    "hidden_size": 2816,
    "hidden_size_per_layer_input": 0,
    "hidden_activation": "gelu_pytorch_tanh",
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
    "num_hidden_layers": 30,
    "layer_types": ([_SLIDING] * 5 + [_FULL]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": False,  # tied, random weights give the last token a probability of 1 whatever the layers do
}

# In these two, every token takes all the experts. Among more, bfloat16's rounding changes some choices, which moves
# logprobs by more than the check allows.
GEMMA4_26B_A4B_CUT = GEMMA4_26B_A4B | {
    "num_experts": 8,
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
}

# As they are published, beside an encoder. The checks give them random features, so they need none.
GEMMA4_26B_A4B_CUT_IMAGES: dict[str, Any] = {
    "model_type": "gemma4",
    "architectures": ["Gemma4ForConditionalGeneration"],
    "dtype": "bfloat16",
    "text_config": GEMMA4_26B_A4B_CUT | {"use_bidirectional_attention": "vision"},
}
QWEN35_08B_CUT_IMAGES: dict[str, Any] = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "dtype": "float16",
    "text_config": QWEN35_08B_FLOAT16 | {"num_hidden_layers": 8},
}

GPT_OSS_20B_CUT: dict[str, Any] = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "eos_token_id": 200_002,
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 4,  # of 32
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "num_hidden_layers": 2,
    "layer_types": [_SLIDING, _FULL],
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}


# Dummy weights are made in the format that a config names.
_AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}

QWEN_06B_AWQ = QWEN_06B | _AWQ
QWEN_30B_A3B_AWQ = QWEN_30B_A3B | _AWQ
QWEN_30B_A3B_CUT_FP8 = QWEN_30B_A3B_CUT | _FP8
GPT_OSS_20B_CUT_MXFP4 = GPT_OSS_20B_CUT | _MXFP4
GPT_OSS_20B_MXFP4 = GPT_OSS_20B_CUT_MXFP4 | {
    "num_local_experts": 32,
    "num_hidden_layers": 24,
    "layer_types": [_SLIDING, _FULL] * 12,
}

_AWQ_SCALE = Factor("float16", 128)
LAYOUTS = {name.lower(): BLOCK_TYPES[name].layout for name in ("Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "MXFP4")} | {
    "awq": Layout("uint4", (_AWQ_SCALE,), (_AWQ_SCALE, Factor("int8", 128))),
    "fp8": Layout("fp8", (Factor("float32", 128),)),
}


class ExpertShape(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    inner_size: int
    activation: Activation | ClampedGate = "silu"  # a clamped one comes with biases


QWEN_EXPERTS = ExpertShape(num_experts=128, top_k=8, hidden_size=2048, inner_size=768)  # Qwen3-30B-A3B
MIXTRAL_EXPERTS = ExpertShape(num_experts=8, top_k=2, hidden_size=4096, inner_size=14_336)  # Mixtral-8x7B
GPT_OSS_EXPERTS = ExpertShape(num_experts=32, top_k=4, hidden_size=2880, inner_size=2880, activation=ClampedGate(7.0))


def attention_heads(shape: dict[str, Any]) -> Heads:
    """Those of the window layers, if the model has any."""
    sizes = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    return Heads(*sizes, window=shape.get("sliding_window"))


def global_heads(shape: dict[str, Any]) -> Heads:
    """Those of Gemma 4's full layers."""
    return Heads(shape["num_attention_heads"], shape["num_global_key_value_heads"], shape["global_head_dim"])


def delta_heads(shape: dict[str, Any]) -> DeltaHeads:
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    return DeltaHeads(*(shape[f"linear_{key}"] for key in keys))


def _mixer_rows(shape: dict[str, Any]) -> int:
    """The rows of the matrices of attention and of the recurrence, in all layers."""
    num_layers: int = shape["num_hidden_layers"]
    heads = attention_heads(shape)
    attention_rows = 2 * (heads.num_query + heads.num_kv) * heads.size
    if "global_head_dim" in shape:
        full = global_heads(shape)
        full_rows = (2 * full.num_query + full.num_kv) * full.size  # one matrix gives both keys and values
        return sum(full_rows if kind == _FULL else attention_rows for kind in shape["layer_types"])
    if "full_attention_interval" not in shape:
        return num_layers * attention_rows
    num_attentions: int = num_layers // shape["full_attention_interval"]
    gate_rows = heads.num_query * heads.size
    delta = delta_heads(shape)
    delta_rows = delta.conv_channels + 2 * delta.num_value * (delta.value_size + 1)
    return num_attentions * (attention_rows + gate_rows) + (num_layers - num_attentions) * delta_rows


def bytes_per_decode(shape: dict[str, Any]) -> int:
    """The size of the matrices that one token must read: the layers', less the experts not chosen, and the head's."""
    if "enable_moe_block" in shape:  # the experts run beside a dense MLP
        inner_size = shape["intermediate_size"] + shape["moe_intermediate_size"] * shape["top_k_experts"]
        mlp_rows = shape["num_experts"] + 3 * inner_size
    elif "num_experts" in shape:
        router_rows = shape["num_experts"]
        mlp_rows = router_rows + 3 * shape["moe_intermediate_size"] * shape["num_experts_per_tok"]
    else:
        mlp_rows = 3 * shape["intermediate_size"]
    rows = _mixer_rows(shape) + shape["num_hidden_layers"] * mlp_rows + shape["vocab_size"]
    return int(2 * rows * shape["hidden_size"])


@contextmanager
def dummy_engine(shape: dict[str, Any], **flags: Any) -> Iterator[Engine]:
    """It makes no drafts unless it is told to: greedy output of random weights can loop, which would flatter them."""
    flags = {"speculative_algorithm": "none"} | flags
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        with Engine(folder, load_format="dummy", **flags) as engine:
            yield engine
