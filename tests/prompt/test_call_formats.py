"""Calls in each model's own format: they are parsed, they stream, and they come back as the tokens that were made."""

import dataclasses
import json
import logging
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runtime.errors import ConfigError
from runtime.prompt.calls.detection import SAMPLE, written_format
from runtime.prompt.calls.format import Call, CallFormat, Listing
from runtime.prompt.calls.formats import FORMATS, HERMES, NEAR_MISSES
from runtime.prompt.calls.parser import CallParser
from runtime.prompt.conversation import CallDelta, Marker, Thinking, Tool, ToolCall, ToolResult
from tests.support.calls import PARSER_NAMES, answered, model_of
from tests.support.prompts import assistant, chat, ids_of, joined, open_reader, read, text_of, user

PROPERTIES = {"n": {"type": "integer"}, "s": {"type": "string"}}
TOOLS = Tool("f", "Does.", {"type": "object", "properties": PROPERTIES}), Tool("fg", "Also.", {"type": "object"})
ASKED = chat(user("U"), tools=TOOLS)
UNTHINKING = replace(ASKED, template_options={"enable_thinking": False})
THINKING = replace(ASKED, template_options={"enable_thinking": True})
ARGUMENTS = '{"n": 1, "s": "2"}'
CALLED = [("f", ARGUMENTS)]
OBJECT = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
HERMES_CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
FUNCTION = "<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GLM = "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value><arg_key>s</arg_key><arg_value>2</arg_value></tool_call>"
SPACED_GLM = GLM.replace("><arg", ">\n<arg").replace("f<", "f\n<").replace("></tool", ">\n</tool")
GEMMA = '<|tool_call>call:f{n:1,s:<|"|>2<|"|>}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
EVERY_FORMAT = sorted({format for row in FORMATS.values() for format in row if not format.in_header}, key=repr)
NAME_OF = {format: names[0] for names, row in reversed(FORMATS.items()) for format in row}  # so that -k finds a row

# Spelt out as the models' documentation has them. A format that is not here is tried with what its own writer gives.
BY_PARSER = {
    "hermes": HERMES_CALL,
    "qwen3_coder": XML,
    "glm45": SPACED_GLM,
    "glm47": GLM,
    "mistral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
    "gemma4": GEMMA,
    "llama3": f'{{"name": "f", "parameters": {ARGUMENTS}}}',
    "pythonic": '[f(n=1, s="2")]',
    "olmo3": '<function_calls>f(n=1, s="2")</function_calls>',
    "granite": f"<|tool_call|>[{OBJECT}]",
    "phi4_mini_json": f"functools[{OBJECT}]",
    "json_list": f"<tool_call>[{OBJECT}]</tool_call>",
}
PUBLISHED = [
    ("chat-templates/qwen2_5", ASKED, f"{HERMES_CALL}\n{HERMES_CALL}"),
    ("chat-templates/qwen2_5", ASKED, f"Sure.\n\n{HERMES_CALL}"),
    ("chat-templates/qwen3", ASKED, f"<think>\nHm.\n</think>\n\nSure.\n{HERMES_CALL}"),
    ("chat-templates/qwen3", UNTHINKING, f"{HERMES_CALL}\n{HERMES_CALL}"),
    ("chat-templates/qwen3", UNTHINKING, f"Sure.\n{HERMES_CALL}"),
    ("chat-templates/gemma4_v10", ASKED, GEMMA),
    ("more-templates/google-gemma-4-31B-it", ASKED, GEMMA),
    ("more-templates/google-gemma-4-31B-it", ASKED, f"Sure.{GEMMA}"),
    ("chat-templates/llama3_1", ASKED, f"<function=f>{ARGUMENTS}</function>"),
    ("chat-templates/gptoss", ASKED, f"<|channel|>commentary to=functions.f<|constrain|>json<|message|>{ARGUMENTS}"),
    ("more-templates/HuggingFaceTB-SmolLM3-3B", THINKING, f"<think>\nHm.\n</think>\n\n{HERMES_CALL}"),
    ("chat-templates/qwen3_coder", ASKED, f"Sure.\n\n{XML}\n{XML}"),
    ("chat-templates/qwen3_5_think", THINKING, f"Hm.\n</think>\n\n{XML}"),
    ("chat-templates/qwen3_6_v2", UNTHINKING, XML),
    ("chat-templates/qwen3_8_v2", THINKING, f"Hm.\n</think>\n\nSure.\n\n{XML}"),
    ("chat-templates/llama3_1", ASKED, BY_PARSER["llama3"]),
    ("chat-templates/llama3_1", ASKED, "<|python_tag|>" + BY_PARSER["llama3"]),
    ("chat-templates/gemma4_v5", ASKED, GEMMA + GEMMA),
    ("chat-templates/gemma4_v5", ASKED, f"Sure.{GEMMA}"),
    ("chat-templates/gemma4_v10", THINKING, f"<|channel>thought\nHm.\n<channel|>{GEMMA}"),
    ("chat-templates/gptoss", ASKED, f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}"),
    (
        "chat-templates/gptoss",
        ASKED,
        ANALYSIS + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1,"s":"2"}',
    ),
    ("more-templates/GLM-4.6", ASKED, f"\n<think>Hm.</think>\n{SPACED_GLM}\n{SPACED_GLM}"),
    ("more-templates/GLM-4.7-Flash", ASKED, f"Hm.</think>Sure.{GLM}{GLM}"),
    ("more-templates/mistralai-Ministral-3-14B-Reasoning-2512", ASKED, BY_PARSER["mistral"] * 2),
    ("more-templates/Mistral-Small-3.2-24B-Instruct-2506", ASKED, f"[TOOL_CALLS]f[CALL_ID]aB3dE6gH9[ARGS]{ARGUMENTS}"),
    (
        "more-templates/mistralai-Mistral-Nemo-Instruct-2407",
        ASKED,
        f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "aB3dE6gH9"}}, {OBJECT[:-1]}, "id": "zyxwvutsr"}}]',
    ),
    ("more-templates/ibm-granite-granite-3.3-2B-Instruct", ASKED, f"<|tool_call|>[{OBJECT}, {OBJECT}]"),
]


