"""The framing on every socket between the server's processes: a msgpack record behind its length, in 4 bytes.

`frame` and `Unframer` do no I/O, so they serve an event loop. `Channel` puts them on a blocking socket.
"""

import socket
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import Struct, msgpack

from radix.tokens import IntArray

_HEADER_BYTES = 4
_READ_BYTES = 2**18


def _encode_array(array: IntArray) -> bytes:
    return array.astype("<i4", copy=False).tobytes()


def _decode_array(_type: type, data: bytes) -> IntArray:
    # The copy makes the array writable, which torch asks for.
    return np.frombuffer(data, "<i4").astype(np.int32)


def frame(message: Struct) -> bytes:
    data = msgpack.encode(message, enc_hook=_encode_array)
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


class Unframer:
    """Takes a stream in any pieces, and gives back whole messages of the type `kind`."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgpack.Decoder(kind, dec_hook=_decode_array).decode
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages


class Channel:
    """One end of a blocking socket, on which messages of the type `kind` arrive.

    Any thread may send. One thread receives, and it is the one that learns when the other end has gone.
    """

    def __init__(self, connection: socket.socket, kind: Any) -> None:
        self.connection = connection
        self._unframer = Unframer(kind)
        self._read_buffer = memoryview(bytearray(_READ_BYTES))
        self._received: deque[Any] = deque()
        self._send_lock = threading.Lock()

    def send(self, message: Struct) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        """Send what `frame` returned, so that a broadcast encodes its message once."""
        with self._send_lock, suppress(OSError):
            self.connection.sendall(data)

    def receive(self) -> Any:
        """Wait for the next message. Returns None at the end of the stream."""
        try:
            while not self._received:
                self._read()
        except OSError:
            return None
        return self._received.popleft()

    def receive_available(self) -> list[Any]:
        """Read a socket that polled as readable. Raises `ConnectionError` at the end of the stream."""
        self._read()
        messages = list(self._received)
        self._received.clear()
        return messages

    def hang_up(self) -> None:
        """Wake every thread that waits on this socket, at either end."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        size = self.connection.recv_into(self._read_buffer)
        if not size:
            raise ConnectionResetError
        self._received.extend(self._unframer.feed(self._read_buffer[:size]))
