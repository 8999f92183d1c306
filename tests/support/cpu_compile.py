"""Compiles the quantized product for a CPU that this machine need not have, and prints its assembly.

    python -m tests.support.cpu_compile neoverse-n1 q4_k q8_0

Numba compiles only for the architecture that it runs on, so this hands the product to LLVM itself.
"""

import os
import sys
from typing import NamedTuple

from llvmlite import binding, ir


class Cpu(NamedTuple):
    architecture: str
    tile: str
    features: str
    instruction: str  # a pattern that its products must show


CPUS = {
    "znver4": Cpu("x86_64", "avx512", "+avx2,+f16c,+avx512f,+avx512vnni", r"vpdpbusd.*%zmm"),
    "alderlake": Cpu("x86_64", "avx2", "+avx2,+f16c,+avxvnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
    "skylake-avx512": Cpu("x86_64", "avx512", "+avx2,+f16c,+avx512f", r"vpmaddwd"),
    "neoverse-n1": Cpu("aarch64", "neon", "+dotprod", r"sdot"),
}


def pretend(cpu):
    """The kernels look at the CPU when they are imported, so this comes first."""
    os.environ.pop("RADIXSERVE_CPU_DOT", None)
    os.environ["RADIXSERVE_CPU_TILE"] = CPUS[cpu].tile
    os.environ["NUMBA_CPU_FEATURES"] = CPUS[cpu].features


def assembly(cpu, layout):
    """Of `product(sums, records, first, rows, stride, matrix, panel, groups)`."""
    from radix_kernels.cpu.integer.geometry import geometry_of
    from radix_kernels.cpu.integer.tile import emit_product

    module = ir.Module()
    module.triple = f"{CPUS[cpu].architecture}-unknown-linux-gnu"
    word = ir.IntType(64)
    floats, ints, raw = (kind.as_pointer() for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(8)))
    kind = ir.FunctionType(ir.VoidType(), [floats, ints, word, word, word, raw, word, word])
    function = ir.Function(module, kind, "product")
    builder = ir.IRBuilder(function.append_basic_block())
    sums, *tokens, matrix, panel, groups = function.args
    emit_product(builder, geometry_of(layout), sums, tokens, matrix, panel, groups)
    builder.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    machine = binding.Target.from_triple(module.triple).create_target_machine(cpu, codemodel="small")
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


if __name__ == "__main__":
    cpu, *names = sys.argv[1:]
    pretend(cpu)
    from tests.support.quantized import random_quantized

    for name in names:
        print(assembly(cpu, random_quantized(name, 1, 1024).layout))
