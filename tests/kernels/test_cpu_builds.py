"""The kernels as other CPUs get them, and their cache on disk. Both are fixed at import, so each case is a process."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from llvmlite import binding

import radix_kernels
from radix_kernels.cpu.backend import NumbaBackend
from radix_kernels.cpu.target import TILE_NAME, has_sdot
from tests.support.cpu_compile import CPUS
from tests.support.quantized import random_quantized

pytestmark = pytest.mark.slow

PACKAGE = Path(radix_kernels.__file__).parent

WIDE = {"RADIXSERVE_CPU_TILE": "avx512", "RADIXSERVE_CPU_DOT": "generic"}
# Each type of each kernel is compiled anew. Only bfloat16 weights lie in an order that depends on the tile, and the
# experts read them with the same code as the other products.
EVERY_KERNEL = "fp16 or add_norm or rowwise or (bf16 and (test_products or test_embedding))"
PRODUCTS_AND_ATTENTION = "fp16 and (test_products or test_experts or attention)"
NEON = {"RADIXSERVE_CPU_TILE": "neon"}  # it differs from `avx2` only in the rows of the products' tile
GENERIC = {"NUMBA_CPU_NAME": "generic"}  # on x86 it has no fused multiply-add and no float16 instructions
# The settings of each CPU, and the tests to run for it. The other test files cover this machine's own tile.
if TILE_NAME == "avx512":
    OTHER_CPUS = [(GENERIC, EVERY_KERNEL), (NEON, EVERY_KERNEL)]
else:
    OTHER_CPUS = [(GENERIC, EVERY_KERNEL), (WIDE, EVERY_KERNEL), (NEON, PRODUCTS_AND_ATTENTION)]

# Loaded without the package's own __init__, which would import torch.
PROBE = """
import sys, types
import numpy as np
sys.modules["radix_kernels"] = types.ModuleType("radix_kernels")
sys.modules["radix_kernels"].__path__ = [sys.argv[1]]
from radix_kernels.cpu import compiler, probe
kernel, out = compiler.native(probe.fill), np.zeros(64, np.float32)
import ctypes
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)(out.ctypes.data)
print(out[0], "loaded" if kernel.cache_hits else "compiled")
"""
KERNEL = """
from radix_kernels.cpu.vector import LOG2_E, splat, store
def fill(out: "Floats"):
    store(out, splat(LOG2_E // 1))
"""


def python(*args, **environment):
    done = subprocess.run([sys.executable, *args], env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).strip()


def test_the_kernels_pass_their_tests_as_built_for_other_cpus():
    names = "kernels", "experts", "delta", "windows"
    files = [str(Path(__file__).with_name(f"test_cpu_{name}.py")) for name in names]
    tests = "-m", "pytest", "-q", "-p", "no:cacheprovider", *files
    with ThreadPoolExecutor() as pool:
        runs = [(cpu, pool.submit(python, *tests, "-k", selection, **cpu)) for cpu, selection in OTHER_CPUS]
    for cpu, run in runs:
        status, output = run.result()
        assert status == 0, f"{cpu}\n{output}"


def digest_of_products():
    cpu = NumbaBackend(1)
    digest = hashlib.sha256()
    x = torch.randn(9, 296, generator=torch.Generator().manual_seed(0))
    for name in "q8_0", "nvfp4":
        matrix = cpu.pack(random_quantized(name, 45, 296))
        for rows in x, x[:2]:
            digest.update(cpu.linear(rows, matrix).numpy().tobytes())
    return digest.hexdigest()


def test_every_integer_instruction_gives_the_same_bits():
    """The generic dot has the operands, the zeros and the sums of VNNI, so this covers all of that but one line."""
    script = "from tests.kernels.test_cpu_builds import digest_of_products; print(digest_of_products())"
    assert python("-c", script, **WIDE) == (0, digest_of_products())


def test_an_integer_instruction_that_the_cpu_lacks_is_refused():
    assert "use one that this CPU has" in python("-c", "import radix_kernels.cpu.target", RADIXSERVE_CPU_DOT="amx")[1]


@pytest.mark.parametrize("cpu", CPUS)
def test_the_integer_products_compile_to_each_cpu_s_own_instruction(cpu):
    has_spare_registers = cpu == "znver4"
    names = ["q8_0", "mxfp4", "q4_k"] if has_spare_registers else ["q8_0", "mxfp4"]
    status, assembly = python("-m", "tests.support.cpu_compile", cpu, *names)
    assert status == 0, assembly
    for function in assembly.split("product:")[1:]:
        assert re.search(CPUS[cpu].instruction, function)
        if has_spare_registers:  # so the stack holds little more than an unpacked group
            assert len(re.findall(r"zmm.*\(%r[sb]p\)|\(%r[sb]p\).*zmm", function)) <= 32
    assert assembly.count("product:") == len(names)


def test_arm_cpus_are_told_apart_by_their_dot_product():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    cpus = "apple-m1", "neoverse-n1", "cortex-a72", "generic"
    assert [has_sdot("aarch64-unknown-linux-gnu", cpu) for cpu in cpus] == [True, True, False, False]


def test_compiled_code_is_kept_outside_the_package_until_a_helper_or_the_cpu_changes(tmp_path):
    package = Path(shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__")))
    (package / "cpu/probe.py").write_text(KERNEL)
    files = set(package.rglob("*"))

    def probe(cache=tmp_path / "cache", **environment):
        return python("-B", "-c", PROBE, package, NUMBA_CACHE_DIR=str(cache), **environment)[1]

    assert [probe(), probe()] == ["1.0 compiled", "1.0 loaded"]
    assert probe(NUMBA_CPU_NAME="generic") == "1.0 compiled"
    helper = package / "cpu/vector.py"
    helper.write_text(helper.read_text().replace("LOG2_E = 1.", "LOG2_E = 2."))
    assert probe() == "2.0 compiled"
    assert probe(cache=helper / "not-a-folder") == "2.0 compiled"
    assert set(package.rglob("*")) == files
    assert "use one of avx512, avx2" in probe(RADIXSERVE_CPU_TILE="mmx")
