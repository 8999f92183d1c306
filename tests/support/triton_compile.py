"""Compiles the Triton kernels for a given card, with no card, and prints each kernel's resources as a line of JSON.

    python -m tests.support.triton_compile 90         # every tile in the tables
    python -m tests.support.triton_compile 86 --few   # one of each kernel that depends on the card
    python -m tests.support.triton_compile 86 --wide  # every type, head size, layout and mode; this takes minutes

`python -m bench.gpu --compile-for 90` compiles whole models instead.
It needs a process of its own, because a Triton that was imported as an interpreter cannot compile.
"""

import argparse
import json
import re
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
import torch

from bench.gpu.launches import Recorder, resources, target_absent_card
from bench.gpu.shapes import SHARED_KIB
from radix_kernels.cells import Cell, split_kv
from radix_kernels.gpu import packed_tiles, tiles
from radix_kernels.gpu.backend import TritonBackend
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


class Target:
    """Hands out back ends for the card that only record their launches."""

    def __init__(self, capability):
        self.chip = target_absent_card(capability)
        self.types = [torch.bfloat16] * (capability >= 80) + [torch.float16, torch.float32]  # the usual one first
        self._recorders = []

    def backend(self, dtype=None, deterministic=False):
        device = torch.device("meta")
        backend = TritonBackend(device, dtype or self.types[0], deterministic)
        backend.launcher = Recorder(device, backend.activation_dtype, self.chip)
        backend.launcher.launches = []
        self._recorders.append(backend.launcher)
        return backend

    def compile(self):
        """Describe each distinct kernel."""
        described = {}
        for recorder in self._recorders:
            for launch in recorder.launches:
                compiled = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
                assert launch.variant().compile() is compiled, "the benchmark would compile another kernel ahead"
                if compiled.hash not in described:
                    described[compiled.hash] = describe(compiled, launch.arguments, recorder)
        return described.values()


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


def int8_attention(backend, heads, num_tokens, sizes=(), first_head=None, **options):
    """`sizes` are those of the model's other heads."""
    cell = Cell.for_heads({heads.size, *sizes}, 1)
    planes = torch.empty(heads.num_kv * cell.count_for(heads.size), 64, cell.size, dtype=torch.int8)
    pool, scales = split_kv(planes, heads.size)
    layer = AttentionLayer(heads=heads, first_head=first_head, scales=scales, **options)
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


def quantized_mixture(
    backend, name, hidden_size, inner_size, num_experts, routing, activation="silu", step_sizes=STEP_SIZES
):
    bias = backend.launcher.empty(16) if isinstance(activation, ClampedGate) else None
    gate_up = ExpertMatrices(packed(backend, name, num_experts, 2 * inner_size, hidden_size), bias, activation)
    experts = Experts(gate_up, ExpertMatrices(packed(backend, name, num_experts, hidden_size, inner_size), bias))
    for num_tokens in step_sizes:
        chosen = torch.empty(num_tokens, routing.top_k, dtype=torch.int32)
        backend.run_experts(backend.launcher.empty(num_tokens, hidden_size), experts, chosen, chosen.float())


def mixture(backend, hidden_size, inner_size, num_experts, routing, activation="silu", step_sizes=STEP_SIZES):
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
    for num_tokens in step_sizes:
        x = empty(num_tokens, hidden_size)
        backend.run_experts(x, experts, *backend.route(x, router))


def small_kernels(backend):
    x = backend.launcher.empty(100, 4096)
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


def launch_few(target):
    fast = target.backend()
    deterministic = target.backend(deterministic=True)
    attention(fast, Heads(32, 8, 128), 1)
    attention(deterministic, Heads(16, 2, 512), 1)  # it needs the most shared memory, and shrinks on the smaller cards
    products(deterministic)
    quantized_products(fast, "widened", [1])  # so does this layout
    mixture(fast, *MIXTURES["Qwen3-30B-A3B"], step_sizes=[1])
    recurrence(fast, *HYBRIDS["Qwen3.5-27B"])
    fast.draw(torch.empty(1, 128256), torch.empty(1, 5))


