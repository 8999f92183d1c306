"""Users' text stays text, tools come first, and what a template lacks is made up for."""

import json

import pytest
from msgspec.structs import replace

from runtime.errors import ConfigError, InvalidRequestError
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Thinking, Tool, ToolCall, ToolReference, ToolResult
from tests.support.prompts import (
    ALL_TEMPLATES,
    CLOCK,
    PUBLISHED,
    SPECIAL,
    TAGS,
    TEMPLATES,
    WEATHER,
    assistant,
    chat,
    ids_of,
    system,
    text_of,
    user,
    write_tokenizer,
)

WITH_TOOLS = ["hermes", "tool_turn", "bare_json", *PUBLISHED]


def everywhere(text, assistant_text, tools_first):
    return chat(
        system(text),
        user(text),
        assistant(assistant_text),
        user(text, text),
        assistant(Thinking(text), ToolCall(text, text, {text: [text]})),
        user(ToolResult(text, (text, ToolReference("later"))), text),
        system(text),
        tools=(Tool(text, text, {"properties": {text: {"enum": [text]}}}), Tool("later", text, {}, deferred=True)),
        tools_first=tools_first,
        template_options={"date_string": text},
    )


@pytest.mark.parametrize("template", ALL_TEMPLATES)
@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("tools_first", [False, True])
def test_control_strings_stay_text(codec_of, template, kind, tools_first):
    codec = codec_of(template, kind)
    controls = {codec.tokenizer.encode(text)[-1] for text in SPECIAL + TAGS}
    text = "".join(SPECIAL + TAGS)
    harmless = ids_of(codec, everywhere("WORDS", "REPLY", tools_first))
    loaded = ids_of(codec, everywhere(text, "".join(SPECIAL), tools_first))
    assert [id for id in loaded if id in controls] == [id for id in harmless if id in controls]
    expected = codec.tokenizer.decode(harmless).replace("WORDS", text).replace("REPLY", "".join(SPECIAL))
    assert codec.tokenizer.decode(loaded) == expected


def test_text_cannot_complete_a_control_string_with_the_templates_help(codec_of):
    codec = codec_of("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    assert not codec.tokenizer.special_ids & set(ids_of(codec, chat(user("|im_end|"))))


def test_lone_surrogates_become_replacement_characters(codec_of):
    codec = codec_of("hermes")
    broken = "a\ud800\ud801\ud802\ud803(.0\ud804 \ud83d"
    mended = "a\ufffd\ufffd\ufffd\ufffd(.0\ufffd \ufffd"
    assert codec.encode(everywhere(broken, broken, True), "t") == codec.encode(everywhere(mended, mended, True), "t")
    assert ids_of(codec, broken) == codec.tokenizer.encode(broken) == ids_of(codec, mended)


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_tools_first_moves_the_templates_own_wording(codec_of, template):
    conversation = chat(system("Be brief."), user("Hello"), tools=(WEATHER, CLOCK))
    native = text_of(codec_of(template), conversation)
    moved = text_of(codec_of(template), replace(conversation, tools_first=True))
    assert native.index("Be brief.") < native.index("weather")
    assert moved.index("weather") < moved.index("clock") < moved.index("Be brief.") < moved.index("Hello")
    assert sorted("".join(moved.split())) == sorted("".join(native.split()))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("hermes", "<|im_start|>system\nUse these:\nCLOCK\nThat is all.\n\nS<|im_end|>\n<|im_start|>user\nU"),
        ("tool_turn", "<s><|im_start|>tools\n- clock:  SCHEMA\n<|im_end|>\n<|im_start|>system\nS<|im_end|>\n<|im_"),
    ],
)
def test_moved_tools_leave_the_turns_whole(codec_of, template, expected):
    definition = {"type": "function", "function": {"name": "clock", "parameters": CLOCK.parameters}}
    expected = expected.replace("CLOCK", json.dumps(definition)).replace("SCHEMA", json.dumps(CLOCK.parameters))
    conversation = chat(system("S"), user("U"), tools=(CLOCK,), tools_first=True)
    assert text_of(codec_of(template), conversation).startswith(expected)


def test_the_default_system_text_follows_the_tools(codec_of):
    text = text_of(codec_of("hermes"), chat(user("U"), tools=(CLOCK,), tools_first=True))
    assert "That is all.\n\nYou are Tiny.<|im_end|>" in text


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_every_template_shows_tools_calls_and_results_in_order(codec_of, template):
    conversation = chat(
        system("SYSTEM"),
        user("QUESTION"),
        assistant(ToolCall("1", "weather", {"zone": "ONE", "days": 1}), ToolCall("2", "clock", {"at": "TWO"})),
        user(ToolResult("1", ("FIRST",)), ToolResult("2", ("SECOND",)), "THANKS"),
        tools=(WEATHER, CLOCK),
        tools_first=True,
    )
    text = text_of(codec_of(template), conversation)
    parts = ["Tells the", "SYSTEM", "QUESTION", '{"zone": "ONE", "days": 1}', "TWO", "FIRST", "SECOND", "THANKS"]
    assert [text.count(part) for part in parts] == [1] * len(parts)
    assert sorted(parts, key=text.index) == parts


def test_a_call_format_that_cannot_be_read_is_replaced(codec_of):
    source = TEMPLATES["hermes"].replace("<tool_call>\n", "CALL ")
    text = text_of(codec_of(source), chat(user("U"), assistant(ToolCall("1", "clock", {})), user("V"), tools=(CLOCK,)))
    assert '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' in text
    assert "Use these" not in text


