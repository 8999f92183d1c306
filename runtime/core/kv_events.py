"""`--kv-events-config`: which blocks are on the device, told over ZeroMQ in vLLM's format, for other people's routers.

- A block counts as stored while its last token is on the device. Its parent is stored before it, and removed after it.
- The step loop only notes references to keys. Hashing, encoding and sending happen in a thread.
- Events carry token ids, so the default address is on loopback.
"""

import logging
import re
import threading
import time
from collections import deque
from queue import Empty, SimpleQueue
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from radix.hashing import BlockHasher
from radix.tokens import BLOCK_TOKENS, WIDTH, Owner, Scope, unpack
from radix.tree.nodes import Node
from runtime.errors import ConfigError

log = logging.getLogger("radixserve")

_MEDIUM = "GPU"  # routers know the fastest tier by this name, whatever the device
_REPLAY_POLL_S = 0.05
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)
_OWN_ADDRESS = re.compile(r"ipc://|tcp://(\*|0\.0\.0\.0|\[::1?\]|127\.[\d.]+|localhost):")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool | None = None  # None: bind an address of this machine, and connect to any other
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Annotated[int, Meta(ge=0, lt=2**31)] = 10_000
    hwm: Annotated[int, Meta(ge=0, lt=2**31)] = 100_000
    max_queue_size: int = 0  # vLLM's; accepted, and of no use here


class _Change(NamedTuple):
    stored: bool
    edges: list[tuple[Owner, bytes]]  # from the node up to the root
    first: int  # blocks
    last: int


class Publisher:
    """Is told of changes by the tree. `send` makes one batch of those since the last."""

    def __init__(self, settings: Settings, replica: int) -> None:
        try:
            import zmq
        except ImportError:
            raise ConfigError("--kv-events-config needs ZeroMQ: pip install 'radixserve[cluster]'") from None
        self._topic = settings.topic.encode()
        self._replica = replica
        self._changes: list[_Change | None] = []  # None: all is cleared
        self._batches: SimpleQueue[tuple[float, list[_Change | None]] | None] = SimpleQueue()
        self._sent: deque[tuple[bytes, bytes]] = deque(maxlen=settings.buffer_steps if settings.replay_endpoint else 0)
        self._num_sent = 0
        self._hasher = BlockHasher()
        self._context = zmq.Context()
        self._replay = None
        try:
            self._socket = self._context.socket(zmq.PUB)
            self._socket.sndhwm = settings.hwm
            address = _address(settings.endpoint, replica)
            self._socket.ipv6 = "[" in address
            binds = _OWN_ADDRESS.match(address) if settings.bind is None else settings.bind
            (self._socket.bind if binds else self._socket.connect)(address)
            if settings.replay_endpoint:
                self._replay = self._context.socket(zmq.ROUTER)
                self._replay.sndhwm = 2 * settings.buffer_steps + 2  # beyond it, ZeroMQ would drop the end of a replay
                address = _address(settings.replay_endpoint, replica)
                self._replay.ipv6 = "[" in address
                self._replay.bind(address)
        except (zmq.ZMQError, ConfigError) as error:
            self._context.destroy(0)
            raise ConfigError(f"--kv-events-config: cannot use an endpoint: {error}") from None
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()
        self.cleared()  # a router may still know what an earlier process had

    def changed(self, root: Node, node: Node, start: int, stored: bool) -> None:
        first, last, edges = start // BLOCK_TOKENS, node.end // BLOCK_TOKENS, []
        if first < last:
            while node.parent:
                edges.append((node.owner, node.key))
                node = node.parent
            if node is root:  # else it was flushed, and only waits for its last user
                self._changes.append(_Change(stored, edges, first, last))

    def cleared(self) -> None:
        self._changes = [None]

    def send(self) -> None:
        if self._changes:
            changes, self._changes = self._changes, []
            if self._thread.is_alive():
                self._batches.put((time.time(), changes))

    def close(self) -> None:
        self.send()
        self._batches.put(None)
        self._thread.join()
        self._context.destroy(linger=500)

    def _run(self) -> None:
        while True:
            while self._replay and self._replay.poll(0):
                self._answer(self._replay)
            try:
                batch = self._batches.get(timeout=_REPLAY_POLL_S if self._replay else None)
            except Empty:
                continue
            if batch is None:
                return
            timestamp, changes = batch
            payload = msgspec.msgpack.encode([timestamp, [self._event(change) for change in changes], self._replica])
            number, self._num_sent = self._num_sent.to_bytes(8, "big"), self._num_sent + 1
            self._socket.send_multipart([self._topic, number, payload])
            self._sent.append((number, payload))

    def _answer(self, replay: Any) -> None:
        client, *request = replay.recv_multipart()
        if [len(frame) for frame in request] != [0, 8]:
            log.warning("a request to replay KV events was not an empty frame and an 8-byte number")
            return
        for number, payload in self._sent:
            if number >= request[1]:
                replay.send_multipart([client, b"", self._topic, number, payload])
        replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])

    def _event(self, change: _Change | None) -> dict[str, Any]:
        if change is None:
            return {"type": "AllBlocksCleared"}
        stored, edges, first, last = change
        key = b"".join([key for _, key in reversed(edges)])[: last * BLOCK_TOKENS * WIDTH]
        (namespace, tenant), public = edges[0][0], sum(len(key) for owner, key in edges if owner[1] is None) // WIDTH
        digests = self._hasher.hashes(key, Scope(tenant or "", namespace, public))
        hashes = [int.from_bytes(digest[-8:], "big") for digest in digests]
        if not stored:
            return {"type": "BlockRemoved", "block_hashes": hashes[first:][::-1], "medium": _MEDIUM}
        return {
            "type": "BlockStored",
            "block_hashes": hashes[first:],
            "parent_block_hash": hashes[first - 1] if first else None,
            "token_ids": unpack(key)[first * BLOCK_TOKENS :].tolist(),
            "block_size": BLOCK_TOKENS,
            "lora_id": None,
            "medium": _MEDIUM,
            "lora_name": None,
        }


def open_publisher(flag: str | None, replica: int) -> Publisher | None:
    if flag is None:
        return None
    try:
        settings = msgspec.json.decode(flag, type=Settings)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"--kv-events-config takes a JSON object, like '{{}}' for the defaults: {error}") from None
    return Publisher(settings, replica) if settings.enable_kv_cache_events and settings.publisher == "zmq" else None


def _address(endpoint: str, replica: int) -> str:
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{replica}" if replica else endpoint
    match = re.fullmatch(r"tcp://(.+):(\d{1,5})", endpoint)
    if not match or not 0 < int(match[2]) <= 65535 - replica:
        raise ConfigError(f"{endpoint!r} is neither tcp://HOST:PORT nor ipc://PATH")
    return f"tcp://{'127.0.0.1' if match[1] == 'localhost' else match[1]}:{int(match[2]) + replica}"
