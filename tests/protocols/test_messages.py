"""The Messages API, as the official SDK sees it."""

import anthropic
import pytest

from tests.support.chats import HELLO, MARK, WEATHER, anthropic_client, call_text, events_of, prose, text


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def ask(client, **params):
        params = {"model": "claude-anything", "max_tokens": 200, "messages": HELLO} | params
        if request.param == "whole":
            return client.messages.create(**params)
        with client.messages.stream(**params) as stream:
            return stream.get_final_message()

    return ask


def count(claude, **params):
    return claude.messages.count_tokens(**{"model": "m", "messages": HELLO} | params).input_tokens


def test_a_reply_has_text_and_the_served_name(claude, ask):
    message = ask(claude)
    assert [(block.type, block.text) for block in message.content] == [("text", "Hello world!")]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("tiny", "end_turn", None)
    assert message.id.startswith("msg_")


def test_each_ending_has_its_stop_reason(server, claude, ask):
    cut = ask(claude, max_tokens=2)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    stopped = ask(claude, stop_sequences=["never", "o w"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", "o w", "Hell")
    server.say(" one", then_stop=False)
    full = ask(claude, max_tokens=20000, messages=[{"role": "user", "content": "!" * 8170}])
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == 8192


def test_the_buckets_add_up_to_the_count(claude, ask):
    system = [text(prose(1), **MARK, ttl="1h"), text(prose(2), **MARK)]
    total = count(claude, system=system)
    cold, warm = ask(claude, system=system).usage, ask(claude, system=system).usage
    split = cold.cache_creation
    assert split.ephemeral_1h_input_tokens > 64 and split.ephemeral_5m_input_tokens > 64
    assert split.ephemeral_1h_input_tokens + split.ephemeral_5m_input_tokens == cold.cache_creation_input_tokens
    assert (cold.cache_read_input_tokens, cold.cache_creation_input_tokens + cold.input_tokens) == (0, total)
    assert (warm.cache_creation_input_tokens, warm.cache_read_input_tokens + warm.input_tokens) == (0, total)
    assert warm.cache_read_input_tokens == cold.cache_creation_input_tokens
    assert warm.engine == {"cached_tokens": total - 1, "miss": None, "loss": None}


def test_both_ends_of_a_stream_have_the_whole_usage(server):
    body = {"max_tokens": 50, "messages": HELLO, "system": [text(prose(1), **MARK)], "stream": True}
    response = server.http.post("/v1/messages", json=body)
    events = events_of(response)
    assert response.headers["content-type"] == "text/event-stream"
    assert [event["type"] for event in events[:2] + events[-3:]] == [
        "message_start",
        "content_block_start",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first["cache_creation_input_tokens"] > 0
    assert last == first | {"output_tokens": len(server.runner.script)}


def test_a_tool_round_trip_reuses_the_call(server, claude, ask):
    calls = [{"metric": True, "city": "Paris"}, {"metric": False, "city": "Größe"}]
    server.say("Let me see.\n" + "\n".join(call_text("get_weather", each) for each in calls))
    first = ask(claude, tools=[WEATHER], max_tokens=1000)
    assert first.stop_reason == "tool_use"
    assert [block.type for block in first.content] == ["text", "tool_use", "tool_use"]
    assert [list(block.input.items()) for block in first.content[1:]] == [list(each.items()) for each in calls]
    assert first.content[1].id != first.content[2].id

    server.say("Sunny.")
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "sun"} for block in first.content[1:]]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(claude, tools=[WEATHER], messages=history)
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert second.usage.engine["cached_tokens"] > first.usage.input_tokens + 40


def test_with_tool_choice_none_no_call_can_be_written(server, claude, ask):
    params = {"tools": [WEATHER], "tool_choice": {"type": "none"}}
    assert ask(claude, **params).stop_reason == "end_turn"
    server.say(call_text("get_weather", {"city": "Paris"}))
    with pytest.raises(anthropic.APIStatusError, match="grammar"):  # a script, unlike a model, ignores the mask
        ask(claude, **params)


def test_a_forced_call_that_is_cut_short_says_so(server, claude, ask):
    server.say(call_text("get_weather", {"city": "Paris " * 100}))
    any_city = WEATHER | {"input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
    message = ask(claude, tools=[any_city], tool_choice={"type": "any"}, max_tokens=60)
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["tool_use"])


def test_a_forced_tool_has_valid_arguments_on_any_model(tiny_server, ask):
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    message = ask(anthropic_client(tiny_server), tools=[WEATHER], tool_choice=choice, extra_body={"seed": 1})
    (block,) = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "get_weather")
    assert [type(block.input[name]) for name in ("city", "metric")] == [str, bool]


