"""The default model was not trained to call tools, and still does when it must."""

import jsonschema
import pytest

from runtime import Engine

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


@pytest.mark.real_model
def test_a_required_call_is_valid_ends_at_once_and_is_cached_for_the_next_turn():
    request = {"tools": [{"name": "get_weather", "input_schema": SCHEMA}], "temperature": 0}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with Engine(max_total_tokens=2048) as engine:
        reply = engine.messages(messages=messages, tool_choice={"type": "any"}, max_tokens=60, **request)
        [call] = reply["content"]
        assert reply["stop_reason"] == "tool_use"
        jsonschema.validate(call["input"], SCHEMA)

        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Sunny."}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        hit = engine.messages(messages=messages, max_tokens=1, **request)["usage"]["engine"]["cached_tokens"]
    assert hit == reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] - 1  # all but the stop token
