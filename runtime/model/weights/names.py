"""Matches the names of a checkpoint's tensors with the weights that the layers ask for.

None may be missing, and none left over. A quantized matrix is stored as several tensors, its *parts*.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.weights.parts import no_use_for
from runtime.model.weights.scheme import Scheme

_STACKED = re.compile(r"(?P<module>.*\.experts\.(gate_up|down)_proj)([._](?P<part>\w+))?")
_PARTS = re.compile(
    r"weight(_packed|_shape|_zero_point|_g_idx|_global_scale|_scale|_scale_inv|_scale_2)?"
    r"|qweight|qzeros|scales|g_idx|qscale_weight"
)
_UNUSED_SCALE = re.compile(
    r"[._]((input|output|act|activation|q|k|v|kv|prob)(_global)?_(scale|scale_ub|zero_point)|qscale_act)$"
    r"|_proj\.[kv]_bias$"  # ModelOpt's, which only shifts KV while it is in 8 bits
)


class StoredTensor(NamedTuple):
    name: str  # in the checkpoint
    shape: tuple[int, ...]  # that it must have


def match_tensors(decoder: Decoder, stored_names: Iterable[str]) -> dict[str, StoredTensor]:
    """The tensors that are used, by the layers' names for them."""
    names: dict[str, str] = {}
    for stored in stored_names:
        name = stored
        for pattern, replacement in decoder.renames:
            name = re.sub(pattern, replacement, name)
        if name in names:
            raise _stored_twice(names[name], stored)
        names[name] = stored

    shapes = {weight.name: weight.shape for weight in decoder.all_weights(names.__contains__)}
    if missing := sorted(shapes.keys() - names.keys()):
        raise ConfigError(f"the checkpoint lacks the tensor {_some(missing)}, which its config.json calls for")
    left_over = [names[name] for name in sorted(names.keys() - shapes.keys())]
    if unused := [name for name in left_over if not decoder.skips(name)]:
        raise no_use_for(_some(unused))
    return {name: StoredTensor(names[name], shape) for name, shape in shapes.items()}


def match_parts(
    decoder: Decoder, scheme: Scheme | None, stored_names: Iterable[str]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The parts of each tensor that the layers ask for, and the biases that are left over and must be zeros."""
    groups = _group_parts(stored_names) if scheme else {name: {"weight": name} for name in stored_names}
    lenient = decoder.skipping(r"\.bias$") if scheme and scheme.pads_biases else decoder
    parts = {name: groups.pop(tensor.name) for name, tensor in match_tensors(lenient, groups).items()}
    return parts, [name for name in groups if not decoder.skips(name)]


def _group_parts(stored_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For the name that each tensor would have in 16 bits, its parts and their stored names."""
    groups: dict[str, dict[str, str]] = {}
    for stored in stored_names:
        if is_unused_scale(stored):
            continue
        name, part = _split(stored)
        parts = groups.setdefault(name, {})
        if part in parts:
            raise _stored_twice(parts[part], stored)
        parts[part] = stored
    return groups


def _split(stored: str) -> tuple[str, str]:
    if stacked := _STACKED.fullmatch(stored):
        part = stacked["part"] or "weight"
        for spelling in part, f"weight_{part}":  # a stack is its own `weight`, so most writers leave that word out
            if _PARTS.fullmatch(spelling) or spelling == "blocks":
                return stacked["module"], spelling
    module, _, part = stored.rpartition(".")
    return (f"{module}.weight", part) if _PARTS.fullmatch(part) else (stored, "weight")


def has_quantized(stored_names: Iterable[str]) -> bool:
    return any(_split(name)[1] != "weight" for name in stored_names)


def is_unused_scale(stored_name: str) -> bool:
    """Whether it is for rounding activations or KV, which the kernels do in their own way or not at all."""
    return bool(_UNUSED_SCALE.search(stored_name))


def _stored_twice(first: str, second: str) -> ConfigError:
    return ConfigError(f"the checkpoint holds one tensor twice, as {first} and as {second}")


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
