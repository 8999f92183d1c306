"""What agents put into a request reaches the model, or the reply says that it did not."""

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command

from radix.tokens import unpack
from runtime.protocols.anthropic.builtin_tools import BUILT_IN_TOOLS
from tests.support.chats import HELLO, MARK, WEATHER, WEATHER_FUNCTION, call_text, events_of, prose, text

CHAT = "/v1/chat/completions"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CLEAR_THINKING, CLEAR_TOOL_USES = "clear_thinking_20251015", "clear_tool_uses_20250919"


def asker(server, monkeypatch):
    submit = server.service.submit

    async def record(job):
        generation = await submit(job)
        ask.prompt = server.service.codec.tokenizer.decode(unpack(generation.prompt.tokens).tolist())
        return generation

    def ask(route="/v1/messages", **body):
        """Returns the reply, and leaves what the model was shown in `ask.prompt`."""
        response = server.http.post(route, json={"max_tokens": 200, "messages": HELLO} | body)
        assert response.status_code == 200, response.text
        return events_of(response) if body.get("stream") else response.json()

    monkeypatch.setattr(server.service, "submit", record)
    return ask


@pytest.fixture
def ask(server, monkeypatch):
    return asker(server, monkeypatch)


def message(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def round_trip(*content, id="t", name="get_weather", input=None, **fields):
    call = {"type": "tool_use", "id": id, "name": name, "input": input or {}}
    result = {"type": "tool_result", "tool_use_id": id, "content": list(content), **fields}
    return [message("assistant", call), message("user", result)]


def notice(reply):
    return reply["usage"]["engine"].get("notice", "")


def edits(*edits):
    return {"context_management": {"edits": list(edits)}}


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "context": "Old.", "source": {"type": "text", "data": prose(1)}, "cache_control": MARK},
        {"type": "document", "context": "Old.", "source": {"type": "content", "content": [text(prose(1), **MARK)]}},
        {"type": "search_result", "source": "Old.", "content": [text(prose(1))], "cache_control": MARK},
    ],
)
def test_a_document_is_shown_with_its_heading_and_cached_at_its_marker(ask, block, in_result):
    def history(question, **fields):
        document = block | {"title": "Almanac"} | fields
        turns = [*HELLO, *round_trip(document)] if in_result else [message("user", document)]
        turns[-1]["content"].append(text(question))
        return turns

    first = ask(messages=history("Who?"))
    assert all(part in ask.prompt for part in ("Almanac", "Old.", prose(1))) and not notice(first)
    second = ask(messages=history("Why not?", citations={"enabled": True}))
    assert second["usage"]["cache_read_input_tokens"] == first["usage"]["cache_creation_input_tokens"] > 100
    assert "citations" in notice(second)


