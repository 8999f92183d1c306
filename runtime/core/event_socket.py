"""The ZeroMQ side of `--kv-events-config`: numbered messages to subscribers, and a replay for those who missed some.

Events carry token ids, so the default address is on loopback.
"""

import logging
import re
from collections import deque
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.errors import ConfigError

log = logging.getLogger("radixserve")

_NUMBER_BYTES = 8
_END_OF_REPLAY = (-1).to_bytes(_NUMBER_BYTES, "big", signed=True)
_OWN_ADDRESS = re.compile(r"ipc://|tcp://(\*|0\.0\.0\.0|\[::1?\]|127\.[\d.]+|localhost):")
_LINGER_MS = 500  # how long closing waits for the last messages to leave


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The flag's JSON, with vLLM's names."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool | None = None  # None: bind an address of this machine, and connect to any other
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Annotated[int, Meta(ge=0, lt=2**31)] = 10_000  # the messages that are kept for a replay
    hwm: Annotated[int, Meta(ge=0, lt=2**31)] = 100_000  # the messages that may wait for a slow subscriber
    max_queue_size: int = 0  # accepted because vLLM has it, but not used


class EventSocket:
    """Only one thread at a time may use it."""

    def __init__(self, settings: Settings, replica: int) -> None:
        try:
            import zmq
        except ImportError:
            raise ConfigError("--kv-events-config needs ZeroMQ: pip install 'radixserve[cluster]'") from None
        self.replays = bool(settings.replay_endpoint)
        self._topic = settings.topic.encode()
        self._num_sent = 0
        self._history: deque[tuple[bytes, bytes]] = deque(maxlen=settings.buffer_steps if self.replays else 0)
        self._context = zmq.Context()
        try:
            self._events = self._context.socket(zmq.PUB)
            _attach(self._events, _address(settings.endpoint, replica), settings.hwm, bind=settings.bind)
            if settings.replay_endpoint:
                self._replay = self._context.socket(zmq.ROUTER)
                max_queued = 2 * settings.buffer_steps + 2  # with less, ZeroMQ could drop the end of a replay
                _attach(self._replay, _address(settings.replay_endpoint, replica), max_queued, bind=True)
        except (zmq.ZMQError, ConfigError) as error:
            self._context.destroy(linger=0)
            raise ConfigError(f"--kv-events-config: cannot use an endpoint: {error}") from None

    def publish(self, payload: bytes) -> None:
        number = self._num_sent.to_bytes(_NUMBER_BYTES, "big")
        self._num_sent += 1
        self._events.send_multipart([self._topic, number, payload])
        self._history.append((number, payload))

    def answer_replays(self) -> None:
        """Answer the requests that have arrived. Each names the first message that it wants."""
        while self.replays and self._replay.poll(0):
            client, *request = self._replay.recv_multipart()
            if [len(frame) for frame in request] == [0, _NUMBER_BYTES]:
                self._replay_to(client, first=request[1])
            else:
                log.warning("a request to replay KV events was not an empty frame and an 8-byte number")

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MS)

    def _replay_to(self, client: bytes, first: bytes) -> None:
        for number, payload in self._history:
            if number >= first:  # big-endian, so the bytes compare as the numbers do
                self._replay.send_multipart([client, b"", self._topic, number, payload])
        self._replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


def _attach(socket: Any, address: str, max_queued: int, *, bind: bool | None) -> None:
    socket.sndhwm = max_queued
    socket.ipv6 = "[" in address
    if bind is None:
        bind = bool(_OWN_ADDRESS.match(address))
    if bind:
        socket.bind(address)
    else:
        socket.connect(address)


def _address(endpoint: str, replica: int) -> str:
    """Each replica has an address of its own: the next port, or the path with a suffix."""
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{replica}" if replica else endpoint
    match = re.fullmatch(r"tcp://(?P<host>.+):(?P<port>\d{1,5})", endpoint)
    if not match or not 0 < int(match["port"]) <= 65535 - replica:
        raise ConfigError(f"{endpoint!r} is neither tcp://HOST:PORT nor ipc://PATH")
    host = "127.0.0.1" if match["host"] == "localhost" else match["host"]
    return f"tcp://{host}:{int(match['port']) + replica}"