def test_an_output_format_is_enforced(tiny_server, ask):
    schema = {"type": "array", "items": {"enum": [7]}, "minItems": 2, "maxItems": 2}
    message = ask(anthropic_client(tiny_server), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert message.content[0].text == "[7, 7]"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_comes_in_its_own_block_and_is_reused_next_turn(thinking_server, ask, display):
    thinking_server.say("<think>one two three</think>Hello world!")
    claude, thinking = anthropic_client(thinking_server), {"type": "adaptive", "display": display}
    first = ask(claude, thinking=thinking)
    thought, answer = first.content
    assert (thought.thinking, answer.text) == ("one two three" if display == "summarized" else "", "Hello world!")
    history = [*HELLO, {"role": "assistant", "content": first.content}, *HELLO]
    second = ask(claude, thinking=thinking, messages=history)
    assert second.usage.engine["cached_tokens"] == first.usage.input_tokens + first.usage.output_tokens - 1


def test_thinking_is_off_unless_it_is_asked_for(thinking_server):
    claude = anthropic_client(thinking_server)
    assert count(claude) == count(claude, thinking={"type": "disabled"}) > count(claude, thinking={"type": "adaptive"})


def test_a_last_assistant_message_is_continued(server, claude):
    message = claude.messages.create(model="m", max_tokens=9, messages=[*HELLO, {"role": "assistant", "content": "!"}])
    assert message.usage.input_tokens == count(claude) + 1


def test_max_tokens_of_zero_only_fills_the_cache(claude, ask):
    system = [text(prose(1), **MARK)]
    warmed = ask(claude, system=system, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(claude, system=system).usage.cache_read_input_tokens == warmed.usage.cache_creation_input_tokens > 0


def test_the_attribution_block_is_no_part_of_the_prompt(claude, ask):
    def system(fingerprint):
        return [text(f"x-anthropic-billing-header: cc_version={fingerprint};"), text(prose(1), **MARK)]

    joined = "\n".join(block["text"] for block in system("a"))
    assert count(claude, system=system("abc")) == count(claude, system=joined) == count(claude, system=prose(1))
    assert count(claude, system=system("a")[:1]) == count(claude)
    written = ask(claude, system=system("abc")).usage.cache_creation_input_tokens
    assert ask(claude, system=system("12345")).usage.cache_read_input_tokens == written > 0
    in_user_text = [{"role": "user", "content": [system("a")[0], text("Hello")]}]
    assert count(claude, messages=in_user_text) > count(claude) + 10


def test_system_messages_stay_in_place_so_that_each_turn_reads_the_last(claude):
    history, kept = [{"role": "user", "content": prose(0)}], 0
    for turn in range(3):
        history += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": f"t{turn}", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"t{turn}", "content": "done"}]},
        ]
        marked = {"role": "system", "content": [text(prose(turn + 1, 30), **MARK)]}
        usage = claude.messages.create(model="m", max_tokens=1, messages=[*history, marked]).usage
        assert usage.cache_read_input_tokens == kept
        kept += usage.cache_creation_input_tokens
        history.append({"role": "system", "content": prose(turn + 1, 30)})
    assert kept > 300


def test_a_deferred_tool_is_rendered_at_its_reference_and_not_in_the_prefix(claude):
    deferred = WEATHER | {"name": "later", "description": prose(1), "defer_loading": True}
    assert count(claude, tools=[deferred, WEATHER]) == count(claude, tools=[WEATHER])

    def history(content):
        use = {"type": "tool_use", "id": "t", "name": "get_weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "t", "content": [content]}
        return [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]

    found = count(claude, tools=[deferred, WEATHER], messages=history({"type": "tool_reference", "tool_name": "later"}))
    assert found > count(claude, tools=[deferred, WEATHER], messages=history(text("later"))) + 100


def test_the_sdks_tool_runner_keeps_the_whole_conversation(server, claude):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        server.say("Sunny.")
        return "sun"

    server.say(call_text("get_weather", {"city": "Paris"}))
    runner = claude.beta.messages.tool_runner(
        model="m", max_tokens=200, system=prose(1), tools=[get_weather], messages=HELLO, max_iterations=3
    )
    first, second = runner
    assert second.content[0].text == "Sunny."
    assert second.usage.engine["cached_tokens"] > first.usage.input_tokens


def test_a_system_message_is_cleared_at_the_next_user_message(claude):
    note = {"role": "system", "content": prose(1)}
    cleared = note | {"clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Hi"}, *HELLO]
    assert count(claude, messages=[*HELLO, cleared]) == count(claude, messages=[*HELLO, note])
    assert count(claude, messages=[*HELLO, cleared, *later]) < count(claude, messages=[*HELLO, note, *later]) - 90


def test_a_tools_examples_are_shown_to_the_model(claude):
    with_examples = WEATHER | {"input_examples": [{"city": prose(1)}]}
    assert count(claude, tools=[with_examples]) > count(claude, tools=[WEATHER]) + 100


def test_what_agents_add_to_a_request_is_accepted(server):
    body = {
        "model": "claude-sonnet-9",
        "max_tokens": 10**30,
        "messages": [*HELLO, {"role": "system", "content": [text("", **MARK)]}, {"role": "system", "content": []}],
        "tools": [WEATHER | {"type": "custom", "eager_input_streaming": True}],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "{}"},
        "stop_sequences": None,
        "field_of_next_year": [1],
    }
    response = server.http.post("/v1/messages?beta=true", json=body, headers={"anthropic-beta": "new-1, new-2"})
    assert response.json()["content"] == [{"type": "text", "text": "Hello world!"}]


