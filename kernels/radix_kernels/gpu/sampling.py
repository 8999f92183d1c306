"""Samples a token from each row of logits, in one program: temperature, top-k, top-p, min-p, then the inverse CDF.

Nothing is sorted. Each filter sets a *floor*, the lowest logit that it keeps, which is found by bisection. So a filter
keeps every token that ties with its last one. Sums run in one fixed order, so a draw does not depend on its batch.

A token's *weight* is its probability relative to the best token's: 2^((logit - peak) * scale).
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
WEIGHT_BITS = tl.constexpr(40)  # a token that is 2^40 times less likely than the best has no weight
NUM_SETTINGS = tl.constexpr(5)


@triton.jit
def _load_block(row, first, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    tokens = first + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCAB, -INFINITY)


@triton.jit
def _weigh(logits, floor, peak, scale):
    """Tokens under the floor weigh nothing. With a scale of 0 all others weigh 1, so that a sum counts them."""
    return tl.where(logits >= floor, tl.exp2((tl.maximum(logits, floor) - peak) * scale), 0.0)


@triton.jit
def _find_peak(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        peaks = tl.maximum(peaks, _load_block(row, first, VOCAB, BLOCK))
    return tl.max(peaks)


@triton.jit
def _survey(row, floor, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the total weight that `floor` keeps, the lowest logit that it keeps, and the highest that it drops."""
    weight = tl.zeros((BLOCK,), tl.float32)
    lowest_kept = tl.full((BLOCK,), INFINITY, tl.float32)
    highest_dropped = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        logits = _load_block(row, first, VOCAB, BLOCK)
        weight += _weigh(logits, floor, peak, scale)
        lowest_kept = tl.minimum(lowest_kept, tl.where(logits >= floor, logits, INFINITY))
        highest_dropped = tl.maximum(highest_dropped, tl.where(logits >= floor, -INFINITY, logits))
    return tl.sum(weight), tl.min(lowest_kept), tl.max(highest_dropped)


@triton.jit
def _raise_floor(row, floor, goal, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor that keeps a weight of `goal`. Each round moves one bound onto a logit, so the search ends."""
    ceiling = peak
    while floor < ceiling:
        middle = floor + (ceiling - floor) * 0.5
        trial = tl.where(middle > floor, middle, ceiling)  # there may be no float between the two
        weight, lowest_kept, highest_dropped = _survey(row, trial, peak, scale, VOCAB, BLOCK)
        floor = tl.where(weight >= goal, lowest_kept, floor)
        ceiling = tl.where(weight >= goal, ceiling, highest_dropped)
    return floor


@triton.jit
def _invert_cdf(row, floor, target, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The last token that has a weight, and at most `target` of weight before it.

    It is defined this way so that rounding can never pick a token that a filter dropped.
    """
    weight_before = tl.zeros((), tl.float32)
    chosen_block = tl.zeros((), tl.int32)
    target_in_block = target
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        weight = tl.sum(_weigh(_load_block(row, first, VOCAB, BLOCK), floor, peak, scale))
        reached = (weight > 0) & (weight_before <= target)
        target_in_block = tl.where(reached, target - weight_before, target_in_block)
        chosen_block = tl.where(reached, first, chosen_block)
        weight_before += weight

    weights = _weigh(_load_block(row, chosen_block, VOCAB, BLOCK), floor, peak, scale)
    candidates = (weights > 0) & (tl.cumsum(weights) - weights <= target_in_block)
    return chosen_block + tl.max(tl.where(candidates, tl.arange(0, BLOCK), 0))


@triton.jit
def draw(
    logits,  # [n, VOCAB] float32, finite or -inf, never all -inf
    settings,  # [n, 5] float32: temperature (0 is greedy), top_k (0 is off), top_p, min_p, a number in [0, 1)
    tokens,  # [n] int32
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    await_inputs(CHAINED)
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    own_settings = settings + tl.program_id(0) * NUM_SETTINGS
    temperature = tl.load(own_settings)
    top_k = tl.load(own_settings + 1)
    top_p = tl.load(own_settings + 2)
    min_p = tl.load(own_settings + 3)
    peak = _find_peak(row, VOCAB, BLOCK)

    # These values pick the first of the best tokens, which is the greedy choice.
    floor = peak
    scale = tl.zeros((), tl.float32)
    target = tl.zeros((), tl.float32)
    if temperature > 0:
        scale = LOG2_E / temperature
        floor = peak - WEIGHT_BITS / scale
        if top_k > 0:
            floor = _raise_floor(row, floor, top_k, peak, 0.0, VOCAB, BLOCK)
        if top_p < 1:
            total, _, _ = _survey(row, floor, peak, scale, VOCAB, BLOCK)
            floor = _raise_floor(row, floor, top_p * total, peak, scale, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, peak + tl.minimum(tl.log2(min_p), 0.0) / scale)
        total, _, _ = _survey(row, floor, peak, scale, VOCAB, BLOCK)
        target = tl.load(own_settings + 4) * total
    tl.store(tokens + tl.program_id(0), _invert_cdf(row, floor, target, peak, scale, VOCAB, BLOCK))
