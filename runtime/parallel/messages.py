"""What the core and its ranks say to each other: msgpack records, each behind its length, over a stream socket.

Each rank has a socket of its own, apart from the process group. Nobody waits in a collective for work to arrive, and
the end of a socket tells of a death whatever the collectives are doing.
"""

import socket
import threading
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct, msgpack

from radix.tokens import IntArray
from runtime.config import Config
from runtime.model.config import ModelConfig
from runtime.scheduling.step import RunnerInfo, Step, StepResult

_HEADER_BYTES = 4


class _Call(Struct, frozen=True, tag=True):
    """Gets a `Done` with its id."""

    id: int


class Start(_Call, frozen=True):
    config: Config
    model: ModelConfig
    folder: str
    rank: int
    meeting: str  # where the process group meets: the path of a file, or under torchrun a prefix in its store


class Run(_Call, frozen=True):
    step: Step


class Region(Struct, frozen=True):
    """Of the memory that the core shares with its ranks."""

    offset: int
    size: int


class Copy(_Call, frozen=True):
    """Move the rank's share of some KV. It begins once the steps sent before it have ended."""

    saves: bool  # to the region, and not from it
    slots: IntArray
    region: Region
    rows: IntArray


class Stop(Struct, frozen=True, tag=True):
    pass


class Done(Struct, frozen=True, tag=True):
    id: int
    info: RunnerInfo | None = None  # for `Start`
    result: StepResult | None = None  # for `Run`, from the first rank of the last stage
    error: str | None = None  # for `Copy`


class Failed(Struct, frozen=True, tag=True):
    """The rank cannot go on, and the others may be waiting for it in a collective."""

    cause: str


ToRank: TypeAlias = Start | Run | Copy | Stop
FromRank: TypeAlias = Done | Failed


def frame(message: Struct) -> bytes:
    data = msgpack.encode(message, enc_hook=lambda array: array.astype("<i4", copy=False).tobytes())
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


class Pipe:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, kind: Any) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._decoder = msgpack.Decoder(kind, dec_hook=lambda _, data: np.frombuffer(data, "<i4").astype(np.int32))
        self._sending = threading.Lock()

    def send(self, framed: bytes) -> None:
        """It is for the receiving thread to notice that the other end is gone."""
        with self._sending, suppress(OSError):
            self._connection.sendall(framed)

    def receive(self) -> Any:
        """None at the end of the stream."""
        with suppress(OSError):
            size = int.from_bytes(self._reader.read(_HEADER_BYTES), "little")
            if size and len(data := self._reader.read(size)) == size:
                return self._decoder.decode(data)
        return None

    def hang_up(self) -> None:
        """Wakes every thread that waits on this pipe, at either end."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()
