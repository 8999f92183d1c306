"""Statistics of speculative decoding: the steps that an output took, and its drafted and accepted tokens."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from runtime.scheduling.request import Sampled


class Acceptance(Struct, frozen=True):
    """Each step gives one token, and one more for each drafted token that it accepts."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0

    @classmethod
    def of(cls, event: Sampled) -> Self:
        return cls(steps=int(not event.is_gained), drafted=event.num_drafted, accepted=int(event.is_gained))

    @classmethod
    def total(cls, parts: Iterable["Acceptance"]) -> Self:
        listed = list(parts)
        return cls(*(sum(getattr(part, name) for part in listed) for name in cls.__struct_fields__))

    @property
    def num_tokens(self) -> int:
        return self.steps + self.accepted

    @property
    def rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        return self.num_tokens / self.steps if self.steps else 0.0


class StepCounter:
    """Follows the tokens of one choice."""

    __slots__ = ("_num_drafted", "_num_gained", "histogram")

    def __init__(self) -> None:
        self.histogram = [0]  # at each index, how many steps accepted so many drafted tokens
        self._num_drafted = 0
        self._num_gained = 0  # in the latest step

    def add(self, event: Sampled) -> None:
        self._num_drafted += event.num_drafted
        if event.is_gained:
            self.histogram[self._num_gained] -= 1
            self._num_gained += 1
            if self._num_gained == len(self.histogram):
                self.histogram.append(0)
        else:
            self._num_gained = 0
        self.histogram[self._num_gained] += 1

    def acceptance(self) -> Acceptance:
        accepted = sum(length * count for length, count in enumerate(self.histogram))
        return Acceptance(sum(self.histogram), self._num_drafted, accepted)