def check_round_trip(model, asked, text):
    tokens = model.said(text)
    deltas = model.deltas(asked, tokens)
    calls = [block for block in joined(deltas) if block[0] not in ("text", "thinking")]
    assert calls == CALLED * len(re.findall(r"\b2\b", text))  # each call has one
    assert {block for block in joined(deltas) if block[0] == "text"} <= {("text", "Sure.")}
    generated = text_of(model.codec, asked) + text
    assert text_of(model.codec, answered(asked, deltas))[: len(generated)] == generated


@pytest.mark.parametrize("parser", PARSER_NAMES)
@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_named_format_is_parsed_and_comes_back_as_it_was_written(parser, has_tokens):
    model = model_of("chatml", parser, has_tokens=has_tokens)
    check_round_trip(model, ASKED, BY_PARSER.get(parser) or model.written("f", json.loads(ARGUMENTS)))


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=NAME_OF.get)
def test_no_format_is_taken_for_another(format):
    found = written_format(format.write([SAMPLE]), format.write([SAMPLE] * 2))
    assert dataclasses.replace(found, separator=format.separator) == format  # the template decides the separator


def test_the_log_shows_how_a_template_writes_a_format_that_is_not_known(codec_of, caplog):
    template = (
        "{% for message in messages %}{{ message.content }}"
        "{% for call in message.tool_calls or [] %}<do>{{ call.function.name }}</do>{% endfor %}{% endfor %}"
    )
    with caplog.at_level(logging.INFO, "radixserve"):
        codec_of(template)
    assert "it wrote a sample call as '<do>ProbeCall</do>'" in caplog.text


def test_the_log_shows_what_a_row_writes_that_is_one_space_off(codec_of, caplog):
    template = (
        "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
        "<function={{ call.function.name }}> {{ call.function.arguments | tojson }}</function>{% endfor %}{% endfor %}"
    )
    with caplog.at_level(logging.INFO, "radixserve"):
        codec_of(template)
    assert "sample call as '<function=ProbeCall> {" in caplog.text
    assert "nearest known format writes '<function=ProbeCall>{" in caplog.text


def test_a_format_may_have_its_names_in_attributes_and_follow_text():
    format = CallFormat('<call name="NAME">ARGUMENTS</call>', Listing('<arg name="KEY">VALUE</arg>'))
    text = 'Sure. <call name="f"><arg name="n">1</arg><arg name="s">2</arg></call>'
    assert joined(parsed(format, text)) == [("text", "Sure."), *CALLED]


