"""The torch back end in deterministic mode: whatever may round differently in a batch runs for one token at a time.

torch and its BLAS choose the order of a sum, and even the form of `exp`, by a tensor's shape and address. Here a token
makes the same calls, on new tensors of the same shapes, in every step that it may be part of. So it gets the same bits.
Plain sums and products of two numbers are rounded alike everywhere, and still run on the whole step.

The price is that a prompt token takes as long as an output token. On the CPU the order of a sum also depends on
torch's number of threads, so keep that to one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from radix_kernels.interface import AttentionLayer, Batch, DeltaRule
from radix_kernels.reference import ACTIVATIONS, Expert, Matrix, Router, TorchBackend
from radix_kernels.reference_pool import DeltaState


def _tokens(x: Tensor) -> Iterator[Tensor]:
    """Each token as a step of its own. It is copied, because a view's alignment depends on its place in the step."""
    return (token.clone(memory_format=torch.contiguous_format) for token in x.split(1))


def _for_each_token(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(token) for token in _tokens(x)])


class TokenwiseBackend(TorchBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.arithmetic += " deterministic"

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _for_each_token(partial(super().linear, matrix=matrix), x)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _for_each_token(partial(super().gated_linear, matrix=matrix), x)

    def route(self, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        route = super().route
        chosen, weights = zip(*(route(token, router) for token in _tokens(x)), strict=True)
        return torch.cat(chosen), torch.cat(weights)

    def run_experts(self, x: Tensor, experts: list[Expert], chosen: Tensor, weights: Tensor) -> Tensor:
        run = super().run_experts
        tokens = zip(_tokens(x), _tokens(chosen), _tokens(weights), strict=True)
        return torch.cat([run(token, experts, own_experts, own_weights) for token, own_experts, own_weights in tokens])

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x *= _for_each_token(torch.sigmoid, gate.float())

    def gelu_gate(self, x: Tensor, gate: Tensor) -> None:
        x *= _for_each_token(ACTIVATIONS["gelu_tanh"], gate.float())

    def soft_cap(self, x: Tensor, cap: float) -> None:
        for row, token in zip(x.split(1), _tokens(x), strict=True):
            super().soft_cap(token, cap)
            row.copy_(token)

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
        """Every token attends alone, to just the keys that it sees."""
        outputs = []
        for index, query in enumerate(_tokens(q)):
            outputs.append(super()._attend_entry(query, pool, batch, layer, row, start + index, [last_keys[index]]))
        return torch.cat(outputs)

    def _advance(self, inputs: Tensor, rule: DeltaRule, state: DeltaState) -> tuple[Tensor, DeltaState]:
        outputs = []
        for token in _tokens(inputs):
            output, state = super()._advance(token, rule, state)
            outputs.append(output)
        return torch.cat(outputs), state

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _for_each_token(partial(super()._rms_norm, weight=weight, eps=eps), x)
