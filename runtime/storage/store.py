"""What the copying threads need of a tier's bytes, and what they hand back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from radix.tiers.copies import Change, ChunkPart, Order, Room, TierSpec
from radix.tokens import IntArray

# A store enters this around whatever may hang, and touches no slot of the pool inside it.
OnDisk: TypeAlias = Callable[[], AbstractContextManager[None]]


class Outcome(NamedTuple):
    """The arguments of `Tiers.done`."""

    order: Order
    num_done: int
    seconds: list[float]
    is_late: bool = False


class Store(Protocol):
    spec: TierSpec

    def read(self, part: ChunkPart, key: bytes, slots: IntArray, on_disk: OnDisk) -> None:
        """Load a part of a chunk into these slots."""

    def change(self, order: Change, on_disk: OnDisk) -> None:
        """Carry out an order, or raise."""

    def room(self) -> Room:
        """What it can hold now."""

    def recover(self) -> None:
        """Try again whatever has failed."""
