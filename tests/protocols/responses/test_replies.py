"""Text, reasoning and calls on the Responses API, streamed and whole."""

import json
from functools import partial

import pytest

from tests.support.chats import HELLO, call_text
from tests.support.responses import PARIS, WEATHER_TOOL, hits_all_of, respond, results_for, summary


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    return partial(respond, stream=request.param)


def test_a_response_reports_its_text_and_its_hit(server, ask):
    cold, warm = ask(server), ask(server)
    assert summary(warm) == [("message", "Hello world!")]
    assert (warm["status"], warm["output"][0]["phase"]) == ("completed", "final_answer")
    usage = warm["usage"]
    assert cold["usage"]["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": 0}
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1
    assert usage["total_tokens"] == usage["input_tokens"] + len(server.runner.script)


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
