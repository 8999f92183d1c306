"""A body is refused before it grows, and a reply is written in pieces, so that neither holds up other streams."""

import asyncio
import json
import threading
import tracemalloc
from typing import Any

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import InvalidRequestError
from runtime.protocols import bodies
from runtime.protocols.call import Call
from runtime.protocols.caller import Caller
from runtime.protocols.openai.completions import completions
from runtime.protocols.sglang.generate import generate
from tests.support.chats import HELLO
from tests.support.server import LiveServer, ScriptedRunner, wait_until


def weight(value):
    """What the documentation says that a value counts as."""
    if isinstance(value, dict):
        return 4 + sum(8 + weight(each) for each in value.values()) + (not value)
    if isinstance(value, list):
        return 4 + sum(map(weight, value)) + (not value)
    if isinstance(value, str):
        return 4
    if value is None or isinstance(value, bool):
        return 1
    digits = len(json.dumps(abs(value)))
    return 4000 if digits > 24 else 40 if digits > 9 or isinstance(value, float) else 1


TEXT = st.text('[]{}",:\\e1.', max_size=6)
LEAVES = TEXT | st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats(-1e300, 1e300)


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12))
def test_values_count_by_their_kind(value):
    body = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SMALL_BYTES", 0)
        patch.setattr(bodies, "MAX_JSON_VALUES", weight([value]) - 1)  # the body itself is not counted
        assert bodies.decode(body, Any) == [value]
        patch.setattr(bodies, "MAX_JSON_VALUES", weight([value]) - 2)
        with pytest.raises(InvalidRequestError, match="JSON values"):
            bodies.decode(body, Any)


def calls(arguments, count):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}, *HELLO]


@pytest.mark.parametrize(
    ("route", "make_fields", "message"),
    [
        ("completions", lambda: {"ignored": [10**30] * 1200}, "JSON values"),
        ("completions", lambda: {"logit_bias": {2**61 - 1: 1}}, "logit_bias: expected `int` <="),
        ("completions", lambda: {"stop_token_ids": list(range(2000))}, "stop_token_ids: expected `array` of length"),
        ("completions", lambda: {"prompt": [[0] * 8000] * 8, "n": 128, "echo": True}, "echo: the prompts"),
        ("chat/completions", lambda: {"messages": calls(json.dumps({"a": [[]] * 50_000}), 9)}, "the calls' arguments"),
    ],
    ids=["long numbers", "colliding keys", "stop ids", "echo", "inner JSON"],
)
def test_what_would_take_long_to_build_is_refused(server, route, make_fields, message):
    response = server.http.post(f"/v1/{route}", json={"prompt": "a", "max_tokens": 1} | make_fields())
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_many_references_to_a_large_tool_are_refused_before_they_are_expanded(server):
    tool = {"name": "t", "description": "word " * 20_000, "input_schema": {}, "defer_loading": True}
    references = [{"type": "tool_reference", "tool_name": "t"}] * 1000
    result = {"type": "tool_result", "tool_use_id": "a", "content": references}
    body = {"max_tokens": 1, "tools": [tool], "messages": [{"role": "user", "content": [result]}]}
    tracemalloc.start()
    try:
        for route in "/v1/messages", "/v1/messages/count_tokens", "/cache/probe":
            assert server.http.post(route, json=body).json()["error"]["message"].startswith("prompt is too long")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * 2**20  # expanded, they are 100 MB


def test_a_batch_that_can_never_fit_names_the_flag(tiny_model):
    with LiveServer(ScriptedRunner(max_rows=2), model=tiny_model, max_queued_requests=4) as server:
        fits = server.http.post("/v1/completions", json={"prompt": ["a"] * 3, "n": 2})
        assert len(fits.json()["choices"]) == 6
        for route, body in ("/v1/completions", {"prompt": ["a"] * 4, "n": 2}), ("/generate", {"text": ["a"] * 7}):
            response = server.http.post(route, json=body)
            assert response.status_code == 400 and "--max-queued-requests" in response.json()["error"]["message"]


def call_of(server, body, **fields):
    return Call(service=server.service, caller=Caller("a"), body=json.dumps(body).encode(), **fields)


@pytest.mark.parametrize(("size", "on_the_loop"), [(1_000, True), (20_000, False), (60_000, False)])
def test_a_body_as_large_as_a_schema_is_read_off_the_event_loop(server, size, on_the_loop):
    async def threads():
        return threading.get_ident(), await call_of(server, "a" * size).compute(threading.get_ident)

    loop, worker = server.run(threads())
    assert (loop == worker) == on_the_loop


def test_callers_that_leave_start_no_more_threads_than_their_tenant_may(server):
    started = []
    release = threading.Event()
    call = call_of(server, "a" * 2**19)

    def work():
        started.append(True)
        release.wait()

    async def come_and_go():
        for _ in range(12):
            task = asyncio.create_task(call.compute(work))
            await asyncio.sleep(0.005)
            task.cancel()

    try:
        server.run(come_and_go())
        wait_until(lambda: len(started) >= 4)
        assert len(started) == 4
    finally:
        release.set()


SCORING = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}


@pytest.mark.parametrize(
    ("handler", "body"),
    [
        (completions, {"prompt": [5] * 1500, "echo": True, "logprobs": 2, "n": 4}),
        (generate, {"input_ids": [5] * 1500, "sampling_params": {"n": 4}} | SCORING),
    ],
    ids=["completions", "generate"],
)
def test_a_slow_reader_gets_large_events_one_by_one_and_none_is_built_on_the_event_loop(
    server, monkeypatch, handler, body
):
    writers = set()
    tokenizer = server.service.codec.tokenizer
    piece = tokenizer.piece

    def note_thread(token):
        if token in server.runner.top:
            writers.add(threading.current_thread().name)
        return piece(token)

    async def read_late():
        stream = await handler(call_of(server, body | {"stream": True, "return_text_in_logprobs": True}))
        await anext(stream)
        while (stats := await server.service.stats()).running or stats.waiting:
            await asyncio.sleep(0.005)
        return [len(events) async for events in stream], threading.current_thread().name

    monkeypatch.setattr(tokenizer, "piece", note_thread)
    sizes, loop_thread = server.run(read_late())
    assert sizes == [1] * 4
    assert writers and loop_thread not in writers


def test_generate_is_the_same_with_logprobs_that_are_encoded_ahead(server):
    def logprobs(**fields):
        info = server.run(generate(call_of(server, {"text": "one two"} | SCORING, **fields)))["meta_info"]
        return {name: value for name, value in info.items() if name.endswith("logprobs")}

    assert json.loads(msgspec.json.encode(logprobs(takes_raw_json=True))) == logprobs()
