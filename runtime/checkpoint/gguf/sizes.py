"""The sizes in the metadata of a GGUF model that we cannot run, under the names that a config.json has for them."""

from typing import Any

_NAMES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "full_attention_interval": "full_attention_interval",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.group_count": "n_groups",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.state_size": "state_size",
}


def sizes_as_config(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = str(metadata.get("general.architecture"))
    stated = {name: metadata.get(f"{architecture}.{key}") for key, name in _NAMES.items()}
    config = {name: value for name, value in stated.items() if isinstance(value, int | list)}
    if isinstance(slides := config.get("sliding_window_pattern"), list):
        config["layer_types"] = ["sliding_attention" if flag else "full_attention" for flag in slides]
    kv_heads = config.get("num_key_value_heads")
    if isinstance(kv_heads, list) and 0 in kv_heads and {"state_size", "conv_L_cache"} & config.keys():
        config["layer_types"] = ["full_attention" if heads else "recurrent" for heads in kv_heads]
    return config | {"model_type": architecture.replace("-", "_")}