@pytest.mark.slow
@pytest.mark.parametrize(("template", "asked", "text"), PUBLISHED)
def test_a_published_templates_format_is_found_and_comes_back_as_it_was_written(template, asked, text):
    check_round_trip(model_of(template), asked, text)


@pytest.mark.parametrize("template", ["chatml", "hermes"])
@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>[{OBJECT}]</tool_call>",
        f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>",
        f"Sure. <tool_call>{OBJECT}</tool_call>",
        OBJECT,
        f"[{OBJECT}]",
        f"```json\n{OBJECT}\n```",
        f"<tools>\n{OBJECT}\n</tools>",
        HERMES_CALL.replace(ARGUMENTS, ARGUMENTS.replace(" ", "")),
        FUNCTION,
        f"Sure.\n\n{FUNCTION}\n</tool_call>",
        '[f(n=1, s="2")]',
        'f(n=1, s="2")',
        '```tool_code\nf(n=1, s="2")\n```',
        f"f\n{ARGUMENTS}",
    ],
)
def test_a_near_miss_is_a_call_and_comes_back_as_it_was_written(template, text):
    check_round_trip(model_of(template), ASKED, text)


@pytest.mark.parametrize(
    "text",
    [
        f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>',
        f'{{"function": {OBJECT}, "id": "1"}}',
        f'<tool_call>{{"function": "f", "parameters": {ARGUMENTS}}}',
        "<tool_call>{'name': 'f', 'arguments': {'n': 1, 's': '2',}}</tool_call>",
        f"```json\n{json.dumps([json.loads(OBJECT)], indent=2)}\n```\n",
        f'<tool_call>{{"thought": "Why not?", {OBJECT[1:-1]}, "reason": [1]}}</tool_call>',
        HERMES_CALL.replace("arguments", "args"),
        XML.replace("\n", ""),
        XML.replace("</function>", ""),
    ],
)
def test_looser_spellings_are_calls_too(text):
    assert model_of("hermes").blocks(ASKED, text) == CALLED


@pytest.mark.parametrize(
    "text",
    [
        f"The file says:\n```json\n{OBJECT}\n```",
        "```json\n" + OBJECT.replace('"f"', '"other"') + "\n```",
        '<tools>\n{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": {}}}\n</tools>',
        '{"name": "f"}',
        '<tool_call>\n{"name": "f", "s": "x"}\n</tool_call>',
        '<tool_call>\n{"name": "f", "type": "x"}\n</tool_call>',
        "f is a tool, and f(n=1) calls it",
        "[f](link)",
        f"f {ARGUMENTS} is how to call it",
        f'[f(s="{"x" * 99}")] is a list',
        f"One writes <function=f>{ARGUMENTS}</function>, for example.",
        f"<tools>\n{json.dumps({'function': {'name': 'f', 'parameters': TOOLS[0].parameters}})}\n</tools>",
        XML.replace("=f>", "=fh>"),
        XML[:50],
    ],
)
def test_what_only_looks_like_a_call_is_text(text):
    assert model_of("hermes").blocks(ASKED, text) == [("text", text)]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  {"a": 1}\n', '  {"a": 1}\n'),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, " 1.5 ", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Id"}, "1", "1"),
        ({"$ref": "#id"}, "1", "1"),
        ({"$ref": "#/components/schemas/Id"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "1", 1),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "array"], "items": {"type": "string"}}, '["a"]', ["a"]),
        ({"type": ["string", "array"], "items": {"type": "string"}}, "[1, 2]", "[1, 2]"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "1 apple", "1 apple"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, expected):
    definitions = {"Id": {"type": "string", "$anchor": "id"}, "Loop": {"$ref": "#/$defs/Loop"}}
    asked = chat(user("U"), tools=(Tool("f", None, {"properties": {"v": schema}, "$defs": definitions}),))
    reply = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = model_of("chatml", "qwen3_coder").blocks(asked, reply)
    assert arguments == json.dumps({"v": expected})


def test_a_key_that_is_not_listed_takes_the_type_of_the_others():
    asked = chat(user("U"), tools=(Tool("f", None, {"additionalProperties": {"type": "string"}}),))
    assert model_of("chatml", "qwen3_coder").blocks(asked, XML) == [("f", '{"n": "1", "s": "2"}')]


def test_an_unknown_escape_keeps_its_backslash():
    [(_, arguments)] = model_of("hermes").blocks(ASKED, HERMES_CALL.replace("2", r"\d+\.\n"))
    assert json.loads(arguments)["s"] == "\\d+\\.\n"


