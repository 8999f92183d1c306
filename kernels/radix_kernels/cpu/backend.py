"""The kernel interface on the CPU. Activations are contiguous float32; weights and KV keep their own types.

A token's results have the same bits whatever the batch, the chunking, the cache hit and the number of threads.
No kernel uses torch's threads. Keep those to one, or they spin on the cores that the kernels need.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from radix_kernels.cpu import activations, attention, delta, panels, rowwise, target
from radix_kernels.cpu.compiler import native
from radix_kernels.cpu.experts import Experts
from radix_kernels.cpu.linear import GateAndUp, JoinedMatrix, Matrix, new_matrix
from radix_kernels.cpu.memory import LARGE_FLOATS, Arena, Lender, address
from radix_kernels.cpu.plan import MAX_SWEEP_QUERIES, Plan
from radix_kernels.cpu.recording import Recording
from radix_kernels.cpu.router import Router
from radix_kernels.cpu.rowwise import float_bits, token_items
from radix_kernels.cpu.team import Task, Team, encode
from radix_kernels.interface import Activation, AttentionLayer, Batch, ClampedGate, DeltaRule, Heads, Routing
from radix_kernels.quantized import HostMatrix, is_alike

Forward = Callable[[Tensor, Plan], Tensor]

# Raise this with any change that moves a bit of a finite result: another order of a sum, block size or approximation.
_KERNEL_VERSION = 1

_POOL_STORAGE = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16", torch.int8: "int8"}
_MAX_RECORDED_TOKENS = 32  # in a larger step, Python's share is too small to be worth a recording's memory


def _pool_words(pool: Tensor, layer: AttentionLayer) -> tuple[int, ...]:
    """(keys, values, head_stride, slot_stride, first_head, heads_per_slot, the distances to their scales)"""
    values_offset, head_stride, slot_stride, column_stride = pool.stride()
    _, heads_per_slot, _, size = pool.shape
    assert size == layer.heads.size and column_stride == 1
    assert layer.first_head is not None or heads_per_slot == layer.heads.num_kv
    keys = pool.data_ptr()
    values = keys + values_offset * pool.itemsize
    assert (layer.scales is not None) == (pool.dtype == torch.int8)
    distances = 0, 0
    if layer.scales is not None:
        key_scales = layer.scales.data_ptr()
        value_scales = key_scales + layer.scales.stride(0) * layer.scales.itemsize
        distances = key_scales - keys, value_scales - values
    return keys, values, head_stride, slot_stride, layer.first_head or 0, heads_per_slot, *distances


class NumbaBackend:
    name = "numba"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    arithmetic = f"numba/{_KERNEL_VERSION} {target.TILE_NAME} {'fma' if target.FUSES_MULTIPLY_ADD else 'no-fma'}"

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)
        self._team.reserve(panels.SCRATCH_FLOATS)
        self._arena = Arena()
        self._large_tensors = Lender()
        self._recording: Recording | None = None

    def pack(self, weight: HostMatrix | list[HostMatrix], bias: Tensor | None = None) -> Matrix | JoinedMatrix:
        if isinstance(weight, list):
            return JoinedMatrix(self._arena, weight, bias)
        return new_matrix(self._arena, [weight], () if bias is None else [bias])

    def pack_gated(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        biases: tuple[Tensor, Tensor] | None = None,
        activation: Activation = "silu",
    ) -> Matrix | GateAndUp:
        pack = new_matrix if is_alike(gate, up) else GateAndUp
        return pack(self._arena, [gate, up], biases or (), activations.CODES[activation])

    def pack_router(
        self,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        *,
        logit_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> Router:
        router = Router(self._arena, weight, bias, routing, logit_bias, expert_scales)
        self._team.reserve(router.scratch_floats)
        return router

    def pack_experts(
        self,
        count: int,
        experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
        activation: Activation | ClampedGate,
        *,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Experts:
        packed = Experts(self._arena, count, experts, activation, biases)
        self._team.reserve(packed.scratch_floats)
        return packed

    def plan(self, batch: Batch, *heads: Heads) -> Plan:
        for kind in heads:
            most_rows = MAX_SWEEP_QUERIES * kind.num_query // kind.num_kv
            self._team.reserve(attention.scratch_floats(kind.size, most_rows))
        return Plan(batch, heads, self._team.threads)

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        tokens = tokens.int()
        out = self._empty(len(tokens), matrix.depth)
        self._run(matrix.embed(out, tokens))
        return out

    def linear(self, x: Tensor, matrix: Matrix | JoinedMatrix | GateAndUp) -> Tensor:
        out = self._empty(x.shape[0], matrix.width)
        matrix.multiply(out, x, self._empty, self._run)
        return out

    gated_linear = linear  # the matrix knows that it is gated

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        logits = self.linear(x, router.matrix)
        shape = x.shape[0], router.routing.top_k
        chosen = self._empty(*shape).view(torch.int32)
        weights = self._empty(*shape)
        self._run(router.choose(chosen, weights, logits))
        return chosen, weights

    def run_experts(self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
        return experts.run(x, chosen, weights, self._empty, self._run)

    def add(self, x: Tensor, update: Tensor) -> None:
        assert update.shape == x.shape
        self._run_rowwise(rowwise.add, x, address(update))

    def scale(self, x: Tensor, factor: float) -> None:
        self._run_rowwise(rowwise.scale, x, float_bits(factor))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        assert gate.shape in (x.shape, (x.shape[0], 1))
        kernel = rowwise.sigmoid_gate if gate.shape[1] == 1 else rowwise.sigmoid_gate_columns
        self._run_rowwise(kernel, x, address(gate))

    def gelu_gate(self, x: Tensor, gate: Tensor) -> None:
        assert gate.shape == x.shape
        self._run_rowwise(rowwise.gelu_gate, x, address(gate))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._run_rowwise(rowwise.soft_cap, x, float_bits(cap))

    def norm_columns(self, x: Tensor, first: int, weight: Tensor, eps: float) -> None:
        assert 0 <= first <= x.shape[1] - len(weight)
        self._run_rowwise(rowwise.norm_columns, x, first, address(weight), len(weight), float_bits(eps))

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        tokens, size = residual.shape
        assert weight.shape == (size,)
        assert update is None or update.shape == residual.shape
        out = self._empty(tokens, size)
        self._run_rowwise(rowwise.add_norm, residual, address(update), out.data_ptr(), address(weight), float_bits(eps))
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
        layer = layer or plan.default_layer
        heads = layer.heads
        tokens = plan.num_tokens
        num_stored = heads.num_kv if layer.stores else 0
        assert qkv.shape == (tokens, (heads.num_query + 2 * num_stored) * heads.size)
        q = self._empty(tokens, heads.num_query * heads.size)
        kernel = native(rowwise.rope_store, _POOL_STORAGE[pool.dtype]).address
        inputs = address(qkv), address(rope), address(query_scales)
        norms = address(qk_norm), layer.norms_values, float_bits(eps)
        slots = plan.slots_of(layer)
        places = *_pool_words(pool, layer), plan.positions, slots.slots, slots.slots_per_token
        sizes = tokens, heads.num_query, num_stored, heads.size
        self._run((kernel, token_items(tokens), q.data_ptr(), *inputs, *norms, *places, *sizes))
        return q

    def attend(self, q: Tensor, pool: Tensor, plan: Plan, layer: AttentionLayer | None = None) -> Tensor:
        layer = layer or plan.default_layer
        heads = layer.heads
        tokens = plan.num_tokens
        work = plan.sweeps[heads]
        slots = plan.slots_of(layer)
        out = self._empty(tokens, heads.num_query * heads.size)
        sweep = native(attention.sweep, _POOL_STORAGE[pool.dtype]).address
        finish = native(attention.finish).address
        common = work.partials, work.queries, heads.num_query, heads.size
        kv = *_pool_words(pool, layer), slots.table, slots.table_stride, slots.ring
        self._run(
            (sweep, work.items, *common, address(q), *kv, work.sweeps, work.num_sweeps, heads.num_kv),
            (finish, tokens, *common, out.data_ptr(), address(layer.sinks)),
        )
        return out

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        heads = rule.heads
        assert len(projected) == plan.num_tokens and plan.states
        self._team.reserve(delta.scratch_floats(heads))
        mixed = self._empty(plan.num_tokens, heads.conv_channels)
        out = self._empty(plan.num_tokens, heads.num_value * heads.value_size)
        self._run(*delta.tasks(out, mixed, projected, rule, pool, _POOL_STORAGE[pool.dtype], plan.states))
        return out

    def replayable(self, forward: Forward) -> Forward:
        """Speed up a function of (int32 tokens, plan) that only calls this back end, always in the same way.

        The other tensors that it uses must stay where they are. A result is valid until the next call.
        """
        recordings: dict[int, Recording] = {}

        def run(tokens: Tensor, plan: Plan) -> Tensor:
            if plan.num_tokens > _MAX_RECORDED_TOKENS:
                return forward(tokens, plan)
            if recording := recordings.get(plan.num_tokens):
                self._team.run(recording.retarget(tokens, plan.words))
                return recording.result
            recording = Recording(tokens)
            self._recording = recording
            try:
                recording.close(forward(recording.tokens, plan))
            finally:
                self._recording = None
            recordings[plan.num_tokens] = recording
            return recording.result

        return run

    def _empty(self, *shape: int) -> Tensor:
        if self._recording:
            return self._recording.memory.empty(*shape)
        if math.prod(shape) >= LARGE_FLOATS:
            return self._large_tensors.empty(*shape)
        return torch.empty(*shape, dtype=torch.float32)

    def _run(self, *tasks: Task) -> None:
        if self._recording:
            self._recording.tasks += tasks
        self._team.run(encode(tasks))

    def _run_rowwise(self, kernel: Callable[..., None], x: Tensor, *arguments: int) -> None:
        """Run a kernel whose parameters are (item, scratch, x, *arguments, tokens, size)."""
        tokens, size = x.shape
        self._run((native(kernel).address, token_items(tokens), address(x), *arguments, tokens, size))
