"""The torch back end: the definition that the others are tested against, and the fallback for any device."""

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.interface import Batch, Heads

Matrix = tuple[Tensor, Tensor | None]
Plan = tuple[Batch, Heads]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)  # [T, 1, d / 2]
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class TorchBackend:
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        place = self.device, self.activation_dtype
        return weight.to(*place), None if bias is None else bias.to(*place)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.pack(torch.cat([gate, up]))

    def plan(self, batch: Batch, heads: Heads) -> Plan:
        return batch, heads

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix[0][tokens]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, *matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps)

    def rope_store(
        self, qkv: Tensor, rope: Tensor, qk_norm: Tensor | None, eps: float, pool: Tensor, plan: Plan
    ) -> Tensor:
        batch, heads = plan
        q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.num_query, heads.num_kv, heads.num_kv], 1)
        if qk_norm is not None:
            q, k = _rms_norm(q, qk_norm[0], eps), _rms_norm(k, qk_norm[1], eps)
        angles = rope[batch.positions]
        pool[:, :, batch.slots] = torch.stack([_rotate(k, angles), v]).transpose(1, 2).to(pool.dtype)
        return _rotate(q, angles)

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        batch, _ = plan
        outputs = []
        for row, start, queries in zip(batch.rows, batch.starts, q.split(batch.lengths.tolist()), strict=True):
            seen = torch.arange(start + len(queries), device=q.device)
            k, v = pool[:, :, batch.table[row, : len(seen)]].to(q.dtype)  # [G, seen, d]
            causal = seen <= seen[start:, None]
            output = functional.scaled_dot_product_attention(queries.transpose(0, 1), k, v, causal, enable_gqa=True)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)
