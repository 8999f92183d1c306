"""What the model is shown for a Responses body, and what that costs in the cache."""

import pytest

from runtime import TraceError, simulate
from runtime.protocols.detection import api_of
from tests.support.chats import HELLO, MARK, WEATHER, WEATHER_FUNCTION, call_text, prose, text
from tests.support.responses import (
    WEATHER_TOOL,
    hits_all_of,
    job_of,
    notice_of,
    prompt_of,
    refusal,
    respond,
    results_for,
    summary,
)

SHELL = {"type": "function", "name": "run", "description": "Runs a command."}
AGENTS = {"type": "namespace", "name": "agents", "description": "They work alone.", "tools": [SHELL]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}


def user(content, **fields):
    return {"role": "user", "content": [{"type": "input_text", "text": content} | fields]}


def bill(response):
    details = response["usage"]["input_tokens_details"]
    return details["cached_tokens"], details["cache_write_tokens"]


def test_it_renders_as_the_same_chat_does(thinking_server, monkeypatch):
    call = {"name": "get_weather", "arguments": '{"metric": true}'}
    chat = [
        {"role": "system", "content": "one"},
        {"role": "developer", "content": "two"},
        *HELLO,
        {"role": "assistant", "reasoning_content": "a", "content": "b", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "sun"},
    ]
    items = [
        *chat[1:3],
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "b"}], "phase": "commentary"},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "sun"},
    ]
    expected = thinking_server.http.post("/apply-template", json={"messages": chat, "tools": [WEATHER_FUNCTION]}).json()
    body = {"instructions": "one", "input": items, "tools": [WEATHER_TOOL, {"type": "web_search"}]}
    assert prompt_of(thinking_server, monkeypatch, **body) == expected["prompt"]
    reply = respond(thinking_server, **body)
    assert "tool web_search," in notice_of(reply) and "web_search_call" in notice_of(reply)
    counted = thinking_server.http.post("/v1/responses/input_tokens", json=body).json()
    assert counted == {"object": "response.input_tokens", "input_tokens": reply["usage"]["input_tokens"]}


def test_results_are_paired_with_their_calls_by_id(server, monkeypatch):
    calls = [{"type": "function_call", "call_id": id, "name": "run", "arguments": "{}"} for id in "ab"]
    results = [{"type": "function_call_output", "call_id": id, "output": f"result {id}"} for id in "ba"]
    prompt = prompt_of(server, monkeypatch, input=[*HELLO, *calls, *results])
    assert prompt.index("result a") < prompt.index("result b")


@pytest.mark.parametrize("context", ["current_turn", "all_turns"])
def test_the_context_of_reasoning_decides_on_earlier_thoughts(thinking_server, monkeypatch, context):
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    call = {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "sun"}
    items = [*HELLO, thought("earlier"), {"role": "assistant", "content": "Hi"}, *HELLO, thought("now"), call, result]
    prompt = prompt_of(thinking_server, monkeypatch, input=items, reasoning={"context": context})
    assert "<think>now" in prompt and ("earlier" in prompt) == (context == "all_turns")


def test_a_hosted_tools_secret_is_not_repeated(server):
    reply = respond(server, tools=[{"type": "mcp", "server_label": "a", "authorization": "sesame"}, SHELL])
    assert reply["tools"] == [SHELL] and "sesame" not in str(reply)


def test_a_call_into_a_namespace_has_its_bare_name(server, monkeypatch):
    tools = [SHELL, AGENTS]
    assert "They work alone." in prompt_of(server, monkeypatch, tools=tools)
    server.say(call_text("agents__run", {}) + "\n" + call_text("run", {}))
    first = respond(server, tools=tools, stream=True)
    assert [(call.get("namespace"), call["name"]) for call in first["output"]] == [("agents", "run"), (None, "run")]
    assert hits_all_of(respond(server, tools=tools, input=[*HELLO, *first["output"], *results_for(first)]), first)
    assert "'agents__run'" in refusal(server, tools=[AGENTS, SHELL | {"name": "agents__run"}])["message"]


