"""Packs a mixture-of-experts layer, and launches the kernels of `routing` and `experts`."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from radix_kernels.gpu import packed_tiles, tiles
from radix_kernels.gpu.experts import expert_matmul, sort_choices, sum_choices
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.gpu.packing import Packed
from radix_kernels.gpu.products import (
    Matrix,
    Weight,
    activate,
    activation_constants,
    gather_inputs,
    interleave,
    multiply,
    operands,
    place,
    place_gated,
)
from radix_kernels.gpu.routing import choose_experts
from radix_kernels.interface import Activation, ClampedGate, Routing
from radix_kernels.quantized import HostMatrix, is_alike


class Router(NamedTuple):
    logits: Matrix
    routing: Routing
    rank_bias: Tensor | None
    expert_scales: Tensor | None


class ExpertMatrices(NamedTuple):
    """One matrix of each expert."""

    weight: Weight  # [experts, out, in]
    bias: Tensor | None  # [experts, out]
    activation: Activation | ClampedGate | None = None  # with one, the rows of gate and up are interleaved


class GatesAndUps(NamedTuple):
    """Those of different types, which take a product each."""

    gates: ExpertMatrices
    ups: ExpertMatrices
    activation: Activation | ClampedGate


class Experts(NamedTuple):
    gate_up: ExpertMatrices | GatesAndUps
    down: ExpertMatrices


class SortedChoices(NamedTuple):
    """The result of `sort_choices`."""

    chosen: Tensor  # [choices], as it was given
    order: Tensor
    bounds: Tensor
    top_k: int


def pack_router(
    launcher: Launcher,
    weight: Tensor,
    routing: Routing,
    rank_bias: Tensor | None,
    logit_bias: Tensor | None,
    expert_scales: Tensor | None,
) -> Router:
    """Tensor cores multiply 16-bit numbers exactly and add in float32, so a weight of that type stays as it is."""

    def exact(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else launcher.place(vector, torch.float32)

    dtype = weight.dtype if weight.dtype == launcher.dtype else torch.float32
    logits = Matrix(launcher.place(weight, dtype), exact(logit_bias))
    return Router(logits, routing, exact(rank_bias), exact(expert_scales))


def pack_experts(
    launcher: Launcher,
    count: int,
    experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
    activation: Activation | ClampedGate,
    biases: tuple[Tensor, Tensor, Tensor] | None,
) -> Experts:
    stacks: dict[int, Weight] = {}
    for number, (gate, up, down) in enumerate(experts):
        if number == 0:
            joins = is_alike(gate, up)
        inner = [place_gated(launcher, gate, up)] if joins else [place(launcher, gate), place(launcher, up)]
        for index, weight in enumerate([*inner, place(launcher, down)]):
            stacks[index] = _insert(stacks.get(index), count, number, weight)

    *inner, downs = stacks.values()
    gate_bias, up_bias, down_bias = (launcher.place(bias) for bias in biases) if biases else (None, None, None)
    if not joins:
        gate_up = GatesAndUps(ExpertMatrices(inner[0], gate_bias), ExpertMatrices(inner[1], up_bias), activation)
        return Experts(gate_up, ExpertMatrices(downs, down_bias))
    both = interleave(launcher, biases[0].flatten(), biases[1].flatten()).view(count, -1) if biases else None
    return Experts(ExpertMatrices(inner[0], both, activation), ExpertMatrices(downs, down_bias))


def _insert(stacked: Weight | None, count: int, number: int, weight: Weight) -> Weight:
    """Put one expert's matrix among those of all. The first one makes room for them."""
    if isinstance(weight, Tensor):
        stacked = weight.new_empty(count, *weight.shape) if stacked is None else stacked
        assert isinstance(stacked, Tensor)
        stacked[number] = weight
        return stacked
    if stacked is None:
        stacked = Packed(weight.words.new_empty(count, *weight.words.shape), weight.packing, (count, *weight.shape))
    assert isinstance(stacked, Packed) and stacked.packing == weight.packing
    stacked.words[number] = weight.words
    if weight.inputs is None:
        return stacked
    inputs = weight.inputs.sort().values.repeat(count, 1) if stacked.inputs is None else stacked.inputs
    inputs[number] = weight.inputs
    return stacked._replace(inputs=inputs)


