import copy
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.client import Planner
from tests.support.pictures import noise

SCOPE_BETA = "prompt-caching-scope-2026-01-05"
MARK = {"type": "ephemeral", "ttl": "5m"}


def tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def markers(request):
    """By path, in wire order."""
    lists = [(name, request.get(name, [])) for name in ("tools", "system")]
    lists += [(f"messages.{index}", message["content"]) for index, message in enumerate(request["messages"])]
    return {
        f"{name}.{index}": block["cache_control"]
        for name, blocks in lists
        for index, block in enumerate(blocks)
        if "cache_control" in block
    }


def test_marks_the_static_text_and_the_last_message_but_not_the_dynamic_tail():
    request = Planner().plan(
        model="m",
        tools=[tool("read")],
        system=["Who.", "Rules."],
        dynamic="It is Friday.",
        messages=chat("a", "b", "c"),
    )
    assert markers(request) == {"system.1": MARK, "messages.2.0": MARK}
    assert [block["text"] for block in request["system"]] == ["Who.", "Rules.", "It is Friday."]
    assert request.keys() == {"model", "tools", "system", "messages"}


def test_with_no_static_text_the_last_rendered_tool_is_marked():
    tools = [tool("a"), tool("b"), tool("c", defer_loading=True)]
    assert list(markers(Planner().plan(tools=tools, dynamic="Friday", messages=chat("a")))) == [
        "tools.1",
        "messages.0.0",
    ]


def test_thinking_and_empty_text_are_passed_over():
    thinking = {"type": "thinking", "thinking": "hm", "signature": ""}
    request = Planner().plan(messages=chat("a", [thinking, {"type": "text", "text": ""}]))
    assert list(markers(request)) == ["messages.0.0"]


def test_a_fork_marks_the_message_before_its_own_and_is_not_taken_for_an_edit():
    planner = Planner()
    planner.plan(messages=chat("a"))
    assert list(markers(planner.plan(messages=chat("a", "b", "sum it up"), fork=True))) == ["messages.1.0"]
    assert list(markers(planner.plan(messages=chat("a", "b", "c")))) == ["messages.2.0"]


def test_an_edit_gets_a_marker_ahead_of_it_until_the_next_edit():
    planner = Planner()

    def plan(text):
        return list(markers(planner.plan(messages=chat(*text))))

    assert plan("abcde") == ["messages.4.0"]
    assert plan("abXdefg") == ["messages.1.0", "messages.6.0"]
    assert plan("abXdefghi") == ["messages.1.0", "messages.8.0"]
    assert plan("abXdYfghi") == ["messages.3.0", "messages.8.0"]
    assert plan("abX") == ["messages.2.0"]
    assert plan("abXdefg") == ["messages.6.0"]


def test_a_string_and_its_block_are_the_same_message():
    planner = Planner()
    planner.plan(messages=chat("a", "b", "c"))
    block = {"text": "c", "type": "text", "citations": None, "cache_control": MARK}
    assert list(markers(planner.plan(messages=chat("a", "b", [block], "d", "e")))) == ["messages.4.0"]


@pytest.mark.parametrize(
    ("tools", "user_tools", "scope"),
    [
        ([tool("read")], [], "global"),
        ([tool("read"), tool("mcp__mail__send")], [], None),
        ([tool("read")], [tool("send")], None),
        ([tool("mcp__mail__send", defer_loading=True)], [tool("post", defer_loading=True)], "global"),
    ],
)
def test_a_rendered_per_user_tool_lowers_the_scope_but_leaves_the_betas(tools, user_tools, scope):
    request = Planner(share=True).plan(system="Rules.", tools=tools, user_tools=user_tools, messages=chat("a"))
    assert [marker.get("scope") for marker in markers(request).values()] == [scope, None]
    assert request["tools"] == tools + user_tools
    assert request["extra_headers"] == {"anthropic-beta": SCOPE_BETA}


