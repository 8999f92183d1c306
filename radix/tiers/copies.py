"""The records between the tiers' bookkeeping and whoever moves the bytes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from radix.tokens import IntArray, Scope
from radix.ttl import TTL

if TYPE_CHECKING:
    from radix.cache import Sequence
    from radix.tree.nodes import Node


@dataclass(frozen=True, slots=True)
class TierSpec:
    """A tier's size and what a chunk takes of it, in the tier's own unit."""

    name: str
    capacity: int
    chunk_tokens: int  # the longest chunk
    token_cost: int = 1
    prefix_token_cost: int = 0  # for each token from the start of the path
    chunk_cost: int = 0
    durable: bool = False  # it outlives the process, so it wants to hear of leases

    @property
    def capacity_tokens(self) -> int:
        return self.capacity // self.token_cost

    def cost(self, start: int, end: int) -> int:
        return self.chunk_cost + self.prefix_token_cost * end + self.token_cost * (end - start)


@dataclass(slots=True, eq=False)
class Chunk:
    """The KV of positions `start` to `end` of some path."""

    id: int
    tier: str
    start: int
    end: int
    cost: int
    ready: bool = False  # its write is over
    live: bool = True
    num_readers: int = 0
    node: "Node | None" = field(default=None, repr=False)  # the deepest that it covers


class ChunkPart(NamedTuple):
    chunk: Chunk
    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False)
class Write:
    chunk: Chunk
    key: bytes  # from the start of the path to the chunk's end
    scope: Scope
    boundary: bool
    slots: IntArray


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    sequence: "Sequence"
    key: bytes
    parts: list[ChunkPart]  # end to end
    slots: IntArray  # for all of them


@dataclass(frozen=True, slots=True, eq=False)
class Delete:
    chunk: Chunk


@dataclass(frozen=True, slots=True, eq=False)
class LeaseNote:
    """A lease that ends within a chunk has a new deadline; one in the past, if it was released."""

    chunk: Chunk
    position: int
    tenant: str
    ttl: TTL
    deadline: float


Order: TypeAlias = Write | Load | Delete | LeaseNote


class StoredLease(NamedTuple):
    position: int
    tenant: str
    ttl: TTL
    deadline: float


class StoredChunk(NamedTuple):
    """A chunk from an earlier run. With no key, it only takes up room: it is damaged, or of other weights."""

    id: int
    cost: int
    key: bytes = b""
    start: int = 0
    scope: Scope = Scope()
    boundary: bool = False
    leases: tuple[StoredLease, ...] = ()


class Rate:
    """Seconds for each token, from recent measurements."""

    _MEMORY = 0.9
    _MIN_TOKENS = 256  # fewer say more about fixed costs than about the rate

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        memory = self._MEMORY ** (tokens / self._MIN_TOKENS)
        self._tokens, self._seconds = self._tokens * memory + tokens, self._seconds * memory + seconds

    def doubt(self) -> None:
        self._seconds *= self._MEMORY

    def seconds(self, tokens: int) -> float:
        """0 until enough has been measured."""
        return tokens * self._seconds / self._tokens if self._tokens >= self._MIN_TOKENS else 0.0
