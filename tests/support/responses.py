"""Asks the Responses API, and holds all that it says to the official SDK's models and to the order of a stream."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chats import WEATHER_SCHEMA

WEATHER_TOOL = {"type": "function", "name": "get_weather", "parameters": WEATHER_SCHEMA}
PARIS = {"city": "Paris", "metric": True}

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, key="none", **body):
    """The response as JSON. If it is streamed, its events are under the key `events`."""
    reply = server.http.post("/v1/responses", json={"input": "Hello"} | body, headers={"x-api-key": key})
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        Response.model_validate_json(reply.text, strict=True)
        return reply.json()
    events = read_events(reply.text)
    return events[-1]["response"] | {"events": events}


def refusal(server, status=400, key="none", **body):
    reply = server.http.post("/v1/responses", json={"input": "Hello"} | body, headers={"x-api-key": key})
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def read_events(text):
    events = []
    for frame in text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        _EVENT.validate_json(data.removeprefix("data: "), strict=True)
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    if events[-1]["type"] != "response.failed":
        _check_items(events)
    return events


def _check_items(events):
    """Each item's events come together, and its deltas spell it."""
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    indexes = [event["output_index"] for event in events if "output_index" in event]
    assert indexes == sorted(indexes) and set(indexes) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        first, *rest = [event for event in events if event.get("output_index") == index]
        assert first["type"] == "response.output_item.added" and first["item"]["status"] == "in_progress"
        assert all(first["item"].get(name) == item.get(name) for name in ("id", "type", "call_id", "name", "namespace"))
        if (item["type"], item["status"]) != ("custom_tool_call", "incomplete"):
            assert rest.pop()["item"] == item
        assert all(event["item_id"] == item["id"] for event in rest)
        deltas = [event for event in rest if "delta" in event]
        if item["type"] != "tool_search_call":
            assert "".join(event["delta"] for event in deltas) == text_in(item)
        if item["type"] == "message":
            assert [entry for event in deltas for entry in event["logprobs"]] == item["content"][0]["logprobs"]


def text_in(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def summary(response):
    return [(item["type"], text_in(item)) for item in response["output"]]


def results_for(response, output="sun"):
    calls = [item for item in response["output"] if "call_id" in item]
    return [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output} for call in calls]


def hits_all_of(response, earlier):
    """The last token of a reply has no KV."""
    return response["usage"]["engine"]["cached_tokens"] == earlier["usage"]["total_tokens"] - 1


def notice_of(response):
    return response["usage"]["engine"].get("notice", "")


def job_of(server, monkeypatch, **body):
    jobs = []
    submit = server.service.submit

    async def record(job):
        jobs.append(job)
        return await submit(job)

    with monkeypatch.context() as patch:
        patch.setattr(server.service, "submit", record)
        respond(server, **body)
    return jobs[0]


def prompt_of(server, monkeypatch, **body):
    """The text that the model is given for this body."""
    return server.service.codec.text(job_of(server, monkeypatch, **body).prompt)