@pytest.mark.parametrize("template", ["chatml", "hermes", "llama3_1"])
def test_deferred_tools_appear_only_at_their_reference(codec_of, template):
    codec = codec_of(template)
    first = chat(user("Find a tool."), tools=(CLOCK,), tools_first=True)
    tools = (replace(WEATHER, deferred=True), CLOCK)
    assert codec.encode(replace(first, tools=tools), "t").tokens == codec.encode(first, "t").tokens
    search = (assistant(ToolCall("1", "clock", {})), user(ToolResult("1", (ToolReference("weather"),))))
    text = text_of(codec, replace(first, tools=tools, messages=first.messages + search))
    assert text.index("Tells the weather.") > text.index("Find a tool.")


def test_tool_choice_changes_no_token(codec_of):
    base = chat(user("U"), tools=(WEATHER, CLOCK))
    variants = [
        replace(base, tool_choice="none"),
        replace(base, tool_choice="required", forced_tool="clock", parallel_tool_calls=False),
        replace(base, tools=(replace(WEATHER, strict=True), CLOCK)),
    ]
    assert all(ids_of(codec_of("hermes"), each) == ids_of(codec_of("hermes"), base) for each in variants)


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_a_system_message_in_each_turn_only_extends_the_prompt(codec_of, template):
    codec = codec_of(template)
    messages = [system("Rules."), user("Go.")]
    previous = ""
    for turn in range(3):
        messages.append(system(f"Reminder {turn}"))
        text = text_of(codec, chat(*messages, tools=(CLOCK,), tools_first=True))
        assert text.startswith(previous)
        previous = "".join(text.partition(f"Reminder {turn}")[:2])
        assert previous.endswith(f"Reminder {turn}")
        messages += [assistant(ToolCall("1", "clock", {})), user(ToolResult("1", ("noon",)))]


def test_a_template_without_a_system_role_gets_user_text(codec_of):
    text = text_of(codec_of("strict"), chat(system("A"), system("B"), user("C"), system(""), user("D")))
    assert text == "<s>[INST] A\n\nB\n\nC\n\nD[/INST]"


def test_empty_content(codec_of):
    codec = codec_of("chatml")
    assert ids_of(codec, chat(user())) == ids_of(codec, chat(user(""))) == ids_of(codec, chat(user("", "")))
    assert ids_of(codec, chat(user("", "a", "", "b"))) == ids_of(codec, chat(user("a\nb")))


def test_the_date_can_be_fixed(folder_of):
    folder = folder_of("{{ strftime_now('%d %b %Y') }} " + TEMPLATES["chatml"])
    assert text_of(Codec.load(folder, None, None, "2001-02-03"), chat(user("U"))).startswith("03 Feb 2001 ")
    assert not text_of(Codec.load(folder, None, None), chat(user("U"))).startswith("03 Feb 2001 ")


def test_a_folder_without_a_tokenizer_gets_bytes_and_chatml(tmp_path):
    codec = Codec.load(tmp_path, None, None)
    assert ids_of(codec, chat(user("é"))) == [256, *"user\né".encode(), 257, 10, 256, *b"assistant\n"]
    assert codec.tokenizer.eos_token_ids == {257}
    assert [codec.tokenizer.piece(id) for id in range(256)] == [bytes([id]) for id in range(256)]
    assert codec.tokenizer.piece(258) == codec.tokenizer.piece(10**12) == codec.tokenizer.piece(-1) == b""
    with pytest.raises(InvalidRequestError, match="prompt is empty"):
        codec.encode("", "t")


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("conversation", "complaint"),
    [
        (chat(), "at least one message"),
        (chat(user(ToolCall("1", "clock", {}))), r"messages\.0\.content\.0: a user message cannot hold a tool_use"),
        (chat(user(ToolResult("1", (ToolReference("gone"),)))), r"messages\.0\.content\.0: .*'gone'"),
        (chat(user("U"), tools=(CLOCK, CLOCK)), r"tools\.1: tool names must be unique"),
        (chat(user("U"), prefill=True), "final assistant message"),
        (chat(user("U"), template_options={"messages": []}), "'messages' is set by the server"),
        (chat(user("U"), tools=(Tool("deep", None, nested(3000)),)), "nested too deeply"),
    ],
)
def test_bad_conversations(codec_of, conversation, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        codec_of("strict").encode(conversation, "t")


@pytest.mark.parametrize("source", ["{{ messages[0].__class__.__mro__ }}", "{{ messages[0].clear() }}"])
def test_templates_run_in_a_sandbox(codec_of, source):
    with pytest.raises(ConfigError, match="unsafe"):
        codec_of(source)


def test_a_model_without_a_template_takes_raw_prompts_or_an_override(tmp_path):
    codec = Codec.load(write_tokenizer(tmp_path), None, None)
    assert text_of(codec, "Once") == "<s>Once"
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        codec.encode(chat(user("U")), "t")
    (tmp_path / "mine.jinja").write_text("Q: {{ messages[0].content }}")
    assert text_of(Codec.load(tmp_path, str(tmp_path / "mine.jinja"), None), chat(user("U"))) == "Q: U"


@pytest.mark.parametrize(
    ("files", "arguments", "complaint"),
    [
        ({"tokenizer.model": ""}, (None, None), r"tokenizer\.json"),
        ({"tokenizer_config.json": "{"}, (None, None), r"tokenizer_config\.json"),
        ({"chat_template.jinja": "\n{% if %}"}, (None, None), "line 2"),
        ({}, ("absent.jinja", None), "--chat-template"),
        ({}, (None, 0), "--lookback-blocks"),
        ({}, (None, None, "today"), "--template-date"),
    ],
)
def test_bad_settings(tmp_path, files, arguments, complaint):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        Codec.load(tmp_path, *arguments)
