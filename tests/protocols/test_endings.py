"""However a request ends early, the official SDKs never take its reply for a whole one."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from runtime.front.generation import Generation
from runtime.scheduling.request import Finished, Sampled
from tests.support.chats import (
    HELLO,
    WEATHER,
    WEATHER_FUNCTION,
    WEATHER_SCHEMA,
    anthropic_client,
    call_text,
    events_of,
    openai_client,
)
from tests.support.server import LiveServer, ScriptedRunner, wait_until

pytestmark = [
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the SDK says so of /v1/completions
]

ARGUMENTS = {"city": "Paris", "metric": True}
SDK_ERRORS = (anthropic.APIStatusError, openai.APIError)


def message(claude, stream, **params):
    params = {"model": "m", "max_tokens": 8000, "messages": HELLO} | params
    if not stream:
        return claude.messages.create(**params)
    with claude.messages.stream(**params) as events:
        return events.get_final_message()


def chat(gpt, stream, **params):
    reply = gpt.chat.completions.create(model="m", messages=HELLO, stream=stream, **params)
    if not stream:
        return reply.choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in reply:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def completions(gpt, stream):
    return list(gpt.completions.create(model="m", prompt=["a", "b"], max_tokens=8000, stream=stream))


def run_on(server):
    server.say(" one", then_stop=False)
    server.runner.step_s = 0.01


def watch_records(server, monkeypatch):
    records = []
    monkeypatch.setattr(server.service, "observers", [*server.service.observers, records.append])
    return records


def test_an_abort_ends_the_sdks_tool_runner_with_an_error_and_no_retry(server, claude, stream, monkeypatch):
    run_on(server)
    records = watch_records(server, monkeypatch)
    runner = claude.with_options(max_retries=2).beta.messages.tool_runner(
        model="m", max_tokens=8000, tools=[], messages=HELLO, stream=stream, max_iterations=1
    )
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(runner.until_done)
        server.wait_for(running=1)
        server.http.post("/abort_request", json={"abort_all": True})
        with pytest.raises(anthropic.APIStatusError, match="aborted"):
            reply.result()
    wait_until(lambda: records)
    assert [record.finish for record in records] == ["abort"]


def test_an_aborted_chat_says_so(server, gpt, stream):
    run_on(server)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat, gpt, stream)
        server.wait_for(running=1)
        server.http.post("/abort_request", json={"abort_all": True})
        assert reply.result().finish_reason == "abort"


def test_a_server_that_stops_midway_fails_every_route(tiny_model, stream):
    with LiveServer(ScriptedRunner(), model=tiny_model) as server, ThreadPoolExecutor(3) as pool:
        run_on(server)
        claude, gpt = anthropic_client(server), openai_client(server)
        replies = [pool.submit(*call, stream) for call in [(message, claude), (chat, gpt), (completions, gpt)]]
        server.wait_for(running=4)
        server.run(server.service.close())
        for reply in replies:
            with pytest.raises(SDK_ERRORS, match="the engine has stopped"):
                reply.result()


@pytest.mark.parametrize(("reason", "status"), [("invalid", 400), ("error", 503)])
@pytest.mark.parametrize("num_tokens", [0, 2], ids=["before admission", "midway"])
def test_a_request_that_fails_in_the_core_raises(server, claude, gpt, stream, monkeypatch, reason, status, num_tokens):
    take = Generation.take

    def take_a_failure(generation, choice, event):
        is_due = isinstance(event, Sampled) and choice.num_tokens == num_tokens
        take(generation, choice, Finished(event.id, reason, "the cause") if is_due else event)

    run_on(server)
    records = watch_records(server, monkeypatch)
    monkeypatch.setattr(Generation, "take", take_a_failure)
    if not num_tokens:
        monkeypatch.setattr(Generation, "admit", lambda *_: None)
    for ask, client in (message, claude), (chat, gpt), (completions, gpt):
        with pytest.raises(SDK_ERRORS, match="the cause") as caught:
            ask(client, stream)
        assert stream or caught.value.status_code == status
        assert ("invalid_request_error" in str(caught.value.body)) == (reason == "invalid")
    response = server.http.post("/generate", json={"text": "a", "stream": stream})
    last = events_of(response)[-1] if response.status_code == 200 else response.json()
    assert last["error"]["message"] == "the cause"
    wait_until(lambda: len(records) == 5)
    assert [record.finish for record in records].count("error") >= 4  # a batch's other prompt may just be aborted


def test_a_grammar_that_cannot_be_compiled_is_a_plain_refusal(server, stream):
    impossible = {"type": "object", "required": ["a"], "additionalProperties": False}
    for route, fields in [
        ("/v1/messages", {"tools": [WEATHER | {"input_schema": impossible, "strict": True}]}),
        ("/v1/chat/completions", {"json_schema": impossible}),
        ("/generate", {"text": "a", "sampling_params": {"regex": "("}}),
    ]:
        response = server.http.post(route, json={"messages": HELLO, "max_tokens": 5, "stream": stream} | fields)
        assert response.status_code == 400, response.text


@pytest.mark.parametrize("stop", ["Par", "\n", "}"])
def test_a_stop_string_does_not_cut_a_forced_call(server, claude, gpt, stream, stop):
    server.say(call_text("get_weather", ARGUMENTS))
    reply = message(claude, stream, tools=[WEATHER], tool_choice={"type": "any"}, stop_sequences=[stop])
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", ARGUMENTS)
    choice = chat(gpt, stream, tools=[WEATHER_FUNCTION], tool_choice="required", stop=stop)
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS


def test_no_stop_cuts_an_answer_to_a_schema(server, claude, gpt, stream):
    server.say(json.dumps(ARGUMENTS))
    shape = {"type": "json_schema", "schema": WEATHER_SCHEMA}
    reply = message(claude, stream, output_config={"format": shape}, stop_sequences=[","])
    assert (reply.stop_reason, json.loads(reply.content[0].text)) == ("end_turn", ARGUMENTS)
    stops = {"stop": ",", "stop_token_ids": server.runner.script[3:4]}
    choice = chat(gpt, stream, response_format={"type": "json_schema", "json_schema": shape}, extra_body=stops)
    assert (choice.finish_reason, json.loads(choice.message.content)) == ("stop", ARGUMENTS)


def test_a_call_that_ends_before_it_closes_is_not_offered_for_use(server, claude, gpt, stream, monkeypatch):
    server.say(call_text("get_weather", ARGUMENTS))
    take = Generation.take
    cut = len(server.service.codec.tokenizer.encode(call_text("get_weather", ARGUMENTS).partition("true")[0]))

    def take_an_early_stop(generation, choice, event):
        take(generation, choice, Finished(event.id, "stop") if choice.num_tokens == cut - 1 else event)

    monkeypatch.setattr(Generation, "take", take_an_early_stop)
    reply = message(claude, stream, tools=[WEATHER], tool_choice={"type": "any"})
    assert reply.stop_reason == "schema_enforcement_failed"
    assert chat(gpt, stream, tools=[WEATHER_FUNCTION], tool_choice="required").finish_reason == "length"


def test_a_free_call_that_a_stop_string_cuts_is_only_text(server, claude, gpt, stream):
    server.say(call_text("get_weather", ARGUMENTS))
    reply = message(claude, stream, tools=[WEATHER], stop_sequences=["Par"])
    assert (reply.stop_reason, [block.type for block in reply.content]) == ("stop_sequence", ["text"])
    assert not chat(gpt, stream, tools=[WEATHER_FUNCTION], stop="Par").message.tool_calls


def test_a_call_that_cannot_be_read_is_not_offered_for_use(server, claude, stream):
    server.say(call_text("get_weather", {"city": json.loads("[" * 70 + "]" * 70)}))
    assert message(claude, stream, tools=[WEATHER]).stop_reason == "schema_enforcement_failed"
