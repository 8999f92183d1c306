"""Compiles what the Triton back end would launch on a given card, with no card, and prints each kernel's resources.

    python -m tests.support.triton_compile 90
    python -m tests.support.triton_compile 80 --unlike 86  # only what the other card would launch differently
    python -m tests.support.triton_compile 86 --wide  # every type, head size and mode; this takes minutes

It needs a process of its own, because a Triton that was imported as an interpreter cannot compile.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from radix_kernels.cells import Cell, split_kv
from radix_kernels.gpu import packed_tiles, tiles
from radix_kernels.gpu.backend import TritonBackend
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.gpu.mixture import ExpertMatrices, Experts, Router
from radix_kernels.gpu.packing import Packed, packing_of
from radix_kernels.gpu.products import Matrix
from radix_kernels.interface import (
    Activation,
    AttentionLayer,
    Batch,
    ClampedGate,
    DeltaHeads,
    DeltaRule,
    Heads,
    Routing,
    States,
    Windows,
)
from tests.support.cards import SHARED_KIB, chip_of
from tests.support.quantized import LAYOUTS, random_quantized

# name -> (hidden size, an expert's inner size, number of experts, routing, and an activation other than SiLU)
MIXTURES = {
    "Qwen3-30B-A3B": (2048, 768, 128, Routing(top_k=8, normalize=True)),
    "Mixtral-8x7B": (4096, 14336, 8, Routing(top_k=2, normalize=True)),
    "GLM-4.5-Air": (4096, 1408, 128, Routing(top_k=8, scoring="sigmoid", normalize=True)),
    "Gemma-4-26B-A4B": (2816, 704, 128, Routing(top_k=8, normalize=True), "gelu_tanh"),
    "gpt-oss-20b": (2880, 2880, 32, Routing(top_k=4, normalize=True), ClampedGate(7.0)),
}
# name -> (attention heads, the recurrent layers' heads, slots of a state in bfloat16). Qwen3-Next has the 35B's heads.
HYBRIDS = {
    "Qwen3.5-0.8B": (Heads(8, 2, 256), DeltaHeads(16, 16, 128, 128, 4), 1590),
    "Qwen3.5-27B": (Heads(24, 4, 256), DeltaHeads(16, 48, 128, 128, 4), 2349),
    "Qwen3.5-35B-A3B": (Heads(16, 2, 256), DeltaHeads(16, 32, 128, 128, 4), 3144),
}
# These take the tiles and the paths of the others, with other sizes. GROUPED_ROUTING has GLM's sigmoid and bias.
OTHER_SIZES = {"Qwen3-30B-A3B", "GLM-4.5-Air", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"}
GEMMA_4 = {"norms_values": True}
GPT_OSS = {"sinks": torch.empty(64)}
# name -> (the window layers' heads, the full layers' heads, the options of both)
WINDOW_MODELS = {
    "Gemma-4-26B-A4B": (Heads(16, 8, 256, window=1024, sees_ahead=True), Heads(16, 2, 512), GEMMA_4),
    "gpt-oss-20b": (Heads(64, 8, 64, window=128), Heads(64, 8, 64), GPT_OSS),
}
GEMMA_3_27B = Heads(32, 16, 128, window=1024, sees_ahead=True), Heads(32, 16, 128, sees_ahead=True)
MORE_WINDOW_MODELS = {
    "Gemma-3-4B": (Heads(8, 4, 256, window=1024, sees_ahead=True), Heads(8, 4, 256, sees_ahead=True), {}),
    "Gemma-3-27B": (*GEMMA_3_27B, {}),
    "Gemma-4-31B": (Heads(32, 16, 256, window=1024), Heads(32, 4, 512), GEMMA_4),
    "groups of 1 and 16": (Heads(8, 8, 256, window=512), Heads(16, 1, 512), GEMMA_4),
    "groups of 16 and 1": (Heads(16, 1, 256, window=512), Heads(2, 2, 512), GEMMA_4),
    "heads of 128": (Heads(32, 8, 128, window=4096), Heads(32, 8, 128), {}),
    "heads of 96": (Heads(32, 32, 96, window=2047), Heads(32, 32, 96), {}),
}
TINY_HYBRID = Heads(4, 2, 16), DeltaHeads(2, 6, 12, 10, 3), 77
GROUPED_ROUTING = Routing(top_k=8, scoring="sigmoid", num_groups=8, top_groups=4)
STEP_SIZES = [1 << power for power in range(14)]
LONG_STEP = 2 * tiles.LONG_STEP_TOKENS
INSTRUCTIONS = "tcgen05.mma", "wgmma.mma_async", "mma.sync", "cp.async.cg"
HOPPER_INSTRUCTIONS = "griddepcontrol", "cp.async.bulk"


class AbsentCard:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Kernels:
    """What has been compiled. A launch is told by its kernel, its tensors' types and all its other arguments."""

    def __init__(self):
        self.by_hash = {}
        self._left_out = set()
        self._is_leaving_out = False

    def leave_out(self, launch, capability):
        self._is_leaving_out = True
        launch(capability, self)
        self._is_leaving_out = False

    def wants(self, launch):
        if self._is_leaving_out:
            self._left_out.add(launch)
        return launch not in self._left_out


