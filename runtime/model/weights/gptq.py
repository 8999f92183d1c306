"""GPTQ: `qweight` [in / n, out], `qzeros` [groups, out / n] and `scales` [groups, out], with n codes in a word.

`g_idx` has each input's group. The first version of the format stores each zero less one.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from runtime.checkpoint.keys import Keys
from runtime.model.weights.integers import Integers
from runtime.model.weights.parts import FLOATS, Array, Packing, Part, Parts, fields
from runtime.model.weights.scheme import HEAD, LINEAR, Modules, Rule, Scheme, blocks_of, choice


@dataclass(frozen=True)
class Gptq(Integers):
    zeros_less_one: bool
    act_order: bool

    def open(self, parts: Parts) -> Packing:
        count, depth = parts.shape
        _, num_groups = self.blocks.grid(parts.shape)
        words = parts.take("qweight", ("I32",), (self.num_words(depth), count))
        zero_words = parts.take("qzeros", ("I32",), (num_groups, self.num_words(count)))
        scales = parts.take("scales", FLOATS, (num_groups, count))
        inputs = self.input_order(parts, "g_idx") if "g_idx" in parts or (self.act_order and num_groups > 1) else None

        def codes(rows: Array) -> Array:
            return self.unpack(words.columns(rows), depth)

        dtype = FLOATS[scales.dtype]
        if self.symmetric and self._are_all_the_middle(zero_words):
            return self.packing(depth, codes, dtype, scales.columns, None, inputs)
        zeros = partial(fields, partial(self._true_zeros, zero_words), places=range(self.per_word))
        return replace(self, symmetric=False).packing(depth, codes, dtype, scales.columns, zeros, inputs)

    @property
    def _ones(self) -> int:
        """A word with 1 in each field."""
        return 0xFFFFFFFF // (2**self.bits - 1)

    def _are_all_the_middle(self, zero_words: Part) -> bool:
        """In either version, because some files are labelled with the wrong one."""
        words = zero_words.values().view(np.uint32)
        return any((words == zero * self._ones).all() for zero in (self.middle - 1, self.middle))

    def _true_zeros(self, zero_words: Part, numbers: Array) -> Array:
        """The ones are added to the whole word, which undoes what a zero of 0 borrowed from its neighbour."""
        words = zero_words.columns(numbers).view(np.uint32)
        return words + self._ones if self.zeros_less_one else words


def describe(keys: Keys) -> Scheme:
    version = choice(keys, keys.spelling("checkpoint_format", "format"), "gptq", "gptq_v2")
    choice(keys, "is_marlin_format", False)
    choice(keys, "pack_dtype", "int32")
    choice(keys, "adapter", None, {})
    choice(keys, "rotation", None)
    default = Gptq(4, blocks_of(1, 128), symmetric=True, zeros_less_one=version == "gptq", act_order=False)
    default = _changed(default, keys)

    rules = []
    for pattern, changes in keys.get("dynamic", dict[str, dict[str, Any] | None], {}).items():
        modules = Modules.matching(pattern.removeprefix("-:").removeprefix("+:"))
        own_keys = Keys(changes or {}, "quantization_config.dynamic.")
        rules.append(Rule(modules, None if pattern.startswith("-:") else _changed(default, own_keys)))
    if not keys.flag("lm_head"):
        rules.append(Rule(HEAD, None))
    return Scheme((*rules, Rule(LINEAR, default)), pads_biases=True)


def _changed(reader: Gptq, keys: Keys) -> Gptq:
    return replace(
        reader,
        bits=choice(keys, "bits", *dict.fromkeys([reader.bits, 4, 8])),
        blocks=blocks_of(1, keys.get("group_size", int, reader.blocks.width or -1)),
        symmetric=keys.flag("sym", reader.symmetric),
        act_order=keys.flag("desc_act", reader.act_order),
    )
