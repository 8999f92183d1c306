"""Tells from the config of a model of any family what each of its layers keeps."""

from typing import Literal, TypeAlias

from runtime.analysis.sizes.config_sizes import ConfigSizes

# `both` has full attention and a state side by side. `nothing` is a layer of experts alone, or of cross-attention.
Kind: TypeAlias = Literal["full", "window", "state", "both", "nothing", "unknown"]

_BY_NAME: dict[str, Kind] = {
    **dict.fromkeys(
        ("full_attention", "indexed_attention", "attention", "global", "global_attention", "full", "*", "G"), "full"
    ),
    **dict.fromkeys(("chunked_attention", "local", "local_attention", "L"), "window"),
    **dict.fromkeys(("linear_attention", "mamba", "mamba2", "recurrent", "conv", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "nothing"),
    "hybrid": "both",
}
# Families whose configs may not say that only every n-th layer has full attention.
_UNSTATED_PERIODS = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "exaone4": 4, "gemma3": 6, "gemma3n": 5}


def window_of(sizes: ConfigSizes) -> int:
    if sizes.values.get("use_sliding_window") is False:
        return 0
    names = "sliding_window", "sliding_window_size", "attention_window_size", "attention_chunk_size", "window_size"
    return sizes.count(*names)


def layer_kinds(sizes: ConfigSizes) -> list[Kind]:
    kinds = _named(sizes) or _with_states(sizes) or _with_windows(sizes)
    if not window_of(sizes):
        kinds = ["full" if kind == "window" else kind for kind in kinds]
    first_sharing = sizes.num_layers - sizes.count("num_kv_shared_layers")
    period = sizes.count("cla_share_factor") if sizes.values.get("use_cla") else 0
    for layer in range(sizes.num_layers):
        reads_another = layer >= first_sharing or (period and layer % period)
        if reads_another or layer in sizes.items("cross_attention_layers"):
            kinds[layer] = "nothing"
    return kinds


def _named(sizes: ConfigSizes) -> list[Kind]:
    """From a list of names. One that is too short is repeated."""
    lists = "layer_types", "layers_block_type", "hybrid_override_pattern", "block_types", "sliding_window_pattern"
    names = sizes.items(*lists, "attention_layers")
    if not names:
        return []
    kinds = [_kind_of(str(names[layer % len(names)])) for layer in range(sizes.num_layers)]
    if sizes.count("attention_window_size"):  # all of RecurrentGemma's attention is local
        return ["window" if kind == "full" else kind for kind in kinds]
    return kinds


def _kind_of(name: str) -> Kind:
    return _BY_NAME.get(name, "window" if "sliding" in name else "unknown")


def _with_states(sizes: ConfigSizes) -> list[Kind]:
    """Empty if no layer is recurrent."""
    layers = range(sizes.num_layers)
    linear = sizes.section("linear_attn_config")
    if flags := sizes.items("attn_type_list"):
        full = [layer for layer, flag in enumerate(flags) if flag]
    elif isinstance(counted_from_1 := linear.get("full_attn_layers"), list):
        full = [layer for layer in layers if layer + 1 in counted_from_1]
    elif period := sizes.count("attn_layer_period"):
        full = list(layers[sizes.count("attn_layer_offset") :: period])
    elif period := sizes.count("full_attention_interval", "layer_group_size"):
        full = list(layers[period - 1 :: period])
    elif listed := sizes.items("attn_layer_indices", "full_attn_idxs", "attn_layer_idx"):
        full = listed
    elif sizes.model_type == "falcon_h1":
        return ["both" for _ in layers]
    elif any(name in sizes.model_type for name in ("mamba", "rwkv", "xlstm")):
        full = []
    else:
        return []
    return ["full" if layer in full else "state" for layer in layers]


def _with_windows(sizes: ConfigSizes) -> list[Kind]:
    layers = range(sizes.num_layers)
    period = sizes.count("sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers")
    period = period or _UNSTATED_PERIODS.get(sizes.model_type.removesuffix("_text"), 0)
    if sizes.count("attention_chunk_size"):  # Llama 4 attends to everything in the layers that have no RoPE
        slides = sizes.items("no_rope_layers")
        period = sizes.count("no_rope_layer_interval") or 4
    else:
        slides = sizes.items("hybrid_layer_pattern")
    if slides:
        full = [layer for layer, flag in enumerate(slides) if not flag]
    elif period:
        full = list(layers[period - 1 :: period])
    else:
        full = list(layers[: sizes.count("max_window_layers")])
    return ["full" if layer in full else "window" for layer in layers]
