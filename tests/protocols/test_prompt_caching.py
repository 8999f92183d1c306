"""The contract, end to end: from `cache_control` on the wire to the bill."""

import json
import time

import pytest

from tests.support.chats import HELLO, MARK, WEATHER, WEATHER_FUNCTION, prose, text
from tests.support.server import ROOT, LiveServer, ScriptedRunner


def send(server, route="/v1/messages", **body):
    response = server.http.post(route, json={"max_tokens": 1, "messages": HELLO} | body)
    assert response.status_code == 200, response.text
    return response.json()


def bill(server, **body):
    """Read, written, and the reason of any miss."""
    usage = send(server, **body)["usage"]
    miss = usage["engine"]["miss"]
    return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"], miss and miss["reason"]


def agent(tool="The weather.", tail="It is Monday.", turns=1):
    messages = [{"role": ("user", "assistant")[i % 2], "content": prose(i, 40)} for i in range(2 * turns - 1)]
    return {
        "tools": [WEATHER | {"description": tool}],
        "system": [text(prose("static"), **MARK), text(tail)],
        "messages": messages,
        "cache_control": MARK,
    }


def test_a_change_loses_its_own_level_and_those_after_it(server):
    static = send(server, "/cache/probe", **agent() | {"cache_control": None})["cache_creation_input_tokens"]
    read, written, reason = bill(server, **agent())
    assert (read, reason) == (0, "first_write") and written > static > 0

    read, added, reason = bill(server, **agent(turns=2))
    assert (read, reason) == (written, None) and 0 < added < written
    read, _, reason = bill(server, **agent(turns=2, tail="It is Friday."))
    assert (read, reason) == (static, "system_changed")
    read, _, reason = bill(server, **agent(turns=2, tool="The climate."))
    assert (read, reason) == (0, "tools_changed")


def test_a_miss_names_the_block_as_it_is_in_the_body(server):
    def system(tail):
        return [text("x-anthropic-billing-header: a"), text(prose(1)), text(tail + prose(2), **MARK)]

    send(server, system=system("Monday "))
    miss = send(server, system=system("Friday "))["usage"]["engine"]["miss"]
    assert (miss["reason"], miss["block"]) == ("system_changed", "system.2")
    assert miss["tokens_lost"] > miss["token_offset"] > 64


