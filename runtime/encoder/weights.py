"""Builds a checkpoint's tower, and reads only the tower's own tensors."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from runtime.checkpoint.files import tensor_headers
from runtime.encoder.towers import TOWERS, Tower
from runtime.errors import ConfigError


def load_tower(folder: Path, device: torch.device, dtype: torch.dtype, *, is_dummy: bool = False) -> Tower:
    config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if is_dummy:
        torch.manual_seed(0)
        tower = TOWERS[config.model_type](config)
        tensors = {name: _made_up(tensor).to(device, dtype) for name, tensor in tower.state_dict().items()}
    else:
        with no_init_weights():
            tower = TOWERS[config.model_type](config)
        tensors = _read(folder, tower, device, dtype)
    tower.load_state_dict(tensors, assign=True)
    # The type is not set here, because the frequencies of RoPE must stay in float32.
    return tower.to(device).eval()


def _made_up(initial: Tensor) -> Tensor:
    """Some matrices start as zeros, with which all images would look the same."""
    return 0.02 * torch.randn_like(initial) if initial.ndim > 1 else initial


def _read(folder: Path, tower: Tower, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    headers = tensor_headers(folder)
    stored_names = {_name_in_tower(name, tower.renamed): name for name in headers}
    tensors = {}
    for name, expected in tower.state_dict().items():
        if name not in stored_names:
            raise ConfigError(f"the checkpoint has no tensor for {name}")
        stored = stored_names[name]
        path, _, shape = headers[stored]
        if shape != expected.shape:
            raise ConfigError(f"{stored} has the shape {shape}, but config.json implies {tuple(expected.shape)}")
        with safe_open(path, "pt") as file:
            # A tensor that stayed in the mapped file would count as free memory when the pool is sized.
            tensors[name] = file.get_tensor(stored).to(device, dtype, copy=True)
    return tensors


def _name_in_tower(stored: str, renamed: Mapping[str, str]) -> str:
    name = stored.removeprefix("model.")
    for published, own in renamed.items():
        if name.startswith(published):
            return own + name.removeprefix(published)
    return name
