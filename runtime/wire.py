"""What the service and the core say to each other: msgpack records, each behind its length, over a socket pair."""

from typing import Any, TypeAlias

from msgspec import Raw, Struct, msgpack

from runtime.config import Config
from runtime.scheduling.request import Event, Request
from runtime.scheduling.step import RunnerInfo

_HEADER_BYTES = 4


class _Command(Struct, frozen=True, tag=True):
    """All but `Abort` get a `Reply`, in order."""


class Start(_Command, frozen=True):
    config: Config
    folder: str
    quotas: dict[str, int]
    replica: int = 0


class Submit(_Command, frozen=True):
    requests: list[Request]


class Abort(_Command, frozen=True):
    id: int
    num_output_tokens: int


class Probe(_Command, frozen=True):
    request: Request


class GetStats(_Command, frozen=True):
    pass


class GetTree(_Command, frozen=True):
    tenant: str | None


class GetHoldings(_Command, frozen=True):
    pass


class Flush(_Command, frozen=True):
    pass


class Release(_Command, frozen=True):
    tenant: str


class Check(_Command, frozen=True):
    pass


Command: TypeAlias = Start | Submit | Abort | Probe | GetStats | GetTree | GetHoldings | Flush | Release | Check


class Reply(Struct, frozen=True, tag=True):
    value: Raw  # its type follows from the command
    error: str | None = None


class Events(Struct, frozen=True, tag=True):
    events: list[Event]


class Ready(Struct, frozen=True):
    info: RunnerInfo
    budget_tokens: int


class TierStats(Struct, frozen=True):
    name: str
    capacity: int  # in tokens
    tokens: int
    pending: int  # at 0, all that the tier is going to keep is in it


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
    tiers: list[TierStats] = []

    def by_replica(self) -> "dict[int, Stats]":
        return {0: self}


def frame(message: Struct) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


class Unframer:
    """Takes a stream in any pieces, and gives back whole messages."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")):
            messages.append(self._decode(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages
