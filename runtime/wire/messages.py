"""The messages between the front and the core.

The front sends commands. The core answers each but `Abort` with a `Reply`, in order, and sends `Events` at any time.
"""

from typing import TypeAlias

from msgspec import Raw, Struct

from runtime.config import Config
from runtime.scheduling.request import Event, Request
from runtime.scheduling.step import RunnerInfo


class _Command(Struct, frozen=True, tag=True):
    pass


class Start(_Command, frozen=True):
    """The first command: load the model in `folder`. The reply is `Ready`."""

    config: Config
    folder: str
    quotas: dict[str, int]
    replica: int = 0


class Submit(_Command, frozen=True):
    requests: list[Request]


class Abort(_Command, frozen=True):
    id: int
    num_output_tokens: int  # how many the caller saw; later ones are not cached


class Probe(_Command, frozen=True):
    """Ask how a request would be admitted now, without running it."""

    request: Request


class GetStats(_Command, frozen=True):
    pass


class GetTree(_Command, frozen=True):
    tenant: str | None


class GetHoldings(_Command, frozen=True):
    """Ask which prefixes and leases the cache holds, for the router."""


class Flush(_Command, frozen=True):
    pass


class Release(_Command, frozen=True):
    """End all leases of a tenant."""

    tenant: str


class Check(_Command, frozen=True):
    """Assert every invariant of the scheduler and the cache."""


Command: TypeAlias = Start | Submit | Abort | Probe | GetStats | GetTree | GetHoldings | Flush | Release | Check


class Reply(Struct, frozen=True, tag=True):
    value: Raw  # its type follows from the command
    error: str | None = None


class Events(Struct, frozen=True, tag=True):
    events: list[Event]


class Ready(Struct, frozen=True):
    info: RunnerInfo
    budget_tokens: int


class TierUsage(Struct, frozen=True):
    name: str
    capacity: int  # in tokens
    tokens: int
    pending: int  # writes still to finish; at 0, the tier holds all that it is going to keep


class Stats(Struct, frozen=True, kw_only=True):
    """`free`, `evictable`, `leased` and `in_use` add up to `capacity`. The counters run from the start."""

    capacity: int
    free: int
    evictable: int
    leased: int
    in_use: int
    budget_tokens: int
    running: int
    waiting: int
    computed_tokens: int
    evicted_tokens: int
    retractions: int
    tiers: list[TierUsage] = []

    def by_replica(self) -> "dict[int, Stats]":
        return {0: self}
