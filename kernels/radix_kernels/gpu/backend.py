"""The Triton back end. On the CPU its kernels run in Triton's interpreter.

Nothing here waits for the device. How a kernel is launched depends only on the number of tokens, and what differs
between steps is read from buffers that never move. So a forward pass can be captured once as a CUDA graph, and replayed
after any later `plan` with as many tokens. Tokens beyond the batch's entries are padding: they get no attention,
and change no recurrent state.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
from torch import Tensor
from torch.nn import functional

from radix_kernels.gpu import layers, mixture, packed_tiles, products, recurrence, sampling, tiles
from radix_kernels.gpu.attention_step import AttentionStep, Buffers
from radix_kernels.gpu.launcher import MAX_STEP_TOKENS, Launcher
from radix_kernels.gpu.mixture import Experts, Router
from radix_kernels.gpu.packing import Packed
from radix_kernels.gpu.products import GateAndUp, Matrix
from radix_kernels.interface import Activation, AttentionLayer, Batch, ClampedGate, DeltaRule, Heads, Routing
from radix_kernels.quantized import HostMatrix, is_alike

# Raise this with any change that moves a bit of a finite result: another order of a sum, or another attention tile.
KERNEL_VERSION = 1


@dataclass(frozen=True, slots=True)
class Plan:
    attention: AttentionStep
    plain_layer: AttentionLayer  # for callers that name none
    recurrence: recurrence.Recurrence | None


class TritonBackend:
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self.deterministic = deterministic
        self.launcher = Launcher(device, self.activation_dtype)
        self.arithmetic = self._name_arithmetic()
        self._attention_buffers: dict[tuple[Heads, ...], Buffers] = {}

    def pack(self, weight: HostMatrix | list[HostMatrix], bias: Tensor | None = None) -> Matrix | list[Matrix]:
        if not isinstance(weight, list):
            return self._pack_part(weight, bias)
        biases = [None] * len(weight) if bias is None else bias.split([part.shape[0] for part in weight])
        return list(map(self._pack_part, weight, biases))

    def pack_gated(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        biases: tuple[Tensor, Tensor] | None = None,
        activation: Activation = "silu",
    ) -> Matrix | GateAndUp:
        if not is_alike(gate, up):
            gate_bias, up_bias = biases or (None, None)
            return GateAndUp(self._pack_part(gate, gate_bias), self._pack_part(up, up_bias), activation)
        bias = products.interleave(self.launcher, *biases) if biases else None
        return Matrix(products.place_gated(self.launcher, gate, up), bias, activation)

    def pack_router(
        self,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        *,
        logit_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> Router:
        return mixture.pack_router(self.launcher, weight, routing, bias, logit_bias, expert_scales)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
        activation: Activation | ClampedGate,
        *,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Experts:
        return mixture.pack_experts(self.launcher, count, experts, activation, biases)

    def plan(self, batch: Batch, *heads: Heads) -> Plan:
        """The plan holds until the next one is made."""
        if heads not in self._attention_buffers:
            self._attention_buffers[heads] = Buffers.allocate(self.launcher, heads)
        attention = AttentionStep(self.launcher, self._attention_buffers[heads], batch, self.deterministic)
        return Plan(attention, AttentionLayer(heads=heads[0]), self._plan_recurrence(batch))

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        if isinstance(matrix.weight, Packed):
            return products.look_up(self.launcher, matrix.weight, tokens)
        return functional.embedding(tokens, matrix.weight)

    def linear(self, x: Tensor, matrix: Matrix | list[Matrix]) -> Tensor:
        if isinstance(matrix, Matrix) and isinstance(matrix.weight, Tensor) and self._uses_cublas(x):
            return functional.linear(x, matrix.weight, matrix.bias)
        parts = [matrix] if isinstance(matrix, Matrix) else matrix
        widths = [part.num_outputs for part in parts]
        out = self.launcher.empty(len(x), sum(widths))
        for part, columns in zip(parts, out.split(widths, 1), strict=True):
            self._multiply(x, part, columns)
        return out

    def gated_linear(self, x: Tensor, matrix: Matrix | GateAndUp) -> Tensor:
        if isinstance(matrix, GateAndUp):
            pairs = torch.stack([self.linear(x, matrix.gate), self.linear(x, matrix.up)], 2)
            return products.activate(self.launcher, pairs, matrix.activation)
        if isinstance(matrix.weight, Tensor) and self._uses_cublas(x):
            pairs = functional.linear(x, matrix.weight, matrix.bias)
            return products.activate(self.launcher, pairs, matrix.activation)
        out = self.launcher.empty(len(x), matrix.num_outputs)
        self._multiply(x, matrix, out)
        return out

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return mixture.route(self.launcher, x, router)

    def run_experts(self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
        return mixture.run_experts(self.launcher, x, experts, chosen, weights)

    def add(self, x: Tensor, update: Tensor) -> None:
        assert x.is_contiguous()
        self.launcher.launch_elementwise(layers.add, x.shape, x, update.contiguous())

    def scale(self, x: Tensor, factor: float) -> None:
        assert x.is_contiguous()
        self.launcher.launch_elementwise(layers.scale, x.shape, x, float(factor))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._multiply_by_gate(x, gate, "sigmoid")

    def gelu_gate(self, x: Tensor, gate: Tensor) -> None:
        self._multiply_by_gate(x, gate, "gelu_tanh")

    def soft_cap(self, x: Tensor, cap: float) -> None:
        assert x.is_contiguous()
        self.launcher.launch_elementwise(layers.soft_cap, x.shape, x, float(cap))

    def norm_columns(self, x: Tensor, first: int, weight: Tensor, eps: float) -> None:
        columns = x[:, first : first + len(weight)]
        self.launcher.launch_norm(layers.norm_columns, columns.shape, columns, x.stride(0), weight, eps)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual)
        self.launcher.launch_norm(layers.add_norm, out.shape, residual, update, weight, out, eps)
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
        layer: AttentionLayer | None = None,
    ) -> Tensor:
        return plan.attention.rope_store(layer or plan.plain_layer, qkv, rope, qk_norm, eps, pool, query_scales)

    def attend(self, q: Tensor, pool: Tensor, plan: Plan, layer: AttentionLayer | None = None) -> Tensor:
        return plan.attention.attend(layer or plan.plain_layer, q, pool)

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        assert plan.recurrence is not None
        return plan.recurrence.run(projected, rule, pool)

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        """One token for each row; `sampling.draw` describes the arguments."""
        count, vocab_size = logits.shape
        launcher = self.launcher
        tokens = launcher.empty(count, dtype=torch.int32)
        block = tiles.draw_block(launcher.chip, vocab_size)
        launcher.launch(sampling.draw, (count,), logits, settings, tokens, VOCAB=vocab_size, BLOCK=block, num_warps=16)
        return tokens

    def _name_arithmetic(self) -> str:
        chip = self.launcher.chip
        target = "interpreter" if chip.is_interpreter else f"sm_{chip.capability}"
        # Outside deterministic mode, the cuBLAS that comes with torch does most products.
        mode = "deterministic" if self.deterministic else f"torch-{torch.__version__}"
        dtype = str(self.activation_dtype).removeprefix("torch.")
        return f"triton/{KERNEL_VERSION} {target} {dtype} triton-{triton.__version__} {mode}"

    @cached_property
    def _stops(self) -> Tensor:
        """Only a model with recurrent layers takes this memory."""
        return self.launcher.empty(recurrence.max_plan_size(MAX_STEP_TOKENS), dtype=torch.int32)

    def _plan_recurrence(self, batch: Batch) -> recurrence.Recurrence | None:
        if batch.states is None:
            return None
        self.launcher.upload(recurrence.plan_stops(batch, batch.states), self._stops)
        return recurrence.Recurrence(self.launcher, self._stops, batch.states.table)

    def _uses_cublas(self, x: Tensor) -> bool:
        return not self.deterministic and not tiles.beats_cublas(self.launcher.chip, x.dtype, len(x))

    def _pack_part(self, weight: HostMatrix, bias: Tensor | None) -> Matrix:
        return Matrix(products.place(self.launcher, weight), None if bias is None else self.launcher.place(bias))

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        chip = self.launcher.chip
        sizes = len(x), matrix.weight.shape[0]
        if isinstance(matrix.weight, Packed):
            tile = packed_tiles.product_tile(chip, x.dtype, matrix.weight.packing, *sizes, self.deterministic)
        else:
            tile = tiles.product_tile(chip, x.dtype, *sizes)
        products.multiply(self.launcher, x, matrix, out, tile)

    def _multiply_by_gate(self, x: Tensor, gate: Tensor, activation: str) -> None:
        is_wide = gate.shape[1] > 1
        assert x.is_contiguous() and (gate.stride(1) == 1 or not is_wide)
        self.launcher.launch_elementwise(layers.multiply_by_gate, x.shape, x, gate, gate.stride(0), activation, is_wide)
