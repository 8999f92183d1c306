"""Builds layers from the keys that most configs share. A family passes in only what sets it apart from Llama."""

from runtime.model.families.standard.layers import attention, block, decoder, experts, mlp
from runtime.model.families.standard.positions import layer_rope, rope, rope_settings, trained_context
from runtime.model.families.standard.sliding import (
    FULL,
    SLIDING,
    all_but_every,
    attention_kinds,
    layer_numbers,
    switched_windows,
    window,
    windows,
)
from runtime.model.families.standard.wrapper import UNWRAPPED_NAMES, unwrap

__all__ = [
    "FULL",
    "SLIDING",
    "UNWRAPPED_NAMES",
    "all_but_every",
    "attention",
    "attention_kinds",
    "block",
    "decoder",
    "experts",
    "layer_numbers",
    "layer_rope",
    "mlp",
    "rope",
    "rope_settings",
    "switched_windows",
    "trained_context",
    "unwrap",
    "window",
    "windows",
]
