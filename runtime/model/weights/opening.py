"""Chooses where a model's weights come from."""

from pathlib import Path

import torch

from runtime.checkpoint.gguf.index import is_derived
from runtime.config import Config
from runtime.model.config import ModelConfig
from runtime.model.weights import Weights
from runtime.model.weights.dummy import DummyWeights
from runtime.model.weights.gguf import GgufWeights
from runtime.model.weights.safetensors import StoredWeights


def open_weights(config: Config, folder: Path, model: ModelConfig, device: torch.device) -> Weights:
    """It refuses damaged files, but reads no matrix yet. Dummy weights are made on `device`."""
    if config.load_format == "dummy":
        dtype = model.dtype if config.dtype == "auto" else config.dtype
        return DummyWeights(model.decoder, dtype, device, model.quantization)
    if is_derived(folder):
        return GgufWeights(folder, model.decoder, model.dtype)
    return StoredWeights(folder, model.decoder)
