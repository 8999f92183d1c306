"""Bodies that are too large, too deep or simply wrong get an answer or a clear refusal, and never a 500."""

import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import InvalidRequestError
from runtime.protocols import bodies
from tests.support.chats import HELLO, MARK, WEATHER, WEATHER_FUNCTION, WEATHER_SCHEMA, events_of, text
from tests.support.mutations import ODD_NUMBERS, ODD_TEXTS, mutated, places

BIG_SCHEMA = {"type": "object", "description": "x" * bodies.MAX_SCHEMA_BYTES}


@pytest.mark.parametrize(
    ("route", "change", "message"),
    [
        ("/v1/messages", {"messages": HELLO * 10_001}, "messages: expected `array` of length <= 10000"),
        ("/v1/chat/completions", {"messages": HELLO * 10_001}, "messages: expected `array` of length <= 10000"),
        ("/v1/messages", {"system": [text("a")] * 50_000}, "messages: at most 50,000 blocks"),
        ("/v1/messages", {"tools": [WEATHER] * 1025}, "tools: expected `array` of length <= 1024"),
        ("/v1/messages", {"tools": [WEATHER | {"input_schema": BIG_SCHEMA}]}, "tools.0: at most 262,144 bytes"),
        ("/v1/messages/count_tokens", {"system": "a" * 2**20}, "the body: at most 1,048,576 bytes for counting"),
        ("/v1/completions", {"json_schema": BIG_SCHEMA}, "json_schema: at most 262,144 bytes"),
        ("/v1/completions", {"regex": "a" * 2**19}, "regex: at most 262,144 characters"),
        ("/v1/completions", {"prompt": ["a"] * 4097}, "prompt: at most 4,096 prompts"),
        ("/v1/completions", {"prompt": ["a"] * 100, "n": 100}, "the batch: at most 4,096 sequences"),
        ("/v1/completions", {"ignored": [0] * 2_000_001}, "the body: at most 2,000,000 JSON values"),
    ],
)
def test_past_a_limit_the_refusal_names_it(server, route, change, message):
    response = server.http.post(route, json={"messages": HELLO, "prompt": "a", "max_tokens": 1} | change)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
