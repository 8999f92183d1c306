"""Weights in the safetensors files of a Hugging Face checkpoint."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from runtime.checkpoint.files import tensor_headers
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class StoredWeights:
    """The constructor reads only the files' headers, and refuses all that is wrong with names, types and shapes."""

    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self._headers = tensor_headers(folder)
        self._tensors = decoder.match_tensors(self._headers)
        for name, shape in self._tensors.values():
            header = self._headers[name]
            if header.dtype not in _TYPES:
                raise ConfigError(f"{name} is stored as {header.dtype}; quantized weights are not supported")
            if header.shape != shape:
                raise ConfigError(f"{name} has the shape {header.shape}, but config.json implies {shape}")
        embedding = self._tensors[EMBEDDING]
        self.dtype = _TYPES[self._headers[embedding.name].dtype]

    def has(self, name: str) -> bool:
        return name in self._tensors

    def get(self, weight: Weight) -> Tensor:
        name = self._tensors[weight.name].name
        # The file is mapped afresh for each tensor, so that its pages leave the process with the tensor.
        with safe_open(self._headers[name].path, "pt") as file:
            return file.get_tensor(name) if weight.expert is None else file.get_slice(name)[weight.expert]
