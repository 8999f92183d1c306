"""The Triton back end: it packs weights and launches the kernels. On the CPU they run in Triton's interpreter.

Nothing here waits for the device. How a kernel is launched depends only on the number of tokens, and what differs
between steps is read from buffers that never move. So a forward pass can be captured once as a CUDA graph, and replayed
after any later `plan` with as many tokens. Tokens beyond the batch's entries are padding: they get no attention,
and change no recurrent state.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from radix_kernels.gpu import attention, layers, matmul, planning, recurrence, sampling, tiles
from radix_kernels.gpu.experts import expert_matmul, sort_choices, sum_choices
from radix_kernels.gpu.routing import choose_experts
from radix_kernels.interface import Activation, Batch, DeltaRule, Heads, KernelTooLargeError, Routing

# Raise this with any change that moves a bit of a finite result: another order of a sum, or another attention tile.
KERNEL_VERSION = 1

MAX_STEP_TOKENS = 1 << 18
MAX_GRID_HEIGHT = 65535  # CUDA's limit on the second axis of a launch


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation = "silu"  # only for `gated_linear`


class Router(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    routing: Routing


class Experts(NamedTuple):
    gate_up: Tensor  # [experts, 2I, D], with gate and up interleaved
    down: Tensor  # [experts, D, I]
    activation: Activation


class SortedChoices(NamedTuple):
    """The result of `sort_choices`."""

    order: Tensor
    bounds: Tensor
    top_k: int


@dataclass(frozen=True, slots=True)
class Plan:
    batch: Batch
    heads: Heads
    tile: tiles.AttentionTile
    num_programs: int  # for each KV head; they loop if there are more items
    recurrence: recurrence.Recurrence | None


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self.deterministic = deterministic
        self.chip = tiles.Chip.of(device)
        self.arithmetic = self._name_arithmetic()
        self._items = torch.zeros(planning.max_plan_size(MAX_STEP_TOKENS), dtype=torch.int32, device=device)
        self._parts: dict[Heads, tuple[Tensor, Tensor]] = {}

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._place(weight), None if bias is None else self._place(bias))

    def pack_gated(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Matrix:
        bias = self._interleave(*biases) if biases else None
        return Matrix(self._interleave(gate, up), bias, activation)

    def pack_router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        """Tensor cores multiply 16-bit numbers exactly and add in float32, so a weight of that type stays as it is."""
        dtype = weight.dtype if weight.dtype == self.activation_dtype else torch.float32
        if bias is not None:
            bias = bias.to(self.device, torch.float32).contiguous()
        return Router(weight.to(self.device, dtype).contiguous(), bias, routing)

    def pack_experts(
        self, count: int, experts: Iterable[tuple[Tensor, Tensor, Tensor]], activation: Activation
    ) -> Experts:
        for number, (gate, up, down) in enumerate(experts):
            if number == 0:
                inner_size, hidden_size = gate.shape
                gate_ups = self._empty(count, 2 * inner_size, hidden_size)
                downs = self._empty(count, hidden_size, inner_size)
            gate_ups[number] = self._interleave(gate, up)
            downs[number] = down
        return Experts(gate_ups, downs, activation)

    def plan(self, batch: Batch, heads: Heads) -> Plan:
        """The plan holds until the next one is made."""
        num_tokens = len(batch.positions)
        group = heads.num_query // heads.num_kv
        tile = tiles.attention_tile(self.chip, self.activation_dtype, heads, num_tokens, self.deterministic)
        tile_queries = tile.rows // group
        width = max(self.chip.num_processors * tile.resident // heads.num_kv, 1)

        planner = planning.ItemPlanner(tile_queries, tile.keys, width, self.deterministic)
        self._upload(planner.plan(batch), self._items)
        if heads not in self._parts:
            totals = self._empty(planning.MAX_PARTS, heads.num_query, heads.size, dtype=torch.float32)
            scales = self._empty(planning.MAX_PARTS, heads.num_query, 2, dtype=torch.float32)
            self._parts[heads] = totals, scales

        # A graph fixes the launch, so this guesses the number of items from the number of tokens alone.
        for_decodes = width + min(4 * (num_tokens - 1), 8 * width)
        for_prefills = num_tokens // tile_queries
        return Plan(batch, heads, tile, min(for_decodes + for_prefills, MAX_GRID_HEIGHT), self._plan_recurrence(batch))

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, matrix.weight)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._uses_cublas(x):
            return functional.linear(x, matrix.weight, matrix.bias)
        columns = len(matrix.weight)
        out = self._empty(len(x), columns)
        tile = tiles.product_tile(self.chip, x.dtype, len(x), columns)
        self._product(x, matrix.weight, matrix.bias, None, out, tile)
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        columns = len(matrix.weight)
        out = self._empty(len(x), columns // 2)
        if self._uses_cublas(x):
            pairs = functional.linear(x, matrix.weight, matrix.bias)
            self._launch_elementwise(layers.activate_multiply, out.shape, pairs, out, matrix.activation)
        else:
            tile = tiles.product_tile(self.chip, x.dtype, len(x), columns)
            self._product(x, matrix.weight, matrix.bias, matrix.activation, out, tile)
        return out

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        routing = router.routing
        num_tokens = len(x)
        num_experts = len(router.weight)
        logits = self._empty(num_tokens, num_experts, dtype=torch.float32)
        tile = tiles.router_tile(self.chip, router.weight.dtype, num_tokens)
        self._product(x, router.weight, None, None, logits, tile)

        chosen = self._empty(num_tokens, routing.top_k, dtype=torch.int32)
        weights = self._empty(num_tokens, routing.top_k, dtype=torch.float32)
        group_size = num_experts // routing.num_groups
        self._launch(
            choose_experts,
            (num_tokens,),
            *(logits, router.bias, chosen, weights, float(routing.scale)),
            TOP_K=routing.top_k,
            SCORING=routing.scoring,
            NORMALIZE=routing.normalize,
            NUM_GROUPS=routing.num_groups,
            TOP_GROUPS=routing.top_groups,
            GROUP_SIZE=group_size,
            BLOCK_GROUPS=next_power_of_2(routing.num_groups),
            BLOCK_MEMBERS=next_power_of_2(group_size),
            num_warps=1,
        )
        return chosen, weights

    def run_experts(self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
        choices = self._sort_choices(chosen, len(experts.down))
        hidden = self._expert_product(x.contiguous(), experts.gate_up, experts.activation, choices)
        results = self._expert_product(hidden, experts.down, None, choices)
        out = self._empty(*x.shape)
        self._launch_elementwise(sum_choices, out.shape, results, weights.contiguous(), out, choices.top_k)
        return out

    def add(self, x: Tensor, update: Tensor) -> None:
        assert x.is_contiguous()
        self._launch_elementwise(layers.add, x.shape, x, update.contiguous())

    def scale(self, x: Tensor, factor: float) -> None:
        assert x.is_contiguous()
        self._launch_elementwise(layers.scale, x.shape, x, float(factor))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        is_wide = gate.shape[1] > 1
        assert x.is_contiguous() and (gate.stride(1) == 1 or not is_wide)
        self._launch_elementwise(layers.sigmoid_gate, x.shape, x, gate, gate.stride(0), is_wide)

    def norm_columns(self, x: Tensor, first: int, weight: Tensor, eps: float) -> None:
        columns = x[:, first : first + len(weight)]
        self._launch_norm(layers.norm_columns, columns.shape, columns, x.stride(0), weight, eps)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual)
        self._launch_norm(layers.add_norm, out.shape, residual, update, weight, out, eps)
        return out

    def rope_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        pool: Tensor,
        plan: Plan,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        heads = plan.heads
        block_heads = 16
        q = self._empty(len(qkv), heads.num_query, heads.size)
        self._launch(
            layers.rope_store,
            (len(qkv), cdiv(heads.num_query + 2 * heads.num_kv, block_heads)),
            *(qkv, rope, qk_norm, query_scales, plan.batch.positions, plan.batch.slots, q, pool),
            value_stride=pool.stride(0),
            head_stride=pool.stride(1),
            slot_stride=pool.stride(2),
            eps=eps,
            H=heads.num_query,
            G=heads.num_kv,
            SIZE=heads.size,
            BLOCK_HEADS=block_heads,
            BLOCK_HALF=next_power_of_2(heads.size // 2),
        )
        return q

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        heads = plan.heads
        table = plan.batch.table
        part_totals, part_scales = self._parts[heads]
        padded_size = tiles.padded_head_size(heads.size)
        tile = tiles.fit_attention(self.chip, plan.tile, q.dtype, pool.dtype, heads.size)
        out = self._empty(len(q), heads.num_query * heads.size)
        self._launch(
            attention.attend,
            (heads.num_kv, plan.num_programs),
            *(q, pool, table, self._items, out, part_totals, part_scales),
            value_stride=pool.stride(0),
            head_stride=pool.stride(1),
            row_stride=table.stride(0),
            SLOT_STRIDE=pool.stride(2),
            H=heads.num_query,
            G=heads.num_kv,
            SIZE=heads.size,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.keys,
            BLOCK_D=padded_size,
            DETERMINISTIC=self.deterministic,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=None if self.chip.is_hopper else 255,  # as for products; Hopper's tiles were tuned without it
        )
        block_heads = 4
        self._launch(
            attention.merge,
            (cdiv(heads.num_query, block_heads), min(len(q), 256)),
            *(self._items, out, part_totals, part_scales),
            H=heads.num_query,
            SIZE=heads.size,
            BLOCK_HEADS=block_heads,
            BLOCK_D=padded_size,
        )
        return out

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        assert plan.recurrence is not None
        return plan.recurrence.run(projected, rule, pool)

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token for each row; `sampling.draw` describes the arguments."""
        count, vocab_size = logits.shape
        tokens = self._empty(count, dtype=torch.int32)
        block = tiles.draw_block(self.chip, vocab_size)
        self._launch(sampling.draw, (count,), logits, settings, tokens, VOCAB=vocab_size, BLOCK=block, num_warps=16)
        return tokens

    def _name_arithmetic(self) -> str:
        chip = "interpreter" if self.chip.is_interpreter else f"sm_{self.chip.capability}"
        # Outside deterministic mode, the cuBLAS that comes with torch does most products.
        mode = "deterministic" if self.deterministic else f"torch-{torch.__version__}"
        dtype = str(self.activation_dtype).removeprefix("torch.")
        return f"triton/{KERNEL_VERSION} {chip} {dtype} triton-{triton.__version__} {mode}"

    @cached_property
    def _stops(self) -> Tensor:
        """Only a model with recurrent layers takes this memory."""
        return self._empty(recurrence.max_plan_size(MAX_STEP_TOKENS), dtype=torch.int32)

    def _plan_recurrence(self, batch: Batch) -> recurrence.Recurrence | None:
        if batch.states is None:
            return None
        self._upload(recurrence.plan_stops(batch, batch.states), self._stops)
        return recurrence.Recurrence(self._launch, self.chip, self._stops, batch.states.table)

    def _upload(self, array: NDArray[np.int32], buffer: Tensor) -> None:
        source = torch.from_numpy(array)
        if buffer.is_cuda:
            source = source.pin_memory()  # so that the copy does not wait for the card
        buffer[: len(source)].copy_(source, non_blocking=True)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.activation_dtype, device=self.device)

    def _place(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.activation_dtype).contiguous()

    def _interleave(self, gate: Tensor, up: Tensor) -> Tensor:
        """Alternate the rows of gate and up, so that each pair of results ends up in one thread."""
        return torch.stack([self._place(gate), self._place(up)], 1).flatten(0, 1)

    def _uses_cublas(self, x: Tensor) -> bool:
        return not self.deterministic and not tiles.beats_cublas(self.chip, x.dtype, len(x))

    def _product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        out: Tensor,
        tile: tiles.ProductTile,
    ) -> None:
        columns, depth = weight.shape
        can_prefetch = depth % 32 == 0  # each quarter of a row must start on a multiple of 16 bytes
        self._launch_product(
            matmul.matmul,
            cdiv(len(x), tile.rows) * cdiv(columns, tile.columns),
            tile,
            *(x.contiguous(), weight, bias, out, len(x)),
            N=columns,
            K=depth,
            ACTIVATION=activation,
            PREFETCH=min(tile.prefetch, depth) if can_prefetch else 0,
        )

    def _sort_choices(self, chosen: Tensor, num_experts: int) -> SortedChoices:
        num_choices = chosen.numel()
        order = self._empty(num_choices, dtype=torch.int32)
        bounds = self._empty(num_experts, 2, dtype=torch.int32)
        block, warps = tiles.sort_block(num_choices)
        self._launch(
            sort_choices,
            (num_experts,),
            *(chosen.contiguous(), order, bounds, num_choices),
            BLOCK=block,
            num_warps=warps,
            maxnreg=128,  # the most that 16 warps can have; left alone, the assembler takes half and spills
        )
        return SortedChoices(order, bounds, top_k=chosen.shape[1])

    def _expert_product(
        self, x: Tensor, weight: Tensor, activation: Activation | None, choices: SortedChoices
    ) -> Tensor:
        num_experts, columns, depth = weight.shape
        num_choices = len(choices.order)
        tile = tiles.expert_tile(self.chip, x.dtype, num_choices / num_experts)
        # At worst, every expert that can be in use has a tile with only one row.
        most_experts = min(num_experts, num_choices)
        num_row_tiles = most_experts + (num_choices - most_experts) // tile.rows
        out = self._empty(num_choices, columns // 2 if activation else columns)
        self._launch_product(
            expert_matmul,
            num_row_tiles * cdiv(columns, tile.columns),
            tile,
            *(x, weight, choices.order, choices.bounds, out, num_row_tiles),
            N=columns,
            K=depth,
            ACTIVATION=activation,
            TOP_K=choices.top_k,
            NUM_EXPERTS=num_experts,
            BLOCK_EXPERTS=next_power_of_2(num_experts),
        )
        return out

    def _launch_product(
        self, kernel: Any, num_programs: int, tile: tiles.ProductTile, *arguments: object, **constants: object
    ) -> None:
        self._launch(
            kernel,
            (num_programs,),
            *arguments,
            **constants,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or the assembler spills to make room for more programs than shared memory allows
        )

    def _launch_elementwise(self, kernel: Any, shape: torch.Size, *arguments: object) -> None:
        """One program for each block of each row."""
        num_tokens, size = shape
        block = 1024
        self._launch(kernel, (num_tokens, cdiv(size, block)), *arguments, SIZE=size, BLOCK=block)

    def _launch_norm(self, kernel: Any, shape: torch.Size, *arguments: object) -> None:
        """One program for each row."""
        num_tokens, size = shape
        block = next_power_of_2(size)
        warps = min(max(block // 512, 1), 16)
        self._launch(kernel, (num_tokens,), *arguments, SIZE=size, BLOCK=block, num_warps=warps)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        try:
            kernel[grid](*arguments, **keywords, **self._launch_options())
        except triton.OutOfResources as error:
            raise KernelTooLargeError(
                f"the kernel `{kernel.__name__}` needs more {error.name} than this card has "
                f"({error.required} > {error.limit})"
            ) from error

    def _launch_options(self) -> dict[str, bool]:
        chained = self.chip.can_chain
        return {"CHAINED": chained, "launch_pdl": chained, "enable_fp_fusion": True}
