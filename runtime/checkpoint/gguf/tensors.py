"""Finds the layers' tensors among those of a GGUF file, and says how to undo what llama.cpp's converter did to them.

It renames them, and joins, splits and reorders their rows to suit its own kernels.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from runtime.checkpoint.gguf.index import Mapped, Stored
from runtime.checkpoint.keys import unsupported
from runtime.errors import ConfigError

# A name that ends with a dot stands for a weight and a bias.
_MODEL_NAMES = {
    "token_embd.": "model.embed_tokens.",
    "output_norm.": "model.norm.",
    "output.": "lm_head.",
    "per_layer_token_embd.": "model.embed_tokens_per_layer.",
    "per_layer_model_proj.": "model.per_layer_model_projection.",
    "per_layer_proj_norm.": "model.per_layer_projection_norm.",
}
_LAYER_NAMES = {
    "attn_norm.": "input_layernorm.",
    "ffn_norm.": "post_attention_layernorm.",
    "post_attention_norm.": "post_attention_layernorm.",
    "post_ffw_norm.": "post_feedforward_layernorm.",
    "attn_q.": "self_attn.q_proj.",
    "attn_k.": "self_attn.k_proj.",
    "attn_v.": "self_attn.v_proj.",
    "attn_output.": "self_attn.o_proj.",
    "attn_q_norm.": "self_attn.q_norm.",
    "attn_k_norm.": "self_attn.k_norm.",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate.": "mlp.gate_proj.",
    "ffn_up.": "mlp.up_proj.",
    "ffn_down.": "mlp.down_proj.",
    "ffn_gate_inp.": "mlp.gate.",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_gate_inp_shexp.": "mlp.shared_expert_gate.",
    **{f"ffn_{matrix}_shexp.": f"mlp.shared_expert.{matrix}_proj." for matrix in ("gate", "up", "down")},
    "attn_qkv.": "linear_attn.in_proj_qkv.",  # that of an attention layer is split before it is named
    "attn_gate.": "linear_attn.in_proj_z.",
    "ssm_beta.": "linear_attn.in_proj_b.",
    "ssm_alpha.": "linear_attn.in_proj_a.",
    "ssm_in.": "linear_attn.in_proj_qkvz.",
    "ssm_ba.": "linear_attn.in_proj_ba.",
    "ssm_conv1d.": "linear_attn.conv1d.",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm.": "linear_attn.norm.",
    "ssm_out.": "linear_attn.out_proj.",
}
_OWN_NAMES = {
    "gemma3": {"ffn_norm.": "pre_feedforward_layernorm."},
    "gemma4": {
        "ffn_norm.": "pre_feedforward_layernorm.",
        "pre_ffw_norm_2.": "pre_feedforward_layernorm_2.",
        "post_ffw_norm_1.": "post_feedforward_layernorm_1.",
        "post_ffw_norm_2.": "post_feedforward_layernorm_2.",
        "ffn_gate_inp.": "router.proj.",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
        "inp_gate.": "per_layer_input_gate.",
        "proj.": "per_layer_projection.",
        "post_norm.": "post_per_layer_input_norm.",
        "layer_output_scale.weight": "layer_scalar",
    },
    "glm4": {
        "post_attention_norm.": "post_self_attn_layernorm.",
        "post_ffw_norm.": "post_mlp_layernorm.",
        "ffn_up.": "mlp.gate_up_proj.",
    },
    "glm4moe": {f"ffn_{matrix}_shexp.": f"mlp.shared_experts.{matrix}_proj." for matrix in ("gate", "up", "down")},
    "gpt-oss": {"ffn_gate_inp.": "mlp.router."},
    "phi3": {"attn_qkv.": "self_attn.qkv_proj.", "ffn_up.": "mlp.gate_up_proj."},
}

_ROPE_FACTORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"  # the config has them
_PAIRED_ROPE = "llama", "mistral3", "granite", "smollm3"
_TILED_VALUE_HEADS = "qwen35", "qwen35moe"
_HYBRIDS = "qwen3next", *_TILED_VALUE_HEADS
_NORMS_PLUS_ONE = "gemma3", *_HYBRIDS
_SUFFIXES = "weight", "bias"
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")

_Group = dict[str, Mapped]  # the tensors of one layer, or those outside the layers, by their names in the file
_Numbers = NDArray[np.int_]


def layer_of(tensor_name: str) -> int | None:
    match = _IN_LAYER.fullmatch(tensor_name)
    return int(match[1]) if match else None


def map_tensors(architecture: str, config: dict[str, Any], tensors: Iterable[Stored]) -> dict[str, Mapped]:
    outside: _Group = {}
    layers: dict[int, _Group] = defaultdict(dict)
    for tensor in tensors:
        if match := _IN_LAYER.fullmatch(tensor.name):
            stacked = match[2].endswith(("_exps.weight", "_exps.bias")) and len(tensor.shape) > 1
            layers[int(match[1])][match[2]] = Mapped((tensor,), stacked)
        elif tensor.name not in _ROPE_FACTORS:
            outside[tensor.name] = Mapped((tensor,))

    mapped = _named(architecture, outside, _MODEL_NAMES)
    for number, layer in layers.items():
        _join_gates_and_ups(layer, interleaved=architecture == "gpt-oss")
        if architecture in _HYBRIDS and "ssm_a" in layer:
            _restore_recurrent(layer, config, tiled=architecture in _TILED_VALUE_HEADS)
        elif architecture != "phi3":
            _split_qkv(layer, gated=architecture in _HYBRIDS)
        if architecture in _PAIRED_ROPE:
            _restore_rope_halves(layer, config["head_dim"])
        named = _named(architecture, layer, _LAYER_NAMES | _OWN_NAMES.get(architecture, {}))
        mapped |= {f"model.layers.{number}.{name}": tensor for name, tensor in named.items()}
    return mapped


def _named(architecture: str, group: _Group, names: dict[str, str]) -> dict[str, Mapped]:
    named: dict[str, Mapped] = {}
    for stored_name, tensor in group.items():
        stem, _, suffix = stored_name.rpartition(".")
        name = names.get(stored_name)
        if not name and suffix in _SUFFIXES and f"{stem}." in names:
            name = names[f"{stem}."] + suffix
        if not name or name in named:
            raise unsupported(f"the tensor {tensor.sources[0].name} in a {architecture} model", "a file without it")
        if architecture in _NORMS_PLUS_ONE and stem.endswith("_norm") and stem != "ssm_norm":
            tensor = replace(tensor, undo="plus_one")
        if architecture == "gpt-oss" and stored_name.endswith("_exps.weight"):
            tensor = replace(tensor, transposed=True)
        named[name] = tensor
    return named


def _join_gates_and_ups(layer: _Group, *, interleaved: bool) -> None:
    for suffix in _SUFFIXES:
        names = f"ffn_gate_exps.{suffix}", f"ffn_up_exps.{suffix}"
        if not all(name in layer and layer[name].stacked for name in names):
            continue
        gate, up = (layer.pop(name).sources[0] for name in names)
        if gate.shape != up.shape:
            raise ConfigError(f"{gate.name} has the shape {gate.shape}, but {up.name} has {up.shape}")
        rows = np.arange(2 * gate.shape[1]).reshape(2, -1).T.ravel().tolist() if interleaved else None
        layer[f"ffn_gate_up_exps.{suffix}"] = Mapped((gate, up), stacked=True, rows=rows)


def _split_qkv(layer: _Group, *, gated: bool) -> None:
    for suffix in _SUFFIXES:
        if f"attn_qkv.{suffix}" in layer and "attn_output.weight" in layer:
            num_queries = layer["attn_output.weight"].shape[-1] * (2 if gated else 1)
            num_keys = (layer[f"attn_qkv.{suffix}"].shape[0] - num_queries) // 2
            sizes = {f"attn_q.{suffix}": num_queries, f"attn_k.{suffix}": num_keys, f"attn_v.{suffix}": num_keys}
            _split(layer, f"attn_qkv.{suffix}", sizes)


def _restore_rope_halves(layer: _Group, head_size: int) -> None:
    """In the file, the two rows of q or k that turn together are neighbours."""
    num_pairs = head_size // 2
    for name in layer.keys() & {f"attn_{matrix}.{suffix}" for matrix in "qk" for suffix in _SUFFIXES}:
        num_heads = layer[name].shape[0] // head_size
        order = np.arange(num_heads * num_pairs * 2).reshape(num_heads, num_pairs, 2).swapaxes(1, 2)
        layer[name] = _reordered(layer[name], order)


def _restore_recurrent(layer: _Group, config: dict[str, Any], *, tiled: bool) -> None:
    num_keys = config["linear_num_key_heads"]
    num_values = config["linear_num_value_heads"]
    value_size = config["linear_value_head_dim"]
    first_value = 2 * num_keys * config["linear_key_head_dim"]
    value_width = num_values * value_size
    num_channels = first_value + value_width
    layer["ssm_a"] = replace(layer["ssm_a"], undo="negative_exp")
    _split(layer, "attn_qkv_gate.weight", {"attn_qkv.weight": num_channels, "attn_gate.weight": value_width})
    if "ssm_ba.weight" in layer and "attn_qkv.weight" in layer:  # each key head has its b's, and then its a's
        order = np.arange(2 * num_values).reshape(num_keys, 2, -1).swapaxes(0, 1)
        layer["ssm_beta_alpha.weight"] = _reordered(layer.pop("ssm_ba.weight"), order)
    _split(layer, "ssm_beta_alpha.weight", {"ssm_beta.weight": num_values, "ssm_alpha.weight": num_values})
    if not tiled or num_keys == num_values:
        return

    # The file has the first value head of every key head, then the second of each, and so on.
    heads = np.arange(num_values).reshape(-1, num_keys).T.ravel()
    channels = np.arange(value_width).reshape(num_values, -1)[heads].ravel()
    all_channels = np.concatenate([np.arange(first_value), first_value + channels])
    orders: dict[str, _Numbers] = {
        **dict.fromkeys(["ssm_a", "ssm_dt.bias", "ssm_beta.weight", "ssm_alpha.weight"], heads),
        **dict.fromkeys(["attn_qkv.weight", "ssm_conv1d.weight"], all_channels),
        "attn_gate.weight": channels,
    }
    for name in layer.keys() & orders.keys():
        layer[name] = _reordered(layer[name], orders[name])
    if "ssm_out.weight" in layer:
        layer["ssm_out.weight"] = replace(layer["ssm_out.weight"], columns=channels.tolist())


def _split(layer: _Group, name: str, sizes: dict[str, int]) -> None:
    if whole := layer.pop(name, None):
        rows = _rows(whole, sum(sizes.values()))
        for part, size in sizes.items():
            layer[part] = replace(whole, rows=rows[:size].tolist())
            rows = rows[size:]


def _reordered(tensor: Mapped, order: _Numbers) -> Mapped:
    return replace(tensor, rows=_rows(tensor, order.size)[order.ravel()].tolist())


def _rows(tensor: Mapped, count: int) -> _Numbers:
    if tensor.shape[0] != count:
        raise ConfigError(
            f"{tensor.sources[0].name} has {tensor.shape[0]} rows, but the file's metadata implies {count}"
        )
    return np.arange(count) if tensor.rows is None else np.array(tensor.rows)
