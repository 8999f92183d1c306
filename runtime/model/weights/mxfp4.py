"""MXFP4, as gpt-oss's experts are published: 4-bit floats, and a power of two for each 32 of them.

`NAME_blocks` [experts, out, in / 32, 16] has two codes in a byte. `NAME_scales` [experts, out, in / 32] has the powers.
"""

from dataclasses import dataclass

from radix_kernels.layouts import Layout
from runtime.checkpoint.gguf.types import MXFP4
from runtime.checkpoint.keys import Keys
from runtime.errors import ConfigError
from runtime.model.weights.parts import POWERS_OF_TWO, Array, Packing, Parts, nibbles
from runtime.model.weights.scheme import Modules, Rule, Scheme

BLOCK_SIZE = MXFP4.scales[0].span


@dataclass(frozen=True)
class Mxfp4:
    def layout(self, depth: int) -> Layout:
        return MXFP4

    def open(self, parts: Parts) -> Packing:
        count, depth = parts.shape
        num_blocks, left_over = divmod(depth, BLOCK_SIZE)
        if left_over:
            raise ConfigError(
                f"{parts.weight.name} is in blocks of {BLOCK_SIZE}, but config.json implies rows of {depth}"
            )
        blocks = parts.take("blocks", ("U8",), (count, num_blocks, BLOCK_SIZE // 2), as_stored=True)
        scales = parts.take("scales", POWERS_OF_TWO, (count, num_blocks), as_stored=True)

        def codes(rows: Array) -> Array:
            return nibbles(blocks.rows(rows)).reshape(-1, depth)

        return Packing(MXFP4, codes, (scales.rows,))


def describe(keys: Keys) -> Scheme:
    left_alone = Modules.listed(keys.get("modules_to_not_convert", list[str], []))
    experts = Modules.matching(r".*\.experts\.(gate_up|down)_proj$")
    return Scheme((Rule(left_alone, None), Rule(experts, Mxfp4())))
