"""Where blocks end in the prompt, and which markers are allowed."""

import json
import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from radix.contract.billing import effective
from radix.tokens import WIDTH, unpack
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Marker, Text, Thinking, Tool, ToolCall, ToolResult
from tests.support.prompts import (
    ALL_TEMPLATES,
    CLOCK,
    WEATHER,
    WINDOW_TEMPLATES,
    assistant,
    chat,
    kind_for,
    message,
    shared_text,
    system,
    user,
)

MARK, HOUR, GLOBAL = Marker(), Marker("1h"), Marker(scope="global")
padding = st.sampled_from(["", " ", "\n", ".", ".\n\n", " the", "🙂", "<|im_end|>"])


def covered(codec, prompt, end):
    return codec.tokenizer.decode(unpack(prompt.tokens)[:end].tolist())


def numbered(pads, marked=(), **fields):
    """Block i holds the words <i> and, further on, </i>, in Q and Z so that no token joins them to other text."""

    def text(i):
        return f"{pads[i]}Q{i}Q and Z{i}Z{pads[-i - 1]}"

    def schema(i):
        return {"type": "object", "properties": {f"Z{i}Z": {"type": "string"}}}

    def marker(i):
        return MARK if i in marked else None

    return chat(
        system(Text(text(2), marker(2)), Text(text(3), marker(3))),
        user(Text(text(4), marker(4))),
        assistant(ToolCall("a", "Q5Q", {"x": "Z5Z"}, marker(5)), ToolCall("b", "Q6Q", {"x": "Z6Z"}, marker(6))),
        user(ToolResult("a", (text(7),), marker(7)), ToolResult("b", (text(8),), marker(8)), Text(text(9), marker(9))),
        tools=tuple(Tool(f"Q{i}Q", "Does it.", schema(i), marker=marker(i)) for i in (0, 1)),
        **fields,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "kind"),
    [*product(ALL_TEMPLATES, ["bytes", "metaspace"]), *[(name, kind_for(name)) for name in WINDOW_TEMPLATES]],
)
@settings(max_examples=10)
@given(
    pads=st.lists(padding, min_size=10, max_size=10),
    marked=st.sets(st.integers(0, 9), max_size=4),
    tools_first=st.booleans(),
)
def test_a_span_covers_its_block_and_nothing_later(codec_of, template, kind, pads, marked, tools_first):
    codec = codec_of(template, kind)
    prompt = codec.encode(numbered(pads, marked, tools_first=tools_first), "t")
    assert prompt.tokens == codec.encode(numbered(pads, tools_first=tools_first), "t").tokens
    assert [point.position for point in prompt.breakpoints] == [prompt.spans[i].end for i in sorted(marked)]
    effective(prompt.breakpoints, len(prompt.tokens) // WIDTH, 0)
    assert len(prompt.spans) == 10
    for index, span in enumerate(prompt.spans):
        text = covered(codec, prompt, span.end)
        assert all(int(number) <= index for number in re.findall(r"Q(\d)", text))
        assert "Q" not in re.sub(r"Q\dQ|Qwen", "", text)  # nor a part of a later block's first word
        # gpt-oss's has each result right behind its call, so the second call's span stops at the first result.
        last_whole = 5 if (template, index) == ("gptoss", 6) else index
        if tools_first or index >= 3:
            assert all(f"Z{earlier}Z" in text for earlier in range(last_whole + 1))


def test_paths_are_those_of_the_messages_api(codec_of):
    conversation = chat(
        system("", "S"),
        system("T"),
        user("U", "V"),
        system("W"),
        assistant(Thinking("X"), "Y"),
        tools=(replace(WEATHER, deferred=True), CLOCK),
    )
    spans = codec_of("hermes").encode(conversation, "t").spans
    assert [(span.section, span.path) for span in spans] == [
        ("tools", "tools.1"),
        ("system", "system.1"),
        ("system", "system.2"),
        *(("messages", f"messages.{i}.content.{j}") for i, j in [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1)]),
    ]


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_a_changed_system_text_keeps_the_tools(codec_of, template):
    tools = (CLOCK, replace(WEATHER, marker=MARK))
    starts = [(system("One."),), (system("Two", "more"),), ()]
    prompts = [codec_of(template).encode(chat(*each, user("U"), tools=tools, tools_first=True), "t") for each in starts]
    assert len({prompt.tokens[: prompt.breakpoints[0].position * WIDTH] for prompt in prompts}) == 1
    assert "required" in covered(codec_of(template), prompts[0], prompts[0].breakpoints[0].position)