def test_a_near_miss_in_an_answers_channel_comes_back_with_a_header():
    model = model_of("chat-templates/gptoss")
    deltas = model.deltas(ASKED, model.said(f"<|channel|>final<|message|>{OBJECT}"))
    assert f"json<|message|>{ARGUMENTS}<|call|>" in text_of(model.codec, answered(ASKED, deltas))


def parsed(format, text, cuts=(), *, vouched=False):
    parser = CallParser(format, {tool.name: tool.parameters for tool in TOOLS}, vouched=vouched, after_text=True)
    edges = [0, *sorted(cuts), len(text)]
    deltas = [delta for start, end in pairwise(edges) for delta in parser.feed(text[start:end])]
    return deltas + parser.flush()


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=NAME_OF.get)
def test_long_arguments_stream_and_are_never_patched_up(format):
    words = "word " * 40
    text = format.write([Call("f", {"s": words}, "123456789")])
    parser = CallParser(format, {"f": TOOLS[0].parameters}, vouched=False, after_text=True)
    deltas = [delta for character in text[: text.index(words) + 150] for delta in parser.feed(character)]
    assert joined(deltas) == [("f", '{"s": "' + words[:150])]
    assert sum(isinstance(delta, CallDelta) for delta in deltas) > 50
    assert parser.flush() == []


KEYS = st.text("abc_", min_size=1, max_size=3)
STRINGS = st.text('a "\\\n\t<>/{}é🙂,:', max_size=30)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(LEAVES | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5)


@pytest.mark.slow
@settings(max_examples=300)
@given(
    format=st.sampled_from([*EVERY_FORMAT, *NEAR_MISSES]),
    text=STRINGS,
    others=st.dictionaries(KEYS, VALUES.filter(lambda value: not isinstance(value, str)), max_size=3),
    num_calls=st.integers(1, 3),
    cuts=st.lists(st.integers(0, 300), max_size=40),
)
def test_whatever_is_written_is_parsed_back(format, text, others, num_calls, cuts):
    arguments = {"s": text} | others
    written = format.write([Call("f", arguments, "123456789")] * num_calls)
    blocks = joined(parsed(HERMES if format in NEAR_MISSES else format, written, cuts))
    assert [(name, json.loads(each)) for name, each in blocks] == [("f", arguments)] * num_calls


@settings(max_examples=300)
@given(format=st.sampled_from(EVERY_FORMAT), data=st.data(), vouched=st.booleans())
def test_a_damaged_call_reads_the_same_however_it_is_cut(format, data, vouched):
    call = Call("f", {"s": "x" * data.draw(st.sampled_from([1, 70])), "n": [1, {"k": None}]}, "123456789")
    whole = data.draw(st.sampled_from([format, *NEAR_MISSES])).write([call, call])
    places = st.integers(0, len(whole))
    text = "".join(whole[data.draw(places) * (index > 0) : data.draw(places)] for index in range(3))
    blocks = joined(parsed(format, text, vouched=vouched))
    assert joined(parsed(format, text, range(len(text)), vouched=vouched)) == blocks
    if all(kind == "text" for kind, _ in blocks):
        assert "".join(part for _, part in blocks) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n{HERMES_CALL}\n", [("thinking", "Hm."), *CALLED]),
        (f"{HERMES_CALL}\n{HERMES_CALL}", CALLED * 2),
        (f"{HERMES_CALL} or rather {HERMES_CALL}", [("thinking", f"{HERMES_CALL} or rather"), *CALLED]),
        (f"Hm. {HERMES_CALL} No.", [("thinking", f"Hm. {HERMES_CALL} No.")]),
        (f"Hm. {HERMES_CALL}</think>", [("thinking", f"Hm. {HERMES_CALL}")]),
        (f"Hm. {HERMES_CALL[:40]}", [("thinking", f"Hm. {HERMES_CALL[:40]}")]),
        (OBJECT, [("thinking", OBJECT)]),
    ],
)
def test_calls_count_in_reasoning_only_if_the_reply_ends_with_them(text, expected):
    assert model_of("reasoner").blocks(ASKED, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel|>analysis to=functions.f code<|message|>{ARGUMENTS}", CALLED),
        (f"{ANALYSIS} to=f<|channel|>commentary<|message|>{ARGUMENTS}", [("thinking", "Hm."), *CALLED]),
        (
            f" to=functions.f<|message|>{ARGUMENTS}<|end|><|start|>assistant to=functions.fg<|message|>{{}}",
            [*CALLED, ("fg", "{}")],
        ),
        ("<|channel|>commentary to=browser.open<|message|>{}", [("thinking", "{}")]),
        ("<|channel|>commentary to=functions.f<|message|>oops", [("f", ""), ("text", "oops")]),
    ],
)
def test_a_harmony_header_may_address_a_tool_in_many_ways(text, expected):
    assert model_of("chat-templates/gptoss").blocks(ASKED, text) == expected


