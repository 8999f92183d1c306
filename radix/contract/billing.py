"""What a caller asks of the prompt cache (breakpoints), and what it is billed (usage)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias

from radix.image_keys import HASH_TOKENS
from radix.tokens import BLOCK_TOKENS
from radix.ttl import TTL, TTL_S

MAX_BREAKPOINTS = 4

READ_PRICE = 0.1  # as multiples of the price of plain input
WRITE_PRICE: dict[TTL, float] = {"5m": 1.25, "1h": 2.0}

# Why a request read or wrote less than its breakpoints asked for.
Shortfall: TypeAlias = Literal["over_budget", "over_quota", "ttl_changed", "beyond_lookback"]


@dataclass(frozen=True, slots=True)
class Breakpoint:
    """Asks to keep the first `position` tokens for `ttl`. It reads no entry that ends before `lookback_from`."""

    position: int
    ttl: TTL = "5m"
    scope: Literal["org", "global"] = "org"
    lookback_from: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """A prompt's bill. The buckets exclude each other, and add up to the prompt."""

    cache_read_input_tokens: int
    ephemeral_1h_input_tokens: int
    ephemeral_5m_input_tokens: int
    input_tokens: int
    shortfalls: tuple[Shortfall, ...] = ()

    @property
    def cache_creation_input_tokens(self) -> int:
        return self.ephemeral_1h_input_tokens + self.ephemeral_5m_input_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.cache_read_input_tokens + self.cache_creation_input_tokens + self.input_tokens

    def cost(self, price: float = 1.0) -> float:
        """The bill at `price` for each token of plain input."""
        return price * (
            READ_PRICE * self.cache_read_input_tokens
            + WRITE_PRICE["1h"] * self.ephemeral_1h_input_tokens
            + WRITE_PRICE["5m"] * self.ephemeral_5m_input_tokens
            + self.input_tokens
        )


def floor_to_block(position: int) -> int:
    return position - position % BLOCK_TOKENS


def effective(
    breakpoints: Iterable[Breakpoint],
    num_tokens: int,
    min_tokens: int,
    *,
    at_most: int | None = None,
    image_starts: Sequence[int] = (),
) -> tuple[Breakpoint, ...]:
    """Check the breakpoints of a prompt, move them back to `at_most` and to blocks, and drop those below the minimum.

    With checkpoints, `at_most` is `num_tokens - 1`: the same prompt could not resume from one at its very end.
    `image_starts` has the position of each image, ascending.
    """
    given = sorted(breakpoints, key=lambda point: point.position)
    if len(given) > MAX_BREAKPOINTS:
        raise ValueError(f"a prompt may have at most {MAX_BREAKPOINTS} breakpoints, but this one has {len(given)}")
    for point in given:
        if point.ttl not in TTL_S or point.scope not in ("org", "global"):
            raise ValueError(f"{point}: ttl must be '5m' or '1h', and scope 'org' or 'global'")
        if not 0 <= point.position <= num_tokens:
            raise ValueError(f"{point} lies outside the prompt of {num_tokens} tokens")
    for before, point in pairwise(given):
        if before.ttl == "5m" and point.ttl == "1h":
            raise ValueError(f"the 1h breakpoint at {point.position} follows a 5m one; put the longer TTL first")
        if before.scope == "org" and point.scope == "global":
            raise ValueError(f"the global breakpoint at {point.position} follows an org one; put the global first")
    floored = [_floored(point, num_tokens if at_most is None else at_most) for point in given]
    floored = [_before_hashes(point, num_tokens, image_starts) for point in floored]
    return tuple(point for point in floored if point.position >= max(min_tokens, 1))


def _floored(point: Breakpoint, at_most: int) -> Breakpoint:
    position = floor_to_block(min(point.position, at_most))
    lookback_from = floor_to_block(point.lookback_from)
    if point.position > at_most:  # it must still reach the entry that it wrote itself
        lookback_from = min(lookback_from, position)
    return Breakpoint(position, point.ttl, point.scope, lookback_from)


def floor_before_hashes(position: int, num_tokens: int, image_starts: Sequence[int]) -> int:
    """No hit ends within an image's hash. So a breakpoint there moves back to the last block before the image."""
    for start in reversed(image_starts):
        hit = min(position, num_tokens - 1)  # what a read of it must be able to reuse
        if start < hit < start + HASH_TOKENS:
            position = floor_to_block(start)
    return position


def _before_hashes(point: Breakpoint, num_tokens: int, image_starts: Sequence[int]) -> Breakpoint:
    position = floor_before_hashes(point.position, num_tokens, image_starts)
    if position == point.position:
        return point
    return Breakpoint(position, point.ttl, point.scope, min(point.lookback_from, position))


def public_length(breakpoints: Iterable[Breakpoint]) -> int:
    """Where the public part of a path ends: at the last global breakpoint. Pass what `effective` returned."""
    return max((point.position for point in breakpoints if point.scope == "global"), default=0)
