"""Finds out how a safetensors checkpoint is quantized, and refuses the methods that have no reader."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.checkpoint.files import QUANTIZATION_FILES, is_present, read_json, tensor_names
from runtime.checkpoint.keys import Keys, unsupported
from runtime.config import OWN_QUANTIZATIONS
from runtime.errors import ConfigError
from runtime.model.weights import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from runtime.model.weights.names import has_quantized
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
        return _describe(Keys(settings, f"{name}."), name, _guess_method(settings))
    for file in quantization_files(folder):
        try:
            return _describe(Keys(read_json(file), f"({file.name}) "), file.name, QUANTIZATION_FILES[file.name])
        except ConfigError:
            if tensor_names(folder) is not None:  # until then, it may turn out to be a leftover
                raise
    return None


def quantization_files(folder: Path) -> list[Path]:
    """Those beside config.json. One that was left behind with 16-bit weights does not count."""
    files = [folder / name for name in QUANTIZATION_FILES if is_present(folder / name)]
    if files and (names := tensor_names(folder)) is not None and not has_quantized(names):
        return []
    return files


def check_flag(quantization: str, *, is_quantized: bool) -> None:
    """Refuse a --quantization that is for the other kind of checkpoint."""
    flag = f"--quantization {quantization}"
    if is_quantized and quantization in OWN_QUANTIZATIONS:
        raise ConfigError(f"{flag} is for 16-bit weights, but this checkpoint is quantized already; leave the flag out")
    if not is_quantized and quantization not in OWN_QUANTIZATIONS:
        raise ConfigError(
            f"{flag} names a stored format, but this checkpoint is not quantized; "
            "pass --quantization int8 or int4 to quantize it as it loads"
        )


def _guess_method(settings: dict[str, Any]) -> str:
    """For the writers that state no `quant_method`."""
    if "producer" in settings:
        return "modelopt"
    return "MLX" if "bits" in settings else "an unnamed method"


def _describe(keys: Keys, source: str, default_method: str) -> Scheme:
    method = keys.get("quant_method", str, default_method)
    if method.lower() not in _METHODS:
        raise unsupported(f"a quantized checkpoint ({source}: {method[:80]})", OTHER_WEIGHTS)
    return _METHODS[method.lower()](keys)
