"""Compiles what the Triton back end would launch on a given card, with no card, and prints each kernel's resources.

    python -m tests.support.triton_compile 90

It needs a process of its own, because a Triton that was imported as an interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import get_args

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from radix_kernels.gpu import tiles
from radix_kernels.gpu.backend import Experts, Matrix, Router, TritonBackend
from radix_kernels.interface import Activation, Batch, Heads, Routing

# name -> (hidden size, an expert's inner size, number of experts, routing)
MIXTURES = {
    "Qwen3-30B-A3B": (2048, 768, 128, Routing(top_k=8, normalize=True)),
    "Mixtral-8x7B": (4096, 14336, 8, Routing(top_k=2, normalize=True)),
    "GLM-4.5-Air": (4096, 1408, 128, Routing(top_k=8, scoring="sigmoid", normalize=True)),
}
GROUPED_ROUTING = Routing(top_k=8, scoring="sigmoid", num_groups=8, top_groups=4)
STEP_SIZES = [1 << power for power in range(14)]


class AbsentCard:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompilingBackend(TritonBackend):
    """Compiles each kernel instead of launching it. Its tensors are never touched, so they take no memory."""

    def __init__(self, capability, dtype, deterministic, kernels):
        super().__init__(torch.device("cpu"), dtype, deterministic)
        self.activation_dtype = dtype
        self.chip = tiles.Chip(capability, 132)
        self.kernels = kernels

    def _launch(self, kernel, grid, *arguments, **keywords):
        compiled = kernel.warmup(*arguments, grid=grid, **keywords, **self._launch_options())
        constants = {name: value for name, value in keywords.items() if name.isupper()}
        self.kernels.setdefault(compiled.hash, (compiled, self.activation_dtype, constants))


def attention(backend, heads, num_tokens):
    empty = backend._empty
    indices = torch.zeros(num_tokens, dtype=torch.int32)
    zero = np.zeros(1, np.int32)
    batch = Batch(torch.zeros(1, 1024, dtype=torch.int32), indices, indices, zero, zero, zero + num_tokens, 0)
    plan = backend.plan(batch, heads)
    pool = empty(2, heads.num_kv, 64, heads.size)
    qkv = empty(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
    qk_norm = empty(2, heads.size) if heads.size == 128 else None
    query_scales = torch.empty(16) if heads.size == 96 else None
    q = backend.rope_store(qkv, torch.empty(16), qk_norm, 1e-6, pool, plan, query_scales)
    backend.attend(q, pool, plan)


def products(backend):
    """Each tile once."""
    seen = set()
    for columns in 4096, 6144, 28672:
        product = backend.linear if columns < 8192 else backend.gated_linear
        for num_rows in STEP_SIZES:
            tile = tiles.product_tile(backend.chip, backend.activation_dtype, num_rows, columns)
            if tile not in seen:
                seen.add(tile)
                product(backend._empty(num_rows, 4096), Matrix(backend._empty(columns, 4096), None))


def mixture(backend, hidden_size, inner_size, num_experts, routing):
    empty = backend._empty
    bias = torch.empty(num_experts) if routing.scoring == "sigmoid" else None
    router = Router(empty(num_experts, hidden_size), bias, routing)
    gate_up = empty(num_experts, 2 * inner_size, hidden_size)
    experts = Experts(gate_up, empty(num_experts, hidden_size, inner_size), "silu")
    for num_tokens in STEP_SIZES:
        x = empty(num_tokens, hidden_size)
        backend.run_experts(x, experts, *backend.route(x, router))


def small_kernels(backend):
    x = torch.zeros(100, 4096, dtype=torch.bfloat16)
    backend.add_norm(x, x, x[0], 1e-6)
    backend.norm_columns(x, 1024, x[0, :1024], 1e-6)
    backend.add(x, x)
    backend.scale(x, 0.5)
    backend.sigmoid_gate(x, x[:, :1])
    backend.draw(torch.empty(1, 128256), torch.empty(1, 5))
    for activation in get_args(Activation):
        backend.gated_linear(x[:, :16], Matrix(x[:64, :16], None, activation))


def launch_everything(capability, kernels):
    fast = CompilingBackend(capability, torch.bfloat16, False, kernels)
    deterministic = CompilingBackend(capability, torch.bfloat16, True, kernels)
    wide = CompilingBackend(capability, torch.float32, True, kernels)
    for backend in fast, deterministic:
        for heads in Heads(9, 3, 64), Heads(32, 32, 96), Heads(32, 8, 128):
            for num_tokens in 1, 2 * tiles.LONG_STEP_TOKENS:
                attention(backend, heads, num_tokens)
    attention(CompilingBackend(capability, torch.float32, False, kernels), Heads(32, 8, 128), 1)
    products(deterministic)
    products(wide)
    for shape in MIXTURES.values():
        mixture(fast, *shape)
    mixture(wide, *MIXTURES["Qwen3-30B-A3B"])
    float32_router = Router(torch.empty(256, 4096), torch.empty(256), GROUPED_ROUTING)
    for num_tokens in 1, 1024:
        wide.route(fast._empty(num_tokens, 4096), float32_router)
    small_kernels(fast)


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
    capability = int(sys.argv[1])
    kernels = {}
    triton.runtime.driver.set_active(AbsentCard(capability))
    launch_everything(capability, kernels)
    for kernel in kernels.values():
        print(json.dumps(describe(*kernel)))
