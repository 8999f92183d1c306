"""Compiles what the Triton back end would launch on a given card, with no card, and prints each kernel's resources.

    python -m tests.support.triton_compile 90

It needs a process of its own, because a Triton that was imported as an interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from radix_kernels.gpu import tiles
from radix_kernels.gpu.backend import TritonBackend
from radix_kernels.interface import Batch, Heads


class AbsentCard:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompilingBackend(TritonBackend):
    def __init__(self, capability, dtype, deterministic, kernels):
        super().__init__(torch.device("cpu"), dtype, deterministic)
        self.activation_dtype, self.kernels = dtype, kernels
        self.chip, self.chained = tiles.Chip(capability, 132), capability >= 90

    def _launch(self, kernel, grid, *arguments, **options):
        compiled = kernel.warmup(
            *arguments, self.chained, grid=grid, launch_pdl=self.chained, enable_fp_fusion=True, **options
        )
        constants = {name: value for name, value in zip(kernel.arg_names, arguments, strict=False) if name.isupper()}
        self.kernels.setdefault(compiled.hash, (compiled, self.activation_dtype, constants))


def attention(backend, heads, num_tokens):
    def empty(*shape):
        return torch.empty(shape, dtype=backend.activation_dtype)

    indices, zero = torch.zeros(num_tokens, dtype=torch.int32), np.zeros(1, np.int32)
    batch = Batch(torch.zeros(1, 1024, dtype=torch.int32), indices, indices, zero, zero, zero + num_tokens, 0)
    plan, pool = backend.plan(batch, heads), empty(2, heads.num_kv, 64, heads.size)
    qkv = empty(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
    qk_norm = empty(2, heads.size) if heads.size == 128 else None
    backend.attend(backend.rope_store(qkv, torch.empty(16), qk_norm, 1e-6, pool, plan), pool, plan)


def launch_everything(capability, kernels):
    for deterministic in False, True:
        backend = CompilingBackend(capability, torch.bfloat16, deterministic, kernels)
        for heads in Heads(9, 3, 64), Heads(32, 8, 128):
            for num_tokens in 1, 2 * tiles.LONG_STEP_TOKENS:
                attention(backend, heads, num_tokens)
    for dtype in torch.bfloat16, torch.float32:
        backend = CompilingBackend(capability, dtype, True, kernels)
        seen = set()
        for columns in 4096, 6144, 28672:
            for num_rows in (1 << power for power in range(14)):
                if (tile := tiles.product_tile(backend.chip, dtype, num_rows, columns)) not in seen:
                    seen.add(tile)
                    product = backend.linear if columns < 8192 else backend.gated_linear
                    product(torch.empty(num_rows, 4096, dtype=dtype), (torch.empty(columns, 4096, dtype=dtype), None))
    attention(CompilingBackend(capability, torch.float32, False, kernels), Heads(32, 8, 128), 1)
    backend = CompilingBackend(capability, torch.bfloat16, False, kernels)
    x = torch.zeros(100, 4096, dtype=torch.bfloat16)
    backend.add_norm(x, x, x[0], 1e-6)
    backend.draw(torch.empty(1, 128256), torch.empty(1, 5))
    backend.gated_linear(x[:, :16], (x[:64, :16], None))


def describe(compiled, dtype, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": compiled.name,
        "dtype": str(dtype),
        "constants": constants,
        "shared": compiled.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "instructions": [
            name for name in ("wgmma.mma_async", "mma.sync", "cp.async.cg") if name in compiled.asm["ptx"]
        ],
    }


if __name__ == "__main__":
    capability, kernels = int(sys.argv[1]), {}
    triton.runtime.driver.set_active(AbsentCard(capability))
    launch_everything(capability, kernels)
    for kernel in kernels.values():
        print(json.dumps(describe(*kernel)))
