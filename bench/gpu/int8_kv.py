"""The attention kernels on a pool of int8, on slots that are shuffled one by one."""

import numpy as np
import torch
from torch import Tensor

from bench.gpu.card import DEVICE, DTYPE, NUM_INPUTS, compare, microseconds
from radix_kernels import load_backend
from radix_kernels.cells import Cell, split_kv
from radix_kernels.interface import AttentionLayer, Backend, Batch, Heads, Plan
from radix_kernels.reference import TorchBackend


class _Layer:
    """Each row has `context` tokens, whose KV the kernels have stored."""

    def __init__(self, heads: Heads, num_rows: int, context: int, first_slot: int = 0) -> None:
        self.backend = load_backend("triton", DEVICE, DTYPE)
        num_slots = num_rows * context
        self.table = first_slot + torch.randperm(num_slots, dtype=torch.int32, device=DEVICE).view(num_rows, context)
        cell = Cell.for_heads({heads.size}, 1)
        shape = heads.num_kv, cell.slots_per_plane(first_slot + num_slots), cell.size
        self.planes = torch.empty(shape, dtype=torch.int8, device=DEVICE)
        self.pool, scales = split_kv(self.planes, heads.size)
        self.layer = AttentionLayer(heads=heads, scales=scales)
        angles = torch.randn(context, heads.size // 2, device=DEVICE)
        self.rope = torch.stack([angles.cos(), angles.sin()], 1)
        self.qkv = torch.randn(num_slots, (heads.num_query + 2 * heads.num_kv) * heads.size, dtype=DTYPE, device=DEVICE)
        self.q = self.store(self.backend, self.qkv).unflatten(0, (num_rows, context))

    def plan(self, backend: Backend, new: int) -> Plan:
        """For the last `new` tokens of each row."""
        num_rows, context = self.table.shape
        rows = np.arange(num_rows, dtype=np.int32)
        batch = Batch(
            table=self.table,
            positions=torch.arange(context - new, context, dtype=torch.int32, device=DEVICE).repeat(num_rows),
            slots=self.table[:, -new:].contiguous().flatten(),
            rows=rows,
            starts=np.full_like(rows, context - new),
            lengths=np.full_like(rows, new),
            num_decodes=num_rows if new == 1 else 0,
        )
        return backend.plan(batch, self.layer.heads)

    def store(self, backend: Backend, qkv: Tensor) -> Tensor:
        plan = self.plan(backend, self.table.shape[1])
        return backend.rope_store(qkv, self.rope, None, 0.0, self.pool, plan, None, self.layer)

    def queries(self, new: int) -> Tensor:
        return self.q[:, -new:].flatten(0, 1).contiguous()

    def check_attention(self, new: int) -> float:
        reference = TorchBackend(DEVICE, torch.float32)
        q = self.queries(new)
        expected = reference.attend(q.float(), self.pool, self.plan(reference, new), self.layer)
        return compare(self.backend.attend(q, self.pool, self.plan(self.backend, new), self.layer), expected)

    def check_store(self) -> float:
        """Against the reference in the same type, since in another one many codes would round the other way."""
        ours = self._stored()
        q = self.store(TorchBackend(DEVICE, DTYPE), self.qkv)
        return max(compare(self.q.flatten(0, 1), q.float()), compare(ours, self._stored()))

    def _stored(self) -> Tensor:
        assert self.layer.scales is not None
        slots = self.table.flatten()
        return (self.pool[:, :, slots] * self.layer.scales[:, :, slots, None]).movedim(2, 0)


def check(*kinds: Heads) -> dict[str, float]:
    """Store, extend and decode. The last head's slots lie more than 2^31 bytes into the pool."""
    errors = {}
    for heads in kinds:
        first_slot = 2**31 // (heads.num_kv * heads.size)
        layer = _Layer(heads, num_rows=5, context=1500, first_slot=first_slot)
        errors[f"extend_{heads.size}_error"] = layer.check_attention(300)
        errors[f"decode_{heads.size}_error"] = layer.check_attention(1)
        errors[f"store_{heads.size}_error"] = layer.check_store()
    return errors


def decode(heads: Heads) -> dict[str, float]:
    layers = [_Layer(heads, num_rows=64, context=4096) for _ in range(NUM_INPUTS)]
    first = layers[0]
    first.check_attention(1)
    q = first.queries(1)
    plan = first.plan(first.backend, 1)
    time_us = microseconds(lambda number: first.backend.attend(q, layers[number].pool, plan, layers[number].layer))
    return {"us": time_us, "bytes_per_s": first.planes.nbytes / time_us * 1e6}