def test_a_custom_tool_takes_free_text(server, monkeypatch):
    tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    assert "start: A" in prompt_of(server, monkeypatch, tools=[tool], max_output_tokens=0)
    patch = '*** Begin\n+print("a\\n")\n'
    server.say(call_text("patch", {"input": patch}))
    first = respond(server, tools=[tool], stream=True)
    assert summary(first) == [("custom_tool_call", patch)] and "not enforced" in notice_of(first)
    assert hits_all_of(respond(server, tools=[tool], input=[*HELLO, *first["output"], *results_for(first)]), first)


def test_a_deferred_tool_waits_for_the_clients_search(server, monkeypatch):
    hidden = AGENTS | {"tools": [SHELL | {"defer_loading": True}]}
    assert "agents__run" in prompt_of(server, monkeypatch, tools=[hidden, {"type": "tool_search"}])
    tools = [hidden, SEARCH]
    prompt = prompt_of(server, monkeypatch, tools=tools)
    assert "Finds tools." in prompt and "agents__run" not in prompt
    server.say(call_text("tool_search", {"query": "shell"}))
    first = respond(server, tools=tools, stream=True)
    assert summary(first) == [("tool_search_call", {"query": "shell"})]

    found = {"type": "tool_search_output", "call_id": first["output"][0]["call_id"], "tools": [hidden]}
    server.say(call_text("agents__run", {}))
    body = {"tools": tools, "input": [found], "previous_response_id": first["id"]}
    second = respond(server, **body)
    assert hits_all_of(second, first) and second["output"][0]["namespace"] == "agents"
    assert "Runs a command." in prompt_of(server, monkeypatch, **body)


@pytest.mark.parametrize(
    "change",
    [
        {"type": "additional_tools", "role": "developer", "tools": [SHELL]},
        {"type": "configuration_update", "tools": {"add": [{"definition": SHELL}]}},
        {"type": "configuration_update", "tools": {"replace": [{"definition": SHELL}]}},
    ],
    ids=["additional", "add", "replace"],
)
def test_a_tool_that_comes_later_keeps_the_prefix(server, monkeypatch, change):
    first = respond(server, tools=[WEATHER_TOOL])
    body = {"tools": [WEATHER_TOOL], "input": [*HELLO, *first["output"], change, *HELLO]}
    server.say(call_text("run", {}))
    second = respond(server, **body)
    assert hits_all_of(second, first) and summary(second) == [("function_call", "{}")]
    prompt = prompt_of(server, monkeypatch, **body)
    assert prompt.index("Hello world!") < prompt.index("Runs a command.")
    assert ("get_weather is no longer available" in prompt) == ("replace" in change["tools"])


def test_the_first_tools_may_come_as_an_item(server, monkeypatch):
    item = {"type": "additional_tools", "role": "developer", "tools": [AGENTS]}
    assert prompt_of(server, monkeypatch, input=[item, *HELLO]) == prompt_of(server, monkeypatch, tools=[AGENTS])


def test_a_choice_of_tools_has_the_models_names(server, monkeypatch):
    def chosen(choice):
        job = job_of(server, monkeypatch, tools=[WEATHER_TOOL, AGENTS], tool_choice=choice, max_output_tokens=0)
        return job.prompt.tool_choice, job.prompt.forced_tool, job.prompt.allowed_tools

    def subset(*tools, mode="auto"):
        return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}

    assert chosen({"type": "function", "name": "run"}) == ("required", "agents__run", None)
    assert chosen(subset(WEATHER_TOOL, {"type": "web_search"})) == ("auto", None, {"get_weather"})
    assert chosen(subset(AGENTS, mode="required")) == ("required", None, {"agents__run"})
    assert chosen(subset({"type": "web_search"}))[0] == "none"
    assert "'walk'" in refusal(server, tools=[AGENTS], tool_choice=subset(SHELL | {"name": "walk"}))["message"]


