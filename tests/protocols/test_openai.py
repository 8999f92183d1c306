"""Chat completions and completions, as the official SDK sees them."""

import json

import jsonschema
import openai
import pytest

from tests.support.chats import HELLO, WEATHER_FUNCTION, WEATHER_SCHEMA, call_text, events_of, openai_client

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions


@pytest.fixture(params=["whole", "streamed"])
def chat(request):
    def chat(client, **params):
        params = {"model": "gpt-anything", "messages": HELLO} | params
        if request.param == "whole":
            reply = client.chat.completions.with_raw_response.create(**params)
            return openai.types.chat.ChatCompletion.model_validate_json(reply.text)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**params, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.current_completion_snapshot

    return chat


@pytest.fixture
def tiny(tiny_server):
    with openai_client(tiny_server) as client:
        yield client


def test_a_chat_reports_its_text_and_its_hit(server, gpt, chat):
    cold, warm = chat(gpt), chat(gpt)
    (choice,) = warm.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hello world!", "stop")
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1
    assert warm.usage.total_tokens == warm.usage.prompt_tokens + len(server.runner.script)


def test_a_chat_ends_at_its_limit_or_its_stop(server, gpt, chat):
    server.say(" one" * 300)
    assert chat(gpt).usage.completion_tokens == len(server.runner.script)
    for limit in ({"max_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 9}):
        reply = chat(gpt, **limit)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)
    (stopped,) = chat(gpt, stop="e o").choices
    assert (stopped.message.content, stopped.finish_reason) == (" on", "stop")


def test_a_tool_round_trip_reuses_the_call(server, gpt, chat):
    calls = [{"metric": True, "city": "Paris"}, {"metric": False, "city": "Rome"}]
    server.say("\n".join(call_text("get_weather", each) for each in calls))
    first = chat(gpt, tools=[WEATHER_FUNCTION])
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls" and not message.content
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == calls

    server.say("Sunny.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sun"} for call in message.tool_calls]
    second = chat(gpt, tools=[WEATHER_FUNCTION], messages=[*HELLO, message.to_dict(), *results])
    assert second.choices[0].message.content == "Sunny."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_call_that_was_cut_short_can_come_back_as_history(gpt):
    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Par'}}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": ""},
    ]
    assert gpt.chat.completions.create(model="m", messages=history).choices[0].finish_reason == "stop"


def test_reasoning_is_apart_from_the_answer(thinking_server, chat):
    thinking_server.say("<think>one two</think>Hello world!")
    gpt = openai_client(thinking_server)
    reply = chat(gpt)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("one two", "Hello world!")
    for off in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        assert chat(gpt, **off).usage.prompt_tokens > reply.usage.prompt_tokens


def test_a_developer_message_is_a_system_message(gpt):
    def usage(role):
        return gpt.chat.completions.create(model="m", messages=[{"role": role, "content": "Be kind."}, *HELLO]).usage

    assert usage("system").prompt_tokens - 1 == usage("developer").prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(("field", "same_as"), [("refusal", "content"), ("reasoning", "reasoning_content")])
def test_what_the_assistant_said_under_another_name_is_in_the_prompt(thinking_server, field, same_as):
    def count(**fields):
        body = {"messages": [*HELLO, {"role": "assistant", **fields}, *HELLO]}
        return thinking_server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    assert count(**{field: "one two"}) == count(**{same_as: "one two"}) > count()


@pytest.mark.parametrize("field", ["no_stop_trim", "include_stop_str_in_output"])
def test_a_stop_is_kept_on_request(server, field):
    server.say(" one two three")
    for stop in {"stop": " two"}, {"stop_token_ids": server.service.codec.tokenizer.encode(" two")[-1:]}:
        reply = server.http.post("/v1/completions", json={"prompt": "a", field: True} | stop).json()
        assert reply["choices"][0]["text"] == " one two"


def test_forced_tools_and_schemas_hold_on_any_model(tiny, chat):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    reply = chat(tiny, tools=[WEATHER_FUNCTION], tool_choice=choice, parallel_tool_calls=False, seed=1)
    (call,) = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER_SCHEMA)
    shape = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER_SCHEMA}}
    jsonschema.validate(
        json.loads(chat(tiny, response_format=shape, seed=1).choices[0].message.content), WEATHER_SCHEMA
    )
    assert chat(tiny, response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"


def test_choices_differ_repeat_and_share_their_prompt(tiny_server, tiny, chat):
    params = {"n": 4, "seed": 1, "max_tokens": 30, "logit_bias": {"2": 4}}  # the bias ends some choices early
    before = tiny_server.stats().computed_tokens
    reply = chat(tiny, **params, messages=[{"role": "user", "content": "!" * 300}])
    assert tiny_server.stats().computed_tokens - before <= reply.usage.total_tokens < 300 * 2
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3] and len(set(texts)) == 4
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "length"}
    again = tiny.chat.completions.create(model="m", **params, messages=[{"role": "user", "content": "!" * 300}])
    assert [choice.message.content for choice in again.choices] == texts


