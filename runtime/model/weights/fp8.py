"""FP8: an E4M3 `weight` [out, in], times a scale for each block, each row or the whole matrix."""

from dataclasses import dataclass

from radix_kernels.layouts import FactorType, Layout
from runtime.checkpoint.keys import Keys
from runtime.model.weights.parts import CHANNEL, FLOATS, POWERS_OF_TWO, TENSOR, Blocks, Packing, Parts
from runtime.model.weights.scheme import HEAD, LINEAR, Modules, Rule, Scheme, blocks_of, choice

_SCALE_TYPES = FLOATS | POWERS_OF_TWO
_SCALE_NAMES = "weight_scale", "weight_scale_inv", "qscale_weight"  # all are multiplied, whatever they are called


@dataclass(frozen=True)
class Fp8:
    blocks: Blocks
    usual_scale: str = "weight_scale"

    def layout(self, depth: int, dtype: FactorType = "float32") -> Layout:
        return Layout("fp8", (self.blocks.factor(dtype, depth),))

    def open(self, parts: Parts) -> Packing:
        codes = parts.take("weight", ("F8_E4M3",), parts.shape)
        dtype, scales = self.blocks.take(parts, parts.spelling(self.usual_scale, *_SCALE_NAMES), _SCALE_TYPES)
        parts.expect_zeros("weight_zero_point")
        return Packing(self.layout(parts.shape[1], _SCALE_TYPES[dtype]), codes.rows, (scales,))


def describe(keys: Keys) -> Scheme:
    """The configs of `transformers`, DeepSeek, Qwen, Mistral, AutoFP8 and fbgemm."""
    choice(keys, "fmt", "e4m3")
    choice(keys, "expert_dtype", "fp8")
    if size := keys.get("weight_block_size", tuple[int, int], None):
        readers = [Fp8(blocks_of(*size), "weight_scale_inv")]
    else:  # the config does not say which, and without the key `transformers` takes blocks
        readers = [Fp8(CHANNEL), Fp8(TENSOR), Fp8(Blocks(128, 128))]
    left_alone = Modules.listed(keys.get(keys.spelling("modules_to_not_convert", "ignored_layers"), list[str], []))
    return Scheme((Rule(left_alone, None), Rule(HEAD, None), *(Rule(LINEAR, reader) for reader in readers)))
