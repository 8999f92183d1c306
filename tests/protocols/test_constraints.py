"""The fields of vLLM, SGLang and llama.cpp that bind or end a reply, through the routes."""

import json
import re

import pytest

from tests.support.chats import HELLO

SEVEN = {"enum": [7]}
SLOPPY = {"type": "str", "enum": ["a"], "pattern": "(?!b)", "format": "own", "uniqueItems": True}
YES = 'root ::= "y" "es"'


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 30} | fields).json()


def content(reply):
    return reply["choices"][0]["message"]["content"]


def formatted(schema, **fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema} | fields}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["a.", "b*"]}, r"a\.|b\*"),
        ({"guided_grammar": '?start: word\n?word: "yes"'}, "yes"),
        ({"grammar": YES}, "yes"),
        ({"guided_json": json.dumps(SEVEN), "guided_whitespace_pattern": r"[\n\t ]*"}, "7"),
        ({"response_format": {"type": "json_object", "schema": SEVEN}}, "7"),
        (formatted(SEVEN) | {"json_schema": json.dumps(SEVEN, indent=1)}, "7"),
        ({"structured_outputs": {"json": SEVEN, "disable_any_whitespace": True, "_backend": None}}, "7"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*"),
        ({"structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"structured_outputs": {"choice": ["yes", "no"]}, "bad_words": ["no"]}, "yes"),
        ({"structured_outputs": {"grammar": YES}}, "yes"),
    ],
    ids=str,
)
def test_each_field_binds_the_reply(tiny_server, fields, pattern):
    assert re.fullmatch(pattern, content(chat(tiny_server, **fields)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag: not supported"),
        ({"structured_outputs": {"whitespace_pattern": ""}}, "structured_outputs.whitespace_pattern: leave"),
        ({"guided_whitespace_pattern": "("}, "guided_whitespace_pattern: leave"),
        ({"grammar": YES, "grammar_lazy": True}, "grammar_lazy: not supported"),
        ({"guided_choice": ["a"], "grammar": YES}, "give at most one"),
        ({"guided_choice": ["a"], "regex": "b"}, "choice: another field"),
        (formatted(SEVEN) | {"guided_json": '{"enum": [8]}'}, "response_format: another field"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids has token id 1000000"),
        ({"bad_words": ["a" * 129]}, "the length of a word in bad_words"),
        ({"stop_regex": "(?=a)"}, "stop_regex: '(?=a)' cannot be used"),
        ({"guided_choice": ["no"], "bad_words": ["no"]}, "bad_words: no token is left"),
        (formatted(SLOPPY, strict=True), "the json_schema cannot be enforced"),
        ({"guided_json": SLOPPY}, "the json_schema cannot be enforced"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(tiny_server, fields, message):
    assert chat(tiny_server, **fields)["error"]["message"].startswith(message)


def test_a_sloppy_schema_is_served_with_a_notice(tiny_server):
    reply = chat(tiny_server, **formatted(SLOPPY))
    assert content(reply) == '"a"'
    assert "schema, format, pattern, uniqueItems could not be enforced" in reply["usage"]["engine"]["notice"]

    parameters = {"properties": {"x": SLOPPY}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = chat(tiny_server, tools=tools, tool_choice="required", max_tokens=100)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"x": "a"}'
    assert "tool 'f', format, pattern" in reply["usage"]["engine"]["notice"]


def test_an_unknown_format_is_refused_only_under_a_strict_flag(tiny_server):
    schema = {"type": "string", "enum": ["a"], "format": "own"}
    assert "own" in chat(tiny_server, **formatted(schema, strict=True))["error"]["message"]
    body = {"messages": HELLO, "max_tokens": 9, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    reply = tiny_server.http.post("/v1/messages", json=body).json()
    assert reply["content"][0]["text"] == '"a"' and "format" in reply["usage"]["engine"]["notice"]


def test_a_raw_prompt_gets_the_notice_too(tiny_server):
    reply = tiny_server.http.post("/v1/completions", json={"prompt": "a"} | formatted(SLOPPY)).json()
    assert "uniqueItems could not be enforced" in reply["usage"]["engine"]["notice"]
    params = {"json_schema": {"type": "string", "enum": ["a"], "format": "own"}}
    reply = tiny_server.http.post("/generate", json={"text": "a", "sampling_params": params}).json()
    assert "format could not be enforced" in reply["meta_info"]["notice"]


@pytest.mark.parametrize(
    ("choice", "words"), [("required", "did not apply"), ("auto", "no tool could be called"), ("none", None)]
)
def test_of_choices_and_tools_the_one_that_gives_way_gets_a_notice(tiny_server, choice, words):
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = chat(tiny_server, tools=tools, tool_choice=choice, guided_choice=["yes"], max_tokens=100)
    assert content(reply) == (None if choice == "required" else "yes")
    assert words in reply["usage"]["engine"]["notice"] if words else "notice" not in reply["usage"]["engine"]


def test_bans_hold_without_a_grammar(tiny_server):
    ids = [tiny_server.service.codec.tokenizer.encode(letter)[-1] for letter in "ab"]
    body = {"prompt": "a", "max_tokens": 40, "n": 2, "seed": 1, "allowed_token_ids": ids, "bad_words": ["aa", "bbb"]}
    for choice in tiny_server.http.post("/v1/completions", json=body).json()["choices"]:
        assert re.fullmatch("[ab]{40}", choice["text"]) and not re.search("aa|bbb", choice["text"])


@pytest.mark.parametrize(("keep", "text"), [(False, "Go to step one, "), (True, "Go to step one, step 12:")])
def test_stop_regex_ends_a_stream_as_it_ends_a_whole_reply(server, gpt, keep, text):
    server.say("Go to step one, step 12: done")
    fields = {"stop_regex": [r"step \d+:"], "no_stop_trim": keep}
    whole = chat(server, **fields)
    assert (content(whole), whole["choices"][0]["finish_reason"]) == (text, "stop")
    chunks = gpt.chat.completions.create(model="m", messages=HELLO, stream=True, extra_body=fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    reply = server.http.post("/generate", json={"text": "a", "sampling_params": fields}).json()
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": r"step \d+:"})
