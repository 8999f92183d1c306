"""Text, reasoning and calls on the Responses API, streamed and whole, and the ways in which a reply ends."""

import json
from functools import partial

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import OverloadedError
from runtime.front.generation import Generation
from runtime.protocols.responses import output, routes
from runtime.protocols.responses.custom_input import CustomInput
from runtime.scheduling.request import Finished, Sampled
from tests.support.chats import HELLO, call_text, prose
from tests.support.responses import (
    PARIS,
    WEATHER_TOOL,
    hits_all_of,
    refusal,
    respond,
    results_for,
    summary,
)
from tests.support.scoring_runner import logprob_of

PATCH = {"type": "custom", "name": "patch"}
THINK = {"reasoning": {"effort": "low"}}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    return partial(respond, stream=request.param)


def run_on(server):
    server.say(" one", then_stop=False)
    server.runner.step_s = 0.01


def test_a_response_reports_its_text_and_its_hit(server, ask):
    cold, warm = ask(server), ask(server)
    assert summary(warm) == [("message", "Hello world!")]
    assert (warm["status"], warm["output"][0]["phase"]) == ("completed", "final_answer")
    usage = warm["usage"]
    assert cold["usage"]["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": 0}
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1
    assert usage["total_tokens"] == usage["input_tokens"] + len(server.runner.script)


def test_an_empty_answer_is_a_message(server, ask):
    server.say("")
    assert summary(ask(server)) == [("message", "")]


def test_a_turn_of_text_and_calls_comes_back_as_it_was_generated(server, ask):
    calls = [PARIS, {"metric": False, "city": "Rome"}]
    server.say("\n".join(["One moment.", *(call_text("get_weather", each) for each in calls)]))
    first = ask(server, tools=[WEATHER_TOOL])
    assert summary(first) == [("message", "One moment."), *(("function_call", json.dumps(each)) for each in calls)]
    assert first["output"][0]["phase"] == "commentary"

    server.say("Sunny.")
    resent = ask(server, tools=[WEATHER_TOOL], input=[*HELLO, *first["output"], *results_for(first)])
    assert hits_all_of(resent, first)
    chained = ask(server, tools=[WEATHER_TOOL], input=results_for(first), previous_response_id=first["id"])
    assert chained["usage"]["engine"]["cached_tokens"] == resent["usage"]["input_tokens"] - 1


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "id"])
def test_reasoning_comes_back_by_any_of_its_fields(thinking_server, ask, kept):
    thinking_server.say("<think>one two</think>three")
    first = ask(thinking_server, include=["reasoning.encrypted_content"], **THINK)
    assert summary(first) == [("reasoning", "one two"), ("message", "three")]
    num_tokens = len(thinking_server.service.codec.tokenizer.encode("<think>one two"))
    assert first["usage"]["output_tokens_details"]["reasoning_tokens"] == num_tokens

    thought, message = first["output"]
    thought = {"type": "reasoning", "summary": [], kept: thought[kept]}
    assert hits_all_of(ask(thinking_server, input=[*HELLO, thought, message, *HELLO], **THINK), first)


def test_logprobs_spell_each_message(server, ask):
    server.say(f"é one.{call_text('get_weather', PARIS)}two three")
    reply = ask(server, tools=[WEATHER_TOOL], top_logprobs=2)
    parts = [item["content"][0] for item in reply["output"] if item["type"] == "message"]
    assert [part["text"] for part in parts] == ["é one.", "two three"]
    for part in parts:
        assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == part["text"]
    entry = parts[0]["logprobs"][0]
    assert (entry["logprob"], len(entry["top_logprobs"])) == (logprob_of(server.runner.script[0]), 2)