def test_a_marked_prefix_survives_a_flood_and_an_unmarked_one_does_not(tiny_server):
    marked, unmarked = [text(prose("kept"), **MARK)], [text(prose("lost"))]
    _, written, _ = bill(tiny_server, system=marked)
    send(tiny_server, system=unmarked)
    start = tiny_server.stats()
    flood = [[3 + number] + [7] * 511 for number in range(5 * start.capacity // 512)]
    send(tiny_server, "/generate", input_ids=flood, sampling_params={"max_new_tokens": 1})
    assert tiny_server.stats().computed_tokens - start.computed_tokens >= 5 * start.capacity

    lost, kept = send(tiny_server, system=unmarked)["usage"], send(tiny_server, system=marked)["usage"]
    assert kept["engine"]["cached_tokens"] >= kept["cache_read_input_tokens"] == written > 0
    assert lost["engine"]["cached_tokens"] < 16


def test_each_turn_of_a_coding_agent_reads_all_that_the_last_one_wrote(claude):
    path = ROOT.parent / "shared" / "data" / "agent-turns.json"
    if not path.exists():
        pytest.skip("the recorded turns are not here")
    kept = 0
    for body in json.loads(path.read_text()):
        del body["stream"]
        with claude.beta.messages.stream(**body, betas=["claude-code-20250219"]) as stream:
            usage = stream.get_final_message().usage
        assert usage.cache_read_input_tokens == kept and usage.cache_creation_input_tokens > 0
        kept += usage.cache_creation_input_tokens


def test_a_marker_may_sit_on_any_kind_of_block(server):
    def conversation(place):
        def mark(name):
            return {"cache_control": MARK} if name == place else {}

        use = {"type": "tool_use", "id": "t", "name": "get_weather", "input": {"city": prose(3, 30)}}
        result = {"type": "tool_result", "tool_use_id": "t", "content": [text(prose(4, 30)) | mark("inner")]}
        return {
            "tools": [WEATHER | mark("tool")],
            "system": [text(prose(1, 30)) | mark("system")],
            "messages": [
                {"role": "user", "content": [text(prose(2, 30)) | mark("text")]},
                {"role": "assistant", "content": [use | mark("use")]},
                {"role": "user", "content": [result | mark("result"), text("")]},
            ],
        } | mark("top")

    places = ["none", "tool", "system", "text", "use", "result", "inner", "top"]
    written = [send(server, "/cache/probe", **conversation(place))["cache_creation_input_tokens"] for place in places]
    assert written[:6] == sorted(set(written)) and written[5] == written[6] == written[7]


def test_a_probe_foretells_the_usage_and_changes_nothing(server):
    for _ in range(2):
        before = server.stats()
        foretold = send(server, "/cache/probe", **agent())
        assert server.stats() == before
        assert foretold == send(server, **agent())["usage"] | {"output_tokens": 0, "diagnostics": None}


def test_a_release_ends_the_lease_and_leaves_the_kv(server):
    _, written, _ = bill(server, **agent())
    assert server.stats().leased == written
    assert server.http.post("/cache/release").json() == {"released": 2}
    assert server.stats().leased == 0
    usage = send(server, **agent())["usage"]
    assert usage["engine"]["cached_tokens"] >= usage["cache_creation_input_tokens"] == written


def test_an_entry_is_a_write_again_after_its_ttl(tiny_model):
    with LiveServer(ScriptedRunner(), model=tiny_model, min_cacheable_tokens=64, ttl_scale=0.0001) as server:
        _, written, _ = bill(server, **agent())
        time.sleep(0.05)
        assert bill(server, **agent()) == (0, written, "expired")


def test_diagnostics_compare_with_an_earlier_message(claude):
    def ask(previous, **changes):
        diagnostics = {"previous_message_id": previous}
        return claude.messages.create(model="m", max_tokens=1, diagnostics=diagnostics, **agent(**changes))

    first = ask(None)
    assert first.diagnostics is None and ask(first.id, turns=2).diagnostics is None
    reason = ask(first.id, tail="It is Friday.").diagnostics.cache_miss_reason
    assert reason.type == "system_changed" and reason.cache_missed_input_tokens > 0
    assert ask("msg_unknown").diagnostics.cache_miss_reason.type == "previous_message_not_found"


def test_betas_are_a_set_and_a_part_of_the_key(server):
    def read(betas):
        response = server.http.post("/v1/messages", json=agent() | {"max_tokens": 1}, headers={"anthropic-beta": betas})
        return response.json()["usage"]["cache_read_input_tokens"]

    assert read("a,b") == 0 < read("b, a,a")
    assert read("a") == 0


def chat(server, **body):
    details = send(server, "/v1/chat/completions", **body)["usage"]["prompt_tokens_details"]
    return details["cached_tokens"], details.get("cache_write_tokens")


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "system", "content": [text(prose(1), **MARK)]}, *HELLO]},
        {"messages": [{"role": "system", "content": prose(1), "cache_control": MARK}, *HELLO]},
        {"messages": [{"role": "user", "content": prose(1)}], "cache_control": MARK},
        {"messages": [*HELLO, {"role": "tool", "tool_call_id": "c", "content": [text(prose(1), **MARK)]}]},
        {"tools": [WEATHER_FUNCTION | {"cache_control": MARK}]},
        {
            "messages": [
                {"role": "user", "content": [text(prose(1)) | {"prompt_cache_breakpoint": {"mode": "explicit"}}]}
            ]
        },
        {"messages": [{"role": "user", "content": prose(1)}], "prompt_cache_options": {"ttl": "30m"}},
    ],
    ids=["part", "message", "top", "tool result", "tool", "breakpoint", "implicit"],
)
def test_markers_on_the_chat_route_take_leases(server, body):
    read, written = chat(server, **body)
    assert read == 0 and server.stats().leased == written > 0
    assert chat(server, **body) == (written, 0)


def test_both_protocols_share_their_leases(server):
    system = [text(prose(1), **MARK)]
    _, written, _ = bill(server, system=system)
    assert chat(server, messages=[{"role": "system", "content": system}, *HELLO]) == (written, 0)


def test_openais_breakpoints_last_an_hour_and_only_the_latest_are_written(server):
    parts = [text(prose(i, 70)) | {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"}} for i in range(6)]
    body = {"messages": [{"role": "user", "content": parts}], "prompt_cache_options": {"mode": "explicit"}}
    assert "12h was served as 1h" in send(server, "/v1/chat/completions", **body)["usage"]["engine"]["notice"]
    nodes = server.http.get("/cache/tree").json()["nodes"]
    assert [sum(node[kind] for node in nodes) for kind in ("leases_1h", "leases_5m")] == [4, 0]
    assert chat(server, messages=[{"role": "user", "content": parts[:2]}])[0] == 0
    assert chat(server, messages=[{"role": "user", "content": parts[:3]}])[1] == 0
    assert chat(server, prompt_cache_options={"mode": "explicit"})[1] is None
