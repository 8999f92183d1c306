"""`--kv-events-config`: tells other people's routers which blocks are on the device, in vLLM's format.

- A block counts as stored while its last token is on the device. Its parent is stored before it, and removed after it.
- Routers read token ids as unsigned. So an image's keys go out as numbers over 2**31, which no token has.
- The step loop only notes references to keys. Hashing, encoding and sending happen in a thread.
"""

import threading
import time
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import msgspec

from radix.hashing import BlockHasher
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope, unpack
from radix.tree.nodes import Node, path_to, scope_of
from runtime.core.event_socket import EventSocket, Settings
from runtime.errors import ConfigError

_MEDIUM = "GPU"  # routers know the fastest tier by this name, whatever the device
_REPLAY_POLL_S = 0.05


class _Change(NamedTuple):
    """The blocks of a prefix from `first_block` on were stored or removed."""

    stored: bool
    keys: list[bytes]  # of the nodes on its path; the nodes themselves change too soon for the thread to read them
    scope: Scope
    first_block: int


class _ChangeBatch(NamedTuple):
    timestamp: float
    cleared: bool  # the cache was flushed before these changes
    changes: list[_Change]


class Publisher:
    """The cache's listener. Each call of `send` makes one message of the changes since the last."""

    def __init__(self, settings: Settings, replica: int) -> None:
        self._socket = EventSocket(settings, replica)
        self._replica = replica
        self._hasher = BlockHasher()
        self._cleared = True  # a router may still know what an earlier process had
        self._changes: list[_Change] = []
        self._batches: SimpleQueue[_ChangeBatch | None] = SimpleQueue()  # None stops the thread
        self._thread = threading.Thread(target=self._run, name="kv-events", daemon=True)
        self._thread.start()

    def changed(self, node: Node, start: int, stored: bool) -> None:
        first_block = start // BLOCK_TOKENS
        if first_block < node.end // BLOCK_TOKENS:  # some block ends among these tokens
            path = path_to(node)
            self._changes.append(_Change(stored, [each.key for each in path], scope_of(path), first_block))

    def cleared(self) -> None:
        self._cleared = True
        self._changes = []

    def send(self) -> None:
        if not self._cleared and not self._changes:
            return
        if self._thread.is_alive():  # or the queue would grow without end
            self._batches.put(_ChangeBatch(time.time(), self._cleared, self._changes))
        self._cleared = False
        self._changes = []

    def close(self) -> None:
        self.send()
        self._batches.put(None)
        self._thread.join()
        self._socket.close()

    def _run(self) -> None:
        while True:
            self._socket.answer_replays()
            try:
                batch = self._batches.get(timeout=_REPLAY_POLL_S if self._socket.replays else None)
            except Empty:
                continue
            if batch is None:
                return
            events = [self._event(change) for change in batch.changes]
            if batch.cleared:
                events.insert(0, {"type": "AllBlocksCleared"})
            self._socket.publish(msgspec.msgpack.encode([batch.timestamp, events, self._replica]))

    def _event(self, change: _Change) -> dict[str, Any]:
        key = b"".join(change.keys)
        key = key[: len(key) - len(key) % (BLOCK_TOKENS * WIDTH)]  # whole blocks only
        digests = self._hasher.hashes(key, change.scope)
        first = change.first_block
        hashes = [_as_number(digest) for digest in digests[first:]]
        if not change.stored:
            return {"type": "BlockRemoved", "block_hashes": hashes[::-1], "medium": _MEDIUM}
        return {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": _as_number(digests[first - 1]) if first else None,
            "token_ids": unpack(key)[first * BLOCK_TOKENS :].view("uint32").tolist(),
            "block_size": BLOCK_TOKENS,
            "lora_id": None,
            "medium": _MEDIUM,
            "lora_name": None,
        }


def open_publisher(flag: str | None, replica: int) -> Publisher | None:
    """The publisher that `--kv-events-config` asks for, if it asks for one."""
    if flag is None:
        return None
    try:
        settings = msgspec.json.decode(flag, type=Settings)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"--kv-events-config takes a JSON object, like '{{}}' for the defaults: {error}") from None
    if not settings.enable_kv_cache_events or settings.publisher == "null":
        return None
    return Publisher(settings, replica)


def _as_number(digest: bytes) -> int:
    """The format names a block by 64 bits."""
    return int.from_bytes(digest[-8:], "big")