def test_chat_logprobs_spell_the_reply(tiny, chat):
    (choice,) = chat(tiny, temperature=0, max_tokens=8, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        tops = [top.logprob for top in entry.top_logprobs]
        assert len(tops) == 3 and tops == sorted(tops, reverse=True) and tops[0] == entry.logprob < 0


def test_an_echo_scores_the_prompt_as_generation_did(tiny_server, tiny):
    prompt = [50, 60, 70]
    made = tiny.completions.create(model="m", prompt=prompt, max_tokens=5, temperature=0, logprobs=0).choices[0]
    reply = tiny_server.http.post("/generate", json={"input_ids": prompt, "sampling_params": {"temperature": 0}}).json()
    ids = prompt + reply["output_ids"][:5]
    scored = tiny.completions.create(model="m", prompt=ids, max_tokens=0, echo=True, logprobs=2).choices[0]
    assert scored.logprobs.token_logprobs[0] is None and scored.logprobs.top_logprobs[0] is None
    assert scored.logprobs.token_logprobs[3:] == made.logprobs.token_logprobs
    assert scored.logprobs.tokens[3:] == made.logprobs.tokens
    assert [len(top) for top in scored.logprobs.top_logprobs[1:]] == [3] * 2 + [2] * 5  # a greedy token is on top


def test_text_offsets_point_into_the_text(tiny):
    params = {"model": "m", "prompt": "Hello, Größe 🙂 world", "max_tokens": 2, "logit_bias": {"3": 100}, "logprobs": 0}
    echoed = tiny.completions.create(**params, echo=True).choices[0]
    assert echoed.text == params["prompt"] + "!!"
    assert echoed.logprobs.text_offset[-2:] == [len(params["prompt"]), len(params["prompt"]) + 1]
    assert echoed.text[echoed.logprobs.text_offset[-3] :] == " world!!"
    pieces = [chunk.choices[0] for chunk in tiny.completions.create(**params, echo=True, stream=True)]
    assert "".join(piece.text for piece in pieces) == echoed.text
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == echoed.logprobs.text_offset


@pytest.mark.parametrize("prompts", [["one", "two three"], [[5], [6, 7]]])
def test_a_batch_of_completions_is_in_the_order_of_its_prompts(tiny, prompts):
    params = {"model": "m", "max_tokens": 4, "temperature": 0}
    alone = [tiny.completions.create(prompt=prompt, **params) for prompt in prompts]
    batch = tiny.completions.create(prompt=prompts, n=2, **params)
    expected = [reply.choices[0].text for reply in alone for _ in range(2)]
    assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(expected))
    assert batch.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    texts = [""] * 4
    for chunk in tiny.completions.create(prompt=prompts, n=2, stream=True, **params):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_sglangs_load_client_finds_the_hit_and_only_json_lines(server):
    body = {"prompt": "one two three", "best_of": 1, "ignore_eos": True, "return_cached_tokens_details": True}
    prompt_tokens = server.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens"]
    response = server.http.post("/v1/completions", json=body | {"stream": True})
    assert all(line.startswith("data: ") for line in response.text.split("\n") if line)
    assert response.text.endswith("data: [DONE]\n\n")
    chunks = events_of(response)
    assert all(chunk["choices"] for chunk in chunks)
    assert chunks[-1]["sglext"]["cached_tokens_details"]["device"] == prompt_tokens - 1


def test_a_long_prompt_has_the_code_that_clients_match(gpt, chat):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(gpt, messages=[{"role": "user", "content": "!" * 9000}])
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
    assert caught.value.request_id.startswith("req_")


@pytest.mark.parametrize(
    ("route", "change", "message"),
    [
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "hologram"}]}]},
            "messages.0.content.0.type: 'hologram' is not supported",
        ),
        ("chat/completions", {"functions": [{"name": "f"}]}, "functions: not supported"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice:"),
        ("chat/completions", {"continue_final_message": True}, "continue_final_message:"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema:"),
        ("chat/completions", {"response_format": {"type": "json_object"}, "regex": "a"}, "give at most one"),
        ("completions", {"image_data": "iVBO"}, "image_data: not read here; put images"),
        ("chat/completions", {"image_data": ["iVBO"]}, "image_data: not read here; put images"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options: not supported"),
        ("chat/completions", {"add_generation_prompt": False}, "add_generation_prompt:"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template: not supported"),
        ("chat/completions", {"structured_outputs": {"lark": "a"}}, "structured_outputs: object contains unknown"),
        ("chat/completions", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages.0.func"),
        ("completions", {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2}, "truncate_prompt_tokens:"),
        ("completions", {"guided_regex": "a", "regex": "b"}, "guided_regex: another field"),
        ("completions", {"suffix": "end"}, "suffix: not supported"),
        ("completions", {"best_of": 3}, "best_of: not supported"),
        ("completions", {"prompt": ["a", [1]]}, "prompt: expected a text"),
        ("completions", {"prompt": []}, "the prompt is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, change, message):
    response = server.http.post(f"/v1/{route}", json={"messages": HELLO, "prompt": "a"} | change)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


@pytest.mark.parametrize(
    "change",
    [
        {"truncate_prompt_tokens": 4000},
        {"truncate_prompt_tokens": -1},
        {"add_special_tokens": True},
        {"echo": True},
        {"structured_outputs": {"json": None}},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi", "function_call": {"name": ""}}, *HELLO]},
    ],
)
def test_a_field_that_would_change_nothing_is_not_refused(server, change):
    assert server.http.post("/v1/chat/completions", json={"messages": HELLO} | change).status_code == 200


def test_vllms_names_for_constraints_are_honoured(tiny):
    reply = tiny.completions.create(model="m", prompt="a", extra_body={"guided_regex": "yes|no"})
    assert reply.choices[0].text in ("yes", "no")
    schema = {"enum": [7]}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    for fields in {}, {"response_format": wanted}:
        reply = tiny.chat.completions.create(model="m", messages=HELLO, extra_body={"guided_json": schema}, **fields)
        assert reply.choices[0].message.content == "7"


def test_the_id_of_a_reply_aborts_all_the_prompts_of_its_batch(server):
    server.say(" one", then_stop=False)
    server.runner.step_s = 0.01
    chunks = openai_client(server).completions.create(model="m", prompt=["a", "b"], max_tokens=500, stream=True)
    server.http.post("/abort_request", json={"rid": next(chunks).id})
    reasons = [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    assert reasons == ["abort", "abort"]