def test_text_that_may_begin_a_stop_string_stays_out_of_the_call_after_it():
    model = model_of("chat-templates/gptoss")
    text = f"<|channel|>final<|message|>Sure!<|end|><|start|>assistant to=functions.f<|message|>{ARGUMENTS}"
    assert read(open_reader(model.codec, ASKED, stop=("!!",)), model.said(text)) == [("text", "Sure!"), *CALLED]


def test_gemma_goes_on_thinking_after_a_result():
    model = model_of("chat-templates/gemma4_v10")
    asked = answered(THINKING, model.deltas(THINKING, model.said(GEMMA)))
    assert text_of(model.codec, asked).endswith("<|channel>thought\n")
    assert model.blocks(asked, "Hm.<channel|>So.") == [("thinking", "Hm."), ("text", "So.")]


def test_mistrals_reasoning_is_set_apart():
    model = model_of("more-templates/mistralai-Ministral-3-14B-Reasoning-2512")
    assert model.blocks(ASKED, f"[THINK]Hm.[/THINK]{BY_PARSER['mistral']}") == [("thinking", "Hm."), *CALLED]


@pytest.mark.parametrize("template", ["chat-templates/qwen3_coder", "chat-templates/gemma4_v5"])
def test_a_marker_on_a_call_covers_its_arguments(template):
    codec = model_of(template).codec
    call = ToolCall("id", "f", {"s": "the last words"}, Marker())
    marked = chat(user("U"), assistant(call), user(ToolResult("id", ("result",))), tools=TOOLS)
    [breakpoint] = codec.encode(marked, "tenant").breakpoints
    covered = codec.tokenizer.decode(ids_of(codec, marked)[: breakpoint.position])
    assert "the last words" in covered and "result" not in covered.partition("the last words")[2]


def test_an_id_that_names_no_spelling_changes_nothing():
    codec = model_of("hermes").codec
    prompts = {
        text_of(codec, chat(user("U"), assistant(ToolCall(id, "f", {})), user(ToolResult(id, ("ok",))), tools=TOOLS))
        for id in ("call_1", "call_w99", "call_w0", "")
    }
    assert len(prompts) == 1


def test_the_flags_select_formats(caplog):
    template = "chat-templates/qwen3_coder"
    assert model_of(template, "qwen3-xml").codec._renderers["default"].dialect.has_calls
    with caplog.at_level(logging.WARNING, "radixserve"):
        assert "<function=" not in text_of(model_of(template, "hermes").codec, ASKED)
        assert "<function=" in text_of(model_of(template, "hunyuan_x").codec, ASKED)
    assert "replaces the chat template's own" in caplog.text and "hunyuan_x is not known" in caplog.text


def test_a_named_reasoning_format_needs_no_sign_of_it_in_the_template():
    model = model_of("chatml", has_tokens=False, reasoning="deepseek-r1")
    assert model.blocks(chat(user("U")), "<think>a</think>b") == [("thinking", "a"), ("text", "b")]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"parser": "hermez"}, "one of hermes, "), ({"parser": "openai"}, "needs a chat"), ({"reasoning": "x"}, "gemma4")],
)
def test_a_wrong_name_is_refused(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        model_of("chatml", **options)


def test_a_thought_alone_ahead_of_a_call_suits_a_template_that_takes_it_as_text_but_none_beside_a_call(codec_of):
    template = (
        "{# <think> #}{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{% else %}{{ message.content }}{% endfor %}<|im_end|>{% endfor %}"
    )
    reply = assistant(Thinking("Hm."), ToolCall("id", "f", {}))
    text = text_of(codec_of(template), chat(user("U"), reply, user(ToolResult("id", ("ok",))), tools=TOOLS))
    assert text.index("<think>\nHm.\n</think>") < text.index('<tool_call>{"name": "f"')
