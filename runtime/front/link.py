"""The front's connection to one core: it starts the core, sends it commands, and passes on its events."""

import asyncio
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from msgspec import msgpack

from runtime import wire
from runtime.errors import EngineError
from runtime.scheduling.request import Event
from runtime.wire.process import Child, kill, spawn

_STOPPED = "the engine has stopped; if that was not asked for, its log has the cause"
_EXIT_S = 30.0  # how long the core may take to end its step, finish its writes and leave

# A function that is a whole core, given its end of the socket. It lets tests run one in a thread, with no torch.
ThreadCore: TypeAlias = Callable[[socket.socket], None]


class Cores(Protocol):
    """What a service needs of a `Link`. A fleet of replicas offers the same."""

    stopped: asyncio.Event

    @property
    def alive(self) -> bool: ...

    async def open(self, core: ThreadCore | None = None, *, has_ranks: bool = False) -> None: ...

    def send(self, command: wire.Abort) -> None: ...

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any: ...

    async def close(self, *, patient: bool = True) -> None: ...


# Makes the `Cores` of a service from its two callbacks, `on_events` and `on_lost`.
Connect: TypeAlias = Callable[[Callable[[list[Event]], None], Callable[[EngineError], None]], Cores]


class Link(asyncio.Protocol):
    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        self.stopped = asyncio.Event()
        self._on_events = on_events
        self._on_lost = on_lost
        self._unframer = wire.Unframer(wire.Events | wire.Reply)
        self._calls: deque[asyncio.Future[wire.Reply]] = deque()
        self._process: Child | None = None
        self._thread: threading.Thread | None = None
        self._transport: asyncio.Transport

    async def open(self, core: ThreadCore | None = None, *, has_ranks: bool = False) -> None:
        """Start the core's process, or run `core` in a thread if it is given."""
        if core:
            ours, theirs = socket.socketpair()
            self._thread = threading.Thread(target=core, args=(theirs,), daemon=True)
            self._thread.start()
        else:
            arguments = ["--ranks"] if has_ranks else []
            self._process, ours = spawn("runtime.core", *arguments)
        await asyncio.get_running_loop().create_connection(lambda: self, sock=ours)

    @property
    def alive(self) -> bool:
        return not self.stopped.is_set()

    def disconnect(self) -> None:
        self._transport.abort()

    def send(self, command: wire.Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(command))

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any:
        """Send a command, and decode its reply as `kind`. The core answers between two steps."""
        if self._transport.is_closing():
            raise EngineError(_STOPPED)
        self.send(command)
        future = asyncio.get_running_loop().create_future()
        self._calls.append(future)
        reply = await future
        if reply.error is not None:
            raise error(reply.error)
        return msgpack.decode(reply.value, type=kind)

    async def close(self, *, patient: bool = True) -> None:
        """Hang up, which ends the core. If `patient`, it gets time to finish its writes before it is killed."""
        self.disconnect()
        await self.stopped.wait()
        if patient:
            deadline = time.monotonic() + _EXIT_S
            # This polls, because an interpreter that is exiting cannot start a thread to wait in.
            while self._is_running() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        if self._process:
            kill(self._process)

    def _is_running(self) -> bool:
        if self._process:
            return self._process.poll() is None
        return self._thread is not None and self._thread.is_alive()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if isinstance(message, wire.Events):
                self._on_events(message.events)
                continue
            future = self._calls.popleft()
            if not future.done():  # its caller may have been cancelled
                future.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        for future in self._calls:
            if not future.done():
                future.set_exception(EngineError(_STOPPED))
        self._on_lost(EngineError(_STOPPED))
