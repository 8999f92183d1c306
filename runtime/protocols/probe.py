"""`/cache/probe`. Whatever API the body is for, the answer is the Messages API's usage, which has the whole bill."""

from typing import Any

from msgspec import Struct

from runtime.protocols.anthropic import routes as anthropic
from runtime.protocols.bodies import convert, decode
from runtime.protocols.call import Call, Json
from runtime.protocols.detection import Api, api_of
from runtime.protocols.openai import chat_request
from runtime.protocols.responses import routes as responses
from runtime.protocols.responses.store import ResponseStore


class _Query(Struct):
    api: Api | None = None


async def probe(store: ResponseStore, call: Call) -> Json:
    api = convert(dict(call.query), _Query).api or await call.compute(_api_of, call.body)
    if api == "messages":
        return await anthropic.probe(call)
    if api == "chat":
        body = await call.read(chat_request.ChatBody)
        job = await call.compute(chat_request.to_job, call, body, call.context_length)
    else:
        _, _, translation = await responses.read(store, call)
        job = translation.job
    return await anthropic.probe_job(call, job)


def _api_of(body: bytes) -> Api:
    return api_of(decode(body, dict[str, Any]))
