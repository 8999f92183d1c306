"""The files in a checkpoint's folder."""

import json
from pathlib import Path
from typing import Any

from runtime.errors import ConfigError

_WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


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


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they exist."""
    if (folder / _WEIGHTS).exists() or not (folder / WEIGHT_INDEX).exists():
        return [folder / _WEIGHTS]
    names = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not names or not isinstance(names, dict):
        raise ConfigError(f"{folder / WEIGHT_INDEX} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in names.values()})]
