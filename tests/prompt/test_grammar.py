"""Whatever a grammar lets a model write is what was asked for."""

import json
import re

import pytest
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint, Tool
from runtime.prompt.grammars.matching import compile_grammar
from tests.support.grammars import accepts, babble, vocabulary
from tests.support.prompts import (
    CLOCK,
    WEATHER,
    chat,
    open_reader,
    read,
    user,
)

SCHEMA = Constraint("json_schema", json.dumps(WEATHER.parameters))
ARGUMENTS = '{"zone": "north", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
BARE_CALL = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'


@pytest.mark.parametrize("conversation", [None, chat(user("U"))])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (SCHEMA, r'\{"zone": "(north|süd)", "days": \d\}'),
        (Constraint("regex", r"(yes|no)/\d{2}"), r"(yes|no)/[0-9]{2}"),
        (Constraint("ebnf", 'root ::= "a" digit\ndigit ::= [0-9]'), r"a\d"),
    ],
)
def test_constraints(codec_of, conversation, constraint, pattern):
    codec = codec_of("chatml")
    for seed in range(3):
        tokens = babble(codec.grammar(conversation, constraint), "bytes", seed)
        [(kind, text)] = read(open_reader(codec, conversation, constrained=True), tokens)
        assert kind == "text" and re.fullmatch(pattern, text)


def test_free_replies_have_no_grammar(codec_of):
    codec = codec_of("hermes")
    unused = chat(user("U"), tool_choice="none", parallel_tool_calls=False)
    assert [codec.grammar(each, None) for each in (None, chat(user("U"), tools=(WEATHER,)), unused)] == [None] * 3


@pytest.mark.parametrize("kind", ["bytes", "untagged"])
@pytest.mark.parametrize(("template", "call"), [("hermes", CALL), ("bare_json", BARE_CALL)])
def test_a_strict_tool_leaves_text_free_and_binds_calls(codec_of, template, call, kind):
    codec = codec_of(template, kind)
    grammar = codec.grammar(chat(user("U"), tools=(replace(WEATHER, strict=True), CLOCK)), None)
    loose = call.replace("weather", "clock")
    for text in ["", 'Just <b>text</b> {"a": 1}', call, loose]:
        assert accepts(codec, kind, grammar, text), text
    assert not accepts(codec, kind, grammar, call.replace("north", "west"))
    assert not accepts(codec, kind, grammar, call.replace("weather", "unknown"))


@pytest.mark.parametrize("kind", ["bytes", "untagged"])
def test_parallel_calls_can_be_turned_off(codec_of, kind):
    codec = codec_of("hermes", kind)
    conversation = chat(user("U"), tools=(WEATHER,), parallel_tool_calls=False)
    grammar = codec.grammar(conversation, None)
    assert accepts(codec, kind, grammar, f"<think>Hm.</think>Sure.\n{CALL}")
    assert not accepts(codec, kind, grammar, f"{CALL}\n{CALL}")
    required = replace(conversation, tool_choice="required")
    assert not accepts(codec, kind, codec.grammar(required, None), f"{CALL}\n{CALL}")
    assert accepts(codec, kind, codec.grammar(replace(required, parallel_tool_calls=True), None), f"{CALL}\n{CALL}")


def test_a_model_with_no_call_format_of_its_own_is_forced_to_one_call(codec_of):
    codec = codec_of("chatml")
    grammar = codec.grammar(chat(user("U"), tools=(WEATHER,), tool_choice="required"), None)
    assert [accepts(codec, "bytes", grammar, text) for text in (CALL, f"{CALL}\n{CALL}")] == [True, False]


def test_with_a_schema_and_tools_the_reply_is_either(codec_of):
    codec = codec_of("hermes")
    grammar = codec.grammar(chat(user("U"), tools=(WEATHER,)), SCHEMA)
    assert [accepts(codec, "bytes", grammar, text) for text in (ARGUMENTS, CALL, "Hello")] == [True, True, False]


@pytest.mark.parametrize("kind", ["bytes", "untagged"])
def test_reasoning_that_the_prompt_opens_comes_before_the_constrained_answer(codec_of, kind):
    codec = codec_of("reasoner", kind)
    grammar = codec.grammar(chat(user("U")), SCHEMA)
    assert accepts(codec, kind, grammar, f"Let me see.\n</think>\n\n{ARGUMENTS}")
    assert accepts(codec, kind, grammar, f"</think>\n\n{ARGUMENTS}")
    assert not accepts(codec, kind, grammar, ARGUMENTS)


@pytest.mark.parametrize(
    ("schema", "instance"),
    [
        ({"properties": {"a": {}}, "additionalProperties": True}, {"a": 1, "b": 2}),
        ({"properties": {"a": {}}, "required": ["b"]}, {"b": 2}),
        ({"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}}]}, {"a": 1, "b": 2}),
        ({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"properties": {"b": {}}}}}, {"a": {"b": 2}}),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, {"a": [1]}),
        ({}, {"any": None}),
    ],
)
def test_schemas_keep_the_keys_that_they_ask_for(codec_of, schema, instance):
    codec = codec_of("hermes")
    grammar = codec.grammar(chat(user("U"), tools=(Tool("weather", None, schema),), tool_choice="required"), None)
    assert accepts(codec, "bytes", grammar, CALL.replace(ARGUMENTS, json.dumps(instance)))


UNIQUE = Tool("picky", None, {"properties": {"a": {"type": "array", "uniqueItems": True}}}, strict=True)


@pytest.mark.parametrize(
    ("fields", "constraint", "complaint"),
    [
        ({}, Constraint("json_schema", "{"), "json_schema is not valid"),
        ({}, Constraint("json_schema", "[]"), "must be a JSON object"),
        ({}, Constraint("json_schema", '{"type": "nothing"}'), "json_schema cannot be enforced"),
        ({}, Constraint("regex", "(a"), "regex cannot be enforced"),
        ({}, Constraint("regex", "\ud800"), "regex is not valid"),
        ({}, Constraint("ebnf", "root ::= missing"), "ebnf"),
        ({"tool_choice": "required"}, None, "a tool must be called"),
        ({"tool_choice": "required", "forced_tool": "gone", "tools": (CLOCK,)}, None, "'gone'"),
        ({"tools": (CLOCK, UNIQUE)}, None, "tool 'picky' cannot be enforced.*uniqueItems"),
    ],
)
def test_bad_grammars(codec_of, fields, constraint, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        compile_grammar(codec_of("hermes").grammar(chat(user("U"), **fields), constraint), vocabulary("bytes"))