class Compiler(Launcher):
    """Compiles each kernel instead of launching it. Its tensors are never touched, so they take no memory."""

    def __init__(self, capability, dtype, kernels):
        super().__init__(torch.device("cpu"), dtype)
        self.chip = chip_of(capability)
        self.kernels = kernels

    def launch(self, kernel, grid, *arguments, **keywords):
        keywords |= self._options()
        values = [getattr(value, "dtype", value) for value in (*arguments, *keywords.values())]
        if not self.kernels.wants(f"{kernel.__name__} {values}"):
            return
        compiled = kernel.warmup(*arguments, grid=grid, **keywords)
        constants = {name: value for name, value in keywords.items() if name.isupper()}
        facts = {"dtype": str(self.dtype), "constants": constants}
        if compiled.name == "attend":
            pool = arguments[1]
            tile = tiles.AttentionTile(keywords["BLOCK_M"], keywords["BLOCK_N"], 0, keywords["num_stages"], 0)
            facts["pool"] = str(pool.dtype)
            facts["estimate"] = tiles.attention_bytes(self.chip, tile, self.dtype, pool.dtype, pool.shape[3])
        self.kernels.by_hash.setdefault(compiled.hash, (compiled, facts))


class CompilingBackend(TritonBackend):
    def __init__(self, capability, dtype, deterministic, kernels):
        super().__init__(torch.device("cpu"), dtype, deterministic)
        self.activation_dtype = dtype
        self.launcher = Compiler(capability, dtype, kernels)


def plan_prefill(backend, heads, num_tokens, **memories):
    indices = torch.zeros(num_tokens, dtype=torch.int32)
    zero = np.zeros(1, np.int32)
    table = torch.zeros(1, 1024, dtype=torch.int32)
    return backend.plan(Batch(table, indices, indices, zero, zero, zero + num_tokens, 0, **memories), heads)


