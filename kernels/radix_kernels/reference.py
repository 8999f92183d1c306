"""The torch back end: the definition that the others are tested against, and the fallback for any device."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.cells import LARGEST_CODE, LEAST_SCALE, hadamard_order
from radix_kernels.interface import Activation, AttentionLayer, Batch, ClampedGate, DeltaRule, Heads, Routing
from radix_kernels.quantized import HostMatrix, plain

Plan = tuple[Batch, AttentionLayer]  # the layer is for callers that name none

# Raise this with any change that moves a bit of a finite result, such as another torch function for the same job.
_KERNEL_VERSION = 1

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation | ClampedGate = "silu"  # only for `gated_linear`


class Router(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    routing: Routing
    logit_bias: Tensor | None
    expert_scales: Tensor | None


class Expert(NamedTuple):
    gate_up: Matrix
    down: Matrix


class DeltaState(NamedTuple):
    """One recurrent layer's state of one sequence, in float32."""

    matrix: Tensor  # [num_value, key_size, value_size]
    recent: Tensor  # [conv_width - 1, conv_channels]


def _for_attention(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert queries or KV. Infinities become NaN, because a score of -inf would be ignored without a trace."""
    converted = x.to(dtype)
    return converted.masked_fill(converted.to(x.dtype).isinf(), torch.nan)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)  # [T, 1, d / 2]
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _hadamard(x: Tensor) -> Tensor:
    """In float32, and as sums of two numbers, whose bits cannot depend on the batch as a matrix product's may."""
    size = x.shape[-1]
    order = hadamard_order(size)
    distances = [1 << power for power in range(order.bit_length() - 2)]
    x = x.float()
    for distance in *distances, size // 2:
        low, high = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x * order**-0.5


def _quantize(kv: Tensor) -> tuple[Tensor, Tensor]:
    """[..., d] float32 -> int8 codes, and [..., 1] scales"""
    scales = (kv.abs().amax(-1, keepdim=True) / LARGEST_CODE).clamp(min=LEAST_SCALE)
    codes = (kv / scales).nan_to_num().round().to(torch.int8)
    return codes, scales.masked_fill(scales.isinf(), torch.nan)


def _window_cells(layer: AttentionLayer, pool: Tensor, window_slots: Tensor) -> tuple[Tensor, Tensor]:
    """Where a window layer's KV heads lie in the second and third dimension of its pool. [R, T] -> [G, 1], [G, T]"""
    assert layer.first_head is not None
    numbers = layer.first_head + torch.arange(layer.heads.num_kv, device=pool.device)
    heads_per_slot = pool.shape[1]
    return numbers[:, None] % heads_per_slot, window_slots[numbers // heads_per_slot]


def _write_kv(k: Tensor, v: Tensor, pool: Tensor, batch: Batch, layer: AttentionLayer) -> None:
    """k and v: [G, T, d]"""
    if layer.scales is None:
        _scatter(_for_attention(torch.stack([k, v]), pool.dtype), pool, batch, layer)
    else:
        codes, scales = _quantize(torch.stack([_hadamard(k), v.float()]))
        _scatter(codes, pool, batch, layer)
        _scatter(scales, layer.scales[..., None], batch, layer)


def _read_kv(
    pool: Tensor, batch: Batch, layer: AttentionLayer, row: int, positions: Tensor, dtype: torch.dtype
) -> Tensor:
    """-> [2, G, positions, d]"""
    kv = _gather(pool, batch, layer, row, positions)
    if layer.scales is None:
        return kv.to(dtype)
    return _for_attention(kv * _gather(layer.scales[..., None], batch, layer, row, positions), dtype)


def _scatter(kv: Tensor, pool: Tensor, batch: Batch, layer: AttentionLayer) -> None:
    if layer.first_head is None:
        pool[:, :, batch.slots] = kv
    else:
        assert batch.windows
        units, slots = _window_cells(layer, pool, batch.windows.slots.T)
        pool[:, units, slots] = kv


def _gather(pool: Tensor, batch: Batch, layer: AttentionLayer, row: int, positions: Tensor) -> Tensor:
    if layer.first_head is None:
        return pool[:, :, batch.table[row, positions]]
    assert batch.windows
    ring = batch.windows.table[row]
    units, slots = _window_cells(layer, pool, ring[:, positions % ring.shape[1]])
    return pool[:, units, slots]


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor) -> Tensor:
    """q: [H, T, d]; k and v: [G, keys, d]; visible: [T, keys]"""
    grouped = q.float().unflatten(0, (len(k), -1))
    scores = grouped @ k.float().mT[:, None] / math.sqrt(q.shape[2])  # [G, H / G, T, keys]
    scores.masked_fill_(~visible, -torch.inf)
    sink_scores = sinks.view(len(k), -1, 1, 1).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sink_scores], 3).softmax(3)[..., :-1]
    return (weights @ v.float()[:, None]).flatten(0, 1).to(q.dtype)


