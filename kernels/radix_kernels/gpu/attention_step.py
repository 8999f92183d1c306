"""Plans a step's attention for each kind of heads, and launches `rope_store`, `attend` and `merge` for its layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from radix_kernels.cells import hadamard_order
from radix_kernels.gpu import attention, layers, planning, tiles
from radix_kernels.gpu.launcher import MAX_STEP_TOKENS, Launcher
from radix_kernels.interface import RING_MULTIPLE, AttentionLayer, Batch, Heads

MAX_GRID_HEIGHT = 65535  # CUDA's limit on the second axis of a launch


class Buffers(NamedTuple):
    """The memory of a model's attention. It never moves, because CUDA graphs hold its address."""

    items: dict[Heads, Tensor]
    # Layers run one after another, so all kinds of heads share these.
    part_totals: Tensor
    part_scales: Tensor

    @staticmethod
    def allocate(launcher: Launcher, kinds: tuple[Heads, ...]) -> "Buffers":
        plan_size = planning.max_plan_size(MAX_STEP_TOKENS)
        most_columns = max(heads.num_query * heads.size for heads in kinds)
        most_heads = max(heads.num_query for heads in kinds)
        return Buffers(
            items={heads: launcher.empty(plan_size, dtype=torch.int32) for heads in kinds},
            part_totals=launcher.empty(planning.MAX_PARTS * most_columns, dtype=torch.float32),
            part_scales=launcher.empty(planning.MAX_PARTS * most_heads * 2, dtype=torch.float32),
        )


class HeadsPlan(NamedTuple):
    """What the layers with one kind of heads share."""

    tile: tiles.AttentionTile
    items: Tensor  # the result of `ItemPlanner.plan`, on the device
    num_programs: int  # for each KV head; they loop if there are more items


class AttentionStep:
    """The attention layers of one step. It holds until the next one is made on the same buffers."""

    def __init__(self, launcher: Launcher, buffers: Buffers, batch: Batch, deterministic: bool) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._batch = batch
        self._deterministic = deterministic
        self.plans = {heads: self._plan(heads, items) for heads, items in buffers.items.items()}

    def rope_store(
        self,
        layer: AttentionLayer,
        qkv: Tensor,
        rope: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        pool: Tensor,
        query_scales: Tensor | None,
    ) -> Tensor:
        heads = layer.heads
        batch = self._batch
        slots = batch.slots
        if layer.first_head is not None:
            assert batch.windows is not None and batch.windows.slots.is_contiguous()
            slots = batch.windows.slots
        num_stored = heads.num_kv if layer.stores else 0
        block_heads = tiles.rope_block(heads.size)
        q = self._launcher.empty(len(qkv), heads.num_query, heads.size)
        self._launcher.launch(
            layers.rope_store,
            (len(qkv), cdiv(heads.num_query + 2 * num_stored, block_heads)),
            *(qkv, rope, qk_norm, query_scales, batch.positions, slots, q, pool),
            **_pool_layout(layer, pool),
            slot_stride=pool.stride(2),
            eps=eps,
            SLOTS_PER_TOKEN=slots.numel() // len(slots),
            NORMS_VALUES=layer.norms_values,
            H=heads.num_query,
            G=num_stored,
            SIZE=heads.size,
            HADAMARD_STEPS=hadamard_order(heads.size).bit_length() - 1,
            BLOCK_HEADS=block_heads,
            BLOCK_HALF=next_power_of_2(heads.size // 2),
        )
        return q

    def attend(self, layer: AttentionLayer, q: Tensor, pool: Tensor) -> Tensor:
        heads = layer.heads
        chip = self._launcher.chip
        plan = self.plans[heads]
        table, ring = self._slot_table(layer)
        tile = tiles.fit_attention(chip, plan.tile, q.dtype, pool.dtype, heads.size)
        out = self._launcher.empty(len(q), heads.num_query * heads.size)
        self._launcher.launch(
            attention.attend,
            (heads.num_kv, plan.num_programs),
            *(q, pool, table, layer.sinks, plan.items, out, self._buffers.part_totals, self._buffers.part_scales),
            **_pool_layout(layer, pool),
            row_stride=table.stride(0),
            SLOT_STRIDE=pool.stride(2),
            WINDOW=heads.window,
            RING=ring,
            SEES_AHEAD=heads.sees_ahead,  # in every step, so that one graph serves those with and without images
            H=heads.num_query,
            G=heads.num_kv,
            SIZE=heads.size,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.keys,
            BLOCK_D=tiles.padded_head_size(heads.size),
            DETERMINISTIC=self._deterministic,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # With no stated limit, the assembler spills to fit more programs. Hopper's tiles were tuned with none.
            maxnreg=None if chip.is_hopper and heads.size <= 256 else 255,
        )
        self._merge(layer, out)
        return out

    def _plan(self, heads: Heads, items: Tensor) -> HeadsPlan:
        chip = self._launcher.chip
        num_tokens = len(self._batch.positions)
        group = heads.num_query // heads.num_kv
        tile = tiles.attention_tile(chip, self._launcher.dtype, heads, num_tokens, self._deterministic)
        tile_queries = tile.rows // group
        width = max(chip.num_processors * tile.resident // heads.num_kv, 1)

        planner = planning.ItemPlanner(
            tile_queries, tile.keys, width, self._deterministic, heads.window, heads.sees_ahead
        )
        self._launcher.upload(planner.plan(self._batch), items)

        # A graph fixes the launch, so this guesses the number of items from the number of tokens alone.
        for_decodes = width + min(4 * (num_tokens - 1), 8 * width)
        for_prefills = num_tokens // tile_queries
        return HeadsPlan(tile, items, min(for_decodes + for_prefills, MAX_GRID_HEIGHT))

    def _slot_table(self, layer: AttentionLayer) -> tuple[Tensor, int | None]:
        """The table that has the layer's slots, and its length if it is a ring."""
        if layer.first_head is None:
            return self._batch.table, None
        assert self._batch.windows is not None
        table = self._batch.windows.table
        ring = table.shape[2]
        assert table.is_contiguous() and ring % RING_MULTIPLE == 0
        return table, ring

    def _merge(self, layer: AttentionLayer, out: Tensor) -> None:
        heads = layer.heads
        block_heads = tiles.merge_block(heads.size)
        self._launcher.launch(
            attention.merge,
            (cdiv(heads.num_query, block_heads), min(len(out), 256)),
            *(layer.sinks, self.plans[heads].items, out, self._buffers.part_totals, self._buffers.part_scales),
            H=heads.num_query,
            SIZE=heads.size,
            BLOCK_HEADS=block_heads,
            BLOCK_D=tiles.padded_head_size(heads.size),
        )


def _pool_layout(layer: AttentionLayer, pool: Tensor) -> dict[str, object]:
    """The arguments by which a kernel finds one of the layer's KV heads."""
    assert (layer.scales is not None) == (pool.dtype == torch.int8)
    return {
        "first_head": layer.first_head,
        "scales": layer.scales,
        "value_scale_stride": 0 if layer.scales is None else layer.scales.stride(0),
        "value_stride": pool.stride(0),
        "head_stride": pool.stride(1),
        "HEADS_PER_SLOT": pool.shape[1],
    }
