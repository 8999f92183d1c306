"""Where weights come from: safetensors files, or noise.

Tensors are handed out one at a time and not kept, so loading needs memory for the packed model and one tensor more.
"""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.checkpoint.files import weight_files
from runtime.errors import ConfigError
from runtime.model.config import ITEM_BYTES, ModelConfig

EMBEDDING = "model.embed_tokens.weight"

_STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Weights(Protocol):
    def get(self, name: str, *shape: int) -> Tensor:
        """The tensor of this name, which must have this shape."""


class StoredWeights:
    def __init__(self, folder: Path, dtype: str) -> None:
        self._files: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self._files[name], self._types[name] = path, file.get_slice(name).get_dtype()
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {path} ({error}); download it again") from None
        self.dtype = self._stored_type(EMBEDDING) if dtype == "auto" else dtype

    def _stored_type(self, name: str) -> str:
        if name not in self._types:
            raise ConfigError(f"the checkpoint lacks the tensor {name}, which its config.json calls for")
        if self._types[name] not in _STORED_TYPES:
            raise ConfigError(f"{name} is stored as {self._types[name]}; quantized weights are not supported")
        return _STORED_TYPES[self._types[name]]

    def get(self, name: str, *shape: int) -> Tensor:
        self._stored_type(name)
        # Mapped afresh for each tensor, so that its pages leave the process with it.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor.to(getattr(torch, self.dtype))


class DummyWeights:
    """Each row is a window on one run of noise: made at the speed of a copy, and the same on every device."""

    _NUM_WINDOWS = 1_000_003  # prime, so that the rows of a matrix all differ

    def __init__(self, config: ModelConfig, dtype: str, device: torch.device) -> None:
        self.dtype = dtype if dtype != "auto" else config.dtype if config.dtype in ITEM_BYTES else "bfloat16"
        widest = max(config.intermediate_size, config.hidden_size, config.num_attention_heads * config.head_dim)
        noise = torch.randn(self._NUM_WINDOWS + widest, generator=torch.Generator().manual_seed(0))
        self._noise = (noise * config.hidden_size**-0.5).to(device, getattr(torch, self.dtype))

    def get(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return self._noise.new_ones(shape)
        rows = torch.arange(shape[0] if len(shape) == 2 else 1, device=self._noise.device)
        starts = (zlib.crc32(name.encode()) + rows * 104_729) % self._NUM_WINDOWS
        return self._noise.unfold(0, shape[-1], 1)[starts].view(shape)
