"""Weights in the safetensors files of a Hugging Face checkpoint."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from runtime.checkpoint.files import tensor_files
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class StoredWeights:
    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self._files = tensor_files(folder)
        self._stored_names = decoder.match_tensors(self._files)
        name = self._stored_names[EMBEDDING]
        with safe_open(self._files[name], "pt") as file:
            self.dtype = _type(name, file.get_slice(name).get_dtype())

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def get(self, weight: Weight) -> Tensor:
        name = self._stored_names[weight.name]
        # The file is mapped afresh for each tensor, so that its pages leave the process with the tensor.
        with safe_open(self._files[name], "pt") as file:
            stored = file.get_slice(name)
            _type(name, stored.get_dtype())
            if (shape := tuple(stored.get_shape())) != weight.shape:
                raise ConfigError(f"{name} has the shape {shape}, but config.json implies {weight.shape}")
            return file.get_tensor(name) if weight.expert is None else stored[weight.expert]


def _type(name: str, stored_type: str) -> str:
    if stored_type not in _TYPES:
        raise ConfigError(f"{name} is stored as {stored_type}; quantized weights are not supported")
    return _TYPES[stored_type]
