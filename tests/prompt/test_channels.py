"""Chats with models that reason in channels: gpt-oss's `analysis` and `final`, and Gemma 4's `thought`."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Constraint, TextDelta, Thinking, ToolCall, ToolResult
from tests.support.grammars import accepts, babble
from tests.support.prompts import (
    CLOCK,
    GEMMA_SPECIAL,
    HARMONY_SPECIAL,
    HARMONY_TEMPLATES,
    THOUGHT_TEMPLATES,
    WEATHER,
    WINDOW_TEMPLATES,
    assistant,
    chat,
    ids_of,
    joined,
    kind_for,
    open_reader,
    read,
    system,
    text_of,
    user,
)

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel>thought\n"
ASKED = chat(user("U"))
THINKS = {"template_options": {"enable_thinking": True}}
SCHEMA = Constraint("json_schema", json.dumps(WEATHER.parameters))
ARGUMENTS = '{"zone": "north", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
SPLIT = [("thinking", "Hm."), ("text", "So.")]


@pytest.fixture(scope="module")
def codec_for(codec_of):
    return lambda template: codec_of(template, kind_for(template))


def said(codec, text):
    """The tokens of a reply, in which a control string is a control token."""
    return codec.tokenizer.encode(text)[1:]


def spelt(codec, text):
    """Its tokens if all of it is text."""
    return [token for character in text for token in said(codec, character)]


def blocks(codec, text, conversation=ASKED, **options):
    return read(open_reader(codec, conversation, **options), said(codec, text))


def with_thinking(template, answer):
    return f"{ANALYSIS}Hm.{NEXT}{FINAL}{answer}" if template in HARMONY_TEMPLATES else f"{THOUGHT}Hm.<channel|>{answer}"


@pytest.mark.parametrize("template", HARMONY_TEMPLATES)
@pytest.mark.parametrize("kind", ["harmony", "untagged"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}So.", SPLIT),
        (f"{FINAL}\nSo. ", [("text", "\nSo. ")]),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>final <|constrain|>json<|message|>So.", SPLIT),
        (
            f"{ANALYSIS}final{NEXT}<|channel|>commentary<|message|>b{NEXT}{FINAL}c",
            [("thinking", "final\nb"), ("text", "c")],
        ),
        (" to=functions.final<|channel|>commentary json<|message|>{}", [("thinking", "{}")]),
        (f"{ANALYSIS}Hm.<|end|>So.", SPLIT),
        ("<|channel|> final<|message|>So.", SPLIT[1:]),
        (" today, with no header", [("text", " today, with no header")]),
    ],
)
def test_only_the_final_channel_is_the_answer(codec_of, template, kind, text, expected):
    assert blocks(codec_of(template, kind), text) == expected


@pytest.mark.parametrize("template", THOUGHT_TEMPLATES)
@pytest.mark.parametrize("fields", [{}, THINKS], ids=["off", "on"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}Hm.\n<channel|>So.", SPLIT),
        (f"{THOUGHT}<channel|>So.", SPLIT[1:]),
        ("<|channel>thought<channel|>So.", SPLIT[1:]),
        ("thought\nSo.", [("text", "thought\nSo.")]),
        (f"a<channel|>\nb{THOUGHT}Hm.<channel|>So.", [("text", "a\nb"), *SPLIT]),
    ],
)
def test_the_thought_channel_is_read_whether_or_not_it_was_asked_for(codec_for, template, fields, text, expected):
    assert blocks(codec_for(template), text, chat(user("U"), **fields)) == expected


@pytest.mark.parametrize("template", ["channels", "thought"])
@pytest.mark.parametrize("skips", [True, False])
def test_a_reply_that_is_cut_anywhere_shows_no_marker(codec_for, template, skips):
    codec = codec_for(template)
    tokens = said(codec, with_thinking(template, "So."))
    for length in range(len(tokens) + 1):
        found = read(open_reader(codec, ASKED, skip_special_tokens=skips), tokens[:length])
        assert all(dict(SPLIT)[kind].startswith(text) for kind, text in found)
    assert found == SPLIT


@pytest.mark.parametrize("template", ["channels", "thought"])
def test_a_marker_that_the_model_spells_as_text_is_text(codec_for, template):
    codec = codec_for(template)
    quoted = with_thinking(template, "x")
    before, after = with_thinking(template, "").split("Hm.")
    tokens = said(codec, before) + spelt(codec, quoted) + said(codec, after) + spelt(codec, quoted)
    assert read(open_reader(codec, ASKED), tokens) == [("thinking", quoted), ("text", quoted)]


@pytest.mark.parametrize("template", ["channels", "thought"])
def test_stop_strings_apply_to_the_answer_alone(codec_for, template):
    stop = ("Hm", "final", "assistant", "thought", "<", "!")
    assert blocks(codec_for(template), with_thinking(template, "So.! More"), stop=stop) == SPLIT


@pytest.mark.parametrize("template", ["channels", "thought"])
@settings(max_examples=60)
@given(data=st.data(), stop=st.sampled_from([(), ("ab",)]), tools=st.sampled_from([(), (WEATHER,)]))
def test_any_reply_leaks_no_marker_and_its_aligned_tokens_spell_its_text(codec_for, template, data, stop, tools):
    codec = codec_for(template)
    markers = [*HARMONY_SPECIAL[:5], FINAL, ANALYSIS] if template == "channels" else [THOUGHT, *GEMMA_SPECIAL[4:6]]
    pieces = data.draw(st.lists(st.sampled_from([*markers, "a", "b", "\n", " ", "🙂", "to", CALL]), max_size=10))
    tokens = [token for piece in pieces for token in said(codec, piece)]
    reader = open_reader(codec, chat(user("U"), tools=tools), stop=stop, skip_special_tokens=False)
    deltas = [delta for token in tokens for delta in reader.push(token)] + reader.flush()
    assert not re.search(r"<\||\|>|[\ud800-\udfff]", "".join(text for _, text in joined(deltas)))
    text = "".join(delta.text for delta in deltas if type(delta) is TextDelta)
    assert b"".join(each.piece for each in reader.aligner().feed(tokens, text, final=True)) == text.encode()


@pytest.mark.parametrize("template", HARMONY_TEMPLATES + THOUGHT_TEMPLATES)
def test_a_prefill_is_the_start_of_the_answer_whatever_it_spells(codec_for, template):
    codec = codec_for(template)
    prefilled = chat(user("U"), assistant(Thinking("Hm."), f"{ANALYSIS}{THOUGHT}Up"), prefill=True, **THINKS)
    assert blocks(codec, " to=day", prefilled) == [("text", " to=day")]
    assert accepts(codec, kind_for(template), codec.grammar(prefilled, SCHEMA), ARGUMENTS)


@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (SCHEMA, r'\{"zone": "(north|süd)", "days": \d\}'),
        (Constraint("regex", r" {4}<b>🙂<\|end\|>"), r" {4}<b>🙂<\|end\|>"),
    ],
    ids=["schema", "regex"],
)
def test_a_format_binds_the_answer(codec_for, template, constraint, pattern):
    codec = codec_for(template)
    for seed in range(3):
        tokens = babble(codec.grammar(ASKED, constraint), kind_for(template), seed)
        assert codec.tokenizer.decode(tokens).startswith(FINAL) == (template in HARMONY_TEMPLATES)
        [(kind, text)] = read(open_reader(codec, ASKED, constrained=True), tokens)
        assert kind == "text" and re.fullmatch(pattern, text)


@pytest.mark.parametrize("template", HARMONY_TEMPLATES + THOUGHT_TEMPLATES)
def test_a_format_leaves_room_for_reasoning_if_that_is_asked_for(codec_for, template):
    codec, thinking = codec_for(template), chat(user("U"), **THINKS)
    reply = with_thinking(template, ARGUMENTS)
    assert not accepts(codec, kind_for(template), codec.grammar(ASKED, SCHEMA), reply)
    assert accepts(codec, kind_for(template), codec.grammar(thinking, SCHEMA), reply)
    assert not accepts(codec, kind_for(template), codec.grammar(thinking, SCHEMA), with_thinking(template, "So."))
    assert blocks(codec, reply, thinking, constrained=True) == [("thinking", "Hm."), ("text", ARGUMENTS)]


@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
def test_a_callers_text_is_all_shown_and_has_no_control_token(codec_for, template):
    def everywhere(text):
        call = ToolCall("id", "clock", {"at": text})
        turns = user(text), user(text), assistant(Thinking("Hm."), text, call), user(ToolResult("id", (text,)))
        return chat(system(text), *turns, system(text), tools=(replace(CLOCK, description=text),))

    codec = codec_for(template)
    text = "".join([*GEMMA_SPECIAL[:-1], *HARMONY_SPECIAL, ANALYSIS, FINAL])
    harmless, loaded = ids_of(codec, everywhere("WORDS")), ids_of(codec, everywhere(text))
    special = codec.tokenizer.special_ids
    assert [id for id in loaded if id in special] == [id for id in harmless if id in special]
    assert codec.tokenizer.decode(loaded).count(text) == 8


@pytest.mark.parametrize("place", range(1, 5))
def test_where_roles_must_alternate_a_later_system_message_joins_the_users(codec_for, place):
    messages = [user("One"), assistant("Two"), user("Three"), assistant("Four")]
    messages.insert(place, system("Late"))
    text = text_of(codec_for("two_roles"), chat(*messages))
    assert "Late" in text and "system" not in text


@pytest.mark.parametrize("template", HARMONY_TEMPLATES)
def test_a_template_that_prints_the_effort_gets_the_nearest_of_three(codec_for, template):
    def printed(**fields):
        return re.findall(r"\b(?:low|medium|high)\b", text_of(codec_for(template), chat(user("U"), **fields)))

    efforts = {None: "medium", "none": "low", "low": "low", "high": "high", "max": "high"}
    assert [printed(effort=effort) for effort in efforts] == [[word] for word in efforts.values()]
    assert printed(effort="high", template_options={"reasoning_effort": "low"}) == ["low"]
    with pytest.raises(InvalidRequestError, match="effort must be one of"):
        printed(effort="<|end|>")


def test_a_template_with_levels_of_its_own_does_not_get_the_effort(codec_of):
    codec = codec_of("qwen3_8_v2")
    assert ids_of(codec, chat(user("U"), effort="high")) == ids_of(codec, ASKED)


@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
def test_a_prompt_knows_the_day_if_it_depends_on_it(folder_of, template):
    folder = folder_of(template, kind_for(template))
    first, second = (Codec.load(folder, None, None, day).encode(ASKED, "t") for day in ("2026-01-31", "2026-02-01"))
    assert (first.day != second.day) == (first.tokens != second.tokens) == (template in HARMONY_TEMPLATES)