def launch_every_tile(target):
    """Also every kernel, and each branch that a constant chooses."""
    fast = target.backend()
    deterministic = target.backend(deterministic=True)
    float32 = target.backend(torch.float32, deterministic=True)
    for backend, heads, num_tokens in product(
        [fast, deterministic], [Heads(9, 3, 64), Heads(32, 8, 128)], [1, LONG_STEP]
    ):
        attention(backend, heads, num_tokens)
    attention(fast, Heads(32, 32, 96), 1)
    attention(float32, Heads(16, 2, 256), 1)
    attention(fast, GEMMA_3_27B[0], 1)  # of the tiles that see ahead, this has the fewest registers to spare
    for backend in fast, deterministic:
        window_model(backend, *WINDOW_MODELS["Gemma-4-26B-A4B"])
    int8_attention(fast, Heads(32, 4, 128), LONG_STEP)  # this tile and the next shrink for int8
    int8_attention(deterministic, Heads(32, 4, 128), 1)
    int8_attention(deterministic, Heads(64, 8, 64, window=128), 1, first_head=24, **GPT_OSS)
    recurrence(fast, *HYBRIDS["Qwen3.5-27B"])

    products(deterministic)
    products(float32)
    quantized_products(fast, "q4_k")
    for name in "q5_0", "fp8_channel", "widened":
        quantized_products(deterministic, name, [1])
    quantized_products(float32, "awq", [1], shuffled=True)
    fast.embed(Matrix(packed(fast, "q6_k", 128256, 4096), None), torch.empty(1, dtype=torch.int32))
    mixture(fast, *MIXTURES["Gemma-4-26B-A4B"])
    quantized_mixture(fast, "mxfp4", *MIXTURES["gpt-oss-20b"], step_sizes=[1, LONG_STEP])
    float32_router = Router(Matrix(torch.empty(256, 4096), None), GROUPED_ROUTING, torch.empty(256), None)
    float32.route(fast.launcher.empty(1, 4096), float32_router)
    small_kernels(fast)


def launch_widely(target):
    launch_every_tile(target)
    all_heads = Heads(4, 2, 32), Heads(9, 3, 64), Heads(32, 8, 128), Heads(128, 1, 128), Heads(16, 2, 256)
    for dtype, deterministic in product(target.types, [False, True]):
        backend = target.backend(dtype, deterministic)
        for heads, num_tokens, pool_dtype in product(all_heads, [1, LONG_STEP], [dtype, torch.float32]):
            attention(backend, heads, num_tokens, pool_dtype)
        for model, pool_dtype in product((WINDOW_MODELS | MORE_WINDOW_MODELS).values(), [dtype, torch.float32]):
            window_model(backend, *model, pool_dtype)
        for heads, num_tokens in product(all_heads, [1, LONG_STEP]):
            int8_attention(backend, heads, num_tokens)
        for window_heads, full_heads, options in WINDOW_MODELS.values():
            int8_attention(backend, window_heads, 1, [full_heads.size], first_head=24, **options)
            int8_attention(backend, full_heads, 1, [window_heads.size], **options)
        if deterministic:
            products(backend)
            for shape in MIXTURES.values():
                mixture(backend, *shape)
            continue
        for name in LAYOUTS:
            quantized_products(backend, name)
        quantized_mixture(backend, "mxfp4", *MIXTURES["gpt-oss-20b"])
        small_kernels(backend)
        for shape, pool_dtype in product([*HYBRIDS.values(), TINY_HYBRID], [dtype, torch.float32]):
            recurrence(backend, *shape, pool_dtype)


def main_loop(compiled):
    """The instructions between the first wait for loads and the last product."""
    ptx = compiled.asm["ptx"]
    return ptx[ptx.find("cp.async.wait_group") : max(ptx.rfind("mma.sync"), ptx.rfind("wgmma.mma_async"), 0)]


def describe(compiled, arguments, launcher):
    ptx = compiled.asm["ptx"]
    facts = {
        "name": compiled.name,
        "dtype": str(launcher.dtype),
        "constants": {name: value for name, value in arguments.items() if name.isupper()},
        **resources(compiled),
        "instructions": [name for name in INSTRUCTIONS if name in ptx],
        "stages_registers": bool(re.search(r"st(matrix|\.shared)", main_loop(compiled))),
        "needs_hopper": compiled.metadata.launch_pdl or any(name in ptx for name in HOPPER_INSTRUCTIONS),
    }
    if compiled.name == "attend":
        pool = arguments["pool"]
        tile = tiles.AttentionTile(arguments["BLOCK_M"], arguments["BLOCK_N"], 0, arguments["num_stages"], 0)
        facts["pool"] = str(pool.dtype)
        facts["estimate"] = tiles.attention_bytes(launcher.chip, tile, launcher.dtype, pool.dtype, pool.shape[3])
    return facts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_KIB)
    parser.add_argument("--few", dest="launch", action="store_const", const=launch_few, default=launch_every_tile)
    parser.add_argument("--wide", dest="launch", action="store_const", const=launch_widely, default=launch_every_tile)
    options = parser.parse_args()
    target = Target(options.capability)
    options.launch(target)
    for kernel in target.compile():
        print(json.dumps(kernel, default=repr))
