"""Routes that show or change the cache and the running requests. A tenant reaches only its own."""

import msgspec
from msgspec import Struct
from starlette.responses import PlainTextResponse, Response

from runtime.errors import InvalidRequestError
from runtime.protocols.call import Call, Json


class _AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


async def stats(call: Call) -> Json:
    return msgspec.to_builtins(await call.service.stats())


async def check(call: Call) -> Response:
    """Visits every node and slot between two steps, so it is for an idle server."""
    await call.service.check()
    return PlainTextResponse("Every invariant holds.\n")


async def tree(call: Call) -> Json | Response:
    view = await call.service.tree(call.caller.visible_tenant)
    match call.query.get("format", "json"):
        case "json":
            return msgspec.to_builtins(view)
        case "text":
            return PlainTextResponse(f"{view}\n")
        case "svg":
            return Response(view.svg(), media_type="image/svg+xml")
    raise InvalidRequestError("format: expected json, text or svg")


async def flush(call: Call) -> Response:
    await call.service.flush()
    return PlainTextResponse("Cache flushed.\n")


async def release(call: Call) -> Json:
    return {"released": await call.service.release(call.caller.tenant)}


async def abort(call: Call) -> Response:
    """The answer is the same whether or not the id exists, so it tells nothing about other tenants."""
    body = await call.read(_AbortBody)
    if not body.rid and not body.abort_all:
        raise InvalidRequestError("give the rid of a request, or abort_all")
    call.service.abort(call.caller.visible_tenant, None if body.abort_all else body.rid)
    return Response()
