"""Harmless text gets the token ids that `transformers` gives it."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Thinking, ToolCall, ToolResult
from tests.support.prompts import (
    ALL_TEMPLATES,
    CLOCK,
    PUBLISHED,
    PUBLISHED_HYBRIDS,
    SPECIAL,
    TAGS,
    TEMPLATES,
    WEATHER,
    WINDOW_TEMPLATES,
    assistant,
    chat,
    ids_of,
    kind_for,
    message,
    system,
    user,
    write_tokenizer,
)

KINDS = ["bytes", "untagged", "metaspace", "prepend", "gemma"]
WORDS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "the",
    " city",
    ".",
    '"',
    "\\",
    "1",
    "<",
    "|>",
    "e\u0301",
    "日本",
    "🙂",
    "radixserve",
    "<b>",
]
harmless = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
raw = st.lists(st.sampled_from(WORDS + SPECIAL + TAGS), min_size=1, max_size=8).map("".join)


@cache
def oracle(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def expected_ids(folder, turns, **options):
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return oracle(folder).apply_chat_template(turns, return_dict=False, **options)


def both_forms(roles, texts):
    pairs = list(zip(roles, texts, strict=False))
    return [message(*pair) for pair in pairs], [{"role": role, "content": text} for role, text in pairs]


def definitions(*tools):
    described = [(tool, {"description": tool.description} if tool.description else {}) for tool in tools]
    return [{"type": "function", "function": {"name": t.name, **d, "parameters": t.parameters}} for t, d in described]


@pytest.mark.slow
@pytest.mark.parametrize("template", ALL_TEMPLATES)
@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepend"])
@settings(max_examples=15)
@given(texts=st.lists(harmless, min_size=4, max_size=4), has_system=st.booleans())
def test_chats(codec_of, folder_of, template, kind, texts, has_system):
    roles = ["system"] * (has_system and template != "strict") + ["user", "assistant", "user"]
    messages, turns = both_forms(roles, texts)
    assert ids_of(codec_of(template, kind), chat(*messages)) == expected_ids(folder_of(template, kind), turns)


@pytest.mark.parametrize("kind", KINDS)
@given(text=raw)
def test_raw_prompts_keep_their_control_tokens(codec_of, folder_of, kind, text):
    codec, reference = codec_of("chatml", kind), oracle(folder_of("chatml", kind))
    ids = reference.encode(text)
    assert ids_of(codec, text) == codec.tokenizer.encode(text) == ids
    assert codec.tokenizer.decode(ids[1:]) == reference.backend_tokenizer.decode(ids[1:], skip_special_tokens=False)


@pytest.mark.parametrize("template", ["hermes", "tool_turn", "bare_json", *PUBLISHED])
def test_a_tool_round_in_the_native_order(codec_of, folder_of, template):
    arguments = {"zone": "süd", "days": 2}
    conversation = chat(
        system("Be brief."),
        user("Weather?"),
        assistant(Thinking("Look it up."), ToolCall("id1", "weather", arguments)),
        user(ToolResult("id1", (' "Dry"\n',))),
        tools=(WEATHER, CLOCK),
    )
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": ' "Dry"\n'},
    ]
    expected = expected_ids(folder_of(template), turns, tools=definitions(WEATHER, CLOCK))
    assert ids_of(codec_of(template), conversation) == expected


@pytest.mark.parametrize("template", ["chatml", "strict", "bare_json", *PUBLISHED, *PUBLISHED_HYBRIDS])
@pytest.mark.parametrize("start", ["The answer is", "Well,  ", ""])
def test_prefill(codec_of, folder_of, template, start):
    messages, turns = both_forms(["user", "assistant"], ["Why?", start])
    expected = expected_ids(folder_of(template), turns, continue_final_message=True)
    assert ids_of(codec_of(template), chat(*messages, prefill=True)) == expected


@pytest.mark.parametrize("template", PUBLISHED_HYBRIDS)
@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}], ids=str
)
@settings(max_examples=5)
@given(texts=st.lists(harmless, min_size=5, max_size=5))
def test_chats_with_reasoning(codec_of, folder_of, template, options, texts):
    messages, turns = both_forms(["system", "user", "assistant", "user"], texts)
    messages[2] = assistant(Thinking(texts[4]), texts[2])
    turns[2]["reasoning_content"] = texts[4]
    expected = expected_ids(folder_of(template), turns, **options)
    assert ids_of(codec_of(template), chat(*messages, template_options=options)) == expected


@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
@pytest.mark.parametrize("options", [{}, {"enable_thinking": True, "reasoning_effort": "high"}], ids=str)
@settings(max_examples=6)
@given(texts=st.lists(harmless, min_size=5, max_size=5), first=st.sampled_from([0, 1]), prefill=st.booleans())
def test_chats_with_channels(codec_of, folder_of, template, options, texts, first, prefill):
    messages, turns = both_forms(["system", "user", "assistant", "user"], texts)
    # These two have no place for a thought. `transformers` would drop that of a prefill, which we keep.
    if not (prefill and template in ("two_roles", "thought")):
        messages[2] = assistant(Thinking(texts[4]), texts[2])
        turns[2] |= {"reasoning_content": texts[4], "thinking": texts[4]}
    shown = slice(first, 3 if prefill else 4)
    ending = {"continue_final_message": True} if prefill else {}
    expected = expected_ids(folder_of(template, kind_for(template)), turns[shown], **options, **ending)
    conversation = chat(*messages[shown], template_options=options, prefill=prefill)
    assert ids_of(codec_of(template, kind_for(template)), conversation) == expected


def test_added_runs_of_spaces_decode_as_spaces(codec_of, folder_of):
    reference = oracle(folder_of("chatml", "gemma"))
    ids = reference.convert_tokens_to_ids(["▁▁▁▁", "<b>", "\n\n\n"])
    assert codec_of("chatml", "gemma").tokenizer.decode(ids) == reference.decode(ids) == "    <b>\n\n\n"


def test_template_options_and_reasoning_inside_the_text(codec_of, folder_of):
    messages, turns = both_forms(["user", "assistant", "user"], ["Why?", "<think>\nHm.\n</think>\n\nSo.", "And?"])
    options = {"enable_thinking": False}
    expected = expected_ids(folder_of("qwen3"), turns, **options)
    assert ids_of(codec_of("qwen3"), chat(*messages, template_options=options)) == expected


@pytest.mark.parametrize(
    "body",
    [
        "{% generation %}{{ message.content }}{% endgeneration %}",
        "{{ message.content }}{% if loop.index == 2 %}{% continue %}{% endif %}\n   {% if true %}\n|{% endif %}",
        "{{ message.content | length }} {{ message.content[:12] }}",
        "{{ message.content | upper }}{{ '?' if message.content.endswith('.') }}",
        "{{ message | tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true) }}",
        "{{ message }} {{ message.items() | list | length }} {{ message.absent is defined }} {{ documents }}",
        "{{ strftime_now('%Y') | length }}{{ message.content }}{{ eos_token }}",
    ],
)
def test_what_templates_may_do(codec_of, folder_of, body):
    source = "{% for message in messages %}" + body + "{% endfor %}"
    messages, turns = both_forms(["user", "assistant", "user"], ["Größe <b> 🙂.", " Two words ", "Three."])
    assert ids_of(codec_of(source), chat(*messages)) == expected_ids(folder_of(source), turns)


@pytest.mark.parametrize("layout", ["list", "files"])
def test_named_templates(tmp_path, layout):
    named = {"default": TEMPLATES["chatml"], "tool_use": TEMPLATES["hermes"]}
    if layout == "list":
        write_tokenizer(tmp_path, chat_template=[{"name": name, "template": text} for name, text in named.items()])
    else:
        write_tokenizer(tmp_path, chat_template="outdated")
        (tmp_path / "chat_template.jinja").write_text(named["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
    codec = Codec.load(tmp_path, None, None)
    messages, turns = both_forms(["user"], ["Hi"])
    assert ids_of(codec, chat(*messages)) == expected_ids(tmp_path, turns)
    assert ids_of(codec, chat(*messages, tools=(CLOCK,))) == expected_ids(tmp_path, turns, tools=definitions(CLOCK))


@pytest.mark.real_model
def test_the_default_model(real_folder):
    codec = Codec.load(real_folder, None, None)
    texts = ["Count:\n\n1. one  22 🙂", json.dumps(WEATHER.parameters, indent=2), "naïve\r\n"]
    messages, turns = both_forms(["user", "assistant", "user"], texts)
    ids = ids_of(codec, chat(*messages))
    assert ids == expected_ids(real_folder, turns)
    assert codec.tokenizer.decode(ids) == oracle(real_folder).decode(ids)
    assert codec.tokenizer.eos_token_ids == {oracle(real_folder).eos_token_id}
