"""AWQ, in its GEMM form: `qweight` [in, out / 8], `qzeros` [groups, out / 8] and `scales` [groups, out]."""

from dataclasses import dataclass
from functools import partial

from runtime.checkpoint.keys import Keys
from runtime.model.weights.integers import Integers
from runtime.model.weights.parts import FLOATS, Packing, Parts, fields
from runtime.model.weights.scheme import HEAD, LINEAR, Modules, Rule, Scheme, blocks_of, choice

_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # of eight neighbouring outputs in their word


@dataclass(frozen=True)
class Awq(Integers):
    def open(self, parts: Parts) -> Packing:
        count, depth = parts.shape
        _, num_groups = self.blocks.grid(parts.shape)
        code_words = parts.take("qweight", ("I32",), (depth, self.num_words(count)))
        zero_words = parts.take("qzeros", ("I32",), (num_groups, self.num_words(count)))
        scales = parts.take("scales", FLOATS, (num_groups, count))
        codes, zeros = (partial(fields, words.columns, places=_PLACES) for words in (code_words, zero_words))
        return self.packing(depth, codes, FLOATS[scales.dtype], scales.columns, zeros)


def describe(keys: Keys) -> Scheme:
    """Early configs have the second name of each pair."""
    choice(keys, keys.spelling("bits", "w_bit"), 4)
    choice(keys, keys.spelling("version", "format"), "gemm")
    choice(keys, "zero_point", True)
    if "llm" in keys.get("backend", str, "").lower():  # llm-awq packs in another order
        choice(keys, "backend", "autoawq")
    blocks = blocks_of(1, keys.get(keys.spelling("group_size", "q_group_size"), int, 128))
    left_alone = Modules.listed(keys.get("modules_to_not_convert", list[str], []))
    rules = Rule(left_alone, None), Rule(HEAD, None), Rule(LINEAR, Awq(4, blocks, symmetric=False))
    return Scheme(rules, pads_biases=True)
