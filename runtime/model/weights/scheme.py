"""What a quantized checkpoint's config says: which matrices are stored in which way.

Writers spell their lists of modules in many ways. So the lists decide only while the weights are not here. After that,
the tensors tell whether a matrix is quantized, and it may be in any of the ways that the config names.
"""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from radix_kernels.layouts import is_span
from runtime.checkpoint.keys import Keys, invalid, unsupported
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.weights.parts import Blocks, Reader

OTHER_WEIGHTS = "the model in 16 bits, or as GGUF, FP8, compressed-tensors, AWQ, GPTQ, MXFP4 or NVFP4"

_STACKED = re.compile(r"(?P<module>.*\.experts\.(gate_up|down)_proj)([._](?P<part>\w+))?")
_PARTS = re.compile(
    r"weight(_packed|_shape|_zero_point|_g_idx|_global_scale|_scale|_scale_inv|_scale_2)?"
    r"|qweight|qzeros|scales|g_idx|qscale_weight"
)
_STACKED_PARTS = {"blocks": "blocks", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_UNUSED_SCALE = re.compile(
    r"[._]((input|output|act|activation|q|k|v|kv|prob)(_global)?_(scale|scale_ub|zero_point)|qscale_act)$"
    r"|_proj\.[kv]_bias$"  # ModelOpt's, which only shifts KV while it is in 8 bits
)


class Modules(NamedTuple):
    """A set of modules, by their names."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()  # match at the start of a name
    with_members: bool = False  # a name may be any run of a module's dotted parts, such as `mlp.experts`

    @classmethod
    def listed(cls, entries: Iterable[str]) -> Modules:
        """From a list in the manner of `transformers` or ModelOpt, which may have wildcards."""
        names = frozenset(entries)
        globs = [name for name in names if "*" in name]
        patterns = [fnmatch.translate(each) for glob in globs for each in (glob, f"{glob}.*")]
        return cls(names, tuple(map(re.compile, patterns)), with_members=True)

    @classmethod
    def matching(cls, *patterns: str) -> Modules:
        try:
            return cls(patterns=tuple(map(re.compile, patterns)))
        except re.error as error:
            raise invalid(f"its quantization has the pattern {error.pattern!r}: {error}") from None

    def has(self, name: str) -> bool:
        if name in self.names or any(pattern.match(name) for pattern in self.patterns):
            return True
        parts = name.split(".") if self.with_members else []
        runs = (".".join(parts[first:end]) for end in range(len(parts) + 1) for first in range(end))
        return not self.names.isdisjoint(runs)


LINEAR = Modules.matching(r"(?!.*embed_tokens)")
HEAD = Modules.listed(["lm_head"])


class Rule(NamedTuple):
    modules: Modules
    reader: Reader | None  # None leaves them unquantized


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]  # the first that has a module counts
    pads_biases: bool = False  # its writers may store zeros as the bias of a matrix that has none
    _found: dict[str, Reader | None] = field(default_factory=dict, compare=False, repr=False)

    def expected_reader(self, weight: Weight) -> Reader | None:
        if len(weight.own_shape) != 2 or weight.name.endswith("bias"):
            return None
        module = re.sub(r"\.experts\.\d+\.", ".experts.0.", weight.name.removesuffix(".weight"))
        if module not in self._found:
            # The lists have the names that modules have beside an image encoder.
            names = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
            rules = (rule for rule in self.rules if any(map(rule.modules.has, names)))
            self._found[module] = next((rule.reader for rule in rules), None)
        return self._found[module]

    def possible_readers(self, weight: Weight) -> list[Reader]:
        """The expected one comes first."""
        readers = self.expected_reader(weight), *(rule.reader for rule in self.rules)
        return list(dict.fromkeys(reader for reader in readers if reader))


def match_parts(
    decoder: Decoder, scheme: Scheme | None, stored_names: Iterable[str]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The parts of each tensor that the layers ask for, and the biases that are left over and must be zeros."""
    groups = _group_parts(stored_names) if scheme else {name: {"weight": name} for name in stored_names}
    lenient = replace(decoder, skipped=(*decoder.skipped, r"\.bias$")) if scheme and scheme.pads_biases else decoder
    parts = {name: groups.pop(tensor.name) for name, tensor in lenient.match_tensors(groups).items()}
    return parts, [name for name in groups if not decoder.skips(name)]


def _group_parts(stored_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For the name that each tensor would have in 16 bits, its parts and their stored names."""
    groups: dict[str, dict[str, str]] = {}
    for stored in stored_names:
        if is_unused_scale(stored):
            continue
        name, part = _split(stored)
        if (other := groups.setdefault(name, {}).setdefault(part, stored)) != stored:
            raise ConfigError(f"the checkpoint holds one tensor twice, as {other} and as {stored}")
    return groups


def _split(stored: str) -> tuple[str, str]:
    if stacked := _STACKED.fullmatch(stored):
        part = stacked["part"] or "weight"
        if part in _STACKED_PARTS or _PARTS.fullmatch(part):
            return stacked["module"], _STACKED_PARTS.get(part, part)
    module, _, part = stored.rpartition(".")
    return (f"{module}.weight", part) if _PARTS.fullmatch(part) else (stored, "weight")


def is_unused_scale(stored_name: str) -> bool:
    """Whether it is for rounding activations or KV, which the kernels do in their own way or not at all."""
    return bool(_UNUSED_SCALE.search(stored_name))


def choice(keys: Keys, name: str, *values: Any) -> Any:
    """The key's value, which must be one of these. An absent key has the first. Case does not matter."""
    value = keys.get(name, Any, values[0])
    for known in values:
        if str(known).lower() == str(value).lower():
            return known
    supported = ", ".join(json.dumps(known) for known in values)
    raise unsupported(f"a quantized checkpoint with {name} = {json.dumps(value)[:80]}", f"one with {supported}")


def blocks_of(height: int, width: int) -> Blocks:
    """A width of -1 is a whole row."""
    if height < 1 or (width != -1 and not is_span(width)):
        what = f"a quantized checkpoint with a scale for each {height} x {width} weights"
        raise unsupported(what, "one with groups of 16, or of a multiple of 32")
    return Blocks(height, max(width, 0))
