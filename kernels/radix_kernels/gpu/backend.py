"""The Triton back end. On CPU tensors it runs the same kernels in Triton's interpreter, in float32.

Nothing here waits for the device. How a kernel is launched depends only on the number of tokens, and what differs
between steps is read from buffers that never move, so a forward pass can be captured once and replayed after
any later `plan` with as many tokens. Tokens beyond the batch's entries are padding: they get no attention.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from radix_kernels.gpu import attention, layers, matmul, planning, sampling, tiles
from radix_kernels.interface import Batch, Heads

Matrix = tuple[Tensor, Tensor | None]

MAX_STEP_TOKENS = 1 << 18


@dataclass(frozen=True, slots=True)
class Plan:
    batch: Batch
    heads: Heads
    tile: tiles.AttentionTile
    num_programs: int  # for each KV head; they loop if there are more items


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self.deterministic = deterministic
        self.chip = tiles.Chip.of(device)
        self.chained = self.chip.capability >= 90
        self._items = torch.zeros(planning.max_plan_size(MAX_STEP_TOKENS), dtype=torch.int32, device=device)
        self._parts: dict[Heads, tuple[Tensor, Tensor]] = {}

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        place = self.device, self.activation_dtype
        return weight.to(*place).contiguous(), None if bias is None else bias.to(*place)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Rows of gate and up take turns, so that each pair of results meets in one thread."""
        return self.pack(torch.stack([gate.to(self.device), up.to(self.device)], 1).flatten(0, 1))

    def plan(self, batch: Batch, heads: Heads) -> Plan:
        """The plan holds until the next one is made."""
        num_tokens = len(batch.positions)
        tile = tiles.attention_tile(self.chip, self.activation_dtype, heads.size, num_tokens, self.deterministic)
        group = heads.num_query // heads.num_kv
        tile = replace(tile, rows=max(tile.rows, next_power_of_2(group)))
        tile_queries = tile.rows // group
        width = max(self.chip.num_processors * tile.resident // heads.num_kv, 1)
        items = torch.from_numpy(planning.Planner(tile_queries, tile.keys, width, self.deterministic).plan(batch))
        self._items[: len(items)].copy_(items.pin_memory() if self._items.is_cuda else items, non_blocking=True)
        if heads not in self._parts:
            totals = torch.empty(planning.MAX_PARTS, heads.num_query, heads.size, device=self.device)
            self._parts[heads] = totals, torch.empty(planning.MAX_PARTS, heads.num_query, 2, device=self.device)
        num_programs = width + min(4 * (num_tokens - 1), 8 * width) + num_tokens // tile_queries
        return Plan(batch, heads, tile, min(num_programs, 65535))

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, matrix[0])

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.deterministic or tiles.beats_cublas(self.chip, x.dtype, len(x)):
            return self._product(x, matrix, gated=False)
        return functional.linear(x, *matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.deterministic or tiles.beats_cublas(self.chip, x.dtype, len(x)):
            return self._product(x, matrix, gated=True)
        pairs = functional.linear(x, *matrix)
        size, block = pairs.shape[1] // 2, 1024
        out = x.new_empty(len(x), size)
        self._launch(layers.silu_multiply, (len(x), cdiv(size, block)), pairs, out, size, block)
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        num_tokens, size = residual.shape
        block = next_power_of_2(size)
        out = torch.empty_like(residual)
        warps = min(max(block // 512, 1), 16)
        self._launch(layers.add_norm, (num_tokens,), residual, update, weight, out, eps, size, block, num_warps=warps)
        return out

    def rope_store(
        self, qkv: Tensor, rope: Tensor, qk_norm: Tensor | None, eps: float, pool: Tensor, plan: Plan
    ) -> Tensor:
        heads, block_heads = plan.heads, 16
        q = qkv.new_empty(len(qkv), heads.num_query, heads.size)
        self._launch(
            layers.rope_store,
            (len(qkv), cdiv(heads.num_query + 2 * heads.num_kv, block_heads)),
            *(qkv, rope, qk_norm, plan.batch.positions, plan.batch.slots, q, pool, *pool.stride()[:3], eps),
            *(heads.num_query, heads.num_kv, heads.size, block_heads, next_power_of_2(heads.size // 2)),
        )
        return q

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        heads, tile, table = plan.heads, plan.tile, plan.batch.table
        block_size, block_heads = max(next_power_of_2(heads.size), 16), 4
        out = q.new_empty(len(q), heads.num_query * heads.size)
        buffers = self._items, out, *self._parts[heads]
        self._launch(
            attention.attend,
            (heads.num_kv, plan.num_programs),
            *(q, pool, table, *buffers, *pool.stride()[:2], table.stride(0), pool.stride(2)),
            *(heads.num_query, heads.num_kv, heads.size, tile.rows, tile.keys, block_size, self.deterministic),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        grid = cdiv(heads.num_query, block_heads), min(len(q), 256)
        self._launch(attention.merge, grid, *buffers, heads.num_query, heads.size, block_heads, block_size)
        return out

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token for each row; `sampling.draw` describes the arguments."""
        count, vocab_size = logits.shape
        tokens = torch.empty(count, dtype=torch.int32, device=logits.device)
        block = min(next_power_of_2(vocab_size), 8192)
        self._launch(sampling.draw, (count,), logits, settings, tokens, vocab_size, block, num_warps=16)
        return tokens

    def _product(self, x: Tensor, matrix: Matrix, gated: bool) -> Tensor:
        columns, depth = matrix[0].shape
        tile = tiles.product_tile(self.chip, x.dtype, len(x), columns)
        out = x.new_empty(len(x), columns // 2 if gated else columns)
        self._launch(
            matmul.matmul,
            (cdiv(len(x), tile.rows) * cdiv(columns, tile.columns),),
            *(x.contiguous(), *matrix, out, len(x), columns, depth, gated, tile.rows, tile.columns, tile.depth),
            min(tile.prefetch, depth) if depth % 32 == 0 else 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or the assembler spills to make room for more programs than shared memory allows
        )
        return out

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
        kernel[grid](*arguments, self.chained, launch_pdl=self.chained, enable_fp_fusion=True, **options)