def test_a_long_prompt_is_refused_in_the_words_that_agents_match(claude, ask):
    messages = [{"role": "user", "content": "!" * 9000}]
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(claude, messages=messages)
    message = f"prompt is too long: {count(claude, messages=messages)} tokens > 8191 maximum"
    assert caught.value.request_id.startswith("req_")
    assert caught.value.body == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": message},
        "request_id": caught.value.request_id,
    }


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


MARKED_THOUGHT = {"type": "thinking", "thinking": "a", "signature": "", "cache_control": MARK}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (user(text("a"), {"type": "hologram"}), "messages.0.content.1.type: 'hologram' is not supported"),
        ({"messages": [{"role": "user"}]}, "messages.0.content: required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type: 'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools.0: a tool needs a name and an input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice:"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name: required"),
        (user(*[text("a", **MARK)] * 5), "A maximum of 4 blocks with cache_control may be provided. Found 5."),
        (user(*[text("a", **MARK)] * 4, text("b")) | {"cache_control": MARK}, "A maximum of 4 blocks"),
        (user(text("a", **MARK), text("b", **MARK, ttl="1h")), "messages.0.content.1.cache_control.ttl: a ttl='1h'"),
        (user(text("a", **MARK, ttl="2h")), "messages.0.content.0.cache_control.ttl: invalid"),
        (user(text("a", **MARK)) | {"cache_control": MARK | {"ttl": "1h"}}, "cache_control: ttl='1h' falls on"),
        ({"system": [text("", **MARK)]}, "system.0: cache_control cannot be set for empty text blocks"),
        ({"messages": [*HELLO, {"role": "assistant", "content": [MARKED_THOUGHT]}]}, "messages.1.content.0: cache_con"),
        ({"compaction": {"type": "summarize"}}, "compaction: not supported"),
        ({"image_data": "iVBO"}, "image_data: not supported"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: not supported"),
        ({"resumption": {"type": "enabled", "token": "a"}}, "resumption.token:"),
        ({"max_tokens": None}, "max_tokens: required"),
        ({"max_tokens": -1}, "max_tokens: expected `int` >= 0"),
        ({"messages": []}, "messages: expected `array` of length >= 1"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role: invalid"),
    ],
)
def test_a_wrong_request_is_told_where_it_is_wrong(server, change, message):
    response = server.http.post("/v1/messages", json={"max_tokens": 5, "messages": HELLO, "stream": True} | change)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


def test_both_sdks_list_the_model(claude, gpt):
    (ours,), (theirs,) = list(claude.models.list()), list(gpt.models.list())
    assert (ours.id, ours.max_input_tokens, theirs.id, theirs.object) == ("tiny", 8191, "tiny", "model")
    assert claude.models.retrieve("some/name").id == gpt.models.retrieve("tiny").id == "tiny"


def test_a_wrong_base_url_gets_a_hint(server):
    assert "take it off the base URL" in server.http.post("/v1/v1/messages").json()["error"]["message"]
    assert "end this client's base URL with /v1" in server.http.post("/chat/completions").json()["error"]["message"]
    wrong_method = server.http.get("/v1/messages")
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