@pytest.mark.parametrize(("block", "word"), [(IMAGE, "image"), (PDF, "PDF")])
@pytest.mark.parametrize("in_result", [False, True])
def test_an_attachment_becomes_a_line_that_keeps_its_marker(ask, block, word, in_result):
    content = [text(prose(1)), block | {"cache_control": MARK}]
    history = [*HELLO, *round_trip(*content)] if in_result else [message("user", *content)]
    first = ask(messages=history)
    assert word in ask.prompt and "AAAA" not in ask.prompt and word in notice(first)
    start = ask(messages=[*history, message("assistant", text("Hm.")), *HELLO], stream=True)[0]["message"]
    assert start["usage"]["cache_read_input_tokens"] == first["usage"]["cache_creation_input_tokens"] > 100
    assert notice(start) == notice(first)


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize(
    ("kind", "word"),
    [
        *((kind, "image") for kind in ("image_url", "image", "input_image")),
        *((kind, "audio") for kind in ("input_audio", "audio_url")),
        ("video_url", "video"),
        ("file", "PDF"),
    ],
)
def test_an_attachment_in_a_chat_does_too(ask, role, kind, word):
    part = {"type": kind, kind: {"url": "data:,AAAA"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
    reply = ask(CHAT, messages=[*HELLO, message(role, text(prose(1)), part)])
    assert word in ask.prompt and "AAAA" not in ask.prompt and word in notice(reply)
    assert reply["usage"]["prompt_tokens_details"]["cache_write_tokens"] > 100


def test_a_large_image_does_not_stop_a_count(server):
    def count(data):
        body = {"messages": [message("user", IMAGE | {"source": IMAGE["source"] | {"data": data}})]}
        return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count("A" * 2**21) == count("")


def test_the_model_learns_how_a_call_ended(ask):
    def prompt(**fields):
        ask(messages=[*HELLO, *round_trip(text("No sky."), **fields)])
        return ask.prompt

    assert prompt() == prompt(status="completed") != prompt(status="failed") == prompt(is_error=True)
    assert "still running" in prompt(status="running")


def test_a_tool_is_added_in_its_place_by_name_or_by_value(server, ask):
    later = {"name": "later", "description": prose(2), "input_schema": {"type": "object"}}
    history = [message("user", text(prose(1), **MARK))]
    written = ask(tools=[WEATHER], messages=history)["usage"]["cache_creation_input_tokens"]
    server.say(call_text("later", {}))
    prompts = set()
    for tools, tool in [
        ([later | {"defer_loading": True}, WEATHER], {"type": "tool_reference", "name": "later"}),
        ([WEATHER], {"type": "tool_definition", "definition": later}),
    ]:
        reply = ask(tools=tools, messages=[*history, message("system", {"type": "tool_addition", "tool": tool})])
        assert reply["usage"]["cache_read_input_tokens"] == written > 100
        assert (reply["stop_reason"], reply["content"][0]["name"]) == ("tool_use", "later")
        prompts.add(ask.prompt)
    (prompt,) = prompts
    assert prompt.index(prose(1)) < prompt.index(prose(2))


def test_a_change_of_tools_outlasts_the_text_beside_it(ask):
    newer = {"type": "tool_definition", "definition": WEATHER | {"description": "Now in Kelvin."}}
    change = message("system", text("Hurry."), {"type": "tool_addition", "tool": newer}, clear_at="next_user_message")
    ask(tools=[WEATHER], messages=[*HELLO, change, *HELLO])
    assert "Now in Kelvin." in ask.prompt and "Hurry." not in ask.prompt


def test_a_hosted_tool_is_left_out_and_hands_on_its_marker(ask):
    plain = ask(tools=[WEATHER | {"cache_control": MARK}])
    prompt = ask.prompt
    reply = ask(tools=[WEATHER, SEARCH | {"cache_control": MARK}])
    assert ask.prompt == prompt and "web_search" in notice(reply)
    assert reply["usage"]["cache_read_input_tokens"] == plain["usage"]["cache_creation_input_tokens"] > 0


def test_without_the_hosted_search_for_tools_none_is_deferred(ask):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    ask(tools=[search, WEATHER | {"defer_loading": True}])
    assert WEATHER["description"] in ask.prompt


@pytest.mark.parametrize(
    ("body", "start"),
    [
        (
            {"tools": [WEATHER, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "tool_choice.name: 'web_s",
        ),
        (
            {
                "messages": [
                    message("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}})
                ]
            },
            "messages.0.content.0.tool.name: 'f' is neither",
        ),
    ],
)
def test_a_tool_that_is_not_there_cannot_be_named(server, body, start):
    response = server.http.post("/v1/messages", json={"max_tokens": 5, "messages": HELLO} | body)
    assert response.json()["error"]["message"].startswith(start)


def test_the_memory_tool_has_the_arguments_of_the_sdks_commands():
    schema = BUILT_IN_TOOLS["memory_20250818"].schema
    commands = pydantic.TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    assert set(schema["properties"]) == {name for command in commands for name in command["properties"]}
    names = {command["properties"]["command"]["const"] for command in commands}
    assert set(schema["properties"]["command"]["enum"]) == names
    for tool in BUILT_IN_TOOLS.values():
        jsonschema.Draft202012Validator.check_schema(tool.schema)


def test_the_sdks_tool_runner_runs_its_memory_tool_and_gives_up_threads(server, claude, ask, tmp_path):
    from anthropic.tools.memory import BetaLocalFilesystemMemoryTool

    server.say(call_text("memory", {"command": "create", "path": "/memories/a.txt", "file_text": "sun"}))
    memory = BetaLocalFilesystemMemoryTool(base_path=str(tmp_path))
    runner = claude.beta.messages.tool_runner(
        model="m", max_tokens=200, system=prose(1), tools=[memory], messages=HELLO
    )
    assert next(runner).stop_reason == "tool_use"
    server.say("Noted.")
    assert runner.until_done().content[0].text == "Noted."
    assert (tmp_path / "memories" / "a.txt").read_text() == "sun"
    assert all(part in ask.prompt for part in ("view_range", prose(1), "Hello", "/memories/a.txt"))
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        claude.beta.messages.create(model="m", max_tokens=1, messages=HELLO, thread={"type": "create"})


def test_a_summary_stands_for_the_messages_before_it(ask):
    summary = {"type": "compaction", "content": "We spoke of rain."}
    ask(
        system="Be kind.",
        messages=[message("user", text(prose(1))), message("assistant", summary, text("So.")), *HELLO],
    )
    assert prose(1) not in ask.prompt
    assert 0 < ask.prompt.index("Be kind.") < ask.prompt.index("of rain") < ask.prompt.index("So.")


def test_the_latest_effort_counts(server, ask, monkeypatch):
    jobs = []
    submit = server.service.submit
    monkeypatch.setattr(server.service, "submit", lambda job: jobs.append(job) or submit(job))
    changes = [{"role": "system", "output_config": {"effort": effort}} for effort in ("max", "low")]
    ask(output_config={"effort": "high"}, messages=[*HELLO, changes[0], *HELLO, changes[1], *HELLO])
    assert jobs[0].prompt.effort == "low"


def test_old_tool_results_are_cleared_once_the_prompt_is_long(claude, ask):
    history = [*HELLO]
    for number, name in enumerate(["read", "recall", "read", "read"]):
        history += round_trip(text(prose(number, 30)), id="same", name=name, input={"page": f"page {number}"})
    whole = claude.messages.count_tokens(model="m", messages=history).input_tokens

    def shown(beyond, **fields):
        keep = {"type": "tool_uses", "value": 1}
        edit = {"type": CLEAR_TOOL_USES, "trigger": {"type": "input_tokens", "value": beyond}, "keep": keep} | fields
        params = {"model": "m", "messages": history} | edits(edit)
        with claude.beta.messages.stream(max_tokens=9, **params) as stream:
            reply = stream.get_final_message()
        count = claude.beta.messages.count_tokens(**params)
        results = [number for number in range(4) if prose(number, 30) in ask.prompt]
        applied = reply.context_management.applied_edits
        assert sum(each.cleared_tool_uses for each in applied) == 4 - len(results)
        assert whole - sum(each.cleared_input_tokens for each in applied) == reply.usage.input_tokens
        assert (count.input_tokens, count.context_management.original_input_tokens) == (reply.usage.input_tokens, whole)
        return results, [number for number in range(4) if f"page {number}" in ask.prompt]

    every = [0, 1, 2, 3]
    assert shown(whole) == (every, every)
    assert shown(whole - 1) == ([3], every)
    assert shown(0, exclude_tools=["recall"], clear_tool_inputs=True) == ([1, 3], [1, 3])
    assert shown(0, clear_tool_inputs=["recall"]) == ([3], [0, 2, 3])
    assert shown(0, clear_at_least={"type": "input_tokens", "value": whole}) == (every, every)


def test_an_edited_history_may_outgrow_what_can_be_counted(ask):
    history = [*HELLO, *round_trip(text("sun " * 2**21)), *round_trip(text("rain"), id="u")]
    reply = ask(messages=history, **edits({"type": CLEAR_TOOL_USES, "keep": {"type": "tool_uses", "value": 1}}))
    assert "sun" not in ask.prompt and "rain" in ask.prompt
    assert reply["context_management"]["applied_edits"][0]["cleared_input_tokens"] > 2**20


def test_thinking_is_cleared_by_whole_turns(thinking_server, monkeypatch):
    ask = asker(thinking_server, monkeypatch)
    history = []
    for turn in "AB":
        call, result = round_trip(text("sun"))
        call["content"].insert(0, {"type": "thinking", "thinking": f"{turn}1"})
        history += [
            *HELLO,
            call,
            result,
            message("assistant", {"type": "thinking", "thinking": f"{turn}2"}, text("So.")),
        ]

    def shown(**fields):
        ask(messages=[*history, *HELLO], **edits({"type": CLEAR_THINKING} | fields))
        return [thought for thought in ("A1", "A2", "B1", "B2") if thought in ask.prompt]

    assert shown() == ["B1", "B2"]
    assert shown(keep="all") == shown(keep={"type": "thinking_turns", "value": 2}) == ["A1", "A2", "B1", "B2"]


def test_a_retention_marks_the_end_for_an_hour(server, ask):
    history = [message("user", text(prose(1)))]
    first = ask(CHAT, messages=history, prompt_cache_retention="in_memory")
    written = first["usage"]["prompt_tokens_details"]["cache_write_tokens"]
    assert written > 100 and not notice(first)
    # A 1h marker counts as a read only where a 1h entry covers it.
    probe = server.http.post("/cache/probe", json={"messages": history, "cache_control": MARK | {"ttl": "1h"}}).json()
    assert probe["cache_read_input_tokens"] == written
    assert "24h" in notice(ask(CHAT, messages=history, prompt_cache_retention="24h"))


@pytest.mark.parametrize(("ttls", "words"), [(["5m"], "kept for 5m"), (["1h"] * 4, "not marked")])
def test_a_retention_yields_to_the_callers_markers(ask, ttls, words):
    parts = [text(prose(number, 30), **MARK, ttl=ttl) for number, ttl in enumerate(ttls)]
    assert words in notice(
        ask(CHAT, messages=[message("user", *parts, text("So?"))], prompt_cache_retention="in_memory")
    )


def test_only_an_allowed_tool_is_called_though_all_are_shown(server, ask):
    tools = [WEATHER_FUNCTION, {"type": "function", "function": {"name": "nap"}}]

    def choose(*allowed):
        return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": list(allowed)}}

    server.say(call_text("nap", {}))
    assert ask(CHAT, tools=tools, tool_choice=choose(tools[1]))["choices"][0]["finish_reason"] == "tool_calls"
    assert "get_weather" in ask.prompt
    barred = server.http.post(CHAT, json={"messages": HELLO, "tools": tools, "tool_choice": choose(tools[0])})
    assert "tool_calls" not in barred.text
    unknown = server.http.post(CHAT, json={"messages": HELLO, "tools": tools[:1], "tool_choice": choose(tools[1])})
    assert unknown.json()["error"]["message"].startswith("tool_choice.allowed_tools: 'nap'")


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
def test_a_caller_may_choose_the_id_by_which_it_aborts(server, route):
    server.say(" one", then_stop=False)
    server.runner.step_s = 0.01
    body = {"messages": HELLO, "prompt": ["a", "b"], "max_tokens": 500, "rid": "mine", "stream": True}
    with server.http.stream("POST", route, json=body) as response:
        server.http.post("/abort_request", json={"rid": "mine"})
        response.read()
    last = events_of(response)[-1]
    assert (last["id"], last["choices"][0]["finish_reason"]) == ("mine", "abort")


@pytest.mark.parametrize("rid", ["", "a\nb", "a b"])
def test_a_rid_that_cannot_be_logged_gives_way_to_the_servers_id(ask, rid):
    assert ask(CHAT, rid=rid)["id"].startswith("chatcmpl-")


def test_a_thinking_budget_may_be_a_computed_fraction(ask):
    assert ask(thinking={"type": "enabled", "budget_tokens": 1638.4})["type"] == "message"


def test_an_extra_key_divides_the_cache_of_a_chat(ask):
    messages = [message("user", text(prose(1)))]
    hits = [ask(CHAT, messages=messages, extra_key=key)["usage"]["engine"]["cached_tokens"] for key in "aba"]
    assert hits[1] == 0 and hits[2] > 100


def test_a_call_may_be_repeated_in_the_older_field(ask):
    function = {"name": "get_weather", "arguments": '{"city": "Rome"}'}
    call = {"role": "assistant", "tool_calls": [{"id": "t", "function": function}], "function_call": function}
    result = message("tool", {"type": "input_text", "text": "Sun."}, tool_call_id="t")
    ask(CHAT, messages=[*HELLO, call, result], tools=[WEATHER_FUNCTION])
    assert ask.prompt.count("Rome") == 1 and "Sun." in ask.prompt


@pytest.mark.parametrize(
    ("fields", "same_as"),
    [
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": "none"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": False}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"reasoning": {"max_tokens": 5, "exclude": True}}, {"thinking_token_budget": 5, "include_reasoning": False}),
        ({"thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 5},
        ),
        (
            {"thinking": {"type": "disabled"}, "reasoning_effort": "low"},
            {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
        ),
    ],
    ids=str,
)
def test_a_chat_may_ask_for_reasoning_in_other_fields(thinking_server, monkeypatch, fields, same_as):
    service = thinking_server.service
    jobs = []
    submit = service.submit
    monkeypatch.setattr(service, "submit", lambda job: jobs.append(job) or submit(job))
    monkeypatch.setattr(service.codec, "grammar", lambda *_, **__: None)  # a scripted model follows none
    thinking_server.say("<think>one</think>two")
    ask = asker(thinking_server, monkeypatch)
    replies = [ask(CHAT, **each)["choices"] for each in (fields, same_as, {})]
    assert replies[0] == replies[1]
    assert jobs[0].prompt == jobs[1].prompt != jobs[2].prompt


def test_a_thought_may_come_back_as_a_part(thinking_server, monkeypatch):
    ask = asker(thinking_server, monkeypatch)
    thought = {"type": "thinking", "thinking": "three four"}
    ask(CHAT, messages=[*HELLO, message("assistant", thought, text("So"))], continue_final_message=True)
    assert ask.prompt.index("three four") < ask.prompt.index("</think>") < ask.prompt.rindex("So")
    refusal = thinking_server.http.post(CHAT, json={"messages": [message("user", thought)]})
    assert refusal.json()["error"]["message"].startswith("messages.0.content: only the assistant's")


def test_a_chat_gives_token_ids_and_scores_as_a_completion_does(server, ask):
    reply = ask(CHAT, return_token_ids=True, prompt_logprobs=2, logprobs=True, top_logprobs=1)
    (choice,) = reply["choices"]
    assert choice["token_ids"] == server.runner.script
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {1}
    same = ask("/v1/completions", prompt=reply["prompt_token_ids"], prompt_logprobs=2, return_token_ids=True)
    assert same["choices"][0]["prompt_logprobs"] == reply["prompt_logprobs"]
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    for route, fields in (CHAT, {}), ("/v1/completions", {"prompt": reply["prompt_token_ids"]}):
        chunks = ask(route, return_token_ids=True, stream=True, **fields)
        assert (chunks[0] | chunks[0]["choices"][0])["prompt_token_ids"] == reply["prompt_token_ids"]
        assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])] == choice["token_ids"]
