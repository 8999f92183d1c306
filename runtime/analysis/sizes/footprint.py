"""Estimates from its config alone what a model keeps for a token and for a sequence, and says what was assumed."""

from collections import Counter
from typing import Any, NamedTuple

from runtime.analysis.sizes.config_sizes import ConfigSizes
from runtime.analysis.sizes.layer_kinds import layer_kinds, window_of
from runtime.errors import ConfigError

# Whatever the type of the KV, a recurrent state is float32, and the inputs of its convolution have 16 bits.
_STATE_BYTES = 4
_INPUT_BYTES = 2


class Footprint(NamedTuple):
    token_bytes: int  # in the layers that keep every token
    window_token_bytes: int  # in those that keep only the window
    window: int
    state_bytes: int
    assumed: list[str]


class _Kept(NamedTuple):
    """What one layer keeps."""

    num_bytes: int
    description: str


def estimate_footprint(values: dict[str, Any], item_bytes: int, context_length: int | None = None) -> Footprint:
    sizes = ConfigSizes(values)
    kinds = layer_kinds(sizes)
    window = window_of(sizes)
    context = context_length or sizes.count("max_position_embeddings")
    if context and window >= context:
        kinds = ["full" if kind == "window" else kind for kind in kinds]
    if "window" in kinds and not {"full", "both", "unknown"} & set(kinds):
        kinds[kinds.index("window")] = "full"  # as in the pool, where a token needs a slot of its own

    kept = Counter[str]()  # bytes
    layers = Counter[str]()  # by description
    for layer, kind in enumerate(kinds):
        if kind in ("state", "both"):
            state = _state(sizes)
            kept["state"] += state.num_bytes
            layers[state.description] += 1
        if kind not in ("state", "nothing") and (kv := _kv(sizes, layer, item_bytes, slides=kind == "window")):
            kept["window" if kind == "window" else "token"] += kv.num_bytes
            tokens = f"the last {window:,} tokens" if kind == "window" else "every token"
            guess = ", as their type is unknown" if kind == "unknown" else ""
            layers[f"{kv.description} for {tokens}{guess}"] += 1
    if not kept["token"] and not kept["state"]:
        raise ConfigError("by config.json no layer keeps KV or a state; leave out --model, and count in tokens")

    assumed = [f"{count} {'layer keeps' if count == 1 else 'layers keep'} {what}" for what, count in layers.items()]
    if kept["token"]:
        assumed.append(f"KV has {8 * item_bytes} bits" + (", with no room for scales" if item_bytes == 1 else ""))
    if any("compress" in name and "ratio" in name for name in sizes.values):
        assumed.append("the model's compression of old tokens is not counted, so the sizes are too large")
    return Footprint(
        token_bytes=kept["token"],
        window_token_bytes=kept["window"],
        window=window if kept["window"] else 0,
        state_bytes=kept["state"],
        assumed=assumed,
    )


def _kv(sizes: ConfigSizes, layer: int, item_bytes: int, *, slides: bool) -> _Kept | None:
    if rank := sizes.count("kv_lora_rank"):
        parts = [rank, sizes.count("qk_rope_head_dim")]
        description = f"a latent of {' + '.join(map(str, parts))} numbers (MLA)"
        if not slides and (index := sizes.count("index_head_dim")):
            parts.append(index)
            description += f" and an index key of {index}"
        if sizes.model_type == "longcat_flash":  # each of its layers attends twice
            return _Kept(2 * sum(parts) * item_bytes, f"twice {description}")
        return _Kept(sum(parts) * item_bytes, description)

    heads = _num_kv_heads(sizes, layer)
    if not heads:
        return None
    key = sizes.count("head_dim", "attention_head_dim", "kv_channels", "d_head", "d_kv", "head_size", layer=layer)
    key = key or sizes.hidden_size // sizes.num_heads(layer)
    value = sizes.count("v_head_dim")
    if slides:
        heads = sizes.count("swa_num_key_value_heads") or heads
        key = sizes.count("swa_head_dim") or key
        value = sizes.count("swa_v_head_dim") or value
    else:
        heads = sizes.count("num_global_key_value_heads") or heads
        key = sizes.count("global_head_dim") or key
    if value in (0, key):
        return _Kept(2 * heads * key * item_bytes, f"K and V of {heads} x {key}")
    return _Kept(heads * (key + value) * item_bytes, f"K of {heads} x {key} and V of {heads} x {value}")


def _num_kv_heads(sizes: ConfigSizes, layer: int) -> int:
    """0 for a layer whose attention was pruned away."""
    values = sizes.values
    blocks = sizes.items("block_configs")
    if layer < len(blocks) and isinstance(blocks[layer], dict):
        attention = blocks[layer].get("attention")
        group = attention.get("n_heads_in_group") if isinstance(attention, dict) else None
        return sizes.num_heads(layer) // group if isinstance(group, int) and group > 0 else 0
    if values.get("multi_query") and not values.get("new_decoder_architecture"):
        return 1
    names = ["num_key_value_heads_per_layer", "num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads"]
    names += ["n_head_kv", "num_query_groups", "num_attention_groups"]
    if values.get("multi_query_attention"):
        names.append("multi_query_group_num")
    return sizes.count(*names, layer=layer) or sizes.num_heads(layer)


def _state(sizes: ConfigSizes) -> _Kept:
    """A matrix for each head or channel, and the last inputs of a short convolution."""
    if linear := sizes.section("linear_attn_config"):
        sizes = ConfigSizes(sizes.values | {f"linear_{name}": value for name, value in linear.items()})
    kernels = "linear_short_conv_kernel_size", "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "d_conv"
    kernel = sizes.count(*kernels, "conv1d_width", "conv_L_cache") or 4
    if heads := sizes.count("linear_num_value_heads", "linear_num_heads"):
        name = "linear attention"
        key = sizes.need("linear_key_head_dim", "linear_head_dim")
        value = sizes.count("linear_value_head_dim") or key
        numbers = heads * key * value
        channels = 2 * (sizes.count("linear_num_key_heads") or heads) * key + heads * value
    elif per_channel := sizes.count("mamba_d_state", "ssm_state_size", "state_size", "d_state"):
        name = "Mamba"
        numbers = _mamba_channels(sizes) * per_channel
        groups = sizes.count("mamba_n_groups", "mamba_ngroups", "n_groups")  # only Mamba-2 has them
        channels = _mamba_channels(sizes) + 2 * groups * per_channel
    elif sizes.count("conv_L_cache"):
        name = "a convolution"
        numbers = 0
        channels = sizes.hidden_size
    elif sizes.count("conv1d_width"):
        name = "a gated recurrence"
        numbers = channels = sizes.count("lru_width") or sizes.hidden_size
    else:
        name = "a square matrix for each head"
        size = sizes.count("head_dim", "head_size") or min(sizes.hidden_size, 128)
        numbers = (sizes.count("num_attention_heads") * sizes.count("head_dim") or sizes.hidden_size) * size
        channels = 0
    num_bytes = numbers * _STATE_BYTES + channels * (kernel - 1) * _INPUT_BYTES
    return _Kept(num_bytes, f"a state of {num_bytes:,} bytes ({name})")


def _mamba_channels(sizes: ConfigSizes) -> int:
    in_heads = sizes.count("mamba_num_heads", "mamba_n_heads") * sizes.count("mamba_head_dim", "mamba_d_head")
    return sizes.count("mamba_d_ssm") or in_heads or (sizes.count("mamba_expand", "expand") or 2) * sizes.hidden_size