def test_the_first_ttl_and_betas_are_latched():
    planner = Planner()
    first = planner.plan(messages=chat("a"), ttl="1h", betas=["z"], extra_headers={"Anthropic-Beta": "y, x"})
    later = planner.plan(messages=chat("a"), ttl="5m", betas="w", extra_headers={"anthropic-beta": "v", "x-id": "1"})
    assert first["extra_headers"] == {"anthropic-beta": "x,y,z"}
    assert later["extra_headers"] == {"anthropic-beta": "x,y,z", "x-id": "1"}
    assert markers(later) == {"messages.0.0": {"type": "ephemeral", "ttl": "1h"}}


def test_old_markers_go_but_arguments_of_the_same_name_stay():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"z": 1, "cache_control": "no-store"}}
    part = {"type": "text", "text": "ok"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [part | {"cache_control": MARK}]}
    messages = Planner().plan(messages=chat("a", [call | {"cache_control": MARK}], [result]))["messages"]
    assert json.dumps(messages[1]["content"]) == json.dumps([call])
    assert messages[2]["content"] == [result | {"content": [part], "cache_control": MARK}]


def test_the_sdks_reply_objects_may_stand_in_the_history():
    from anthropic.types import Message

    content = [
        {"type": "text", "text": "Hm."},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"z": None, "a": 1}},
    ]
    reply = Message.construct(id="msg_1", type="message", role="assistant", model="m", content=content)
    for turn in (reply, {"role": "assistant", "content": reply.content}):
        request = json.loads(json.dumps(Planner().plan(messages=[*chat("a"), turn, *chat("b")])))
        assert request["messages"][1] == {"role": "assistant", "content": content}
        assert list(request["messages"][1]["content"][1]["input"]) == ["z", "a"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"ttl": "10m"}, ValueError, "'5m' or '1h'"),
        ({"cache_control": MARK}, ValueError, "places the markers"),
        ({"messages": ["hello"]}, TypeError, "messages.0"),
        ({"tools": tool("read")}, TypeError, "a list"),
    ],
)
def test_bad_input_is_named_and_latches_nothing(arguments, error, words):
    planner = Planner()
    with pytest.raises(error, match=words):
        planner.plan(**{"messages": chat("a"), **arguments})
    assert markers(planner.plan(messages=chat("a"), ttl="1h"))["messages.0.0"]["ttl"] == "1h"


blocks = st.lists(
    st.sampled_from(
        [
            {"type": "text", "text": "a"},
            {"type": "text", "text": "b", "cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}},
            {"type": "text", "text": ""},
            {"type": "thinking", "thinking": "hm", "signature": ""},
        ]
    ),
    max_size=2,
)
turns = st.fixed_dictionaries(
    {
        "system": blocks,
        "dynamic": blocks,
        "messages": st.lists(blocks, min_size=1, max_size=5).map(lambda contents: chat(*contents)),
        "ttl": st.sampled_from(["5m", "1h"]),
        "fork": st.booleans(),
    }
)


@given(st.lists(turns, min_size=1, max_size=4))
def test_every_plan_obeys_the_apis_rules_and_leaves_its_input_alone(conversation):
    planner, before = Planner(share=True), copy.deepcopy(conversation)
    for turn in conversation:
        found = markers(planner.plan(**turn))
        assert len(found) <= 3
        assert all(marker["ttl"] == conversation[0]["ttl"] for marker in found.values())
        assert all(("scope" in marker) == path.startswith("system") for path, marker in found.items())
    assert conversation == before


def test_importing_the_client_loads_nothing_of_the_server():
    code = "import sys, runtime.client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "msgspec", "radix", "anthropic", "runtime.front", "runtime.protocols"} & set(modules)


def test_a_marker_on_an_image_deep_in_a_result_is_dropped():
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}, "cache_control": MARK}
    document = {"type": "document", "source": {"type": "content", "content": [image]}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [image, document]}
    request = Planner().plan(messages=chat([result, document, image]))
    assert json.dumps(request).count("cache_control") == 1
    assert markers(request) == {"messages.0.2": MARK}


@pytest.mark.parametrize(("seed", "num_markers"), [(0, 1), (1, 2)])
def test_a_pil_image_is_an_edit_only_if_its_pixels_differ(seed, num_markers):
    pictures = [noise(seed=0), noise(seed=seed)]
    planner = Planner()
    requests = [planner.plan(messages=chat("a", "b", [{"type": "image", "image": each}])) for each in pictures]
    assert len(markers(requests[1])) == num_markers
