"""The files in a checkpoint's folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from runtime.checkpoint.gguf.index import is_derived, read_index
from runtime.errors import ConfigError

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
# The files in which some writers describe their quantization, each with its method.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


class TensorHeader(NamedTuple):
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; is this a Hugging Face checkpoint?") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_present(path) else {}


def is_present(path: Path) -> bool:
    """A dangling link counts, so that reading it fails. A hub snapshot that is copied without its blobs has those."""
    return path.exists() or path.is_symlink()


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they exist."""
    if is_derived(folder):
        return [Path(part.path) for part in read_index(folder).parts]
    if (folder / WEIGHTS).exists() or not (folder / WEIGHT_INDEX).exists():
        return [folder / WEIGHTS]
    names = {str(name) for name in _weight_map(folder).values()}
    return [folder / name for name in sorted(names)]


def missing_weight_files(folder: Path) -> list[str]:
    return [file.name for file in weight_files(folder) if not file.exists()]


def tensor_headers(folder: Path) -> dict[str, TensorHeader]:
    headers = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    headers[name] = TensorHeader(path, tensor.get_dtype(), tuple(tensor.get_shape()))
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read {path} ({error}); download it again") from None
    return headers


def tensor_names(folder: Path) -> list[str] | None:
    """Before the weights are there, only an index can tell their names. Without one, the answer is None."""
    if is_derived(folder):
        return list(read_index(folder).tensors)
    if not missing_weight_files(folder):
        return list(tensor_headers(folder))
    if (folder / WEIGHT_INDEX).exists():
        return list(_weight_map(folder))
    return None


def _weight_map(folder: Path) -> dict[str, Any]:
    weight_map = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(f"{folder / WEIGHT_INDEX} has no weight_map")
    return weight_map