def _cells(slots: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """The planes and the slots of some cells of the state that lies in `slots`."""
    cells = torch.arange(first, first + count, device=slots.device)
    return cells // len(slots), slots[cells % len(slots)]


def _read_state(pool: Tensor, slots: Tensor | None, rule: DeltaRule) -> DeltaState:
    """Without slots, it is the state before the first token."""
    heads = rule.heads
    matrix_shape = heads.num_value, heads.key_size, heads.value_size
    recent_shape = heads.conv_width - 1, heads.conv_channels
    if slots is None:
        return DeltaState(rule.conv.new_zeros(matrix_shape), rule.conv.new_zeros(recent_shape))
    num_matrix_cells = heads.matrix_cells(pool[0, 0].nbytes)
    matrix = pool[_cells(slots, rule.first_cell, num_matrix_cells)].flatten().view(torch.float32)
    recent = pool[_cells(slots, rule.first_cell + num_matrix_cells, heads.conv_cells(pool.shape[2]))].flatten()
    return DeltaState(
        matrix[: math.prod(matrix_shape)].view(matrix_shape),
        recent[: math.prod(recent_shape)].view(recent_shape).float(),
    )


def _write_state(pool: Tensor, slots: Tensor, rule: DeltaRule, state: DeltaState) -> None:
    cell_size = pool.shape[2]
    first = rule.first_cell
    for values in state.matrix.flatten().view(pool.dtype), state.recent.flatten().to(pool.dtype):
        cells = values.new_zeros(math.ceil(len(values) / cell_size), cell_size)
        cells.view(-1)[: len(values)] = values
        pool[_cells(slots, first, len(cells))] = cells
        first += len(cells)


def _unit_length(x: Tensor) -> Tensor:
    squares = x.square().sum(-1, keepdim=True)
    return x * (squares + 1e-6).rsqrt().masked_fill_(squares.isinf(), torch.nan)


def _best(ranks: Tensor, count: int) -> Tensor:
    """The columns of each row's largest values. A stable sort lets the lower column win a tie, which topk does not."""
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :count]


def _keep_best_groups(ranks: Tensor, routing: Routing) -> Tensor:
    groups = ranks.unflatten(1, (routing.num_groups, -1))
    group_ranks = groups.topk(2).values.sum(2)
    dropped = torch.ones_like(group_ranks, dtype=torch.bool)
    dropped.scatter_(1, _best(group_ranks, routing.top_groups), False)
    return groups.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)


def _processor(device: torch.device) -> str:
    """What torch picks its kernels by."""
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability().lower()
    if device.type == "cuda":
        return torch.cuda.get_device_name(device).replace(" ", "-")
    return device.type


