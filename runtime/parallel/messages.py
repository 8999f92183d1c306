"""The messages between the core and its ranks.

Each rank has a socket of its own, apart from the process group. So no rank waits in a collective for work to arrive,
and a closed socket reports a death whatever the collectives are doing.
"""

import hashlib
from typing import TypeAlias

from msgspec import Struct

from radix.tokens import IntArray
from runtime.config import Config
from runtime.model.config import ModelConfig
from runtime.scheduling.step import RunnerInfo, Step, StepResult


class _RankCall(Struct, frozen=True, tag=True):
    """Every rank answers a call with a `Done` that has its id."""

    id: int


class LoadRank(_RankCall, frozen=True):
    """The first call: load this rank's share of the model."""

    config: Config
    model_digest: str  # each rank reads the model's config itself, and checks it against this
    folder: str
    rank: int
    meeting: str  # where the process group meets: the path of a file, or under torchrun a prefix in its store


class SizePool(Struct, frozen=True, tag=True):
    """Follows `LoadRank` once the image encoder, if there is one, has taken its memory."""


class RunStep(_RankCall, frozen=True):
    step: Step


class Region(Struct, frozen=True):
    """A range of bytes in the memory that the core shares with its ranks."""

    offset: int
    size: int


class Copy(_RankCall, frozen=True):
    """Move the rank's share of some KV. It begins once the steps sent before it have ended."""

    saves: bool  # true from the pool to the region, false the other way
    slots: IntArray
    region: Region
    rows: IntArray


class RollCall(_RankCall, frozen=True):
    """Answered by the thread that runs the steps, to show that it is not stuck."""


class StopRank(Struct, frozen=True, tag=True):
    pass


class Done(Struct, frozen=True, tag=True):
    id: int
    info: RunnerInfo | None = None  # for `LoadRank`
    result: StepResult | None = None  # for `RunStep`, from the first rank of the last stage
    error: str | None = None  # for `Copy`


class Failed(Struct, frozen=True, tag=True):
    """The rank cannot go on, and the others may be waiting for it in a collective."""

    cause: str


class Greeting(Struct, frozen=True):
    """Opens a TCP connection under torchrun. A rank sends its own number, and the core answers with 0."""

    start_name: str
    rank: int


ToRank: TypeAlias = LoadRank | SizePool | RunStep | Copy | RollCall | StopRank
FromRank: TypeAlias = Done | Failed


def model_digest(model: ModelConfig) -> str:
    """Equal in two processes if they read the same model, so the config's repr must not hold a set of strings."""
    return hashlib.sha256(repr(model).encode()).hexdigest()
