"""The shapes that are measured: those of three real models, or tiny ones of the same families for a rehearsal."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from radix_kernels.interface import Activation, ClampedGate, DeltaHeads, Heads
from radix_kernels.layouts import Factor, Layout
from runtime.checkpoint.gguf.types import BLOCK_TYPES

TextConfig: TypeAlias = dict[str, Any]  # a config.json, or its `text_config`

# The most shared memory for one program, by compute capability, as NVIDIA's programming guide lists it.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}

_COMMON = {"dtype": "bfloat16", "eos_token_id": 2, "rms_norm_eps": 1e-6, "max_position_embeddings": 40_960}
# With tied random weights, the last token would get a probability of 1 whatever the layers do.
_COMMON["tie_word_embeddings"] = False

_QWEN3_30B_A3B = _COMMON | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "hidden_act": "silu",
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_theta": 1e6,
}
_QWEN35_27B = _COMMON | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "hidden_act": "silu",
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_GEMMA4_26B_A4B = _COMMON | {
    "model_type": "gemma4_text",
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
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 30.0,
}
_LLAMA_8B = _COMMON | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "hidden_act": "silu",
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 500_000.0,
}
# The models that see images are published in a wrapper. Their features are random here, so they need no encoder.
_WRAPPERS = {
    "qwen3_5_text": {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]},
    "gemma4_text": {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]},
}
_TINY_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "sliding_window": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_global_key_value_heads": 1,
    "global_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}

_AWQ_SCALE = Factor("float16", 128)
LAYOUTS = {
    "awq": Layout("uint4", (_AWQ_SCALE,), (_AWQ_SCALE, Factor("int8", 128))),
    "fp8": Layout("fp8", (Factor("float32", 128),)),
    **{name.lower(): BLOCK_TYPES[name].layout for name in ("Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "MXFP4")},
}
# These differ from one of the above only in how their scales are read, so they are checked but not timed.
OTHER_LAYOUTS = {
    "nvfp4": Layout("fp4", (Factor("float32", 128), Factor("float8_e4m3fn", 16))),
    "w4a16": Layout("uint4", (Factor("bfloat16", 128),), zero=8),
}


class ExpertShape(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    inner_size: int
    activation: Activation | ClampedGate  # a clamped one comes with biases


@dataclass(frozen=True, kw_only=True)
class Shapes:
    models: dict[str, TextConfig]
    llama: TextConfig  # for the chats, whose peer runs only plain models
    gpt_oss_heads: Heads  # its window layers have sinks, which none of the three models has
    gpt_oss_experts: ExpertShape
    batch: int  # of decodes
    prompt: int  # tokens in a long step, and before a decode
    shared_prefix: int
    draft: int
    reply: int
    image_grid: tuple[int, int]
    chat_turns: int

    @property
    def heads(self) -> dict[str, Heads]:
        gemma = self.models["gemma4"]
        window = Heads(*_head_sizes(gemma), window=gemma["sliding_window"], sees_ahead=True)
        full = Heads(gemma["num_attention_heads"], gemma["num_global_key_value_heads"], gemma["global_head_dim"])
        qwens = {name: Heads(*_head_sizes(self.models[name])) for name in ("qwen3", "qwen3.5")}
        return qwens | {"gemma4-full": full, "gemma4-window": window, "gpt-oss-window": self.gpt_oss_heads}

    @property
    def delta_heads(self) -> DeltaHeads:
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        return DeltaHeads(*(self.models["qwen3.5"][f"linear_{key}"] for key in keys))

    @property
    def experts(self) -> dict[str, ExpertShape]:
        def of(model: str, top_k: str, activation: Activation) -> ExpertShape:
            keys = "num_experts", top_k, "hidden_size", "moe_intermediate_size"
            count, chosen, hidden_size, inner_size = (self.models[model][key] for key in keys)
            return ExpertShape(count, chosen, hidden_size, inner_size, activation)

        qwen = of("qwen3", "num_experts_per_tok", "silu")
        return {"qwen3": qwen, "gemma4": of("gemma4", "top_k_experts", "gelu_tanh"), "gpt-oss": self.gpt_oss_experts}


def _head_sizes(model: TextConfig) -> tuple[int, int, int]:
    return model["num_attention_heads"], model["num_key_value_heads"], model["head_dim"]


def config_json(model: TextConfig, *, awq: bool = False) -> dict[str, Any]:
    wrapper = _WRAPPERS.get(model["model_type"])
    config = wrapper | {"dtype": model["dtype"], "text_config": model} if wrapper else model
    if not awq:
        return config
    group_size = 64 if model.get("moe_intermediate_size", 0) % 128 else 128  # it must divide the experts' width
    return config | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": group_size}}


def cut(model: TextConfig) -> TextConfig:
    """One layer of each kind, and fewer experts and token ids, so that many copies in float32 share a card."""
    most = {"num_hidden_layers": 2, "num_experts": 16, "vocab_size": 32_768}
    smaller = model | {key: min(model[key], most[key]) for key in most if key in model}
    return smaller | {"layer_types": model["layer_types"][-2:]} if "layer_types" in model else smaller


def _tiny(model: TextConfig) -> TextConfig:
    return cut(model) | {key: size for key, size in _TINY_SIZES.items() if key in model}


REAL = Shapes(
    models={"qwen3": _QWEN3_30B_A3B, "qwen3.5": _QWEN35_27B, "gemma4": _GEMMA4_26B_A4B},
    llama=_LLAMA_8B,
    gpt_oss_heads=Heads(64, 8, 64, window=128),
    gpt_oss_experts=ExpertShape(32, 4, 2880, 2880, ClampedGate(7.0)),
    batch=64,
    prompt=4096,
    shared_prefix=8192,
    draft=8,
    reply=64,
    image_grid=(14, 20),
    chat_turns=4,
)
TINY = Shapes(
    models={name: _tiny(model) for name, model in REAL.models.items()},
    llama=_tiny(_LLAMA_8B),
    gpt_oss_heads=Heads(2, 1, 16, window=8),
    gpt_oss_experts=ExpertShape(3, 2, 64, 64, ClampedGate(7.0)),
    batch=3,
    prompt=12,
    shared_prefix=260,
    draft=2,
    reply=5,
    image_grid=(1, 3),
    chat_turns=1,
)
