import copy

import pytest

from runtime.client import Planner, Watcher

READ = {"name": "read", "input_schema": {"type": "object", "properties": {"a": {}, "b": {}}}}
REORDERED = {"name": "read", "input_schema": {"type": "object", "properties": {"b": {}, "a": {}}}}
EDIT = {"name": "edit", "input_schema": {"type": "object"}}


def request(texts="abc", share=False, **changes):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    parts = {"model": "small", "tools": [READ, EDIT], "system": "Rules.", "dynamic": "Friday", "messages": messages}
    return Planner(share=share).plan(**parts | changes)


def reply(read, written, miss=None):
    return {
        "usage": {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "engine": {"miss": miss}}
    }


def second_turn(second, answer, *, first=None, idle_s=1):
    watcher = Watcher(clock=iter([0, idle_s]).__next__)
    assert watcher.observe(first or request(), reply(1000, 2000)) is None
    return watcher.observe(second, answer)


@pytest.mark.parametrize(
    ("changed", "read", "cause", "words"),
    [
        (request(model="large"), 0, "model", "small to large"),
        (request(betas=["fast"]), 0, "betas", "fast"),
        (request(tools=[READ]), 0, "tools", "tools.1"),
        (request(tools=[REORDERED, EDIT]), 0, "tools", "tools.0"),
        (request(system="Laws."), 0, "system", "system.0"),
        (request(dynamic="Saturday", model="large"), 1000, "system", "system.1"),
        (request(dynamic=None), 1000, "system", "system.1"),
        (request("aXcde"), 1000, "messages", "messages.1.content.0"),
        (request("a"), 1000, "messages", "no longer covers messages.1"),
        (request("abcde"), 0, "server", "unchanged"),
    ],
)
def test_a_drop_is_traced_to_what_changed(changed, read, cause, words):
    before = copy.deepcopy(changed)
    drop = second_turn(changed, reply(read, 500))
    assert (drop.cause, drop.tokens_lost) == (cause, 3000 - read)
    assert words in str(drop)
    assert changed == before


@pytest.mark.parametrize(
    ("ttl", "idle_s", "cause"), [("5m", 299, "server"), ("5m", 301, "expiry"), ("1h", 301, "server")]
)
def test_expiry_goes_by_the_ttl_that_was_asked_for(ttl, idle_s, cause):
    assert second_turn(request(ttl=ttl), reply(0, 3000), first=request(ttl=ttl), idle_s=idle_s).cause == cause


def test_the_servers_reason_settles_what_the_requests_cannot():
    assert second_turn(request(), reply(0, 3000, {"reason": "expired"})).cause == "expiry"
    drop = second_turn(request(), reply(0, 0, {"reason": "lease_refused", "detail": "no quota"}))
    assert (drop.cause, drop.detail) == ("server", "no quota")


def test_a_lowered_scope_is_a_cause():
    lowered = request(share=True)
    del lowered["system"][0]["cache_control"]["scope"]
    assert second_turn(lowered, reply(0, 3000), first=request(share=True)).cause == "scope"


def test_deferred_tools_and_text_beyond_the_last_marker_are_never_blamed():
    second = request("abX", tools=[READ, {"name": "mail", "defer_loading": True}, EDIT], fork=True)
    assert second_turn(second, reply(0, 3000), first=request(fork=True), idle_s=400).cause == "expiry"


def test_a_top_level_marker_covers_the_whole_request():
    first, second = (
        {"cache_control": {"type": "ephemeral"}, "messages": [{"role": "user", "content": text}]} for text in "ab"
    )
    assert second_turn(second, reply(0, 3000), first=first).cause == "messages"


def test_growing_or_going_back_is_no_drop():
    assert second_turn(request("abcde"), reply(3000, 100)) is None
    assert second_turn(request("a"), reply(2000, 0)) is None


def test_an_unmarked_request_does_not_hide_the_next_drop():
    watcher = Watcher()
    watcher.observe(request(), reply(0, 3000))
    assert watcher.observe({"messages": [{"role": "user", "content": "ping"}]}, {"usage": {}}) is None
    assert watcher.observe(request(system="Laws."), reply(0, 3000)).tokens_lost == 3000


def test_a_stream_in_place_of_a_reply_is_refused():
    with pytest.raises(TypeError, match="get_final_message"):
        Watcher().observe(request(), iter([]))
