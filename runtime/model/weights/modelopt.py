"""NVIDIA's ModelOpt: FP8, NVFP4, or a mix of the two.

NVFP4 has two 4-bit floats in each byte of `weight`, an E4M3 `weight_scale` for each 16, and one `weight_scale_2`.
"""

from dataclasses import dataclass
from typing import Any

from radix_kernels.layouts import Layout
from runtime.checkpoint.keys import Keys
from runtime.model.weights.fp8 import Fp8
from runtime.model.weights.parts import CHANNEL, TENSOR, Blocks, Packing, Parts, Reader, ReadRows, take_nibbles
from runtime.model.weights.scheme import LINEAR, Modules, Rule, Scheme, choice

_BLOCKS = Blocks(1, 16)
_MIXED = "MIXED_PRECISION"


@dataclass(frozen=True)
class Nvfp4:
    codes_name: str = "weight"

    def layout(self, depth: int) -> Layout:
        return Layout("fp4", (TENSOR.factor("float32", depth), _BLOCKS.factor("float8_e4m3fn", depth)))

    def open(self, parts: Parts) -> Packing:
        codes = take_nibbles(parts, self.codes_name)
        _, scales = _BLOCKS.take(parts, "weight_scale", ("F8_E4M3",))
        return Packing(self.layout(parts.shape[1]), codes, (self._matrix_scale(parts), scales))

    def _matrix_scale(self, parts: Parts) -> ReadRows:
        _, scale = TENSOR.take(parts, "weight_scale_2", ("F32",))
        return scale


# Those that share a reader differ only in how they round activations.
_READERS: dict[str, Reader] = {
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
    "FP8": Fp8(TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(CHANNEL),
    "FP8_PB_WO": Fp8(Blocks(128, 128)),
}


def describe(keys: Keys) -> Scheme:
    if keys.get("quantization", dict, None):  # as in hf_quant_config.json
        keys = keys.section("quantization")
    rules = [Rule(Modules.listed(keys.get(keys.spelling("ignore", "exclude_modules"), list[str], [])), None)]
    algorithm = choice(keys, "quant_algo", None, _MIXED, *_READERS)  # with none, only KV is quantized
    if algorithm == _MIXED:
        modules: dict[Reader, list[str]] = {}
        for name, settings in keys.get("quantized_layers", dict[str, dict[str, Any]]).items():
            modules.setdefault(_reader(Keys(settings)), []).append(name)
        rules += [Rule(Modules.listed(names), reader) for reader, names in modules.items()]
    elif algorithm:
        rules.append(Rule(LINEAR, _reader(keys)))
    return Scheme(tuple(rules))


def _reader(keys: Keys) -> Reader:
    choice(keys, "pre_quant_scale", False)
    reader = _READERS[choice(keys, "quant_algo", *_READERS)]
    if isinstance(reader, Nvfp4):
        choice(keys, "group_size", _BLOCKS.width)
    return reader
