"""Calls and reasoning in a format that is not JSON, through the official SDKs. A random model obeys only grammars."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.chats import HELLO, anthropic_client, openai_client
from tests.support.models import make_config
from tests.support.prompts import template_source, write_tokenizer
from tests.support.server import LiveServer

pytestmark = pytest.mark.slow

ARGUMENTS = {"zip": "75001", "days": 75001, "units": ["C"]}
SCHEMA = {"type": "object", "properties": {k: {"const": v} for k, v in ARGUMENTS.items()}, "required": [*ARGUMENTS]}
FUNCTION = {"name": "forecast", "parameters": SCHEMA}
UNTHINKING = {"chat_template_kwargs": {"think": False}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("calls"), chat_template=template_source("reasoner"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    make_config(
        folder,
        eos_token_id=tokenizer.token_to_id("</s>"),
        vocab_size=tokenizer.get_vocab_size(),
        max_position_embeddings=2048,
    )
    flags = {"tool_call_parser": "qwen3_coder", "max_total_tokens": 8192, "disable_prewarm": True}
    with LiveServer(model=folder, load_format="dummy", **flags) as server:
        yield server
        server.check_idle()


def test_a_chats_call_streams_with_its_types_and_is_hit_on_the_next_turn(server):
    tool = {"type": "function", "function": FUNCTION}
    fields = {"model": "any", "tools": [tool], "extra_body": UNTHINKING | {"cache_salt": "chat"}}
    with openai_client(server) as client:
        options = {"tool_choice": "required", "stream_options": {"include_usage": True}}
        chunks = list(client.chat.completions.create(messages=HELLO, stream=True, **options, **fields))
        pieces = [call for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or ()]
        arguments = "".join(piece.function.arguments or "" for piece in pieces)
        call = {"id": pieces[0].id, "type": "function", "function": {"name": "forecast", "arguments": arguments}}
        history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
        history.append({"role": "tool", "tool_call_id": call["id"], "content": "Rain."})
        second = client.chat.completions.create(messages=history, max_tokens=1, **fields)
    assert len(pieces) > len(ARGUMENTS)
    assert json.loads(arguments) == ARGUMENTS
    assert second.usage.prompt_tokens_details.cached_tokens == chunks[-1].usage.total_tokens - 1


def test_a_messages_call_does_too(server):
    tool = {"name": "forecast", "input_schema": SCHEMA}
    fields = {"model": "any", "tools": [tool], "extra_body": UNTHINKING | {"cache_salt": "messages"}}
    with anthropic_client(server) as client:
        with client.messages.stream(messages=HELLO, max_tokens=300, tool_choice={"type": "any"}, **fields) as stream:
            first = stream.get_final_message()
        [call] = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
        history = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        second = client.messages.create(messages=history, max_tokens=1, **fields)
    assert call.input == ARGUMENTS
    assert second.usage.engine["cached_tokens"] == first.usage.input_tokens + first.usage.output_tokens - 1


def test_a_responses_call_does_too(server):
    tool = {"type": "function", **FUNCTION}
    fields = {"model": "any", "tools": [tool], "extra_body": UNTHINKING | {"cache_salt": "responses"}}
    with openai_client(server) as client:
        with client.responses.stream(input="Hello", tool_choice="required", **fields) as stream:
            first = stream.get_final_response()
        [call] = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
        second = client.responses.create(input=[result], previous_response_id=first.id, max_output_tokens=1, **fields)
    assert json.loads(call.arguments) == ARGUMENTS
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize(("budget", "kinds"), [(3, ["thinking", "text"]), (1000, ["thinking"])])
def test_the_answer_starts_once_the_thinking_budget_is_spent(server, budget, kinds):
    fields = {"messages": HELLO, "max_tokens": 12, "seed": 1}
    message = server.http.post("/v1/messages", json=fields | {"thinking": {"type": "enabled", "budget_tokens": budget}})
    assert [block["type"] for block in message.json()["content"]] == kinds

    chat = server.http.post("/v1/chat/completions", json=fields | {"thinking_token_budget": budget})
    assert bool(chat.json()["choices"][0]["message"]["content"]) == ("text" in kinds)


def test_a_bar_on_calls_leaves_the_ways_to_end_as_they_are(server):
    tools = [{"type": "function", "function": FUNCTION}]
    barred = {"messages": HELLO, "max_tokens": 5, "tools": tools, "tool_choice": "none", **UNTHINKING}
    ids = server.service.codec.tokenizer.control_ids

    def count(favourite, **fields):
        reply = server.http.post("/v1/chat/completions", json=barred | {"logit_bias": {favourite: 100}} | fields)
        return reply.json()["usage"]["completion_tokens"]

    assert count(ids["</s>"]) == 1
    assert count(ids["</s>"], ignore_eos=True) == 5
    assert count(ids["<|im_end|>"], stop_token_ids=[ids["<|im_end|>"]]) == 1
