"""Sends the traffic's requests to the Messages API or to chat completions, and reads the replies."""

import json

import httpx

from bench.losses.traffic import Ask, Json, Said

_MAX_TOKENS = 2000


async def post_messages(http: httpx.AsyncClient, ask: Ask) -> tuple[Said, Json]:
    body = {"system": ask.system, "tools": ask.tools, "messages": [_as_blocks(said) for said in ask.history]}
    reply = await _post(http, "/v1/messages", ask, body)
    blocks = {block["type"]: block for block in reply["content"]}
    text = blocks.get("text", {}).get("text", "")
    thinking = blocks.get("thinking", {}).get("thinking", "")
    return Said("assistant", text, thinking, blocks.get("tool_use")), reply["usage"]["engine"]


async def post_chat(http: httpx.AsyncClient, ask: Ask) -> tuple[Said, Json]:
    """As most clients of this API do, it leaves the reasoning out when it sends a reply back."""
    functions = [
        {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]} for t in ask.tools
    ]
    body = {
        "messages": [{"role": "system", "content": ask.system}, *map(_as_chat_message, ask.history)],
        "tools": [{"type": "function", "function": function} for function in functions],
    }
    reply = await _post(http, "/v1/chat/completions", ask, body)
    message = reply["choices"][0]["message"]
    call = None
    for each in message.get("tool_calls") or ():
        call = {"id": each["id"], "name": each["function"]["name"], "input": json.loads(each["function"]["arguments"])}
    return Said("assistant", message["content"] or "", call=call), reply["usage"]["engine"]


async def _post(http: httpx.AsyncClient, route: str, ask: Ask, body: Json) -> Json:
    body |= {"model": "any", "max_tokens": _MAX_TOKENS} | ({"cache_salt": ask.salt} if ask.salt else {})
    body |= {"cache_control": {"type": "ephemeral"}} if ask.is_marked else {}
    response = await http.post(route, json=body, headers={"anthropic-beta": ask.beta} if ask.beta else {})
    assert response.is_success, response.text
    reply: Json = response.json()
    return reply


def _as_blocks(said: Said) -> Json:
    if said.role == "tool":
        assert said.call
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": said.call["id"], "content": said.text}],
        }
    blocks: list[Json] = [{"type": "thinking", "thinking": said.thinking, "signature": ""}] if said.thinking else []
    blocks += [{"type": "text", "text": said.text}] if said.text else []
    return {"role": said.role, "content": blocks + ([said.call] if said.call else [])}


def _as_chat_message(said: Said) -> Json:
    message: Json = {"role": said.role, "content": said.text}
    if said.role == "tool":
        assert said.call
        message["tool_call_id"] = said.call["id"]
    elif said.call:
        function = {"name": said.call["name"], "arguments": json.dumps(said.call["input"])}
        message["tool_calls"] = [{"id": said.call["id"], "type": "function", "function": function}]
    return message
