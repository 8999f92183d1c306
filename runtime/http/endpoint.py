"""A handler as an ASGI app.

- The handler runs beside a watch on the connection, and is cancelled at a disconnect. That closes its jobs.
- Every failure is an error in the route's dialect: a status while the headers are unsent, else the last event.
- A stream's headers go out once its request is accepted, and pings fill any silence, in the queue or in prefill.
"""

import asyncio
import traceback
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.front.racing import first_of
from runtime.front.service import Service
from runtime.http.access import Access, Gate
from runtime.http.dialects import Dialect
from runtime.protocols.bodies import MAX_BODY_BYTES
from runtime.protocols.call import Call, Handler, Stream, new_id, parse_betas

PING_INTERVAL_S = 5.0
BODY_TIMEOUT_S = 300.0

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class Endpoint:
    def __init__(
        self, service: Service, gate: Gate, handler: Handler, methods: list[str], access: Access, dialect: Dialect
    ) -> None:
        self._service = service
        self._gate = gate
        self._handler = handler
        self._methods = methods  # none: any
        self._access = access
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(send, self._dialect)
        try:
            call = await self._read(Request(scope, receive), reply.id)
            await first_of(self._answer(call, reply), _disconnect(receive))
        except ClientDisconnect:
            pass
        except Exception as error:
            await reply.fail(error)
            # The error is in a cycle with its frames, which would keep the body until the next collection.
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = error.__context__ = None

    async def _read(self, request: Request, call_id: str) -> Call:
        if self._methods and request.method not in self._methods:
            allowed = ", ".join(self._methods)
            raise HTTPException(405, f"this route takes {allowed}", {"allow": allowed})
        caller = self._gate.admit(request.headers, self._access)
        body = b"" if self._access is Access.OPEN else await _read_body(request)
        betas = parse_betas(request.headers.getlist("anthropic-beta"))
        return Call(self._service, caller, body, betas, {**request.query_params, **request.path_params}, call_id)

    async def _answer(self, call: Call, reply: "_Reply") -> None:
        result = await self._handler(call)
        if isinstance(result, AsyncGenerator):
            await reply.stream(result)
        elif isinstance(result, Response):
            await reply.whole(result.status_code, dict(result.headers), bytes(result.body))
        else:
            await reply.json(200, {}, result)


class _Reply:
    def __init__(self, send: Send, dialect: Dialect) -> None:
        self.id = new_id()
        self._request_id = f"req_{self.id}"
        self._send = send
        self._dialect = dialect
        self._started = False
        self._silent = True

    async def json(self, status: int, headers: dict[str, str], value: Any) -> None:
        body = msgspec.json.encode(value)
        await self.whole(status, headers | {"content-type": "application/json", "content-length": str(len(body))}, body)

    async def whole(self, status: int, headers: dict[str, str], body: bytes) -> None:
        await self._start(status, headers)
        await self._write(body, more=False)

    async def stream(self, stream: Stream) -> None:
        async with aclosing(stream):
            await anext(stream)
            await self._start(200, _STREAM_HEADERS)
            await first_of(self._relay(stream), self._ping())
        await self._write(self._dialect.end, more=False)

    async def fail(self, error: Exception) -> None:
        failure = self._dialect.failure(error, self._request_id)
        body = self._dialect.error_body(failure, self._request_id)
        if self._started:
            await self._write(self._dialect.frame(body) + self._dialect.end, more=False)
        else:
            await self.json(failure.status, failure.headers, body)

    async def _relay(self, stream: Stream) -> None:
        async for events in stream:
            if events:
                await self._write(b"".join(map(self._dialect.frame, events)))
                self._silent = False

    async def _ping(self) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(PING_INTERVAL_S)
            if self._silent and self._dialect.ping:
                await self._write(self._dialect.ping)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._started = True
        headers = headers | {"request-id": self._request_id, "x-request-id": self._request_id}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body may have at most {MAX_BODY_BYTES // 2**20} MiB")
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "a compressed body is not supported; send plain JSON")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                size += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large
                chunks.append(chunk)
    except TimeoutError:
        raise HTTPException(408, f"the body must arrive within {BODY_TIMEOUT_S:g} s", {"connection": "close"}) from None
    return b"".join(chunks)
