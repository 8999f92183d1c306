"""Stands between a client's socket and uvicorn, and bounds the time and memory that the client can take.

- uvicorn sees one request at a time. It would queue any number of pipelined ones, and then miss a disconnect.
- Every wait for the client has a deadline. That for a body is kept by `Endpoint`, which reads it.
- When there are too many connections, the one that has kept the server waiting longest makes room.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from runtime.http.failures import error_response
from runtime.http.framing import Framer
from runtime.protocols.anthropic.conventions import ANTHROPIC
from runtime.protocols.caller import new_id

HEAD_TIMEOUT_S = 30.0  # from the connection's start, or from the first byte of a later request
KEEP_ALIVE_S = 75  # longer than clients' and load balancers' idle times, so that they are the ones to close
UNWANTED_BODY_S = 30.0  # many clients read an early reply only after they have sent the whole body
UNREAD_REPLY_S = 60.0
LINGER_S = 5.0  # for the last bytes of a connection to reach the client

_READ_AHEAD_BYTES = 64 * 2**10  # reading goes on during a reply, since only that shows a disconnect
_STATE_KEY = "radixserve.connection"


class Connections:
    """All those of one server."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.open: set[Connection] = set()
        self.waiting: OrderedDict[Connection, None] = OrderedDict()  # on their clients, the longest wait first


def reporting_replies(app: ASGIApp) -> ASGIApp:
    """The same app, which tells each connection when a reply has ended."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope["state"][_STATE_KEY].reply_ended()

    return answer


class _SharedTransport:
    """The socket as uvicorn sees it. Both it and the `Connection` may pause reading, and neither may undo the other."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._paused_by: set[str] = set()
        self.write = transport.write  # saves a detour for each event of a stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def close(self) -> None:
        if not self._transport.is_closing():  # after a second call, asyncio could no longer abort a TLS connection
            self._transport.close()

    def pause_reading(self, who: str = "uvicorn") -> None:
        if not self._paused_by and not self._transport.is_closing():
            self._transport.pause_reading()
        self._paused_by.add(who)

    def resume_reading(self, who: str = "uvicorn") -> None:
        if self._paused_by == {who} and not self._transport.is_closing():
            self._transport.resume_reading()
        self._paused_by.discard(who)


