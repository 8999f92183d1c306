"""Chooses each token's experts, by the steps that `interface.Routing` lists. It looks at one token at a time."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from radix_kernels.cpu.activations import sigmoid
from radix_kernels.cpu.compiler import Floats, Ints, as_ints, inline, native, subroutine
from radix_kernels.cpu.linear import new_matrix
from radix_kernels.cpu.memory import Arena, address
from radix_kernels.cpu.rowwise import float_bits, float_from_bits, token_items, tokens_of
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task
from radix_kernels.cpu.vector import LOG2_E, exp2, keep_first, lane_max, lane_sum, load_some, maximum, splat, store_some
from radix_kernels.interface import Routing


@inline
def _softmax(scores: Floats, logits: Floats, count: int) -> None:
    lowest = splat(-np.inf)
    largest = lowest
    for i in range(0, count, LANES):
        largest = maximum(largest, keep_first(count - i, load_some(logits + i, count - i), lowest))
    largest = splat(lane_max(largest))
    total = splat(0.0)
    for i in range(0, count, LANES):
        shifted = keep_first(count - i, load_some(logits + i, count - i) - largest, lowest)
        powers = exp2(shifted * splat(LOG2_E))
        store_some(scores + i, powers, count - i)
        total = total + powers
    total = splat(lane_sum(total))
    for i in range(0, count, LANES):
        store_some(scores + i, load_some(scores + i, count - i) / total, count - i)


@subroutine
def _find_best(best: Ints, wanted: int, ranks: Floats, count: int) -> None:
    """List the indices of the `wanted` largest ranks, best first, by insertion.

    A candidate passes only smaller ranks. So the lower index wins a tie, and NaN still gives valid, distinct indices.
    """
    for candidate in range(count):
        place = min(candidate, wanted)
        while place > 0 and ranks[candidate] > ranks[best[place - 1]]:
            if place < wanted:
                best[place] = best[place - 1]
            place -= 1
        if place < wanted:
            best[place] = candidate


@inline
def _keep_best_groups(ranks: Floats, count: int, num_groups: int, top_groups: int, scratch: Floats) -> None:
    """Lower the ranks in all other groups to minus infinity."""
    size = count // num_groups
    group_ranks = scratch
    best = as_ints(scratch + num_groups)
    for group in range(num_groups):
        members = ranks + group * size
        _find_best(best, 2, members, size)
        group_ranks[group] = members[best[0]] + members[best[1]]
    _find_best(best, num_groups, group_ranks, num_groups)
    for place in range(top_groups, num_groups):
        for member in range(size):
            ranks[best[place] * size + member] = -np.inf


def _choose(
    item: int,
    scratch: Floats,
    chosen: Ints,
    weights: Floats,
    logits: Floats,
    bias: Floats,
    expert_scales: Floats,
    tokens: int,
    count: int,
    top_k: int,
    uses_softmax: int,
    normalizes: int,
    scale_bits: int,
    num_groups: int,
    top_groups: int,
) -> None:
    scores = scratch
    ranks = scratch + count
    for token in tokens_of(item, tokens):
        row = logits + token * count
        if uses_softmax:
            _softmax(scores, row, count)
        else:
            for i in range(0, count, LANES):
                store_some(scores + i, sigmoid(load_some(row + i, count - i)), count - i)
        for expert in range(count):
            ranks[expert] = scores[expert] + bias[expert]
        if top_groups < num_groups:
            _keep_best_groups(ranks, count, num_groups, top_groups, ranks + count)
        best = chosen + token * top_k
        _find_best(best, top_k, ranks, count)

        factor = float_from_bits(scale_bits)
        if normalizes:
            total = 1e-20  # sigmoids can all be zero
            for choice in range(top_k):
                total += scores[best[choice]]
            factor /= total
        for choice in range(top_k):
            weights[token * top_k + choice] = scores[best[choice]] * factor * expert_scales[best[choice]]


class Router:
    """The packed weight of one layer's router, and the rule by which it chooses."""

    def __init__(
        self,
        arena: Arena,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        logit_bias: Tensor | None,
        expert_scales: Tensor | None,
    ) -> None:
        count = len(weight)
        assert 0 < routing.top_k <= count
        if routing.top_groups < routing.num_groups:
            assert count % routing.num_groups == 0 and count >= 2 * routing.num_groups
        self.matrix = new_matrix(arena, [weight], () if logit_bias is None else [logit_bias])
        self.routing = routing
        self.scratch_floats = 2 * count + 2 * routing.num_groups
        self._bias = torch.zeros(count, dtype=torch.float32)
        if bias is not None:
            self._bias[:] = bias.detach()
        self._expert_scales = torch.ones(count, dtype=torch.float32)
        if expert_scales is not None:
            self._expert_scales[:] = expert_scales.detach()

    def choose(self, chosen: Tensor, weights: Tensor, logits: Tensor) -> Task:
        tokens, count = logits.shape
        routing = self.routing
        return (
            native(_choose).address,
            token_items(tokens),
            address(chosen, torch.int32),
            address(weights),
            address(logits),
            address(self._bias),
            address(self._expert_scales),
            tokens,
            count,
            routing.top_k,
            routing.scoring == "softmax",
            routing.normalize,
            float_bits(routing.scale),
            routing.num_groups,
            routing.top_groups,
        )