@pytest.mark.slow
def test_the_sdk_streams_and_parses(server, gpt):
    class Weather(pydantic.BaseModel):
        city: str
        metric: bool

    server.say(json.dumps(PARIS))
    assert gpt.responses.parse(model="m", input="Hi", text_format=Weather).output_parsed == Weather(**PARIS)
    with gpt.responses.stream(model="m", input="Hi", text_format=Weather) as events:
        assert events.get_final_response().output_parsed == Weather(**PARIS)

    server.say(call_text("Weather", PARIS))
    tools = [openai.pydantic_function_tool(Weather)]
    with gpt.responses.stream(model="m", input="Hi", tools=tools) as events:
        first = events.get_final_response()
    (call,) = first.output
    assert call.parsed_arguments == Weather(**PARIS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    second = gpt.responses.parse(model="m", input=[{"role": "user", "content": "Hi"}, call, result], tools=tools)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.slow
def test_a_random_model_keeps_to_a_format_and_to_a_custom_tools_regex(tiny_server):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    reply = respond(tiny_server, text={"format": {"type": "json_schema", "name": "a", "schema": schema}})
    assert json.loads(summary(reply)[0][1]) in ({"on": True}, {"on": False})
    for pattern in '"up"|down\\n', '^"up"$|^down\\n$':
        tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
        reply = respond(tiny_server, tools=[tool], tool_choice=PATCH, stream=True)
        assert summary(reply) in ([("custom_tool_call", '"up"')], [("custom_tool_call", "down\n")])


@given(st.text('a"\\/\n\0ué😀'), st.booleans(), st.integers(1, 7))
def test_a_custom_input_is_the_same_however_it_is_split(text, ensure_ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    reader = CustomInput()
    assert "".join(reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)) == text
    assert reader.is_complete


def test_half_of_a_surrogate_pair_in_a_custom_input_is_replaced():
    assert CustomInput().feed(r'{"input": "\ud83d\ud83d\ude00\ude00\ud83d"}') == "\ufffd😀\ufffd\ufffd"


def test_a_limit_leaves_the_response_incomplete(server, ask):
    reply = ask(server, max_output_tokens=2)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (reply["output"][0]["status"], reply["usage"]["output_tokens"]) == ("incomplete", 2)


def test_broken_arguments_do_not_fail_an_agents_turn(server, ask):
    server.say(call_text("patch", {"input": prose(1) + "END"}).replace("END", '"oops'))
    reply = ask(server, tools=[{"type": "function", "name": "patch", "parameters": {}}])
    assert (reply["status"], reply["output"][0]["status"]) == ("completed", "incomplete")


@pytest.mark.parametrize(
    "tool", [PATCH, {"type": "function", "name": "patch", "parameters": {}}], ids=["custom", "json"]
)
def test_a_call_that_is_cut_short_cannot_be_run_but_can_come_back(server, ask, tool):
    server.say(call_text("patch", {"input": prose(1)}))
    reply = ask(server, tools=[tool], tool_choice="required", max_output_tokens=len(server.runner.script) // 2)
    assert (reply["status"], reply["output"][0]["status"]) == ("incomplete", "incomplete")
    if tool is PATCH:
        assert not any(event["type"] == "response.output_item.done" for event in reply.get("events", ()))
    assert ask(server, input=results_for(reply), previous_response_id=reply["id"])["status"] == "completed"


def test_an_overflow_has_the_code_on_which_codex_compacts(server):
    assert refusal(server, input=prose(1, 9000), stream=True)["code"] == "context_length_exceeded"


def test_an_overload_has_the_status_that_codex_retries(server, monkeypatch):
    async def refuse(_):
        raise OverloadedError("the queue is full")

    monkeypatch.setattr(server.service, "submit", refuse)
    assert refusal(server, 503, stream=True)["message"] == "the queue is full"


@pytest.mark.parametrize(
    ("reason", "status", "code"),
    [("error", 503, "server_error"), ("invalid", 400, "invalid_prompt"), ("non_finite", 500, "invalid_prompt")],
)
def test_a_failure_midway_says_whether_to_retry(server, monkeypatch, reason, status, code):
    take, write = Generation.take, output.OutputWriter.write
    written = []

    def take_a_failure(generation, choice, event):
        is_due = isinstance(event, Sampled) and written
        take(generation, choice, Finished(event.id, reason, "the cause") if is_due else event)

    run_on(server)
    monkeypatch.setattr(Generation, "take", take_a_failure)
    monkeypatch.setattr(output.OutputWriter, "write", lambda *args: written.append(True) or write(*args))
    reply = respond(server, stream=True)
    assert (reply["status"], reply["error"]) == ("failed", {"code": code, "message": "the cause"})
    assert refusal(server, status)["message"] == "the cause"


def test_a_bug_midway_makes_the_sdk_raise(server, gpt, monkeypatch):
    monkeypatch.setattr(output.OutputWriter, "write", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="internal error"):
        list(gpt.responses.create(model="m", input="Hi", stream=True))


def test_silence_is_filled_with_events_and_an_abort_is_no_answer(server, gpt, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.001)
    run_on(server)
    names = []
    with gpt.responses.stream(model="m", input="Hi") as events:
        for event in events:
            names.append(event.type)
            if event.type == "response.in_progress" and "response.output_text.delta" in names:
                server.http.post("/abort_request", json={"rid": event.response.id})
    assert names.count("response.in_progress") > 1 and "response.output_item.done" not in names
    assert (event.type, event.response.error.code) == ("response.failed", "invalid_prompt")


def test_what_this_server_lacks_gets_a_clear_answer(server, gpt):
    with pytest.raises(openai.BadRequestError, match="only a background response"):
        gpt.responses.cancel("resp_1")
    with pytest.raises(openai.BadRequestError, match="does not compact"):
        gpt.responses.compact(model="m", input="Hi")
    upgrade = server.http.get("/v1/responses", headers={"connection": "upgrade", "upgrade": "websocket"})
    assert upgrade.status_code == 426 and "no WebSocket" in upgrade.text
    assert respond(server)["status"] == "completed"