class TorchBackend:
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        dtype_name = str(self.activation_dtype).removeprefix("torch.")
        self.arithmetic = f"torch/{_KERNEL_VERSION} {_processor(device)} {dtype_name} torch-{torch.__version__}"

    def pack(self, weight: HostMatrix | list[HostMatrix], bias: Tensor | None = None) -> Matrix:
        """Quantized weights are widened to the activations' type."""
        dtype = self.activation_dtype
        whole = torch.cat([plain(part, dtype) for part in weight]) if isinstance(weight, list) else plain(weight, dtype)
        return Matrix(whole.to(self.device), None if bias is None else bias.to(self.device, dtype))

    def pack_gated(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        biases: tuple[Tensor, Tensor] | None = None,
        activation: Activation = "silu",
    ) -> Matrix:
        bias = torch.cat(biases) if biases else None
        return self.pack([gate, up], bias)._replace(activation=activation)

    def pack_router(
        self,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        *,
        logit_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> Router:
        def exact(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else vector.to(self.device, torch.float32)

        matrix = weight.to(self.device, torch.float32)
        return Router(matrix, exact(bias), routing, exact(logit_bias), exact(expert_scales))

    def pack_experts(
        self,
        count: int,
        experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
        activation: Activation | ClampedGate,
        *,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> list[Expert]:
        packed = []
        for number, (gate, up, down) in enumerate(experts):
            gate_up_biases = (biases[0][number], biases[1][number]) if biases else None
            gate_up = self.pack_gated(gate, up, gate_up_biases)._replace(activation=activation)
            packed.append(Expert(gate_up, self.pack(down, biases[2][number] if biases else None)))
        return packed

    def plan(self, batch: Batch, *heads: Heads) -> Plan:
        return batch, AttentionLayer(heads=heads[0])

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return matrix.weight[tokens]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, -1)
        activation = matrix.activation
        if isinstance(activation, ClampedGate):
            # Infinity times zero is NaN, so the limit hides no overflow.
            gate = gate.clamp(max=activation.limit) + 0 * gate
            up = up.clamp(-activation.limit, activation.limit) + 0 * up
            return (up + 1) * (gate * (activation.alpha * gate).sigmoid())
        return ACTIVATIONS[activation](gate) * up

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        routing = router.routing
        logits = functional.linear(x.float(), router.weight, router.logit_bias)
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        ranks = scores if router.bias is None else scores + router.bias
        if routing.top_groups < routing.num_groups:
            ranks = _keep_best_groups(ranks, routing)
        chosen = _best(ranks, routing.top_k)
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20  # sigmoids can all be zero
        if router.expert_scales is not None:
            weights *= router.expert_scales[chosen]
        return chosen.int(), weights * routing.scale

    def run_experts(self, x: Tensor, experts: list[Expert], chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = x.new_empty(*chosen.shape, x.shape[1])  # [T, top_k, D]
        for number in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == number)
            hidden = self.gated_linear(x[tokens], experts[number].gate_up)
            outputs[tokens, choices] = self.linear(hidden, experts[number].down)
        return (outputs * weights[:, :, None]).sum(1).to(x.dtype)

    def add(self, x: Tensor, update: Tensor) -> None:
        x += update

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x *= gate.float().sigmoid()

    def gelu_gate(self, x: Tensor, gate: Tensor) -> None:
        x *= ACTIVATIONS["gelu_tanh"](gate.float())

    def soft_cap(self, x: Tensor, cap: float) -> None:
        capped = cap * (x.float() / cap).tanh()
        x.copy_(capped.where(x.isfinite(), x))  # tanh would hide an overflow

    def norm_columns(self, x: Tensor, first: int, weight: Tensor, eps: float) -> None:
        columns = x[:, first : first + len(weight)]
        columns.copy_(self._rms_norm(columns, weight, eps))

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return self._rms_norm(residual, weight, eps)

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
        batch, first_layer = plan
        layer = layer or first_layer
        heads = layer.heads
        by_head = qkv.unflatten(1, (-1, heads.size))
        angles = rope[batch.positions]
        if layer.stores:
            k, v = by_head[:, heads.num_query :].chunk(2, 1)
            if qk_norm is not None:
                k = self._rms_norm(k, qk_norm[1], eps)
            if layer.norms_values:
                v = self._rms_norm(v, v.new_ones(heads.size), eps)
            _write_kv(_rotate(k, angles).transpose(0, 1), v.transpose(0, 1), pool, batch, layer)
        q = by_head[:, : heads.num_query]
        if qk_norm is not None:
            q = self._rms_norm(q, qk_norm[0], eps)
        if query_scales is not None:
            angles = angles * query_scales[batch.positions, None, None]
        q = _rotate(q, angles)
        return _for_attention(q if layer.scales is None else _hadamard(q), q.dtype)

    def attend(self, q: Tensor, pool: Tensor, plan: Plan, layer: AttentionLayer | None = None) -> Tensor:
        batch, first_layer = plan
        layer = layer or first_layer
        outputs = []
        for row, start, queries in zip(batch.rows, batch.starts, q.split(batch.lengths.tolist()), strict=True):
            end = int(start) + len(queries)
            window = layer.heads.window or end
            seen = torch.arange(max(start + 1 - window, 0), end, device=q.device)
            k, v = _read_kv(pool, batch, layer, row, seen, q.dtype)  # [G, seen, d]
            positions = seen[-len(queries) :, None]
            visible = (seen <= positions) & (seen > positions - window)
            by_head = queries.transpose(0, 1)
            if layer.sinks is None:
                output = functional.scaled_dot_product_attention(by_head, k, v, visible, enable_gqa=True)
            else:
                output = _attend_with_sinks(by_head, k, v, visible, layer.sinks)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        batch, _ = plan
        states = batch.states
        assert states is not None
        inputs = projected.to(torch.float32, copy=True)
        qkv = inputs[:, : rule.heads.conv_channels]
        qkv.copy_(_for_attention(qkv, pool.dtype))
        outputs = []
        first = 0
        for row, source, end in zip(batch.rows, states.sources, batch.lengths.cumsum(), strict=True):
            state = _read_state(pool, states.table[source] if source >= 0 else None, rule)
            for token in range(first, end):
                save = states.saves[token]
                if save >= 0 or token == end - 1:
                    output, state = self._advance(inputs[first : token + 1], rule, state)
                    outputs.append(output)
                    first = token + 1
                if save >= 0:
                    _write_state(pool, states.table[save], rule, state)
            _write_state(pool, states.table[row], rule, state)
        return torch.cat(outputs).to(projected.dtype)

    def _advance(self, inputs: Tensor, rule: DeltaRule, state: DeltaState) -> tuple[Tensor, DeltaState]:
        """The outputs for some tokens of one sequence, and the state after them."""
        heads = rule.heads
        count = len(inputs)
        key_columns = heads.num_key * heads.key_size
        value_columns = heads.num_value * heads.value_size
        raw, z, b, a = inputs.split([heads.conv_channels, value_columns, heads.num_value, heads.num_value], 1)

        window = torch.cat([state.recent, raw])
        taps = [window[tap : tap + count] * weights for tap, weights in enumerate(rule.conv)]
        q, k, v = functional.silu(sum(taps[1:], taps[0])).split([key_columns, key_columns, value_columns], 1)
        group = heads.num_value // heads.num_key
        q = _unit_length(q.unflatten(1, (heads.num_key, -1))).repeat_interleave(group, 1) / math.sqrt(heads.key_size)
        k = _unit_length(k.unflatten(1, (heads.num_key, -1))).repeat_interleave(group, 1)
        v = v.unflatten(1, (heads.num_value, -1))
        beta = b.sigmoid()
        alpha = (-rule.decay_rate * functional.softplus(a + rule.decay_bias)).exp()

        matrix = state.matrix
        outputs = []
        for token in range(count):
            key = k[token, :, :, None]  # [num_value, key_size, 1]
            matrix = matrix * alpha[token, :, None, None]
            error = v[token] - (matrix * key).sum(1)
            matrix = matrix + key * (beta[token, :, None] * error)[:, None]
            outputs.append((matrix * q[token, :, :, None]).sum(1))
        normed = self._rms_norm(torch.stack(outputs), rule.gain, rule.eps)
        return normed.flatten(1) * functional.silu(z), DeltaState(matrix, window[count:])

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        normed = functional.rms_norm(wide, x.shape[-1:], weight.float(), eps)
        overflowed = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).isinf()  # torch then gives zeros
        return normed.masked_fill_(overflowed, torch.nan).to(x.dtype)
