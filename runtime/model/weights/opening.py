"""Chooses where a model's weights come from."""

from pathlib import Path

import torch

from runtime.checkpoint.gguf.index import is_derived
from runtime.config import Config
from runtime.model.config import ModelConfig
from runtime.model.weights import Weights
from runtime.model.weights.dummy import DummyWeights
from runtime.model.weights.gguf import GgufWeights
from runtime.model.weights.methods import check_flag
from runtime.model.weights.safetensors import StoredWeights
from runtime.model.weights.sizes import is_quantized


def open_weights(config: Config, folder: Path, model: ModelConfig, device: torch.device, threads: int = 1) -> Weights:
    """It refuses damaged files, but reads no matrix yet. Dummy weights are made on `device`."""
    source = _open_source(config, folder, model, device)
    if config.quantization is None:
        return source
    check_flag(config.quantization, is_quantized=is_quantized(model.decoder, source))
    if config.names_stored_quantization:
        return source

    from runtime.model.weights.quantizer import QuantizingWeights  # it imports Numba, which a GPU may not need

    return QuantizingWeights(source, model.decoder, config.quantization, threads)


def weight_notices(config: Config, model: ModelConfig, weights: Weights, backend: str) -> list[str]:
    notices = []
    if config.names_stored_quantization:
        notices.append(f"--quantization {config.quantization} changes nothing: the checkpoint tells its own format")
    if backend == "torch" and is_quantized(model.decoder, weights):
        notices.append("the torch back end widens quantized weights as they load, so they save neither memory nor time")
    return notices


def _open_source(config: Config, folder: Path, model: ModelConfig, device: torch.device) -> Weights:
    if config.load_format == "dummy":
        dtype = model.dtype if config.dtype == "auto" else config.dtype
        return DummyWeights(model.decoder, dtype, device, model.quantization)
    if is_derived(folder):
        return GgufWeights(folder, model.decoder, model.dtype)
    return StoredWeights(folder, model.decoder, model.quantization)
