"""The service's end of the socket to the core, and the core's lifetime."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from msgspec import msgpack

from runtime import wire
from runtime.errors import EngineError
from runtime.scheduling.request import Event
from runtime.scheduling.step import Runner

_STOPPED = "the engine has stopped; if that was not asked for, its log has the cause"
_EXIT_S = 30.0  # how long the core may take to end its step, finish its writes and leave


class Cores(Protocol):
    """What a service needs of a `Link`. A fleet of replicas offers the same."""

    stopped: asyncio.Event

    @property
    def alive(self) -> bool: ...

    async def open(self, runner: Runner | None, *, has_ranks: bool = False) -> None: ...

    def send(self, command: wire.Abort) -> None: ...

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any: ...

    async def close(self, *, patient: bool = True) -> None: ...


Connect: TypeAlias = Callable[[Callable[[list[Event]], None], Callable[[EngineError], None]], Cores]


class Link(asyncio.Protocol):
    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        self.stopped = asyncio.Event()
        self._on_events = on_events
        self._on_lost = on_lost
        self._unframer = wire.Unframer(wire.Events | wire.Reply)
        self._calls: deque[asyncio.Future[wire.Reply]] = deque()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._transport: asyncio.Transport

    async def open(self, runner: Runner | None, *, has_ranks: bool = False) -> None:
        """Start the core in a process, or in a thread around a runner that is given."""
        ours, theirs = socket.socketpair()
        if runner:
            from runtime.core.loop import serve

            self._thread = threading.Thread(target=serve, args=(theirs, lambda *_: runner), daemon=True)
            self._thread.start()
        else:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "runtime.core.loop", str(theirs.fileno()), *["--ranks"] * has_ranks],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C and a notebook's interrupt are for the front alone
                )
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
        self._calls.append(future := asyncio.get_running_loop().create_future())
        reply = await future
        if reply.error is not None:
            raise error(reply.error)
        return msgpack.decode(reply.value, type=kind)

    async def close(self, *, patient: bool = True) -> None:
        self.disconnect()
        await self.stopped.wait()
        deadline = time.monotonic() + _EXIT_S * patient
        while self._is_running() and time.monotonic() < deadline:  # polled, as an exiting interpreter starts no thread
            await asyncio.sleep(0.01)
        if self._process:
            self._process.kill()
            self._process.wait()

    def _is_running(self) -> bool:
        return self._process.poll() is None if self._process else bool(self._thread and self._thread.is_alive())

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if isinstance(message, wire.Events):
                self._on_events(message.events)
            elif not (future := self._calls.popleft()).done():
                future.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        for future in self._calls:
            if not future.done():
                future.set_exception(EngineError(_STOPPED))
        self._on_lost(EngineError(_STOPPED))