def test_in_the_native_order_a_tools_marker_stops_ahead_of_the_system_text(codec_of):
    codec = codec_of("hermes")
    prompt = codec.encode(chat(system("\n  Private."), user("U"), tools=(replace(CLOCK, marker=GLOBAL),)), "t")
    assert covered(codec, prompt, prompt.breakpoints[0].position) == "<|im_start|>system"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ message.content | upper }}|", ["AB", "AB|CD", "AB|CD|EF"]),
        ("{{ message.content.split('c')[-1] }}|", ["ab", "ab|d", "ab|d|ef"]),
        ("{{ message.content }}{{ message.content | length if loop.first }}|", ["ab", "ab2|cd", "ab2|cd|ef"]),
        ("{{ message.content }}{{ message.content | length }}|", ["ab", "ab", "ab"]),
    ],
)
def test_templates_that_rewrite_or_measure_content(codec_of, body, expected):
    codec = codec_of("{% for message in messages %}" + body + "{% endfor %}")
    prompt = codec.encode(chat(user("ab"), assistant("cd"), user("ef")), "t")
    assert [covered(codec, prompt, span.end) for span in prompt.spans] == expected


def test_positions_come_from_the_whole_rendering_when_history_is_rewritten(codec_of):
    codec = codec_of("qwen3")
    history = (user("First?"), assistant(Thinking("Let me see."), Text("Yes", MARK)))
    now, later = codec.encode(chat(*history), "t"), codec.encode(chat(*history, user("Second?")), "t")
    assert covered(codec, now, now.breakpoints[0].position).endswith("Let me see.\n</think>\n\nYes")
    assert covered(codec, later, later.breakpoints[0].position).endswith("<|im_start|>assistant\nYes")


def test_lookback_counts_a_run_of_calls_or_results_once(codec_of):
    conversation = numbered([""] * 10, {9}, tools_first=True)
    ends = [span.end for span in codec_of("hermes").encode(conversation, "t").spans]
    windows = [None, 1, 2, 3, 4, 7, 8, 20]
    found = [codec_of("hermes", lookback=n).encode(conversation, "t").breakpoints[0].lookback_from for n in windows]
    assert found == [0, ends[9], ends[7], ends[5], ends[4], ends[1], 0, 0]


@pytest.mark.parametrize(
    ("conversation", "complaint"),
    [
        (
            chat(user(*[Text("U", MARK)] * 4), tools=(replace(CLOCK, marker=MARK),)),
            "A maximum of 4 blocks with cache_control may be provided. Found 5.",
        ),
        (
            chat(system(Text("S", HOUR)), user("U"), tools=(replace(CLOCK, marker=MARK),)),
            "system.0.cache_control.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control",
        ),
        (chat(system(Text("S", MARK)), user("U", Text("V", GLOBAL))), "messages.0.content.1.cache_control.scope: "),
        (chat(user(Text("", MARK))), "messages.0.content.0: cache_control cannot be set for empty text blocks"),
    ],
)
def test_bad_markers(codec_of, conversation, complaint):
    with pytest.raises(InvalidRequestError, match="^" + re.escape(complaint)):
        codec_of("chatml").encode(conversation, "t")


def conversation_of(body):
    def block(item):
        marker = MARK if "cache_control" in item else None
        if item["type"] == "tool_use":
            return ToolCall(item["id"], item["name"], item["input"], marker)
        if item["type"] == "tool_result":
            return ToolResult(item["tool_use_id"], (item["content"],), marker)
        return Text(item["text"], marker)

    turns = [{"role": "system", "content": body["system"][1:]}, *body["messages"]]
    blocks = [[turn["content"]] if isinstance(turn["content"], str) else map(block, turn["content"]) for turn in turns]
    tools = [Tool(t["name"], t["description"], t["input_schema"], "defer_loading" in t) for t in body["tools"]]
    messages = [message(turn["role"], *content) for turn, content in zip(turns, blocks, strict=True)]
    return chat(*messages, tools=tuple(tools), tools_first=True)


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_each_turn_of_a_coding_agent_starts_with_all_that_the_last_one_marked(codec_of, template):
    written = b""
    for body in json.loads(shared_text("agent-turns.json")):
        prompt = codec_of(template).encode(conversation_of(body), "t")
        assert prompt.tokens.startswith(written)
        assert prompt.breakpoints[-1].position * WIDTH > len(written)
        written = prompt.tokens[: prompt.breakpoints[-1].position * WIDTH]
