"""The official SDKs against the default model."""

import json

import jsonschema
import pytest

from tests.support.chats import MARK, WEATHER, WEATHER_SCHEMA, anthropic_client, openai_client, text
from tests.support.server import LiveServer

pytestmark = pytest.mark.real_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def real():
    with LiveServer(max_total_tokens=2048, min_cacheable_tokens=64) as server:
        yield server
        server.check_idle()


def test_the_openai_sdk_gets_one_answer_streamed_or_not(real):
    create = openai_client(real).chat.completions.create
    params = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 10}
    answer = create(**params).choices[0].message.content
    assert "Paris" in answer
    assert "".join(chunk.choices[0].delta.content or "" for chunk in create(**params, stream=True)) == answer


def test_the_anthropic_sdk_makes_a_cached_tool_round_trip(real):
    messages = anthropic_client(real).messages
    params = {"model": "m", "tools": [WEATHER], "cache_control": MARK, "extra_body": {"temperature": 0}}
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with messages.stream(**params, messages=history, tool_choice=choice, max_tokens=80) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert first.stop_reason == "tool_use"
    jsonschema.validate(call.input, WEATHER_SCHEMA)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [text(json.dumps({"sky": "sunny"}))]}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = messages.create(**params, messages=history, max_tokens=4)
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 0
    assert second.content[0].text
