"""Builds layers from the keys that most configs share. A family passes in only what sets it apart from Llama."""

from runtime.model.families.standard.layers import attention, block, decoder, experts, layer_numbers, mlp
from runtime.model.families.standard.positions import rope, rope_settings, switched_window, window

__all__ = [
    "attention",
    "block",
    "decoder",
    "experts",
    "layer_numbers",
    "mlp",
    "rope",
    "rope_settings",
    "switched_window",
    "window",
]
