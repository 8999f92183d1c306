"""Rotary position embeddings (RoPE), and the ways in which models stretch them to longer contexts.

The kernels know one form only: a head's column i turns together with column i + size / 2, by an angle from a table.
Every other form is brought to that one. Columns are reordered as the q and k weights load, which changes no dot
product, and the pairs that must not turn get the angle 0.

A token's KV must not depend on how long its sequence grows later. In `transformers` it does, with `longrope` and
`dynamic`. Here those two follow the server's context length instead, which is the same for every sequence.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, device


class RopeTables(NamedTuple):
    angles: Tensor  # [context + spare rows, 2, head size / 2]: cosines and sines
    query_scales: Tensor | None  # [context]


@dataclass(frozen=True)
class Scaling:
    """Leaves the frequencies as they are. Each subclass is one `rope_type`."""

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        return frequencies

    def choice(self, context: int) -> str:
        """What the context length decides, in words. It is empty if nothing depends on that."""
        return ""


@dataclass(frozen=True)
class Linear(Scaling):
    factor: float

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        return frequencies / self.factor


@dataclass(frozen=True)
class Proportional(Scaling):
    """Only the fastest pairs turn. Unlike in partial RoPE, their speeds and their columns are those of a whole head."""

    factor: float
    num_turning: int

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        stretched = frequencies / self.factor
        stretched[self.num_turning :] = 0
        return stretched


@dataclass(frozen=True)
class Divided(Scaling):
    """Slows down each pair by a divisor of its own. A GGUF file has `Llama3` and `Proportional` only in this form."""

    divisors: tuple[float, ...]

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        return frequencies / frequencies.new_tensor(self.divisors)


@dataclass(frozen=True)
class Llama3(Scaling):
    """Slows down the waves that turn only a few times within the trained context, and blends towards the fast ones."""

    factor: float
    few_turns: float
    many_turns: float
    trained_context: int

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        turns = frequencies * (self.trained_context / math.tau)
        kept = ((turns - self.few_turns) / (self.many_turns - self.few_turns)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class Yarn(Scaling):
    """Like `Llama3`, but the blend is linear in the pair's number, not in its turns."""

    factor: float
    few_turns: float
    many_turns: float
    trained_context: int
    whole_pairs: bool  # the blend begins and ends at a pair, not between two

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        num_pairs = len(frequencies)

        def pair_with(turns: float) -> float:
            return num_pairs * math.log(self.trained_context / (turns * math.tau)) / math.log(theta)

        first = pair_with(self.many_turns)
        last = pair_with(self.few_turns)
        if self.whole_pairs:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * num_pairs - 1)
        width = (last - first) or 0.001
        slowed = ((frequencies.new_tensor(range(num_pairs)) - first) / width).clamp(0, 1)
        return slowed * frequencies / self.factor + (1 - slowed) * frequencies


@dataclass(frozen=True)
class LongRope(Scaling):
    """Slows down each pair by a factor of its own, from one of two lists."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    trained_context: int

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        factors = self.long_factors if context > self.trained_context else self.short_factors
        return frequencies / frequencies.new_tensor(factors)

    def choice(self, context: int) -> str:
        if context > self.trained_context:
            return f"longrope uses its long factors for every sequence, as the context is over {self.trained_context}"
        return f"longrope uses its short factors, as the context is at most {self.trained_context}"


@dataclass(frozen=True)
class Dynamic(Scaling):
    """Raises theta for a context beyond the trained one."""

    factor: float
    trained_context: int

    def stretch(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        if context <= self.trained_context:
            return frequencies
        growth = self.factor * (context / self.trained_context - 1) + 1
        # The fastest pair stays as it is, and the slowest is slowed down by all of the growth.
        exponents = frequencies.new_tensor(range(len(frequencies))) / max(len(frequencies) - 1, 1)
        return frequencies / growth**exponents

    def choice(self, context: int) -> str:
        return f"dynamic RoPE treats every sequence as one of {max(context, self.trained_context)} tokens"


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies the query at a position by 1 + rate * ln(1 + position // period), as Ministral 3 does."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Rope:
    head_size: int
    num_rotated: int  # so many of a head's first columns turn; 0 in a layer without positions
    theta: float
    scaling: Scaling
    max_context: int  # the longest context that the scaling is meant for
    amplitude: float = 1.0  # multiplies the columns that turn
    adjacent_pairs: bool = False  # the checkpoint pairs column 2i with 2i + 1, and not one half with the other
    query_scale: float = 1.0
    query_growth: QueryGrowth | None = None

    def column_order(self) -> list[int]:
        """A head's columns in the checkpoint, in the order in which the kernels need them."""
        rotated = range(self.num_rotated)
        if self.adjacent_pairs:
            firsts = rotated[0::2]
            seconds = rotated[1::2]
        else:
            firsts = rotated[: len(rotated) // 2]
            seconds = rotated[len(rotated) // 2 :]
        still = range(self.num_rotated, self.head_size)
        return [*firsts, *still[: len(still) // 2], *seconds, *still[len(still) // 2 :]]

    def tables(self, context: int, device: device, spare_rows: int = 0) -> RopeTables:
        """The angles are float32, because that is how the models were trained. Spare rows are the caller's to fill."""
        import torch  # not at the top: the front process reads descriptions, and must start without torch

        positions = torch.arange(context, dtype=torch.float32)
        angles = torch.zeros(context + spare_rows, 2, self.head_size // 2)
        angles[:, 0] = 1
        if self.num_rotated:
            frequencies = 1.0 / self.theta ** (torch.arange(0, self.num_rotated, 2) / self.num_rotated)
            radians = torch.outer(positions, self.scaling.stretch(frequencies, self.theta, context))
            angles[:context, 0, : len(frequencies)] = radians.cos() * self.amplitude
            angles[:context, 1, : len(frequencies)] = radians.sin() * self.amplitude

        if self.query_scale == 1 and not self.query_growth:
            return RopeTables(angles.to(device), None)
        scales = torch.full_like(positions, self.query_scale)
        if growth := self.query_growth:
            scales *= 1 + growth.rate * (positions // growth.period).log1p()
        return RopeTables(angles.to(device), scales.to(device))
