"""One recurrent layer alone, on states whose slots are shuffled one by one."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.gpu.card import DEVICE, DTYPE, NUM_INPUTS, compare, microseconds
from radix_kernels import load_backend
from radix_kernels.interface import Backend, Batch, DeltaHeads, DeltaRule, Heads, Plan, States
from radix_kernels.reference import TorchBackend

CELL_SIZE = 256
NUM_PLANES = 8
KERNELS = "convolve", "keep_inputs", "recur", "gated_norm"


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE)


class _Layers:
    """NUM_INPUTS layers with the same weights, each with its own part of `num_rows` states. Those start as NaN."""

    def __init__(self, heads: DeltaHeads, num_rows: int, first_slot: int = 0) -> None:
        torch.manual_seed(0)
        self.heads = heads
        rule = DeltaRule(
            heads=heads,
            conv=_random(heads.conv_width, heads.conv_channels) / 2,
            decay_rate=torch.logspace(-3, 0, heads.num_value, device=DEVICE),  # memories of 1 to 1,000 tokens
            decay_bias=_random(heads.num_value),
            gain=_random(heads.value_size),
            eps=1e-6,
            first_cell=0,
        )
        num_cells = heads.matrix_cells(CELL_SIZE * DTYPE.itemsize) + heads.conv_cells(CELL_SIZE)
        self.state_bytes = num_cells * CELL_SIZE * DTYPE.itemsize
        self.rules = [replace(rule, first_cell=number * num_cells) for number in range(NUM_INPUTS)]
        num_slots = num_rows * math.ceil(NUM_INPUTS * num_cells / NUM_PLANES)
        self.table = first_slot + torch.randperm(num_slots, dtype=torch.int32, device=DEVICE).view(num_rows, -1)
        self.pool = torch.empty(NUM_PLANES, first_slot + num_slots, CELL_SIZE, dtype=DTYPE, device=DEVICE)
        self.pool[:, first_slot:] = torch.nan

    def inputs(self, num_tokens: int) -> Tensor:
        heads = self.heads
        return _random(num_tokens, heads.conv_channels + heads.num_value * (heads.value_size + 2)).to(DTYPE)

    def plan(self, backend: Backend, entries: list[tuple[int, int, int]], saves: dict[int, int] | None = None) -> Plan:
        """`entries` lists (row, source, length), and `saves` maps tokens to rows."""
        rows, sources, lengths = np.array(entries, np.int32).T
        saved_rows = np.full(lengths.sum(), -1, np.int32)
        for token, row in (saves or {}).items():
            saved_rows[token] = row
        zeros = torch.zeros(len(saved_rows), dtype=torch.int32, device=DEVICE)
        states = States(self.table, sources, saved_rows)
        batch = Batch(zeros[None], zeros, zeros, rows, np.zeros_like(rows), lengths, num_decodes=0, states=states)
        return backend.plan(batch, Heads(1, 1, CELL_SIZE))

    def run(self, backend: Backend, projected: Tensor, plan: Plan, number: int = 0) -> Tensor:
        return backend.delta_rule(projected.to(backend.activation_dtype), self.rules[number], self.pool, plan)


def check(heads: DeltaHeads, length: int, first_slot: int) -> dict[str, float]:
    """A prefill against the reference. Then a decode, and a prefill from a checkpoint, must repeat its bits."""
    backend = load_backend("triton", DEVICE, DTYPE)
    reference = TorchBackend(DEVICE, torch.float32)
    layers = _Layers(heads, num_rows=4, first_slot=first_slot)
    x = layers.inputs(length)
    fork = length // 3

    expected = layers.run(reference, x, layers.plan(reference, [(0, -1, length)]), number=1)
    whole = layers.run(backend, x, layers.plan(backend, [(0, -1, length)], saves={fork - 1: 1, length - 2: 2}))
    plan = layers.plan(backend, [(2, 2, 1), (3, 1, length - fork)])
    resumed = layers.run(backend, torch.cat([x[-1:], x[fork:]]), plan)
    if not torch.equal(resumed, torch.cat([whole[-1:], whole[fork:]])):
        raise AssertionError("tokens after a checkpoint differ from the same tokens in one prefill")
    return {"largest_error": compare(whole, expected)}


def _launch_only(name: str, launch: Callable[..., None], kernel: Any, *arguments: object, **keywords: object) -> None:
    if kernel.__name__ == name:
        launch(kernel, *arguments, **keywords)


def layer(heads: DeltaHeads, num_rows: int, length: int) -> dict[str, float]:
    """Each row goes on by `length` tokens. Besides the times, this gives the work that no kernel can avoid."""
    backend = load_backend("triton", DEVICE, DTYPE)
    reference = TorchBackend(DEVICE, torch.float32)
    layers = _Layers(heads, num_rows)
    prompts = layers.inputs(num_rows * heads.conv_width)
    plan = layers.plan(backend, [(row, -1, heads.conv_width) for row in range(num_rows)])
    for number in range(NUM_INPUTS):
        layers.run(backend, prompts, plan, number)

    entries = [(row, row, length) for row in range(num_rows)]
    inputs = [layers.inputs(num_rows * length) for _ in range(NUM_INPUTS)]
    expected = layers.run(reference, inputs[0], layers.plan(reference, entries), number=1)
    plan = layers.plan(backend, entries)
    out = layers.run(backend, inputs[0], plan)

    def time(plan: Plan) -> float:
        return microseconds(lambda number: layers.run(backend, inputs[number], plan, number))

    figures = {
        "largest_error": compare(out, expected),
        "us": time(plan),
        "bytes": 2 * num_rows * layers.state_bytes + inputs[0].nbytes + out.nbytes,
        # For each element of a matrix: the decay, the product with k, the update and the product with q.
        "multiply_adds": 4 * len(out) * heads.num_value * heads.key_size * heads.value_size,
    }
    for name in KERNELS:  # last, because a kernel alone works on whatever its buffers hold
        alone = plan.recurrence._replace(launch=partial(_launch_only, name, plan.recurrence.launch))
        figures[f"{name}_us"] = time(replace(plan, recurrence=alone))
    return figures
