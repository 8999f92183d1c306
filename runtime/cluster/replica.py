"""The Ray Serve deployment: an actor that owns one core, and relays the bytes of its socket without reading them.

- The front attaches to it once. When its core or that stream ends it fails its health check, and Serve replaces it.
- Serve sends a call to any replica that it likes, so its calls only find replicas and carry the stream out of them.
  Commands are meant for one replica, and go straight to its actor.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ray
from ray import serve

from runtime.errors import ConfigError
from runtime.front.link import Link
from runtime.model.config import resolve

HEALTH_CHECK_S = 1.0

_ORPHANED_CHECKS = 60  # after so many health checks without a roll call, the front is taken to be dead


class ReplicaGreeting(NamedTuple):
    id: str
    actor: Any
    folder: str | ConfigError  # where this node has the model, or why it has none


class _RawLink(Link):
    """A link that leaves the messages encoded."""

    def __init__(self) -> None:
        super().__init__(on_events=lambda _: None, on_lost=lambda _: self._readable.set())
        self._readable = asyncio.Event()
        self._output = bytearray()
        self.has_spoken = False

    def data_received(self, data: bytes) -> None:
        self.has_spoken = True
        self._output += data
        self._readable.set()

    def write(self, data: bytes) -> None:
        if self.alive:
            self._transport.write(data)

    async def read(self) -> bytes:
        """All that has come since the last read, so a slow stream carries fewer and larger pieces. Empty at the end."""
        while not self._output and self.alive:
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._output)
        self._output.clear()
        return data


class Replica:
    """The class's name is the deployment's, which operators give to Serve's scaling API."""

    async def __init__(  # type: ignore[misc]
        self, model_path: str, load_format: str, context_length: int | None, has_ranks: bool
    ) -> None:
        self._context = serve.get_replica_context()
        self._loop = asyncio.get_running_loop()
        self._is_attached = False
        self._checks_since_roll_call = 0
        self._link = _RawLink()
        await self._link.open(has_ranks=has_ranks)
        self._folder: str | ConfigError
        try:
            self._folder = str(await asyncio.to_thread(resolve, model_path, load_format, context_length))
        except ConfigError as error:
            self._folder = error

    async def roll_call(self) -> str:
        self._checks_since_roll_call = 0
        return self._context.replica_tag

    async def attach(self) -> AsyncIterator[ReplicaGreeting | bytes]:
        """Yields a greeting, and then all that the core says. Yields nothing if the front is attached already."""
        if self._is_attached:
            return
        self._is_attached = True
        try:
            yield ReplicaGreeting(self._context.replica_tag, ray.get_runtime_context().current_actor, self._folder)
            while data := await self._link.read():
                yield data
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