def test_a_few_references_cannot_make_endless_changes(server):
    many = AGENTS | {"tools": [SHELL | {"name": f"t{index}"} for index in range(1000)]}
    reference = {"type": "namespace", "name": "agents"}
    update = {"type": "configuration_update", "tools": {"remove": [reference], "add": [{"reference": reference}]}}
    assert "changes of tools" in refusal(server, tools=[many], input=[update] * 1000)["message"]


def test_an_image_in_a_result_does_not_end_the_agent(server, monkeypatch):
    call = {"type": "function_call", "call_id": "c", "name": "view", "arguments": "{}"}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [*HELLO, call, {"type": "function_call_output", "call_id": "c", "output": [image]}]
    assert "cannot see images" in prompt_of(server, monkeypatch, input=items)
    assert "cannot see images" in notice_of(respond(server, input=items))


def test_an_error_has_the_path_of_its_item(server):
    assert refusal(server, input=[*HELLO, user(5)])["message"].startswith("input.1.content.0.text: expected `str`")
    assert refusal(server, input=[{"type": "mesage"}])["message"].startswith("input.0.type: 'mesage'")


def test_the_shapes_of_a_chat_are_refused_with_their_fix(server):
    assert refusal(server, input=None, messages=HELLO)["message"].endswith("send them as input")
    assert refusal(server, tools=[WEATHER_FUNCTION])["message"].startswith("tools.0.function: only chat completions")
    forced = {"type": "function", "function": {"name": "get_weather"}}
    assert "beside `type`" in refusal(server, tools=[WEATHER_TOOL], tool_choice=forced)["message"]


def test_a_message_between_agents_names_them(server, monkeypatch):
    message = {"type": "agent_message", "author": "planner", "recipient": "reader", "content": user("Go")["content"]}
    assert "From the agent planner to the agent reader:\nGo" in prompt_of(server, monkeypatch, input=[message])


@pytest.mark.parametrize(
    "marked",
    [
        {"input": [user(prose(1), prompt_cache_breakpoint={"mode": "explicit"})]},
        {"input": [user(prose(1), cache_control=MARK)]},
        {"input": [{"role": "user", "content": prose(1), "cache_control": MARK}]},
        {"input": [{"type": "function_call_output", "call_id": "c", "output": prose(1), "cache_control": MARK}]},
        {"input": prose(1), "prompt_cache_options": {"ttl": "30m"}},
        {"input": prose(1), "prompt_cache_retention": "24h"},
    ],
    ids=["breakpoint", "on a part", "on a message", "on a result", "options", "retention"],
)
def test_a_marker_is_billed_as_the_probe_foretells(server, marked):
    foretold = server.http.post("/cache/probe", json=marked).json()["cache_creation_input_tokens"]
    cold, warm = respond(server, **marked), respond(server, **marked, stream=True)
    assert foretold >= 96 and (bill(cold), bill(warm)) == ((0, foretold), (foretold, 0))
    assert ("24h was served as 1h" in notice_of(cold)) == ("prompt_cache_retention" in marked)


@pytest.mark.parametrize(
    "marked",
    [lambda text: user(text, cache_control=MARK), lambda text: user(text) | {"cache_control": MARK}],
    ids=["on a part", "on a message"],
)
def test_a_chain_may_mark_every_turn(server, marked):
    previous = respond(server, input=[marked(prose(0))])
    for turn in range(1, 6):
        reply = respond(server, input=[marked(prose(turn))], previous_response_id=previous["id"])
        assert bill(reply)[0] == sum(bill(previous)) > 0
        previous = reply


def test_a_prewarm_writes_nothing_but_the_cache_and_can_be_compared_with(server):
    warmed = respond(server, input=prose(1), prompt_cache_options={"prewarm": True}, stream=True)
    assert (warmed["status"], warmed["output"], warmed["usage"]["output_tokens"]) == ("completed", [], 0)

    def compared(id, **body):
        reply = respond(server, input=prose(1), prompt_cache_options={"comparison_response_id": id}, **body)
        return bill(reply)[0], reply["prompt_cache_diagnostics"]

    assert compared(warmed["id"]) == (bill(warmed)[1], {"type": "cache_hit"})
    assert compared(warmed["id"], tools=[SHELL])[1]["reason"] == "tools_changed"
    assert compared("resp_1")[1] == {"type": "comparison_response_not_found"}


