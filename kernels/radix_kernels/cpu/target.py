"""The register tile and the integer instruction for this CPU.

They are fixed at import, since packed weights and compiled code both depend on them.
"""

import os
import platform
from typing import NamedTuple

from llvmlite import binding
from numba import config


class Tile(NamedTuple):
    """`rows` vectors of `lanes` floats: as many sums as stay in registers beside their operands.

    Up to `paired_rows` rows go through two panels of weights at once. With one, each multiply-add would wait for the
    one before it, and a core would take weights more slowly than memory gives them. A wide vector has no such need.
    """

    rows: int
    lanes: int
    paired_rows: int


# LLVM splits a vector into the registers that the CPU has, so any tile is correct on any CPU.
TILES = {
    "avx512": Tile(8, 32, 0),  # 16 of 32 registers
    "avx2": Tile(6, 16, 2),  # 12 of 16
    "neon": Tile(5, 16, 2),  # 20 of 32
    "generic": Tile(4, 8, 2),  # 8 of 16
}


def _features() -> frozenset[str]:
    """The instruction sets that Numba compiles for."""
    listed = config.CPU_FEATURES
    if listed is None:
        try:
            listed = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system
            listed = ""
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def _tile_name() -> str:
    if forced := os.environ.get("RADIXSERVE_CPU_TILE"):
        if forced not in TILES:
            raise ValueError(f"RADIXSERVE_CPU_TILE is {forced!r}; unset it, or use one of {', '.join(TILES)}")
        return forced
    if IS_ARM:
        return "neon"
    if "avx512f" in FEATURES:
        return "avx512"
    if "avx" in FEATURES:
        return "avx2"
    return "generic"


_DOT_PROBE = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @probe(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def has_sdot(triple: str, cpu: str) -> bool:
    """LLVM's list of an Arm CPU's features may lack this one. So see what it makes of a dot product for that CPU."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_DOT_PROBE))


def _dot_name() -> str:
    """The best instruction for integer products that this CPU has. One that it lacks would abort the compiler."""
    needs = {"vnni": {"avx512vnni", "avxvnni"}, "avx2": {"avx2"}, "neon": {"dotprod"}}
    usable = [name for name, features in needs.items() if features & FEATURES]
    if IS_ARM and not usable and has_sdot(binding.get_process_triple(), config.CPU_NAME or binding.get_host_cpu_name()):
        usable.append("neon")
    usable.append("generic")
    forced = os.environ.get("RADIXSERVE_CPU_DOT")
    if forced and forced not in usable:
        raise ValueError(
            f"RADIXSERVE_CPU_DOT is {forced!r}; unset it, or use one that this CPU has: {', '.join(usable)}"
        )
    return forced or usable[0]


FEATURES = _features()
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CONVERTS_FLOAT16 = IS_ARM or "f16c" in FEATURES
FUSES_MULTIPLY_ADD = IS_ARM or not FEATURES.isdisjoint({"fma", "fma4", "avx512f"})
TILE_NAME = _tile_name()
TILE_ROWS, LANES, PAIRED_ROWS = TILES[TILE_NAME]
DOT_NAME = _dot_name()
