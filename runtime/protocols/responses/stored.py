"""The routes below `/v1/responses/{id}`. Another tenant's response gets the same answer as one that never was."""

from typing import Annotated, Literal, NoReturn

from msgspec import Meta, Raw, Struct

from runtime.errors import InvalidRequestError, NotFoundError
from runtime.protocols.bodies import convert
from runtime.protocols.call import Call, Json
from runtime.protocols.responses.items import type_of
from runtime.protocols.responses.store import ResponseStore


class _Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def get_or_delete(store: ResponseStore, call: Call) -> Json | Raw:
    id = call.query["id"]
    if call.method == "DELETE":
        if not await store.delete(call.caller.tenant, id):
            _not_found(id)
        return {"id": id, "object": "response.deleted", "deleted": True}
    if call.query.get("stream", "false").lower() != "false":
        raise InvalidRequestError("stream: a stored response cannot be streamed again; leave it out")
    return Raw(await store.response(call.caller.tenant, id) or _not_found(id))


async def cancel(call: Call) -> None:
    raise InvalidRequestError(
        "only a background response can be cancelled, and this server runs none; "
        "close the request's connection, or give its id to /abort_request"
    )


async def input_items(store: ResponseStore, call: Call) -> Json:
    """All that the model was given, which includes the items of the responses before this one."""
    page = convert(dict(call.query), _Page, from_text=True)
    found = await store.input_items(call.caller.tenant, call.query["id"])
    if found is None:
        _not_found(call.query["id"])
    if page.order == "desc":
        found.reverse()
    ids = [str(item.get("id") or f"item_{name}") for name, item in found]
    start = 0
    if page.after is not None:
        if page.after not in ids:
            raise InvalidRequestError(f"after: this response has no input item {page.after[:80]!r}")
        start = len(ids) - ids[::-1].index(page.after)  # the last one with this id, or paging would never end
    end = start + page.limit
    data = [_listed(item, id) for (_, item), id in zip(found[start:end], ids[start:end], strict=True)]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": end < len(found)}


def _listed(item: Json, id: str) -> Json:
    """An item in its full form."""
    listed = item | {"id": id, "type": type_of(item), "status": item.get("status") or "completed"}
    if listed["type"] == "message" and isinstance(item.get("content"), str):
        part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [part | {"text": item["content"]}]
    return listed


def _not_found(id: str) -> NoReturn:
    raise NotFoundError(f"the response {id[:80]!r} was not found. It has expired, was deleted, or was never stored")