class _Deadline:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, delay_s: float, action: Callable[[], None]) -> None:
        self.clear()
        self._timer = asyncio.get_running_loop().call_later(delay_s, action)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class Connection(asyncio.Protocol):
    """uvicorn makes one for each client, with the keywords that its own protocol takes."""

    def __init__(self, connections: Connections, app_state: dict[str, Any], **keywords: Any) -> None:
        self._connections = connections
        self._uvicorn = HttpToolsProtocol(app_state=app_state | {_STATE_KEY: self}, **keywords)
        self._transport: Any
        self._framer = Framer()
        self._unread = bytearray()  # what uvicorn has not been given yet
        self._next_part: asyncio.Handle | None = None
        self._is_first_request = True
        self._is_replying = False
        self._is_ending = False
        self._read_deadline = _Deadline()
        self._write_deadline = _Deadline()

    def connection_made(self, transport: Any) -> None:
        self._transport = _SharedTransport(transport)
        self._uvicorn.connection_made(self._transport)
        self._read_deadline.set(HEAD_TIMEOUT_S, self._head_is_late)
        connections = self._connections
        connections.open.add(self)
        connections.waiting[self] = None
        if len(connections.open) > connections.limit:
            longest_waiting, _ = connections.waiting.popitem(last=False)
            if longest_waiting is self:
                message = f"all {connections.limit:,} connections are busy; retry later"
                self._send_error(HTTPException(503, message, {"retry-after": "1"}))
            longest_waiting.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_reading()
        self._read_deadline.clear()
        self._write_deadline.clear()
        self._connections.open.discard(self)
        self._connections.waiting.pop(self, None)
        self._uvicorn.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_ending:
            self._unread += data
            self._advance()

    def pause_writing(self) -> None:
        self._write_deadline.set(UNREAD_REPLY_S, self.abort)
        self._connections.waiting[self] = None
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._write_deadline.clear()
        if self._framer.is_complete:
            self._connections.waiting.pop(self, None)
        self._uvicorn.resume_writing()

    def abort(self) -> None:
        self._stop_reading()
        self._transport.abort()

    @property
    def has_sent_all(self) -> bool:
        """It is closing, and waits at most for the client's end of TLS, which an idle client does not send."""
        return self._transport.is_closing() and not self._transport.get_write_buffer_size()

    def reply_ended(self) -> None:
        self._is_replying = False
        if self._is_ending:
            return
        if self._framer.is_complete:
            self._await_next_request()
        else:
            self._read_deadline.set(UNWANTED_BODY_S, self._close)
        self._advance()

    def _advance(self) -> None:
        """Give uvicorn one part of the current request. If there is more, other connections get a turn first."""
        if self._has_part() and not self._next_part:
            try:
                self._pass_on_part()
            except HTTPException as error:
                self._refuse(error)
            if self._has_part():
                self._next_part = asyncio.get_running_loop().call_soon(self._take_next_turn)
        if len(self._unread) > _READ_AHEAD_BYTES:
            self._transport.pause_reading("connection")
        else:
            self._transport.resume_reading("connection")

    def _take_next_turn(self) -> None:
        self._next_part = None
        self._advance()

    def _has_part(self) -> bool:
        return bool(self._unread) and not self._framer.is_complete and not self._transport.is_closing()

    def _pass_on_part(self) -> None:
        framer = self._framer
        had_head = framer.has_head
        if not framer.has_bytes and not self._is_first_request:
            self._read_deadline.set(HEAD_TIMEOUT_S, self._head_is_late)
        self._uvicorn.data_received(framer.take(self._unread))
        if self._transport.is_closing():  # uvicorn has refused the request, as for a URL that it cannot parse
            self._close()
            return
        if framer.has_head and not had_head:
            self._is_replying = True
            self._read_deadline.clear()
        if framer.is_complete:
            if not self._write_deadline.is_set:
                self._connections.waiting.pop(self, None)
            if not self._is_replying:  # this was the end of a body that the reply did not wait for
                self._await_next_request()

    def _await_next_request(self) -> None:
        self._is_first_request = False
        self._framer.begin_request()
        self._connections.waiting[self] = None
        self._read_deadline.set(KEEP_ALIVE_S, self._close)

    def _head_is_late(self) -> None:
        if self._framer.has_bytes and not self._transport.is_closing():
            self._send_error(HTTPException(408, f"the headers must arrive within {HEAD_TIMEOUT_S:g} s"))
        self._close()

    def _refuse(self, error: HTTPException) -> None:
        self._send_error(error)
        if self._is_replying:  # the app is waiting for the body, and must hear that none will come
            self._close()
            return
        # Closing while bytes still arrive would reset the connection, and the client might never see the error.
        self._stop_reading()
        if self._transport.can_write_eof():
            self._transport.write_eof()
        self._read_deadline.set(LINGER_S, self._close)

    def _send_error(self, error: HTTPException) -> None:
        """The route is not known, so this takes the form that both SDKs can read."""
        status, headers, value = error_response(error, ANTHROPIC, f"req_{new_id()}")
        body = msgspec.json.encode(value)
        headers |= {"content-type": "application/json", "content-length": str(len(body)), "connection": "close"}
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers.items())]
        self._transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)

    def _close(self) -> None:
        self._stop_reading()
        self._transport.close()
        self._read_deadline.set(LINGER_S, self.abort)  # closing waits for the client to take what is unsent

    def _stop_reading(self) -> None:
        """From now on, whatever arrives is dropped."""
        self._is_ending = True
        self._unread.clear()
