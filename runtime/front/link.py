"""The front's connection to one core: it starts the core, sends it commands, and passes on its events.

It also watches the core. One that is stuck is cut off like one that has died, and then asked where it is, and killed.
"""

import asyncio
import logging
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from msgspec import msgpack

from runtime import wire
from runtime.errors import EngineError
from runtime.front.watchdog import StuckError, Watchdog
from runtime.scheduling.request import Event
from runtime.wire.process import Child, comes_true, spawn

log = logging.getLogger("radixserve")

_STOPPED = "the engine has stopped; if that was not asked for, its log has the cause"
_STUCK = "the engine was stuck, and has been stopped; its log says where"
_EXIT_S = 30.0  # how long the core may take to end its step, finish its writes and leave
_KILL_S = 10.0  # a process that hangs in a driver outlasts even a kill

# A function that is a whole core, given its end of the socket. It lets tests run one in a thread, with no torch.
ThreadCore: TypeAlias = Callable[[socket.socket], None]


class Cores(Protocol):
    """What a service needs of a `Link`. A fleet of replicas offers the same."""

    stopped: asyncio.Event

    @property
    def alive(self) -> bool: ...

    async def open(self, core: ThreadCore | None = None, *, has_ranks: bool = False) -> None: ...

    def send(self, command: wire.Abort | wire.QueuePrewarm) -> None: ...

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any: ...

    async def close(self, *, patient: bool = True) -> None: ...


# Makes the `Cores` of a service from its two callbacks, `on_events` and `on_lost`.
Connect: TypeAlias = Callable[[Callable[[list[Event]], None], Callable[[EngineError], None]], Cores]


class Link(asyncio.Protocol):
    def __init__(
        self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None], name: str = "core"
    ) -> None:
        self.name = name
        self.stopped = asyncio.Event()
        # Kills the core, and returns where its processes were. A transport to another machine puts its own here.
        self.end_stuck_core: Callable[[], Awaitable[list[str]]] | None = None
        self._on_events = on_events
        self._on_lost = on_lost
        self._unframer = wire.Unframer(wire.Events | wire.Reply | wire.Pong)
        self._calls: deque[asyncio.Future[wire.Reply]] = deque()
        self._process: Child | None = None
        self._thread: threading.Thread | None = None
        self._watchdog: Watchdog | None = None
        self._ending_stuck: asyncio.Task[None] | None = None
        self._transport: asyncio.Transport

    async def open(self, core: ThreadCore | None = None, *, has_ranks: bool = False) -> None:
        """Start the core's process, or run `core` in a thread if it is given."""
        if core:
            ours, theirs = socket.socketpair()
            self._thread = threading.Thread(target=core, args=(theirs,), daemon=True)
            self._thread.start()
        else:
            arguments = ["--ranks"] if has_ranks else []
            self._process, ours = spawn("runtime.core", *arguments, name=self.name)
            self.end_stuck_core = self._process.end_stuck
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
            raise self._failure()
        self.send(command)
        future = asyncio.get_running_loop().create_future()
        self._calls.append(future)
        reply = await future
        if reply.error is not None:
            raise error(reply.error)
        if isinstance(command, wire.Start) and self.alive:  # loading may take any time, so the watch begins only now
            self._watchdog = Watchdog(command.config.watchdog_timeout, lambda: self.send(wire.Ping()), self._give_up)
        return msgpack.decode(reply.value, type=kind)

    async def close(self, *, patient: bool = True) -> None:
        """Hang up, which ends the core. If `patient`, it gets time to finish its writes before it is killed."""
        self.disconnect()
        await self.stopped.wait()
        if self._ending_stuck:
            await asyncio.shield(self._ending_stuck)
        elif patient and not await comes_true(self._has_ended, _EXIT_S):
            log.error("%s has not ended within %g s, so it is killed", self.name, _EXIT_S)
            await self._end_stuck()
        if self._process:
            self._process.kill()
            await comes_true(self._has_ended, _KILL_S)
            self._process.release()

    def _has_ended(self) -> bool:
        if self._process:
            return self._process.poll() is not None
        return self._thread is None or not self._thread.is_alive()

    def _give_up(self) -> None:
        assert self._watchdog
        log.error("%s is stuck: no answer for %g s (--watchdog-timeout)", self.name, self._watchdog.timeout_s)
        self._ending_stuck = asyncio.create_task(self._end_stuck())
        self.disconnect()

    async def _end_stuck(self) -> None:
        if self.end_stuck_core:
            for report in await self.end_stuck_core():
                log.error("%s", report)

    def _failure(self) -> EngineError:
        return StuckError(_STUCK) if self._ending_stuck else EngineError(_STOPPED)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._watchdog:
            self._watchdog.note_message()
        for message in self._unframer.feed(data):
            if isinstance(message, wire.Events):
                self._on_events(message.events)
            elif isinstance(message, wire.Reply):
                future = self._calls.popleft()
                if not future.done():  # its caller may have been cancelled
                    future.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        if self._watchdog:
            self._watchdog.stop()
        for future in self._calls:
            if not future.done():
                future.set_exception(self._failure())
        self._on_lost(self._failure())
