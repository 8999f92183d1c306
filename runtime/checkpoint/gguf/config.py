"""Turns a GGUF file's metadata into the config.json of the model's family.

Where the file says nothing, because llama.cpp has it built in, the config states what llama.cpp does.
With no RoPE base it states none: the original had none either, and so the family's default.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from runtime.checkpoint.gguf.metadata import Metadata
from runtime.checkpoint.gguf.ollama import refuse_ollamas
from runtime.checkpoint.gguf.reader import Header
from runtime.checkpoint.gguf.types import FLOAT_TYPES
from runtime.checkpoint.keys import NotNegative, Whole, unsupported
from runtime.errors import ConfigError

Json = dict[str, Any]

_Few = Annotated[int, Meta(gt=0, le=10_000)]  # a list is made with an entry for each
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_TRAINED = "original_max_position_embeddings"
_SOFTMAX = 1
_SIGMOID = 2


def _architecture(metadata: Json) -> str:
    architecture = str(metadata.get("general.architecture", "(none stated)"))
    kind = metadata.get("general.type", "model")
    if kind == "adapter":
        raise unsupported("a GGUF adapter", "a model that it is merged into, as by llama-export-lora")
    if architecture == "clip":
        raise ConfigError("this GGUF file is an image encoder (mmproj); give the text model that it belongs to")
    if kind != "model":
        raise ConfigError(f"this GGUF file holds no model: its general.type is {kind}")
    if architecture not in _ARCHITECTURES:
        raise unsupported(f"the GGUF architecture {architecture}", ", ".join(_ARCHITECTURES))
    return architecture


def make_config(header: Header) -> Json:
    refuse_ollamas(header)
    architecture = _architecture(header.metadata)
    keys = Metadata(header, architecture)
    config = _sizes(keys)
    config |= _ARCHITECTURES[architecture](keys, config)
    return config | dict.fromkeys(keys.finish(), "unknown")  # for the warning that any unknown key gets


def _sizes(keys: Metadata) -> Json:
    vocab_size = keys.shape("token_embd.weight")[0]
    num_layers = keys.get("block_count", _Few) - keys.get("nextn_predict_layers", Whole, 0)
    if num_layers < 1:
        raise keys.invalid("nextn_predict_layers", "no other layer is left")
    hidden_size = keys.size("embedding_length")
    num_heads = keys.each_layer("attention.head_count", num_layers)[0]
    head_size = keys.size("attention.key_length", hidden_size // num_heads)
    keys.expect("attention.value_length", head_size)
    keys.pass_over("vocab_size")  # the embedding tells
    # Where layers differ from the first, the shapes of their tensors give it away.
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": keys.each_layer("feed_forward_length", num_layers, 0, Whole)[0] or None,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.each_layer("attention.head_count_kv", num_layers, num_heads)[0],
        "head_dim": head_size,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", NotNegative),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        # Quantized weights have no type, and bfloat16 is the one in which no activation overflows.
        "dtype": FLOAT_TYPES.get(keys.tensors["token_embd.weight"].type, "bfloat16"),
    }


def _rope(keys: Metadata, sizes: Json, *, truncate: bool = True) -> Json:
    keys.pass_over("rope.scaling.finetuned")
    head_size = sizes["head_dim"]
    rope = {
        "rope_theta": keys.number("rope.freq_base", None),
        "partial_rotary_factor": keys.count("rope.dimension_count", head_size) / head_size,
        _TRAINED: keys.count("rope.scaling.original_context_length", sizes["max_position_embeddings"]),
    }
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", NotNegative, keys.get("rope.scale_linear", NotNegative, 0))
    factor = factor if factor and kind != "none" else 1
    match sorted(keys.rope_factors), kind:
        case [], "yarn":
            return rope | _yarn(keys, factor, truncate)
        case [], "linear" | "none":
            return rope | ({} if factor == 1 else {"rope_type": "linear", "factor": factor})
        case ["rope_freqs.weight" as name], "linear" | "none":
            return rope | {"rope_type": "divisors", "divisors": [factor * each for each in keys.rope_factors[name]]}
        case ["rope_factors_long.weight" as long, "rope_factors_short.weight" as short], _ if factor == 1:
            return rope | {
                "rope_type": "longrope",
                "long_factor": keys.rope_factors[long],
                "short_factor": keys.rope_factors[short],
                "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
            }
    tensors = ", ".join(keys.rope_factors) or "no factors"
    raise unsupported(f"the RoPE scaling {kind} with {tensors}", "a file from llama.cpp's converter")


def _yarn(keys: Metadata, factor: float, truncate: bool) -> Json:
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, truncate),
        "mscale": 1,
        "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", NotNegative, 0),
        "attn_factor": keys.number("rope.scaling.attn_factor", 1.0),
    }
    keys.expect("rope.scaling.yarn_ext_factor", 1, -1)
    # The converter writes two keys into this one. `attention_factor` replaces the usual amplitude, and is at least 1.
    # `attn_factor` multiplies it: it is below 1 to cancel it, or else comes with an extrapolation factor.
    if stated := keys.number("rope.scaling.yarn_attn_factor", None):
        if stated < 1 or keys.get("rope.scaling.yarn_ext_factor", float, None) is not None:
            yarn["attn_factor"] *= stated
        else:
            yarn["attention_factor"] = stated
    return yarn


def _window(keys: Metadata, sizes: Json, period: int) -> Json:
    """The last layer of each period is a full one, unless the file lists them. With a period of 0, all slide."""
    window = keys.get("attention.sliding_window", Whole, 0)
    layers = range(sizes["num_hidden_layers"])
    pattern = keys.get("attention.sliding_window_pattern", Whole | list[bool], period)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in layers]
    kinds = [_SLIDING if slides and window else _FULL for slides in pattern[: len(layers)]]
    return {"sliding_window": window or None, "layer_types": kinds}


def _two_ropes(keys: Metadata, sizes: Json, *, sliding_theta: float | None = None) -> Json:
    """Only that of the full layers is scaled."""
    full = _rope(keys, sizes)
    sliding = {"rope_theta": keys.number("rope.freq_base_swa", sliding_theta or full["rope_theta"])}
    return {"rope_parameters": {_FULL: full, _SLIDING: sliding}}


def _biases(keys: Metadata) -> Json:
    return {"attention_bias": keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_qkv.bias")}


def _experts(keys: Metadata, gating: int = _SOFTMAX) -> Json:
    keys.expect("expert_gating_func", gating, 0)
    return {"num_experts": keys.size("expert_count"), "num_experts_per_tok": keys.count("expert_used_count")}


def _width(keys: Metadata, key: str, down: str) -> int | None:
    """Early files lack the key."""
    widths = [tensor.shape[-1] for name, tensor in keys.tensors.items() if name.endswith(f".{down}.weight")]
    return keys.get(key, Whole, 0) or max(widths, default=None)


def _qwen_experts(keys: Metadata) -> Json:
    return _experts(keys) | {
        "moe_intermediate_size": _width(keys, "expert_feed_forward_length", "ffn_down_exps"),
        "shared_expert_intermediate_size": _width(keys, "expert_shared_feed_forward_length", "ffn_down_shexp"),
    }


def _dense(keys: Metadata, sizes: Json) -> Json:
    return _biases(keys) | {"rope_parameters": _rope(keys, sizes), "mlp_bias": keys.has_tensor("ffn_down.bias")}


def _plain(model_type: str, keys: Metadata, sizes: Json) -> Json:
    """For a family with no key of its own."""
    return _dense(keys, sizes) | {"model_type": model_type}


def _llama(keys: Metadata, sizes: Json) -> Json:
    config = _dense(keys, sizes) | _window(keys, sizes, 0)
    if keys.get("expert_count", Whole, 0):
        return config | _experts(keys) | {"model_type": "mixtral"}
    return config | {"model_type": "mistral" if config["sliding_window"] else "llama"}


def _mistral3(keys: Metadata, sizes: Json) -> Json:
    config = _dense(keys, sizes) | _window(keys, sizes, 0)
    if growth := keys.get("attention.temperature_scale", NotNegative, 0):
        config["rope_parameters"]["llama_4_scaling_beta"] = growth
    return config | {"model_type": "ministral3" if growth else "mistral"}


def _smollm3(keys: Metadata, sizes: Json) -> Json:
    has_rope = keys.get("attention.rope_pattern", list[bool], None)
    return _dense(keys, sizes) | {"model_type": "smollm3", "no_rope_layers": has_rope}


def _granite(keys: Metadata, sizes: Json) -> Json:
    keys.expect("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    return _dense(keys, sizes) | {
        "model_type": "granite",
        "attention_multiplier": keys.number("attention.scale", sizes["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale"),
    }


def _olmo2(keys: Metadata, sizes: Json) -> Json:
    window = _window(keys, sizes, 4)
    if not window["sliding_window"]:
        return _dense(keys, sizes) | {"model_type": "olmo2"}
    return _biases(keys) | window | _two_ropes(keys, sizes) | {"model_type": "olmo3"}


def _phi3(keys: Metadata, sizes: Json) -> Json:
    config = _dense(keys, sizes) | _window(keys, sizes, 0)
    return config | {"model_type": "phi3", _TRAINED: config["rope_parameters"][_TRAINED]}


def _qwen2moe(keys: Metadata, sizes: Json) -> Json:
    config = {"model_type": "qwen2_moe", "rope_parameters": _rope(keys, sizes), "norm_topk_prob": False}
    return config | _qwen_experts(keys) | {"qkv_bias": _biases(keys)["attention_bias"]}


def _qwen3moe(keys: Metadata, sizes: Json) -> Json:
    return _dense(keys, sizes) | _qwen_experts(keys) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen35(keys: Metadata, sizes: Json) -> Json:
    keys.pass_over("rope.dimension_sections")  # for text, all sections turn by the token's position
    num_layers = sizes["num_hidden_layers"]
    interval = keys.count("full_attention_interval", 4)
    default = [(layer + 1) % interval != 0 for layer in range(num_layers)]
    is_recurrent = keys.each_layer("attention.recurrent_layers", num_layers, default, bool)
    num_key_heads = keys.count("ssm.group_count")
    num_value_heads = keys.get("ssm.time_step_rank", _Few)
    value_size, left_over = divmod(keys.size("ssm.inner_size"), num_value_heads)
    if left_over or num_value_heads % num_key_heads:
        raise keys.invalid("ssm.time_step_rank", "it must divide ssm.inner_size, and be a multiple of ssm.group_count")
    key_size = keys.count("ssm.state_size")
    if num_key_heads * key_size > keys.longest_dimension:
        raise keys.invalid("ssm.state_size", "no tensor is that large")
    return _dense(keys, sizes) | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if recurrent else _FULL for recurrent in is_recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
    }


def _qwen35moe(keys: Metadata, sizes: Json) -> Json:
    return _qwen35(keys, sizes) | _qwen_experts(keys) | {"model_type": "qwen3_5_moe_text"}


def _qwen3next(keys: Metadata, sizes: Json) -> Json:
    return _qwen35moe(keys, sizes) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def _gemma(keys: Metadata, sizes: Json) -> Json:
    config = _biases(keys) | _window(keys, sizes, 6) | _two_ropes(keys, sizes, sliding_theta=1e4)
    return config | {"final_logit_softcapping": keys.get("final_logit_softcapping", NotNegative, 0) or None}


def _gemma3(keys: Metadata, sizes: Json) -> Json:
    is_27b = sizes["num_hidden_layers"] == 62  # llama.cpp tells it by this too
    scalar = sizes["hidden_size"] // sizes["num_attention_heads"] if is_27b else sizes["head_dim"]
    return _gemma(keys, sizes) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(keys: Metadata, sizes: Json) -> Json:
    config = _gemma(keys, sizes)
    kinds = config["layer_types"]
    if kinds[-1:] != [_FULL]:
        raise keys.refusal("attention.sliding_window_pattern")
    head_sizes = {_FULL: sizes["head_dim"], _SLIDING: keys.size("attention.key_length_swa")}
    keys.expect("attention.value_length_swa", head_sizes[_SLIDING])
    keys.expect("rope.dimension_count_swa", head_sizes[_SLIDING])
    kv_heads = keys.each_layer("attention.head_count_kv", len(kinds))
    widths = keys.each_layer("feed_forward_length", len(kinds))
    first_full = f"blk.{kinds.index(_FULL)}"
    config |= {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(layer): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "attention_k_eq_v": not {f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"} & keys.tensors.keys(),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", Whole, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", Whole, 0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = keys.shape("per_layer_token_embd.weight")[0]
    config["moe_intermediate_size"] = _width(keys, "expert_feed_forward_length", "ffn_down_exps")
    keys.pass_over("expert_count", "expert_used_count")  # a config may state them with its experts switched off
    if keys.has_tensor("ffn_gate_inp.weight"):
        config |= _experts(keys) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _gpt_oss(keys: Metadata, sizes: Json) -> Json:
    rope = _rope(keys, sizes, truncate=False)
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    config = _biases(keys) | _window(keys, sizes, 2) | _experts(keys)
    width = keys.count("expert_feed_forward_length")
    return config | {"model_type": "gpt_oss", "rope_parameters": rope, "intermediate_size": width}


def _glm4moe(keys: Metadata, sizes: Json) -> Json:
    config = _dense(keys, sizes) | _experts(keys, _SIGMOID)
    return config | {
        "model_type": "glm4_moe",
        "use_qk_norm": keys.has_tensor("attn_q_norm.weight"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.get("expert_shared_count", Whole),
        "first_k_dense_replace": keys.get("leading_dense_block_count", Whole, 0),
        "routed_scaling_factor": keys.get("expert_weights_scale", NotNegative, 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "n_group": keys.get("expert_group_count", Whole, 0) or 1,
        "topk_group": keys.get("expert_group_used_count", Whole, 0) or 1,
    }


_ARCHITECTURES: dict[str, Callable[[Metadata, Json], Json]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": partial(_plain, "glm4"),
    "glm4moe": _glm4moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": partial(_plain, "qwen2"),
    "qwen2moe": _qwen2moe,
    "qwen3": partial(_plain, "qwen3"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "qwen3next": _qwen3next,
    "smollm3": _smollm3,
}
