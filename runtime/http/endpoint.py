"""Makes an ASGI app of a handler: it checks the caller, reads the body, and sends what the handler returns or raises.

The handler runs beside a watch on the connection. A disconnect cancels it, which closes its jobs.
"""

import asyncio
import io
import traceback
from collections.abc import AsyncGenerator, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runtime.front.concurrency import first_of
from runtime.front.service import Service
from runtime.http.access import Access, Gate
from runtime.http.body_budget import BodyBudget
from runtime.http.responder import Responder
from runtime.protocols.bodies import FEWER_IMAGE_BYTES, MAX_BODY_BYTES
from runtime.protocols.call import Call, Handler
from runtime.protocols.caller import Caller, new_id, parse_betas
from runtime.protocols.conventions import Conventions

BODY_TIMEOUT_S = 300.0
BODY_SILENCE_S = 30.0


class Endpoint:
    def __init__(
        self,
        service: Service,
        gate: Gate,
        budget: BodyBudget,
        handler: Handler,
        methods: list[str],
        access: Access,
        conventions: Conventions,
    ) -> None:
        self._service = service
        self._gate = gate
        self._budget = budget
        self._handler = handler
        self._methods = methods  # an empty list allows every method
        self._access = access
        self._conventions = conventions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call_id = new_id()
        responder = Responder(send, self._conventions, call_id)
        try:
            request = Request(scope, receive)
            caller = self._admit(request)
            with self._budget.hold(caller.tenant) as grow_to:
                body = b"" if self._access is Access.OPEN else await _read_body(request, grow_to)
                call = self._call(request, caller, body, call_id)
                await first_of(self._answer(call, responder), _wait_for_disconnect(receive))
        except ClientDisconnect:
            pass
        except Exception as error:
            await responder.fail(error)
            # The error is in a reference cycle with its frames, which would keep the body until the next collection.
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = None
            error.__context__ = None

    def _admit(self, request: Request) -> Caller:
        if self._methods and request.method not in self._methods:
            allowed = ", ".join(self._methods)
            if request.headers.get("upgrade", "").lower() == "websocket":  # on this status, Codex goes back to HTTP
                raise HTTPException(426, f"this server speaks no WebSocket; send a {allowed} over HTTP")
            raise HTTPException(405, f"this route takes {allowed}", {"allow": allowed})
        return self._gate.admit(request.headers, self._access)

    def _call(self, request: Request, caller: Caller, body: bytes, call_id: str) -> Call:
        return Call(
            service=self._service,
            sight=self._service.sight,
            caller=caller,
            method=request.method,
            body=body,
            betas=parse_betas(request.headers.getlist("anthropic-beta")),
            query={**request.query_params, **request.path_params},
            id=call_id,
            takes_raw_json=True,
        )

    async def _answer(self, call: Call, responder: Responder) -> None:
        result = await self._handler(call)
        if isinstance(result, AsyncGenerator):
            await responder.stream(result)
        elif isinstance(result, Response):
            await responder.whole(result.status_code, dict(result.headers), bytes(result.body))
        else:
            await responder.json(200, {}, result)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_body(request: Request, grow_to: Callable[[int], None]) -> bytes:
    too_large = HTTPException(413, f"the body may have at most {MAX_BODY_BYTES // 2**20} MiB; {FEWER_IMAGE_BYTES}")
    if request.headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "a compressed body is not supported; send plain JSON")
    declared_size = request.headers.get("content-length", "")
    if declared_size.isdecimal() and int(declared_size) > MAX_BODY_BYTES:
        raise too_large
    body = io.BytesIO()  # a list would take far more than the body's size if that came in tiny pieces
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S), asyncio.timeout(BODY_SILENCE_S) as silence:
            async for chunk in request.stream():
                silence.reschedule(asyncio.get_running_loop().time() + BODY_SILENCE_S)
                size += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large
                grow_to(size)
                body.write(chunk)
    except TimeoutError:
        rule = f"the body must arrive within {BODY_TIMEOUT_S:g} s, and with no pause of {BODY_SILENCE_S:g} s"
        raise HTTPException(408, rule, {"connection": "close"}) from None
    return body.getvalue()
