"""What crosses the socket between the core and the encoder: a `Load`, then one `PromptImage` after another.

Each gets one answer. An answer is not a msgpack record, because features may be hundreds of megabytes, and the core's
steps would wait for the GIL while those were copied. The kernel writes them straight into their `bytes` instead.
"""

import socket
import struct
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct

from runtime.config import Config

_HEADER = struct.Struct("<BQ")  # an answer's kind and its length


class Load(Struct, frozen=True):
    config: Config
    folder: str
    processor_class: str  # this and the next are as in `Sight`
    processor_settings: dict[str, Any]


class Kind(IntEnum):
    DONE = 0  # the body is the features, or for a `Load` the arithmetic. In all others it is the cause
    REFUSED = 1  # the image is at fault
    FAILED = 2
    BROKEN = 3  # and the process cannot be trusted with another image


class Answer(NamedTuple):
    kind: Kind
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()


def send_answer(connection: socket.socket, answer: Answer) -> None:
    connection.sendall(_HEADER.pack(answer.kind, len(answer.body)))
    connection.sendall(answer.body)


def receive_answer(connection: socket.socket) -> Answer:
    """Raises `OSError` if the other end has gone."""
    kind, size = _HEADER.unpack(_receive(connection, _HEADER.size))
    return Answer(Kind(kind), _receive(connection, size))


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # it takes one round, unless a signal comes
        piece = connection.recv(size - len(data), socket.MSG_WAITALL)
        if not piece:
            raise ConnectionResetError
        data += piece
    return data
