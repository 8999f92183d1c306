"""The attention kernels alone, on slots that are shuffled one by one."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.card import DEVICE, DTYPE, NUM_INPUTS, compare, last_visible_with_images, microseconds
from radix_kernels import load_backend
from radix_kernels.interface import Backend, Batch, Heads
from radix_kernels.reference import TorchBackend


class _Step:
    """Each row has `context` tokens. The first `shared` are common to all rows, and the last `new` are the queries."""

    def __init__(
        self, heads: Heads, num_rows: int, context: int, new: int, shared: int = 0, first_slot: int = 0
    ) -> None:
        self.heads = heads
        self.backend = load_backend("triton", DEVICE, DTYPE)
        num_slots = shared + num_rows * (context - shared)
        slots = first_slot + torch.randperm(num_slots, dtype=torch.int32, device=DEVICE)
        table = torch.cat([slots[:shared].expand(num_rows, -1), slots[shared:].view(num_rows, -1)], 1)
        rows = np.arange(num_rows, dtype=np.int32)
        self.batch = Batch(
            table=table,
            positions=torch.arange(context - new, context, dtype=torch.int32, device=DEVICE).repeat(num_rows),
            slots=table[:, -new:].contiguous().flatten(),
            rows=rows,
            starts=np.full_like(rows, context - new),
            lengths=np.full_like(rows, new),
            num_decodes=num_rows if new == 1 else 0,
            shared_prefixes=[(shared, rows)] if shared else [],
            last_visible=last_visible_with_images(num_rows, context, new) if heads.sees_ahead else None,
        )
        self.q = torch.randn(num_rows * new, heads.num_query, heads.size, dtype=DTYPE, device=DEVICE)
        num_pools = 1 if first_slot else NUM_INPUTS  # a pool with far slots is large, and is never timed
        shape = num_pools, 2, heads.num_kv, first_slot + num_slots, heads.size
        self.pools = torch.empty(shape, dtype=DTYPE, device=DEVICE)
        self.pools[:, :, :, first_slot:].normal_()

    def check_store(self) -> None:
        """With all angles at zero, the pool must receive the keys and values unchanged."""
        heads = self.heads
        pool = self.pools[0]
        qkv = torch.randn(len(self.q), heads.num_query + 2 * heads.num_kv, heads.size, dtype=DTYPE, device=DEVICE)
        angles = torch.zeros(self.batch.table.shape[1], heads.size // 2, device=DEVICE)
        rope = torch.stack([angles.cos(), angles.sin()], 1)
        self.backend.rope_store(qkv.flatten(1), rope, None, 0.0, pool, self.backend.plan(self.batch, heads))
        stored = pool[:, :, self.batch.slots].flatten(0, 1).transpose(0, 1)
        compare(stored, qkv[:, heads.num_query :].float())

    def check_attention(self) -> float:
        """The largest relative error of any token, against the reference in float32."""
        reference = TorchBackend(DEVICE, torch.float32)
        return compare(self._attend(self.backend, self.q), self._attend(reference, self.q.float()))

    def microseconds(self) -> float:
        self.check_attention()
        plan = self.backend.plan(self.batch, self.heads)
        return microseconds(lambda number: self.backend.attend(self.q, self.pools[number], plan))

    def _attend(self, backend: Backend, q: Tensor) -> Tensor:
        return backend.attend(q, self.pools[0], backend.plan(self.batch, self.heads))


def check_kernels(heads: Heads) -> dict[str, float]:
    """Store, extend, decode and shared decode, on slots that lie more than 2^31 elements into the pool."""
    errors = {}
    for name, new, shared in [("extend", 300, 0), ("decode", 1, 0), ("shared", 1, 1000)]:
        step = _Step(heads, num_rows=5, context=1500, new=new, shared=shared, first_slot=1 << 21)
        step.check_store()
        errors[f"{name}_error"] = step.check_attention()
    return errors


def decode(heads: Heads) -> dict[str, float]:
    step = _Step(heads, num_rows=64, context=4096, new=1)
    time_us = step.microseconds()
    return {"us": time_us, "bytes_per_s": step.pools[0].nbytes / time_us * 1e6}


def extend(heads: Heads) -> dict[str, float]:
    step = _Step(heads, num_rows=1, context=4096, new=4096)
    q = step.q.transpose(0, 1)[None]

    def flash(number: int) -> Tensor:
        k, v = step.pools[number].split(1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash_us = microseconds(flash)
    return {"us": step.microseconds(), "flash_us": flash_us}


def shared_decode(heads: Heads) -> dict[str, float]:
    """Each sequence also has 64 tokens of its own."""
    step = _Step(heads, num_rows=64, context=8192 + 64, new=1, shared=8192)
    shared_us = step.microseconds()
    step.batch = replace(step.batch, shared_prefixes=[])
    return {"us": shared_us, "plain_us": step.microseconds()}
