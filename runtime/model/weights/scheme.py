"""What a quantized checkpoint's config says: which matrices are stored in which way.

Writers spell their lists of modules in many ways. So the lists decide only while the weights are not here. After that,
the tensors tell whether a matrix is quantized, and it may be in any of the ways that the config names.
"""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from radix_kernels.layouts import is_span
from runtime.checkpoint.keys import Keys, invalid, unsupported
from runtime.model.layers.base import Weight
from runtime.model.weights.parts import Blocks, Reader

OTHER_WEIGHTS = "the model in 16 bits, or as GGUF, FP8, compressed-tensors, AWQ, GPTQ, MXFP4 or NVFP4"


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
