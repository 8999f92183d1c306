"""compressed-tensors, which llm-compressor writes. Each group of modules in its config has a format of its own."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from radix_kernels.layouts import Layout
from runtime.checkpoint.keys import Keys, unsupported
from runtime.errors import ConfigError
from runtime.model.weights import mxfp4
from runtime.model.weights.fp8 import Fp8
from runtime.model.weights.integers import Integers
from runtime.model.weights.modelopt import Nvfp4
from runtime.model.weights.parts import (
    CHANNEL,
    FLOATS,
    POWERS_OF_TWO,
    TENSOR,
    Blocks,
    Packing,
    Parts,
    Reader,
    ReadRows,
    fields,
    take_nibbles,
)
from runtime.model.weights.scheme import LINEAR, OTHER_WEIGHTS, Modules, Rule, Scheme, blocks_of, choice

_PACKED = "pack-quantized"
_MIXED = "mixed-precision"
_FORMATS = (
    _PACKED,
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    _MIXED,
)
_CLASSES = {"Linear": LINEAR, "Embedding": Modules.matching(".*embed_tokens")}


@dataclass(frozen=True)
class Ints(Integers):
    """Either `weight_packed` [out, in / n] has n unsigned codes in a word, or `weight` has a signed one in a byte."""

    is_packed: bool
    act_order: bool

    def open(self, parts: Parts) -> Packing:
        codes = self._packed_codes(parts) if self.is_packed else self._unsigned(self._byte_codes(parts))
        dtype, scales = self.blocks.take(parts, "weight_scale", FLOATS)
        inputs = self.input_order(parts, "weight_g_idx") if "weight_g_idx" in parts or self.act_order else None
        return self.packing(parts.shape[1], codes, FLOATS[dtype], scales, self._zeros(parts), inputs)

    def _byte_codes(self, parts: Parts) -> ReadRows:
        return parts.take("weight", ("I8",), parts.shape).rows

    def _packed_codes(self, parts: Parts) -> ReadRows:
        count, depth = parts.shape
        words = parts.take("weight_packed", ("I32",), (count, self.num_words(depth)))
        if "weight_shape" in parts:
            stated = parts.take("weight_shape", ("I64", "I32"), (2,))
            if (shape := tuple(stated.values().tolist())) != parts.shape:
                raise ConfigError(f"{stated.name} is {shape}, but config.json implies {parts.shape}")
        return lambda rows: self.unpack(words.rows(rows), depth)

    def _zeros(self, parts: Parts) -> ReadRows | None:
        name = "weight_zero_point"
        if self.symmetric:
            parts.expect_zeros(name)
            return None
        if not self.is_packed or self.blocks.height != 1 or parts.dtype(name) == "I8":
            _, zeros = self.blocks.take(parts, name, ("I8",))
            return self._unsigned(zeros)
        count, num_groups = self.blocks.grid(parts.shape)
        words = parts.take(name, ("I32",), (self.num_words(count), num_groups))
        return partial(fields, words.rows, places=range(self.per_word))

    def _unsigned(self, read: ReadRows) -> ReadRows:
        return lambda rows: read(rows).view(np.uint8) + self.middle


@dataclass(frozen=True)
class PackedNvfp4(Nvfp4):
    codes_name: str = "weight_packed"

    def _matrix_scale(self, parts: Parts) -> ReadRows:
        _, divisor = TENSOR.take(parts, "weight_global_scale", ("F32",))
        return lambda rows: 1 / divisor(rows)


@dataclass(frozen=True)
class PackedMxfp4:
    def layout(self, depth: int) -> Layout:
        return mxfp4.MXFP4

    def open(self, parts: Parts) -> Packing:
        codes = take_nibbles(parts, "weight_packed")
        _, scales = Blocks(1, mxfp4.BLOCK_SIZE).take(parts, "weight_scale", POWERS_OF_TWO)
        return Packing(mxfp4.MXFP4, codes, (scales,))


def describe(keys: Keys) -> Scheme:
    if (sparsity := keys.section("sparsity_config").get("format", str, "dense")) != "dense":
        raise unsupported(f"a quantized checkpoint with sparsity_config ({sparsity[:80]})", OTHER_WEIGHTS)
    if any(keys.get("transform_config", dict[str, Any], {}).values()):
        raise unsupported("a quantized checkpoint with transform_config", "one without transforms")
    rules = [Rule(_modules(keys.get("ignore", list[str], [])), None)]
    for name in keys.get("config_groups", dict[str, Any], {}):
        group = keys.section("config_groups").section(name)
        if group.get("weights", dict, None):
            container = choice(group if group.get("format", str, None) else keys, "format", *_FORMATS)
            reader = _reader(group.section("weights"), container)
            rules.append(Rule(_modules(group.get("targets", list[str])), reader))
    return Scheme(tuple(sorted(rules, key=_is_fallback)))


def _is_fallback(rule: Rule) -> bool:
    """A group for all linear layers yields to those that name their modules."""
    return rule.reader is not None and LINEAR.patterns[0] in rule.modules.patterns


def _modules(entries: list[str]) -> Modules:
    named = Modules.matching(*(entry.removeprefix("re:") for entry in entries if entry.startswith("re:")))
    by_class = (pattern for entry in entries if entry in _CLASSES for pattern in _CLASSES[entry].patterns)
    return Modules(frozenset(entries), (*named.patterns, *by_class))


def _reader(keys: Keys, container: str) -> Reader:
    choice(keys, "dynamic", False)
    bits = choice(keys, "num_bits", 8, 4)
    if choice(keys, "type", "int", "float") == "int":
        is_packed = container in (_PACKED, _MIXED)
        act_order = keys.get("actorder", bool | str, False) in (True, "group", "dynamic")
        return Ints(bits if is_packed else 8, _blocks(keys), keys.flag("symmetric", True), is_packed, act_order)
    choice(keys, "symmetric", True)
    if bits == 8:
        return Fp8(_blocks(keys))
    return PackedMxfp4() if choice(keys, "group_size", 16, mxfp4.BLOCK_SIZE) == mxfp4.BLOCK_SIZE else PackedNvfp4()


def _blocks(keys: Keys) -> Blocks:
    if group_size := keys.get("group_size", int, None):
        return blocks_of(1, group_size)
    strategy = choice(keys, "strategy", "tensor", "channel", "block")
    if strategy == "block":
        return blocks_of(*keys.get("block_structure", tuple[int, int]))
    return TENSOR if strategy == "tensor" else CHANNEL