@pytest.mark.slow
@pytest.mark.parametrize("is_one_turn", [False, True], ids=["a chat", "a tool loop"])
def test_truncation_drops_the_oldest_and_most_turns_still_hit(server, monkeypatch, is_one_turn):
    items = [user("the task")]
    replies = []
    for turn in range(40):
        if is_one_turn:
            items.append({"type": "function_call", "call_id": str(turn), "name": "run", "arguments": "{}"})
            items.append({"type": "function_call_output", "call_id": str(turn), "output": prose(turn, 250)})
        else:
            items += [{"role": "assistant", "content": "Go on."}, user(prose(turn, 250))]
        replies.append(respond(server, instructions="the rules", input=items, truncation="auto"))
    assert refusal(server, input=items)["code"] == "context_length_exceeded"
    prompt = prompt_of(server, monkeypatch, instructions="the rules", input=items, truncation="auto")
    assert "the rules" in prompt and prose(39, 250) in prompt and prose(0, 250) not in prompt
    assert ("the task" in prompt) == is_one_turn
    assert prompt.count("<tool_call>") == prompt.count("<tool_response>")
    cut = [reply["usage"] for reply in replies if "truncation" in notice_of(reply)]
    hits = [usage for usage in cut if usage["engine"]["cached_tokens"] > usage["input_tokens"] / 2]
    assert len(hits) > 0.75 * len(cut) > 0


def test_truncation_cannot_cut_the_only_message(server):
    assert refusal(server, input=prose(1, 9000), truncation="auto")["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("messages", {"messages": HELLO}),
        ("messages", {"messages": [{"role": "system", "content": "a"}], "tools": [WEATHER]}),
        ("messages", {"messages": HELLO, "system": "a", "chat_template_kwargs": {}}),
        ("chat", {"messages": [{"role": "system", "content": "a"}]}),
        ("chat", {"messages": HELLO, "tools": [WEATHER_FUNCTION], "thinking": {}}),
        ("chat", {"messages": HELLO, "prompt_cache_retention": "24h"}),
        ("responses", {"previous_response_id": "a"}),
    ],
)
def test_a_body_tells_its_api(api, body):
    assert api_of(body) == api


def test_the_probe_takes_a_chat_and_can_be_told_so(thinking_server):
    def probe(body, **params):
        return thinking_server.http.post("/cache/probe", json=body, params=params).json()

    body = {"messages": [{"role": "user", "content": [text(prose(1))]}]}
    usage = thinking_server.http.post("/v1/chat/completions", json=body).json()["usage"]
    for told in probe(body, api="chat"), probe(body | {"max_completion_tokens": 1}), probe({"input": prose(1)}):
        assert (told["input_tokens"], told["engine"]["cached_tokens"] + 1) == (usage["prompt_tokens"],) * 2
    assert probe(body)["input_tokens"] > usage["prompt_tokens"]  # the Messages API turns thinking off


def test_a_trace_may_hold_responses_bodies(tiny_model):
    def ceiling(*bodies):
        return simulate(bodies, 2048, model=str(tiny_model)).ceiling

    turns = [[{"role": "user", "content": prose(1)}], [{"role": "user", "content": prose(1)}, *HELLO]]
    chats = [{"messages": messages, "tools": [WEATHER_FUNCTION]} for messages in turns]
    assert ceiling(*({"input": items, "tools": [WEATHER_TOOL]} for items in turns)) == ceiling(*chats) > 0
    with pytest.raises(TraceError, match="line 1: previous_response_id"):
        ceiling({"input": "a", "previous_response_id": "resp_1"})
