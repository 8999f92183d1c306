"""The Ray Serve deployment: an actor that owns one core, and passes the bytes of its socket on unread.

- It is attached once in its life. When its core or its stream ends it reports itself ill, and Serve replaces it.
- Serve's own calls go to whichever replica it likes, so they only find replicas and carry the stream out of them.
  Commands are for one replica, and go straight to its actor.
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

_ORPHANED_CHECKS = 60  # health checks with no roll call between them


class Greeting(NamedTuple):
    id: str
    actor: Any
    folder: str | ConfigError  # where this node has the model


class _Pipe(Link):
    def __init__(self) -> None:
        super().__init__(lambda _: None, lambda _: self._readable.set())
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
        data, self._output = bytes(self._output), bytearray()
        return data


class Replica:
    async def __init__(self, model_path: str, load_format: str, has_ranks: bool) -> None:  # type: ignore[misc]
        _listen_as_the_node_does()
        self._context = serve.get_replica_context()
        self._loop = asyncio.get_running_loop()
        self._attached = False
        self._lonely_checks = 0
        self._pipe = _Pipe()
        await self._pipe.open(None, has_ranks=has_ranks)
        self._folder: str | ConfigError
        try:
            self._folder = str(await asyncio.to_thread(resolve, model_path, load_format))
        except ConfigError as error:
            self._folder = error

    async def roll_call(self) -> str:
        self._lonely_checks = 0
        return self._context.replica_tag

    async def attach(self) -> AsyncIterator[Greeting | bytes]:
        """A greeting, and then all that the core says. Nothing, if somebody is attached already."""
        if self._attached:
            return
        self._attached = True
        try:
            yield Greeting(self._context.replica_tag, ray.get_runtime_context().current_actor, self._folder)
            while data := await self._pipe.read():
                yield data
        finally:
            self._pipe.disconnect()

    async def check_health(self) -> None:
        self._lonely_checks += 1
        if self._lonely_checks > _ORPHANED_CHECKS:  # the front was killed, and nobody else can use us
            await asyncio.to_thread(serve.delete, self._context.app_name, _blocking=False)
        if not self._pipe.alive:
            raise RuntimeError("the engine's process has ended")

    async def __del__(self) -> None:
        await self._pipe.close(patient=self._pipe.has_spoken)  # a core that is still loading has nothing to save


def _listen_as_the_node_does() -> None:
    """Serve opens a port in each replica on every interface, with no option, even where Ray itself is on loopback."""
    from ray.serve._private import replica

    add_port, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, asked: add_port(server, address if asked == "[::]:0" else asked)


def deliver(_: object, data: bytes | None) -> None:
    """Runs in a replica's actor: pass bytes to its core, or with None hang up."""
    replica: Any = serve.get_replica_context().servable_object
    pipe: _Pipe = replica._pipe
    replica._loop.call_soon_threadsafe(pipe.disconnect if data is None else lambda: pipe.write(data))
