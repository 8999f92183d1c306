"""The torch back end: the definition that the others are tested against, and the fallback for any device."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.interface import Activation, AttentionLayer, Batch, ClampedGate, DeltaRule, Heads, Routing
from radix_kernels.quantized import HostMatrix, plain
from radix_kernels.reference_pool import DeltaState, for_attention, hadamard, read_kv, read_state, write_kv, write_state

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


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)  # [T, 1, d / 2]
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor) -> Tensor:
    """q: [H, T, d]; k and v: [G, keys, d]; visible: [T, keys]"""
    grouped = q.float().unflatten(0, (len(k), -1))
    scores = grouped @ k.float().mT[:, None] / math.sqrt(q.shape[2])  # [G, H / G, T, keys]
    scores.masked_fill_(~visible, -torch.inf)
    sink_scores = sinks.view(len(k), -1, 1, 1).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sink_scores], 3).softmax(3)[..., :-1]
    return (weights @ v.float()[:, None]).flatten(0, 1).to(q.dtype)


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
        if isinstance(weight, list):  # a quantized part is on the host, and a dummy plain one on the device already
            weight = torch.cat([plain(part, dtype).to(self.device) for part in weight])
        return Matrix(plain(weight, dtype).to(self.device), None if bias is None else bias.to(self.device, dtype))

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
            write_kv(_rotate(k, angles).transpose(0, 1), v.transpose(0, 1), pool, batch, layer)
        q = by_head[:, : heads.num_query]
        if qk_norm is not None:
            q = self._rms_norm(q, qk_norm[0], eps)
        if query_scales is not None:
            angles = angles * query_scales[batch.positions, None, None]
        q = _rotate(q, angles)
        return for_attention(q if layer.scales is None else hadamard(q), q.dtype)

    def attend(self, q: Tensor, pool: Tensor, plan: Plan, layer: AttentionLayer | None = None) -> Tensor:
        batch, first_layer = plan
        layer = layer or first_layer
        last_visible = batch.last_visible_to(layer.heads)
        outputs = []
        first = 0
        for row, start, length in zip(batch.rows, batch.starts.tolist(), batch.lengths.tolist(), strict=True):
            tokens = slice(first, first + length)
            last_keys = range(start, start + length) if last_visible is None else last_visible[tokens].tolist()
            outputs.append(self._attend_entry(q[tokens], pool, batch, layer, row, start, last_keys))
            first += length
        return torch.cat(outputs)

    def _attend_entry(
        self,
        q: Tensor,
        pool: Tensor,
        batch: Batch,
        layer: AttentionLayer,
        row: int,
        start: int,
        last_keys: Sequence[int],
    ) -> Tensor:
        """The queries from position `start` of one row. `last_keys` has the last position that each of them sees."""
        end = last_keys[-1] + 1
        window = layer.heads.window or end
        seen = torch.arange(max(start + 1 - window, 0), end, device=q.device)
        k, v = read_kv(pool, batch, layer, row, seen, q.dtype)  # [G, seen, d]
        positions = torch.arange(start, start + len(q), device=q.device)[:, None]
        visible = (seen <= seen.new_tensor(last_keys)[:, None]) & (seen > positions - window)
        by_head = q.transpose(0, 1)
        if layer.sinks is None:
            output = functional.scaled_dot_product_attention(by_head, k, v, visible, enable_gqa=True)
        else:
            output = _attend_with_sinks(by_head, k, v, visible, layer.sinks)
        return output.transpose(0, 1).flatten(1)

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        batch, _ = plan
        states = batch.states
        assert states is not None
        inputs = projected.to(torch.float32, copy=True)
        qkv = inputs[:, : rule.heads.conv_channels]
        qkv.copy_(for_attention(qkv, pool.dtype))
        outputs = []
        first = 0
        for row, source, end in zip(batch.rows, states.sources, batch.lengths.cumsum(), strict=True):
            state = read_state(pool, states.table[source] if source >= 0 else None, rule)
            for token in range(first, end):
                save = states.saves[token]
                if save >= 0 or token == end - 1:
                    output, state = self._advance(inputs[first : token + 1], rule, state)
                    outputs.append(output)
                    first = token + 1
                if save >= 0:
                    write_state(pool, states.table[save], rule, state)
            write_state(pool, states.table[row], rule, state)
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
