"""Requests and SDK clients for tests of the routes."""

import json
import random

from tests.support.server import NO_TLS

MARK = {"type": "ephemeral"}
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "input_schema": WEATHER_SCHEMA}
WEATHER_FUNCTION = {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER_SCHEMA}}

_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "tree", "fox", "dog"]


def prose(seed, num_words=100):
    generator = random.Random(seed)
    return " ".join([f"{seed}:", *generator.choices(_WORDS, k=num_words)])


def text(content, **control):
    """A text block. With `type="ephemeral"` and any other keywords it is marked."""
    return {"type": "text", "text": content} | ({"cache_control": control} if control else {})


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def anthropic_client(server, key="none"):
    """It checks every reply against the SDK's own types."""
    import anthropic  # not at the top: the SDKs take seconds to import, and every run of pytest loads this file

    options = {"max_retries": 0, "http_client": anthropic.DefaultHttpxClient(verify=NO_TLS)}
    return anthropic.Anthropic(base_url=server.url, api_key=key, _strict_response_validation=True, **options)


def openai_client(server, key="none"):
    import openai

    options = {"max_retries": 0, "http_client": openai.DefaultHttpxClient(verify=NO_TLS)}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options)


def events_of(response):
    """The JSON of each event in a stream that has been read whole."""
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]