def route(launcher: Launcher, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    routing = router.routing
    num_tokens = len(x)
    assert isinstance(router.logits.weight, Tensor)
    num_experts = len(router.logits.weight)
    logits = launcher.empty(num_tokens, num_experts, dtype=torch.float32)
    tile = tiles.router_tile(launcher.chip, router.logits.weight.dtype, num_tokens)
    multiply(launcher, x, router.logits, logits, tile)

    chosen = launcher.empty(num_tokens, routing.top_k, dtype=torch.int32)
    weights = launcher.empty(num_tokens, routing.top_k, dtype=torch.float32)
    group_size = num_experts // routing.num_groups
    launcher.launch(
        choose_experts,
        (num_tokens,),
        *(logits, router.rank_bias, router.expert_scales, chosen, weights, float(routing.scale)),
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


def run_experts(launcher: Launcher, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    choices = sort_by_expert(launcher, chosen, experts.down.weight.shape[0])
    x = x.contiguous()
    if isinstance(experts.gate_up, GatesAndUps):
        gates, ups, activation = experts.gate_up
        pairs = torch.stack([_multiply_by_experts(launcher, x, each, choices) for each in (gates, ups)], 2)
        hidden = activate(launcher, pairs, activation)
    else:
        hidden = _multiply_by_experts(launcher, x, experts.gate_up, choices)
    results = _multiply_by_experts(launcher, hidden, experts.down, choices, is_down=True)
    out = launcher.empty(*x.shape)
    launcher.launch_elementwise(sum_choices, out.shape, results, weights.contiguous(), out, choices.top_k)
    return out


def sort_by_expert(launcher: Launcher, chosen: Tensor, num_experts: int) -> SortedChoices:
    top_k = chosen.shape[1]
    chosen = chosen.contiguous().flatten()
    num_choices = len(chosen)
    order = launcher.empty(num_choices, dtype=torch.int32)
    bounds = launcher.empty(num_experts, 2, dtype=torch.int32)
    block, warps = tiles.sort_block(num_choices)
    launcher.launch(
        sort_choices,
        (num_experts,),
        *(chosen, order, bounds, num_choices),
        BLOCK=block,
        num_warps=warps,
        maxnreg=128,  # the most that 16 warps can have; left alone, the assembler takes half and spills
    )
    return SortedChoices(chosen, order, bounds, top_k)


def _multiply_by_experts(
    launcher: Launcher, x: Tensor, matrices: ExpertMatrices, choices: SortedChoices, *, is_down: bool = False
) -> Tensor:
    num_experts, columns, depth = matrices.weight.shape
    num_choices = len(choices.order)
    choices_per_row = choices.top_k
    if isinstance(matrices.weight, Tensor):
        tile = tiles.expert_tile(launcher.chip, x.dtype, num_choices / num_experts)
    else:
        tile = packed_tiles.expert_tile(launcher.chip, x.dtype, matrices.weight.packing, num_choices / num_experts)
        if matrices.weight.inputs is not None:
            owners = choices.chosen[choices.order] if is_down else choices.chosen
            x = gather_inputs(launcher, x, matrices.weight.inputs, owners)
            choices_per_row = 1
    weight, packing = operands(matrices.weight)
    # At worst, every expert that can be in use has a tile with only one row.
    most_experts = min(num_experts, num_choices)
    num_row_tiles = most_experts + (num_choices - most_experts) // tile.rows
    out = launcher.empty(num_choices, columns // 2 if matrices.activation else columns)
    launcher.launch_product(
        expert_matmul,
        (num_row_tiles * cdiv(columns, tile.columns),),
        tile,
        *(x, weight, matrices.bias, choices.order, choices.bounds, out, num_row_tiles),
        N=columns,
        K=depth,
        PACKING=packing,
        IS_DOWN=is_down,
        **activation_constants(matrices.activation),
        TOP_K=choices_per_row,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
    )
    return out
