"""The Ray Serve deployment: an actor that owns one core, and relays the bytes of its socket without reading them.

- The front attaches to it once. When its core or that stream ends it fails its health check, and Serve replaces it.
- Serve sends a call to any replica that it likes, so its calls only find replicas and carry the stream out of them.
  Commands are meant for one replica, and go straight to its actor.
- The stream also carries the replica's log, so that the front writes it like its own.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ray
from ray import serve

from runtime import logs
from runtime.errors import ConfigError
from runtime.front.link import Link
from runtime.model.config import resolve
from runtime.wire.process import comes_true

log = logging.getLogger("radixserve")

HEALTH_CHECK_S = 1.0

_ORPHANED_CHECKS = 60  # after so many health checks without a roll call, the front is taken to be dead
_LAST_WORDS_S = 0.5  # a core that fails closes its socket first, and logs the cause after that
_MAX_UNSENT_LOGS = 10_000


class ReplicaGreeting(NamedTuple):
    id: str
    actor: Any
    folder: str | ConfigError  # where this node has the model, or why it has none


class ReplicaLog(NamedTuple):
    level: int
    text: str


class _RawLink(Link):
    """A link that leaves the messages encoded."""

    def __init__(self) -> None:
        super().__init__(on_events=lambda _: None, on_lost=lambda _: self._readable.set())
        self._readable = asyncio.Event()
        self._output = bytearray()
        self._logs: deque[ReplicaLog] = deque(maxlen=_MAX_UNSENT_LOGS)
        self.has_spoken = False

    def data_received(self, data: bytes) -> None:
        self.has_spoken = True
        self._output += data
        self._readable.set()

    def write(self, data: bytes) -> None:
        if self.alive:
            self._transport.write(data)

    def add_log(self, record: ReplicaLog) -> None:
        self._logs.append(record)
        self._readable.set()

    async def read(self) -> AsyncIterator[ReplicaLog | bytes]:
        """Each piece is all that has come since the last, so a slow stream carries fewer and larger ones."""
        while self.alive or self._output:
            self._readable.clear()
            if self._output:
                data = bytes(self._output)
                self._output.clear()
                yield data
            while self._logs:
                yield self._logs.popleft()
            if self.alive:
                await self._readable.wait()
        await comes_true(self._has_ended, _LAST_WORDS_S)
        while self._logs:
            yield self._logs.popleft()


class _StreamHandler(logging.Handler):
    """Puts the records of any thread into a link's stream."""

    def __init__(self, link: _RawLink) -> None:
        super().__init__()
        self._link = link
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._link.add_log, ReplicaLog(record.levelno, self.format(record)))


class Replica:
    """The class's name is the deployment's, which operators give to Serve's scaling API."""

    async def __init__(  # type: ignore[misc]
        self,
        model_path: str,
        load_format: str,
        context_length: int | None,
        tokenizer_path: str | None,
        revision: str | None,
        has_ranks: bool,
    ) -> None:
        self._context = serve.get_replica_context()
        self._loop = asyncio.get_running_loop()
        self._is_attached = False
        self._checks_since_roll_call = 0
        self._link = _RawLink()
        log.setLevel(logging.DEBUG)  # the front chooses what to keep
        log.addHandler(_StreamHandler(self._link))
        log.addHandler(logs.BackgroundHandler())  # for Ray's own log files, which outlast the stream
        await self._link.open(has_ranks=has_ranks)
        self._folder: str | ConfigError
        try:
            folder = await asyncio.to_thread(resolve, model_path, load_format, context_length, tokenizer_path, revision)
            self._folder = str(folder)
        except ConfigError as error:
            self._folder = error

    async def roll_call(self) -> str:
        self._checks_since_roll_call = 0
        return self._context.replica_tag

    async def attach(self) -> AsyncIterator[ReplicaGreeting | ReplicaLog | bytes]:
        """Yields a greeting, and then all that the core says. Yields nothing if the front is attached already."""
        if self._is_attached:
            return
        self._is_attached = True
        try:
            yield ReplicaGreeting(self._context.replica_tag, ray.get_runtime_context().current_actor, self._folder)
            async for piece in self._link.read():
                yield piece
        finally:
            self._link.disconnect()

    async def check_health(self) -> None:
        self._checks_since_roll_call += 1
        if self._checks_since_roll_call > _ORPHANED_CHECKS:
            # The front was killed, and nobody else can use these replicas.
            await asyncio.to_thread(serve.delete, self._context.app_name, _blocking=False)
        if not self._link.alive:
            raise RuntimeError("the engine's process has ended")

    async def __del__(self) -> None:
        await self._link.close(patient=self._link.has_spoken)  # a core that is still loading has nothing to save


def deliver(_: object, data: bytes | None) -> None:
    """Runs in a replica's actor, and passes bytes to its core. None hangs up."""
    replica: Any = serve.get_replica_context().servable_object
    link: _RawLink = replica._link
    if data is None:
        replica._loop.call_soon_threadsafe(link.disconnect)
    else:
        replica._loop.call_soon_threadsafe(link.write, data)


def end_stuck_core(_: object) -> list[str]:
    """Runs in a replica's actor. Kills its core, and returns where its processes were."""
    replica: Any = serve.get_replica_context().servable_object
    return asyncio.run_coroutine_threadsafe(replica._link.end_stuck_core(), replica._loop).result()