def attention(backend, heads, num_tokens, pool_dtype=None):
    empty = backend.launcher.empty
    plan = plan_prefill(backend, heads, num_tokens)
    pool = empty(2, heads.num_kv, 64, heads.size, dtype=pool_dtype)
    qkv = empty(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
    qk_norm = {128: empty(2, 128), 256: torch.empty(2, 256)}.get(heads.size)  # gains of 1 + weight are float32
    query_scales = torch.empty(16) if heads.size == 96 else None
    q = backend.rope_store(qkv, torch.empty(16), qk_norm, 1e-6, pool, plan, query_scales)
    backend.attend(q, pool, plan)


def window_model(backend, window_heads, full_heads, options, pool_dtype=None):
    """Several steps and layers, whose numbers Triton would tell apart if it were allowed to."""
    empty = backend.launcher.empty
    planes = empty(2 * full_heads.num_kv, 64, full_heads.size, dtype=pool_dtype)
    own_pool = planes.unflatten(0, (2, -1))
    is_narrow = 2 * window_heads.size == full_heads.size
    window_pool = planes.unflatten(2, (2, -1)).permute(2, 0, 1, 3) if is_narrow else own_pool
    layers = [(AttentionLayer(heads=full_heads, **options), own_pool)]
    layers += [(AttentionLayer(heads=window_heads, first_head=first, **options), window_pool) for first in (0, 1, 24)]
    for (layer, pool), num_tokens in product(layers, [1, LONG_STEP]):
        heads = layer.heads
        windows = Windows(torch.zeros(1, 10, 9472, dtype=torch.int32), torch.zeros(num_tokens, 10, dtype=torch.int32))
        plan = plan_prefill(backend, heads, num_tokens, windows=windows)
        qkv = empty(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
        qk_norm = empty(2, heads.size) if layer.norms_values else None
        for stores in False, True:
            q = backend.rope_store(qkv, torch.empty(16), qk_norm, 1e-6, pool, plan, None, replace(layer, stores=stores))
        backend.attend(q, pool, plan, layer)


def int8_attention(backend, heads, num_tokens, sizes=(), first_head=None):
    """`sizes` are those of the model's other heads."""
    cell = Cell.for_heads({heads.size, *sizes}, 1)
    planes = torch.empty(heads.num_kv * cell.count_for(heads.size), 64, cell.size, dtype=torch.int8)
    pool, scales = split_kv(planes, heads.size)
    layer = AttentionLayer(heads=heads, first_head=first_head, scales=scales)
    windows = Windows(torch.zeros(1, 10, 9472, dtype=torch.int32), torch.zeros(num_tokens, 10, dtype=torch.int32))
    plan = plan_prefill(backend, heads, num_tokens, windows=windows)
    qkv = backend.launcher.empty(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size)
    backend.attend(backend.rope_store(qkv, torch.empty(16), None, 1e-6, pool, plan, None, layer), pool, plan, layer)


def recurrence(backend, heads, delta_heads, state_slots, pool_dtype=None):
    """Several steps and layers, whose numbers Triton would tell apart if it were allowed to."""
    pool = backend.launcher.empty(2 * heads.num_kv, 64, heads.size, dtype=pool_dtype)
    table = torch.zeros(1, state_slots, dtype=torch.int32)
    width = delta_heads.conv_channels + delta_heads.num_value * (delta_heads.value_size + 2)
    weights = dict.fromkeys(["conv", "decay_rate", "decay_bias", "gain"], torch.empty(16))
    for num_tokens, first_cell in (1, 0), (17, 1), (LONG_STEP, 6264):
        states = States(table, np.zeros(1, np.int32), np.full(num_tokens, -1, np.int32))
        rule = DeltaRule(heads=delta_heads, **weights, eps=1e-6, first_cell=first_cell)
        plan = plan_prefill(backend, heads, num_tokens, states=states)
        backend.delta_rule(backend.launcher.empty(num_tokens, width), rule, pool, plan)


def products(backend):
    """Each tile once."""
    empty = backend.launcher.empty
    seen = set()
    for columns in 4096, 6144, 28672:
        multiply, activation = (backend.linear, None) if columns < 8192 else (backend.gated_linear, "silu")
        for num_rows in STEP_SIZES:
            tile = tiles.product_tile(backend.launcher.chip, backend.activation_dtype, num_rows, columns)
            if tile not in seen:
                seen.add(tile)
                multiply(empty(num_rows, 4096), Matrix(empty(columns, 4096), None, activation))


def packed(backend, name, *shape, shuffled=False):
    depth = shape[-1]
    packing = packing_of(random_quantized(name, 1, depth).layout, depth, backend.launcher.chip.neighbours)
    words = torch.empty(16, dtype=torch.int32)
    return Packed(words, packing, shape, words if shuffled else None)


def quantized_products(backend, name, step_sizes=STEP_SIZES, shuffled=False):
    """Each tile once."""
    weight = packed(backend, name, 4096, 4096, shuffled=shuffled)
    chip = backend.launcher.chip
    seen = set()
    for num_rows in step_sizes:
        tile = packed_tiles.product_tile(chip, backend.activation_dtype, weight.packing, num_rows, 4096, True)
        if tile not in seen:
            seen.add(tile)
            backend.gated_linear(backend.launcher.empty(num_rows, 4096), Matrix(weight, None, "silu"))


def quantized_mixture(backend, name, hidden_size, inner_size, num_experts, routing, activation="silu"):
    bias = backend.launcher.empty(16) if isinstance(activation, ClampedGate) else None
    gate_up = ExpertMatrices(packed(backend, name, num_experts, 2 * inner_size, hidden_size), bias, activation)
    experts = Experts(gate_up, ExpertMatrices(packed(backend, name, num_experts, hidden_size, inner_size), bias))
    for num_tokens in STEP_SIZES:
        chosen = torch.empty(num_tokens, routing.top_k, dtype=torch.int32)
        backend.run_experts(backend.launcher.empty(num_tokens, hidden_size), experts, chosen, chosen.float())


def mixture(backend, hidden_size, inner_size, num_experts, routing, activation="silu"):
    """As in the models, a clamped gate comes with biases, and GELU with a scale for each expert."""
    empty = backend.launcher.empty
    has_biases = isinstance(activation, ClampedGate)
    vector = torch.empty(num_experts)
    router = Router(
        Matrix(empty(num_experts, hidden_size), vector if has_biases else None),
        routing,
        rank_bias=vector if routing.scoring == "sigmoid" else None,
        expert_scales=vector if activation == "gelu_tanh" else None,
    )
    bias = empty(16) if has_biases else None
    gate_up = ExpertMatrices(empty(num_experts, 2 * inner_size, hidden_size), bias, activation)
    experts = Experts(gate_up, ExpertMatrices(empty(num_experts, hidden_size, inner_size), bias))
    for num_tokens in STEP_SIZES:
        x = empty(num_tokens, hidden_size)
        backend.run_experts(x, experts, *backend.route(x, router))


def small_kernels(backend):
    x = torch.zeros(100, 4096, dtype=backend.activation_dtype)
    backend.add_norm(x, x, x[0], 1e-6)
    backend.norm_columns(x, 1024, x[0, :1024], 1e-6)
    backend.add(x, x)
    backend.scale(x, 0.5)
    backend.add_norm(x, x, x[0].float(), 1e-6)
    backend.sigmoid_gate(x, x[:, :1])
    backend.sigmoid_gate(x, x)
    backend.gelu_gate(x, x)
    backend.soft_cap(x, 30.0)
    backend.draw(torch.empty(1, 128256), torch.empty(1, 5))
    for activation in get_args(Activation):
        backend.gated_linear(x[:, :16], Matrix(x[:64, :16], None, activation))


def types_of(capability):
    """The usual type comes first."""
    return [torch.bfloat16, torch.float16, torch.float32] if capability >= 80 else [torch.float16, torch.float32]


def models(table, every_model):
    return [shape for name, shape in table.items() if every_model or name not in OTHER_SIZES]


def launch_every_tile(capability, kernels, every_model):
    usual = types_of(capability)[0]
    fast = CompilingBackend(capability, usual, False, kernels)
    deterministic = CompilingBackend(capability, usual, True, kernels)
    wide = CompilingBackend(capability, torch.float32, True, kernels)
    for backend in fast, deterministic:
        for heads in Heads(9, 3, 64), Heads(32, 32, 96), Heads(32, 8, 128):
            for num_tokens in 1, LONG_STEP:
                attention(backend, heads, num_tokens)
    attention(CompilingBackend(capability, torch.float32, False, kernels), Heads(32, 8, 128), 1)
    # These need the most shared memory, and shrink on the smaller cards.
    attention(fast, Heads(32, 8, 128), LONG_STEP, torch.float32)
    attention(wide, Heads(16, 2, 256), 1)
    for heads, *recurrent in models(HYBRIDS, every_model):
        for backend, num_tokens in product([fast, deterministic], [1, LONG_STEP]):
            attention(backend, heads, num_tokens)
        recurrence(fast, heads, *recurrent)
    for backend, model in product([fast, deterministic], WINDOW_MODELS.values()):
        window_model(backend, *model)
    for heads in GEMMA_3_27B:  # of the tiles that see ahead, these have the fewest registers to spare
        attention(fast, heads, 1)
    int8_attention(fast, Heads(32, 8, 128), 1)
    int8_attention(deterministic, Heads(64, 8, 64, window=128), 1, first_head=24)
    products(deterministic)
    products(wide)
    for name in "q4_k", "widened":  # the second takes the most shared memory
        quantized_products(fast, name)
    for name in "q5_0", "q6_k", "fp8_channel":
        quantized_products(deterministic, name, [1])
    quantized_products(wide, "awq", [1], shuffled=True)
    quantized_mixture(fast, "mxfp4", *MIXTURES["gpt-oss-20b"])
    fast.embed(Matrix(packed(fast, "q6_k", 128256, 4096), None), torch.empty(1, dtype=torch.int32))
    for shape in models(MIXTURES, every_model):
        mixture(fast, *shape)
    mixture(wide, *MIXTURES["Qwen3-30B-A3B"])
    float32_router = Router(Matrix(torch.empty(256, 4096), None), GROUPED_ROUTING, torch.empty(256), None)
    for num_tokens in 1, 1024:
        wide.route(fast.launcher.empty(num_tokens, 4096), float32_router)
    small_kernels(fast)


def launch_widely(capability, kernels):
    all_heads = Heads(4, 2, 32), Heads(9, 3, 64), Heads(32, 8, 128), Heads(128, 1, 128), Heads(16, 2, 256)
    for dtype, deterministic in product(types_of(capability), [False, True]):
        backend = CompilingBackend(capability, dtype, deterministic, kernels)
        for heads, num_tokens, pool_dtype in product(all_heads, [1, LONG_STEP], [dtype, torch.float32]):
            attention(backend, heads, num_tokens, pool_dtype)
        for model, pool_dtype in product((WINDOW_MODELS | MORE_WINDOW_MODELS).values(), [dtype, torch.float32]):
            window_model(backend, *model, pool_dtype)
        for heads, num_tokens in product(all_heads, [1, LONG_STEP]):
            int8_attention(backend, heads, num_tokens)
        for window_heads, full_heads, _ in WINDOW_MODELS.values():
            int8_attention(backend, window_heads, 1, [full_heads.size], first_head=24)
            int8_attention(backend, full_heads, 1, [window_heads.size])
        if deterministic:
            products(backend)
            mixture(backend, *MIXTURES["Qwen3-30B-A3B"])
        else:
            for name in LAYOUTS:
                quantized_products(backend, name)
            small_kernels(backend)
            for shape, pool_dtype in product([HYBRIDS["Qwen3.5-27B"], TINY_HYBRID], [dtype, torch.float32]):
                recurrence(backend, *shape, pool_dtype)


def main_loop(compiled):
    """The instructions between the first wait for loads and the last product."""
    ptx = compiled.asm["ptx"]
    return ptx[ptx.find("cp.async.wait_group") : max(ptx.rfind("mma.sync"), ptx.rfind("wgmma.mma_async"), 0)]


def describe(compiled, facts):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": compiled.name,
        **facts,
        "shared": compiled.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "instructions": [name for name in INSTRUCTIONS if name in compiled.asm["ptx"]],
        "stages_registers": bool(re.search(r"st(matrix|\.shared)", main_loop(compiled))),
        "needs_hopper": compiled.metadata.launch_pdl
        or any(name in compiled.asm["ptx"] for name in HOPPER_INSTRUCTIONS),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_KIB)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--every-model", action="store_true", help="also those that differ only in their sizes")
    parser.add_argument("--unlike", type=int, choices=SHARED_KIB)
    options = parser.parse_args()
    kernels = Kernels()
    triton.runtime.driver.set_active(AbsentCard(options.capability))
    launch = launch_widely if options.wide else partial(launch_every_tile, every_model=options.every_model)
    if options.unlike:
        kernels.leave_out(launch, options.unlike)
    launch(options.capability, kernels)
    for kernel in kernels.by_hash.values():
        print(json.dumps(describe(*kernel), default=repr))
