"""One window layer alone, on window slots that are shuffled one by one, and the small kernels of Gemma."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.gpu.card import DEVICE, DTYPE, NUM_INPUTS, compare, last_visible_with_images, microseconds
from radix_kernels import load_backend
from radix_kernels.interface import RING_MULTIPLE, AttentionLayer, Backend, Batch, Heads, Plan, Windows
from radix_kernels.reference import TorchBackend

HEADS_PER_SLOT = 20  # as in Gemma-4-26B-A4B, where some layers' heads lie in two slots


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


class _Step:
    """Each row has `context` tokens, of which the last `new` are the queries. NUM_INPUTS layers share the slots.

    K and V lie side by side in one cell. Every position that no query sees has a slot of NaN.
    """

    def __init__(self, layer: AttentionLayer, num_rows: int, context: int, new: int, first_slot: int = 1) -> None:
        heads = layer.heads
        assert heads.window and context >= heads.window + new
        self.layers = [replace(layer, first_head=number * heads.num_kv) for number in range(NUM_INPUTS)]
        seen = torch.arange(context - new - heads.window + 1, context, device=DEVICE)
        self.kv_bytes = num_rows * len(seen) * 2 * heads.num_kv * heads.size * DTYPE.itemsize  # of one layer

        per_token = math.ceil(NUM_INPUTS * heads.num_kv / HEADS_PER_SLOT)
        ring = RING_MULTIPLE * math.ceil(len(seen) / RING_MULTIPLE)
        num_slots = num_rows * per_token * len(seen)
        slots = first_slot + torch.randperm(num_slots, dtype=torch.int32, device=DEVICE).view(num_rows, per_token, -1)
        table = slots.new_zeros(num_rows, per_token, ring)
        table[:, :, seen % ring] = slots
        cells = torch.empty(HEADS_PER_SLOT, first_slot + num_slots, 2, heads.size, dtype=DTYPE, device=DEVICE)
        cells[:, 0] = torch.nan
        cells[:, first_slot:].normal_()
        self.pool = cells.movedim(2, 0)

        rows = np.arange(num_rows, dtype=np.int32)
        unused = slots.new_zeros(num_rows * new)  # a window layer has nothing in the tokens' own slots
        self.batch = Batch(
            table=unused[None],
            positions=seen[-new:].int().repeat(num_rows),
            slots=unused,
            rows=rows,
            starts=np.full_like(rows, context - new),
            lengths=np.full_like(rows, new),
            num_decodes=num_rows if new == 1 else 0,
            windows=Windows(table, slots[:, :, -new:].mT.flatten(0, 1).contiguous()),
            last_visible=last_visible_with_images(num_rows, context, new) if heads.sees_ahead else None,
        )
        self.qkv = _random(num_rows * new, (heads.num_query + 2 * heads.num_kv) * heads.size)
        self.gains = torch.ones(2, heads.size, device=DEVICE)
        angles = torch.randn(context, heads.size // 2, device=DEVICE)
        self.rope = torch.stack([angles.cos(), angles.sin()], 1)

    def check(self) -> float:
        """Each back end stores the KV and attends. The largest relative error of any token, against float32."""
        actual = self._store_and_attend(load_backend("triton", DEVICE, DTYPE))
        return compare(actual, self._store_and_attend(TorchBackend(DEVICE, torch.float32)))

    def microseconds(self) -> float:
        """Of attention, without the store."""
        self.check()
        backend = load_backend("triton", DEVICE, DTYPE)
        q, plan = self._store(backend, self.layers[0])
        return microseconds(lambda number: backend.attend(q, self.pool, plan, self.layers[number]))

    def _store(self, backend: Backend, layer: AttentionLayer) -> tuple[Tensor, Plan]:
        plan = backend.plan(self.batch, layer.heads)
        qkv = self.qkv.to(backend.activation_dtype)
        return backend.rope_store(qkv, self.rope, self.gains, 1e-6, self.pool, plan, None, layer), plan

    def _store_and_attend(self, backend: Backend) -> Tensor:
        layer = self.layers[2]
        q, plan = self._store(backend, layer)
        return backend.attend(q, self.pool, plan, layer)


def _check_in_place(operation: str, *arguments: object) -> float:
    x = 20 * _random(3, 262_144)
    expected = x.float().clone()
    getattr(TorchBackend(DEVICE, torch.float32), operation)(expected, *arguments)
    getattr(load_backend("triton", DEVICE, DTYPE), operation)(x, *arguments)
    return compare(x, expected)


def check(gemma_heads: Heads, sink_heads: Heads) -> dict[str, float]:
    """Extend and decode, around the ring's end and on slots that lie more than 2^31 elements into the pool."""
    sinks = torch.linspace(-3, 9, sink_heads.num_query, device=DEVICE)
    layers = {
        "gemma": AttentionLayer(heads=gemma_heads, norms_values=True),
        "sinks": AttentionLayer(heads=sink_heads, sinks=sinks),
    }
    errors = {
        "gelu_gate_error": _check_in_place("gelu_gate", _random(3, 262_144)),
        "soft_cap_error": _check_in_place("soft_cap", 30.0),
    }
    for name, spec in layers.items():
        first_slot = (1 << 31) // ((HEADS_PER_SLOT - 1) * 2 * spec.heads.size)  # for the last head of a slot
        for kind, new in ("extend", 300), ("decode", 1):
            errors[f"{name}_{kind}_error"] = _Step(spec, 3, 7700, new, first_slot).check()
    return errors


def layer(heads: Heads, num_rows: int, new: int, contexts: tuple[int, ...]) -> dict[str, Any]:
    """The time in each context, and the bandwidth in the slowest."""
    times = {}
    for context in contexts:
        step = _Step(AttentionLayer(heads=heads, norms_values=True), num_rows, context, new)
        times[str(context)] = step.microseconds()
    return {"us_by_context": times, "bytes_per_s": step.kv_bytes / max(times.values()) * 1e6}