def test_a_body_that_is_too_large_is_refused(server, declared):
    chunks = [b" " * 2**20] * 33
    response = server.http.post("/v1/messages", content=b"".join(chunks) if declared else iter(chunks))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
    assert "if images fill it, scale them down" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "the body is not valid JSON"),
        (b"[]", "the body: expected `object`"),
        (b'{"text": "\xff"}', "not valid JSON in UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "a", "sampling_params": {"temperature": NaN}}', "not valid JSON"),
        (b'{"text": "a", "sampling_params": {"temperature": 1e999}}', "sampling_params.temperature: number out of"),
        (b'{"input_ids": [1%b]}' % (b"0" * 5000), "input_ids.0: integer value out of range"),
        (b'{"text": "a", "ignored": ' + b"[" * 100_000, "nested at most 64 levels"),
        (b'{"text": ""}', "the prompt is empty"),
    ],
    ids=range(9),
)
def test_malformed_json_is_a_400(server, body, message):
    response = server.http.post("/generate", content=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_byte_order_mark_is_no_obstacle(server):
    assert server.http.post("/generate", content='{"text": "a"}'.encode("utf-8-sig")).status_code == 200


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


TRICKY = st.text('[]{}",\\a', max_size=6)


@settings(max_examples=150)
@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=12))
def test_depth_is_measured_outside_strings_and_across_chunks(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SCAN_BYTES", 5)
        patch.setattr(bodies, "MAX_JSON_DEPTH", depth_of([value]))
        assert bodies.decode(json.dumps([value]).encode(), Any) == [value]
        with pytest.raises(InvalidRequestError, match="nested"):
            bodies.decode(json.dumps([[value]]).encode(), Any)


SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 5, "seed": 1}
EXTRAS = SAMPLING | {"n": 1, "stop": ["x"], "logit_bias": {"5": 1}, "stop_token_ids": [4], "min_p": 0, "regex": None}
COMMON = {"stream": False, "cache_salt": "s", "no_store": False}
USE = {"type": "tool_use", "id": "t", "name": "get_weather", "input": {"city": "a"}, "cache_control": MARK}
RESULT = {
    "type": "tool_result",
    "tool_use_id": "t",
    "content": [text("a"), {"type": "tool_reference", "tool_name": "f"}],
}
MESSAGES = {
    "max_tokens": 3,
    "system": [text("a", **MARK, ttl="1h", scope="global")],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "rs1.YQ=="}, USE]},
        {"role": "user", "content": [RESULT]},
        {"role": "system", "content": "a"},
    ],
    "tools": [WEATHER, {"name": "f", "input_schema": {}, "defer_loading": True, "strict": False}],
    "tool_choice": {"type": "auto", "name": "get_weather"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "stop_sequences": ["x"],
    "output_config": {"format": None},
    "diagnostics": {"previous_message_id": "m"},
    "cache_control": MARK,
} | SAMPLING
CALL = {"id": "t", "function": {"name": "get_weather", "arguments": "{}"}}
CHAT = {
    "max_tokens": 3,
    "messages": [
        {"role": "user", "content": [text("a") | {"prompt_cache_breakpoint": {"ttl": "12h"}}]},
        {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "t", "content": "a", "cache_control": MARK},
    ],
    "tools": [WEATHER_FUNCTION],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER_SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "logprobs": True,
    "top_logprobs": 1,
} | EXTRAS
FUNCTION = {"type": "function", "name": "f", "parameters": WEATHER_SCHEMA, "strict": False, "defer_loading": True}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
REFERENCE = {"type": "function", "name": "f", "namespace": "n"}
RESPONSES = {
    "max_output_tokens": 3,
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a", "prompt_cache_breakpoint": {"ttl": "12h"}}]},
        {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "rs1.YQ=="},
        {"type": "function_call", "call_id": "t", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "t", "output": [{"type": "input_image"}]},
        {"type": "additional_tools", "tools": [CUSTOM]},
        {"type": "configuration_update", "tools": {"add": [{"reference": REFERENCE}], "remove": []}},
    ],
    "tools": [{"type": "namespace", "name": "n", "description": "a", "tools": [FUNCTION]}, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [REFERENCE]},
    "reasoning": {"effort": "low", "context": "current_turn"},
    "text": {"format": {"type": "text"}},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_options": {"prewarm": False, "comparison_response_id": "r"},
    "previous_response_id": None,
    "truncation": "auto",
    "top_logprobs": 1,
    "store": True,
} | SAMPLING
GENERATE = {
    "input_ids": [[5, 6], [7]],
    "rid": ["a", "b"],
    "sampling_params": EXTRAS | {"max_new_tokens": 3, "min_new_tokens": 0, "json_schema": None, "ebnf": None},
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": [1, 0],
    "return_text_in_logprobs": True,
    "extra_key": "k",
}
VALID = {
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/cache/probe": MESSAGES,
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": 3, "echo": True, "logprobs": 1, "min_tokens": 0} | EXTRAS,
    "/generate": GENERATE,
}
WORDS = [
    "",
    " ",
    "\0",
    "é",
    "<|im_end|>",
    "{{ x }}",
    "{",
    "user",
    "assistant",
    "system",
    "tool",
    "any",
    "required",
    "rs1.=",
]
SCALARS = st.sampled_from(
    [None, True, False, 0, 1, 2, -1, 511, 512, 2**31, 2**64, -(10**30), 0.5, 1e-300, 1e300, *WORDS]
)
KEYS = st.sampled_from(["type", "messages", "$ref", "properties", "-1", "5"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("route", VALID)
def test_a_mutated_request_is_served_or_refused(tiny_server, route):
    assert tiny_server.http.post(route, json=VALID[route] | COMMON).status_code == 200

    @given(st.booleans().flatmap(lambda stream: mutated(VALID[route] | COMMON | {"stream": stream}, VALUES)))
    def check(body):
        response = tiny_server.http.post(route, json=body)
        assert response.status_code in (200, 400), (body, response.text)
        assert not any(event.get("response", event).get("error") for event in events_of(response)), (
            body,
            response.text,
        )

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", ["/v1/messages", "/v1/chat/completions", "/v1/responses", "/v1/completions", "/generate"]
)
def test_every_text_and_number_may_be_extreme(tiny_server, route):
    body = json.loads(json.dumps(VALID[route] | COMMON))
    for holder, key in places(body):
        right = holder[key]
        is_length = key in ("max_tokens", "max_new_tokens", "max_output_tokens")
        for holder[key] in {str: ODD_TEXTS, int: ODD_NUMBERS}.get(type(right), []):
            ends_soon = {"stop_token_ids": list(range(512))} if is_length else {}
            response = tiny_server.http.post(route, content=json.dumps(body | ends_soon))
            assert response.status_code in (200, 400) and response.json(), (key, holder[key], response.text)
        holder[key] = right


@pytest.mark.parametrize("value", [b"", b",", b"\xed\xa0\x80", b"\xff", b"a," * 10_000])
@pytest.mark.parametrize("header", ["anthropic-beta", "x-api-key", "authorization", "host", "origin"])
def test_a_header_may_hold_any_bytes(server, header, value):
    response = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1}, headers={header: value})
    assert response.status_code in (200, 400, 403)
