"""From a row of logits to a token in one program: temperature, top-k, top-p, min-p, then the inverse CDF.

Nothing is sorted. A filter is a floor under the logits, found by bisection, so it keeps every token that ties with its
last one. Sums run in one fixed order, so a draw does not depend on its batch.
"""

import triton
import triton.language as tl

from radix_kernels.gpu.chain import await_inputs

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
WEIGHT_BITS = tl.constexpr(40)  # a token that is 2^40 times less likely than the best has no weight


@triton.jit
def _load(row, first, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    tokens = first + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCAB, -INFINITY)


@triton.jit
def _weigh(logits, floor, peak, scale):
    return tl.where(logits >= floor, tl.exp2((tl.maximum(logits, floor) - peak) * scale), 0.0)


@triton.jit
def _survey(row, floor, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The weight at or above `floor`, and the logits next to it on both sides. With scale 0, every weight is 1."""
    weight = tl.zeros((BLOCK,), tl.float32)
    above, below = weight + INFINITY, weight - INFINITY
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        logits = _load(row, first, VOCAB, BLOCK)
        weight += _weigh(logits, floor, peak, scale)
        above = tl.minimum(above, tl.where(logits >= floor, logits, INFINITY))
        below = tl.maximum(below, tl.where(logits >= floor, -INFINITY, logits))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _raise_floor(row, floor, goal, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest logit that leaves a weight of `goal` at or above it. Each round drops a logit or ends the search."""
    ceiling = peak
    while floor < ceiling:
        middle = floor + (ceiling - floor) * 0.5
        weight, above, below = _survey(row, tl.where(middle > floor, middle, ceiling), peak, scale, VOCAB, BLOCK)
        floor, ceiling = tl.where(weight >= goal, above, floor), tl.where(weight >= goal, ceiling, below)
    return floor


@triton.jit
def _invert(row, floor, target, peak, scale, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The last token with any weight that has at most `target` before it, so rounding never picks a filtered one."""
    passed = tl.zeros((), tl.float32)
    rest, chosen = target, tl.zeros((), tl.int32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        weight = tl.sum(_weigh(_load(row, first, VOCAB, BLOCK), floor, peak, scale))
        reached = (weight > 0) & (passed <= target)
        rest, chosen = tl.where(reached, target - passed, rest), tl.where(reached, first, chosen)
        passed += weight
    weights = _weigh(_load(row, chosen, VOCAB, BLOCK), floor, peak, scale)
    return chosen + tl.max(tl.where((weights > 0) & (tl.cumsum(weights) - weights <= rest), tl.arange(0, BLOCK), 0))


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
    row, own = logits + tl.program_id(0).to(tl.int64) * VOCAB, settings + tl.program_id(0) * 5
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        peaks = tl.maximum(peaks, _load(row, first, VOCAB, BLOCK))
    peak = tl.max(peaks)

    floor, scale, target = peak, tl.zeros((), tl.float32), tl.zeros((), tl.float32)  # greedy: the first of the best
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
        target = tl.load(own + 4) * total
    tl.store(tokens + tl.program_id(0), _invert(row, floor, target, peak, scale, VOCAB, BLOCK))
