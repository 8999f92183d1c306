"""Finds out how a safetensors checkpoint is quantized, and refuses the methods that have no reader."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.checkpoint.files import QUANTIZATION_FILES, is_present, read_json
from runtime.checkpoint.keys import Keys, unsupported
from runtime.model.weights import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from runtime.model.weights.scheme import OTHER_WEIGHTS, Scheme

_METHODS: dict[str, Callable[[Keys], Scheme]] = {
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fbgemm_fp8": fp8.describe,
    "fp8": fp8.describe,
    "gptq": gptq.describe,
    "modelopt": modelopt.describe,
    "mxfp4": mxfp4.describe,
}
_KEYS = "quantization_config", "compression_config", "quantization"


def read_scheme(folder: Path, keys: Keys) -> Scheme | None:
    """`keys` are those of config.json. Earlier writers left that alone, and put a file beside it."""
    stated = []
    for section in keys, keys.section("text_config"):
        name = section.spelling(*_KEYS)
        if settings := section.get(name, dict[str, Any], None):
            stated.append((name, settings))
    if stated:
        name, settings = stated[0]
        unnamed = "modelopt" if "producer" in settings else "MLX" if "bits" in settings else "an unnamed method"
        return _describe(Keys(settings, f"{name}."), name, unnamed)
    for file, method in QUANTIZATION_FILES.items():
        if is_present(folder / file):
            return _describe(Keys(read_json(folder / file), f"({file}) "), file, method)
    return None


def _describe(keys: Keys, source: str, default_method: str) -> Scheme:
    method = keys.get("quant_method", str, default_method)
    if method.lower() not in _METHODS:
        raise unsupported(f"a quantized checkpoint ({source}: {method[:80]})", OTHER_WEIGHTS)
    return _METHODS[method.lower()](keys)
