"""Writes the response to one request: a whole body, or a stream of server-sent events.

- A stream's headers go out once its request is accepted. Pings fill any silence, as in the queue or in prefill.
- A failure is sent as a status while the headers are unsent, and after that as the stream's last event.
"""

import asyncio
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.types import Send

from runtime.front.concurrency import first_of
from runtime.http.failures import error_response
from runtime.http.json_pieces import json_pieces
from runtime.protocols.call import Json, Stream
from runtime.protocols.conventions import Conventions

PING_INTERVAL_S = 5.0

_PIECE_BYTES = 2**18
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

_encode = msgspec.json.Encoder().encode


class Responder:
    def __init__(self, send: Send, conventions: Conventions, call_id: str) -> None:
        self._send = send
        self._conventions = conventions
        self._request_id = f"req_{call_id}"
        self._has_started = False
        self._is_silent = True
        self._writing = asyncio.Lock()  # keeps a ping from landing between two pieces of an event

    async def json(self, status: int, headers: dict[str, str], value: Any) -> None:
        pieces = []
        for piece in json_pieces(value, _PIECE_BYTES):
            pieces.append(piece)
            if len(piece) >= _PIECE_BYTES:
                await asyncio.sleep(0)
        size = sum(map(len, pieces))
        await self._start(status, headers | {"content-type": "application/json", "content-length": str(size)})
        for piece in pieces[:-1]:
            await self._write(piece)
            await asyncio.sleep(0)
        await self._write(pieces[-1], more=False)

    async def whole(self, status: int, headers: dict[str, str], body: bytes) -> None:
        await self._start(status, headers)
        await self._write(body, more=False)

    async def stream(self, stream: Stream) -> None:
        async with aclosing(stream):
            await anext(stream)  # raises if the request is refused
            await self._start(200, _STREAM_HEADERS)
            await first_of(self._relay(stream), self._ping())
        await self._write(self._end_of_stream(), more=False)

    async def fail(self, error: Exception) -> None:
        response = error_response(error, self._conventions, self._request_id)
        if self._has_started:
            await self._write(self._frame(response.body) + self._end_of_stream(), more=False)
        else:
            await self.json(response.status, response.headers, response.body)

    async def _relay(self, stream: Stream) -> None:
        async for events in stream:
            if events:
                await self._write(b"".join(map(self._frame, events)))
                self._is_silent = False

    async def _ping(self) -> None:
        while True:
            self._is_silent = True
            await asyncio.sleep(PING_INTERVAL_S)
            if self._is_silent and self._conventions.ping:
                await self._write(self._frame(self._conventions.ping))

    def _frame(self, event: Json) -> bytes:
        if self._conventions.names_events:
            name = event.get("type", "error")  # OpenAI's error body has no type at its top
            return b"event: %b\ndata: %b\n\n" % (name.encode(), _encode(event))
        return b"data: %b\n\n" % _encode(event)

    def _end_of_stream(self) -> bytes:
        last_data = self._conventions.last_data
        return b"data: %b\n\n" % last_data if last_data else b""

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._has_started = True
        headers = headers | {"request-id": self._request_id, "x-request-id": self._request_id}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, more: bool = True) -> None:
        """A large body goes in pieces, each of which waits for the client. So a slow one does not look stuck."""
        async with self._writing:
            start = 0
            while len(body) - start > _PIECE_BYTES:
                piece = body[start : start + _PIECE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)  # other streams get a turn, even if this client is fast
                start += _PIECE_BYTES
            await self._send({"type": "http.response.body", "body": body[start:], "more_body": more})
