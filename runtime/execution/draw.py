"""From logits to a token: temperature, then top-k, top-p and min-p, then the inverse CDF in token order.

The only randomness is one uniform number, a hash of (seed, position), so a draw depends on nothing else in the batch.
A filter keeps every token that ties with the last one it keeps. Logits are finite or -inf, never all -inf.

There are two forms of one function. The CPU's goes row by row, which fixes the order of its sums and lets it sort only
the likely tokens. A device's goes by batch, never reads a value back, and sums integers, which is exact in any order.
A back end may bring a kernel that replaces both.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.execution.transfer import upload
from runtime.scheduling.request import SamplingParams

Floats = NDArray[np.float32]
FusedDraw = Callable[[Tensor, Tensor], Tensor]  # (logits, each row's settings and then its uniform number) -> tokens

_GREEDY_BELOW = 1e-5
_UNIFORM_ABOVE = 1e9
_BLOCK = 512
_WEIGHT_BITS = 40
_WEIGHT_UNIT = 2.0**_WEIGHT_BITS  # of the likeliest token; 2^23 such weights fit in an int64


def draw_settings(params: SamplingParams, vocab_size: int) -> tuple[float, int, float, float]:
    """(temperature, top_k, top_p, min_p), within the range where float32 is safe. Greedy has every filter off."""
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return 0.0, 0, 1.0, 0.0
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    return min(params.temperature, _UNIFORM_ABOVE), top_k, params.top_p, params.min_p


def _mix(x: NDArray) -> NDArray:
    """The output function of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.integer]) -> Floats:
    """One number in [0, 1) for each pair. Seeds are mixed first, so that neighbouring ones give unrelated streams."""
    bits = _mix(_mix(seeds) + positions.astype(np.uint64) * 0x9E3779B97F4A7C15)
    return (bits >> 40).astype(np.float32) * np.float32(2.0**-24)


def draw(
    logits: Tensor,
    settings: Floats,
    seeds: NDArray[np.uint64],
    positions: NDArray[np.integer],
    fused: FusedDraw | None = None,
) -> Tensor:
    """[n, vocab] float32 logits and [n, 4] of `draw_settings` -> [n] int32 tokens."""
    temperatures = settings[:, 0]
    if temperatures.any():
        uniform = uniforms(seeds, positions)
        if fused:
            return fused(logits, upload(np.column_stack([settings, uniform]), logits.device))
        if logits.is_cpu:
            return draw_by_row(logits, settings, uniform)
        return draw_by_batch(logits, settings, uniform)
    if logits.is_cpu:  # numpy's argmax is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(1).astype(np.int32))
    return logits.argmax(1).int()


def draw_by_row(logits: Tensor, settings: Floats, uniform: Floats) -> Tensor:
    rows = zip(logits.numpy(), settings.tolist(), uniform.tolist(), strict=True)
    return torch.tensor([_draw_row(row, u, *setting) for row, setting, u in rows], dtype=torch.int32)


def _draw_row(logits: Floats, uniform: float, temperature: float, top_k: float, top_p: float, min_p: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    candidates = None
    if top_k:
        kth_largest = np.partition(logits, -int(top_k))[-int(top_k)]
        candidates = np.flatnonzero(logits >= kth_largest)
        logits = logits[candidates]
    weights = logits - logits.max()
    weights *= math.log2(math.e) / temperature
    # Drop the weights that `draw_by_batch` rounds to zero. That also avoids subnormal numbers, which are slow.
    torch.threshold_(torch.from_numpy(weights), -_WEIGHT_BITS, -math.inf).exp2_()
    if top_p < 1:
        # Equal logits can differ in the last bit of their weights, as torch rounds an array's tail in another way.
        min_p = max(min_p, _nucleus_floor(weights, top_p) * (1 - 2**-21))
    if min_p:
        weights *= weights >= min_p
    index = _invert_cdf(weights, uniform)
    return index if candidates is None else int(candidates[index])


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The least weight among the fewest tokens that hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens under the bound hold less than 1 - top_p between them, so the nucleus ends before them.
    bound = min(1.0, (1 - top_p) * total / len(weights))
    likely = np.sort(weights.compress(weights >= bound))[::-1]
    last = int(likely.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(likely[min(last, len(likely) - 1)])


def _invert_cdf(weights: Floats, uniform: float) -> int:
    """Find the block and then the token: a running sum over the whole vocabulary would not vectorize."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    target = uniform * blocks[-1]
    block = int(blocks.searchsorted(target, "right"))
    within = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    rest = target - (blocks[block - 1] if block else 0)
    # Rounding may carry `rest` past the block's end; the last token with any weight then takes it.
    last_with_weight = within.searchsorted(within[-1])
    return block * _BLOCK + int(min(within.searchsorted(rest, "right"), last_with_weight))


def draw_by_batch(logits: Tensor, settings: Floats, uniform: Floats) -> Tensor:
    temperature, top_k, top_p, min_p, u = upload(np.column_stack([settings, uniform]), logits.device).split(1, 1)
    largest, greedy = logits.max(1, keepdim=True)

    def weigh(values: Tensor) -> Tensor:
        """Unnormalized probabilities, as integers."""
        return (values - largest).div_(temperature.clamp(min=_GREEDY_BELOW)).exp_().mul_(_WEIGHT_UNIT).long()

    weights = weigh(logits)
    # A filter that no row uses is left out. The host's copy of the settings tells, without waiting for the device.
    _, host_top_k, host_top_p, host_min_p = settings.T
    if host_top_k.any() or (host_top_p < 1).any():
        # Both filters come down to a floor: the least logit that is kept.
        ranked = logits.sort(1, descending=True).values
        floor = ranked.gather(1, (top_k.long() - 1) % ranked.shape[1])  # top_k = 0 wraps to the last
        sums = weigh(ranked).mul_(ranked >= floor).cumsum(1)
        last = torch.searchsorted(sums, (top_p * sums[:, -1:]).long()).clamp_(max=ranked.shape[1] - 1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, last)), floor)
        weights *= logits >= floor
    if host_min_p.any():
        weights *= weights >= (min_p * _WEIGHT_UNIT).long()
    sums = weights.cumsum(1)
    target = (u * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)
    drawn = torch.searchsorted(sums, target, right=True)
    return torch.where(temperature > 0, drawn, greedy).flatten().int()
