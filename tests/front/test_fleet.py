"""The whole server over several real cores, which run in threads."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from runtime import Engine
from runtime.config import Config
from runtime.errors import ConfigError
from tests.support.cluster import (
    Chat,
    FleetServer,
    ThreadFleet,
    converse,
    endless,
    open_request,
    prose,
    stats_of,
    wait_for_load,
)
from tests.support.server import ScriptedRunner, wait_until

SYSTEM = prose("system", 600)


@pytest.fixture
def serve(tiny_model):
    with ExitStack() as stack:
        flags = {"model": tiny_model, "min_cacheable_tokens": 64, "dp_size": 2}
        yield lambda **more: stack.enter_context(FleetServer(**flags | more))


def holder(server):
    (number,) = [int(number) for number, stats in stats_of(server.http)["replicas"].items() if stats["leased"]]
    return number


@pytest.mark.slow
@pytest.mark.parametrize(("marked", "at_once"), [(False, 1), (False, 40), (True, 40)])
def test_chats_with_one_system_prompt_stick_and_spread_and_a_restart_is_forgotten(serve, marked, at_once):
    server = serve(dp_size=4)
    server.slow_down(0.05 * (at_once > 1))
    Chat("first", SYSTEM, marked).turn(server.http)
    chats = [Chat(seed, SYSTEM, marked) for seed in range(40)]
    converse(server.http, chats, 3, at_once)
    assert all(stuck for chat in chats for stuck in chat.stuck())
    computed = {int(number): stats["computed_tokens"] for number, stats in stats_of(server.http)["replicas"].items()}
    assert max(computed.values()) < 1.5 * sum(computed.values()) / 4

    router = server.fleet.router
    names, leases = len(router.prefixes), len(router.leases)
    server.run(server.fleet.kill(sorted(computed, key=computed.get)[1]))  # with no load, one may have had no chat
    assert server.http.get("/cache/dashboard").json()["replicas_down"] == 1
    server.run(server.fleet.grow())
    assert 0.6 * names < len(router.prefixes) < 0.9 * names and 0.6 * leases <= len(router.leases) <= 0.9 * leases
    converse(server.http, chats, 2, at_once)
    after = [list(chat.stuck())[-2:] for chat in chats]
    assert 4 <= [first for first, _ in after].count(False) <= 15 and all(second for _, second in after)
    server.check_idle()


def test_the_routes_about_the_cache_cover_all_replicas(serve, tmp_path):
    server = serve(request_log=tmp_path / "log")
    http, chats = server.http, [Chat(seed, prose(seed, 300)) for seed in range(4)]
    converse(http, chats, 1, 1)
    stats = stats_of(http)
    assert stats["capacity"] == 2 * 32768 == sum(stats[name] for name in ("free", "evictable", "leased", "in_use"))
    assert [each["leased"] > 0 for each in stats["replicas"].values()] == [True, True]
    assert stats["leased"] == sum(each["leased"] for each in stats["replicas"].values())
    assert http.get("/cache/tree").json()["leased_tokens"] == stats["leased"]
    assert all(f"replica {number}" in http.get("/cache/tree?format=text").text for number in (0, 1))
    dashboard = http.get("/cache/dashboard").json()
    assert dashboard["pool"]["leased"] == dashboard["owners"][0]["charged"] == dashboard["charged"] == stats["leased"]
    assert sorted(prefix["replica"] for prefix in dashboard["prefixes"]) == [0, 0, 1, 1]
    assert [load["dp_rank"] for load in http.get("/v1/loads").json()["loads"]] == [0, 1]
    assert re.search(rf"^radixserve:kv_leased_tokens\S* {stats['leased']}\.0$", http.get("/metrics").text, re.MULTILINE)
    for chat in chats:
        probed = http.post("/cache/probe", json=chat.body()).json()
        assert probed["cache_read_input_tokens"] == chat.turn(http)["cache_read_input_tokens"] > 0

    assert http.post("/cache/release").json() == {"released": 12}
    assert stats_of(http)["leased"] == len(server.fleet.router.leases) == 0
    http.post("/flush_cache")
    assert stats_of(http)["free"] == stats["capacity"] and not len(server.fleet.router.prefixes)
    wait_until(lambda: len((tmp_path / "log").read_text().splitlines()) == 8)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_requests_in_the_queue_in_prefill_and_in_decode(serve, n, stream):
    class Narrow(ThreadFleet):
        new_runner = staticmethod(lambda: ScriptedRunner(max_rows=2, step_tokens=4))

    server = serve(fleet=Narrow)
    server.slow_down(0.02)
    with ExitStack() as stack:
        for token, length in enumerate([2, 2, 7000, 7000, 40, 40]):
            stack.enter_context(open_request(server.url, endless(token + 5, length, n, stream=stream)))
            wait_until(lambda: (stats := server.stats()).running + stats.waiting == (token + 1) * n)  # noqa: B023
        assert all(stats.running and stats.waiting for stats in server.stats().by_replica().values()) or n == 1
    server.check_idle()
    assert server.stats().computed_tokens < 7000


def test_a_prompt_cache_key_keeps_chats_on_one_replica_where_their_prefixes_tell_nothing(serve):
    server = serve()
    for seed in range(4):
        body = {"messages": [{"role": "user", "content": prose(seed, 100)}], "max_tokens": 1, "prompt_cache_key": "k"}
        assert server.http.post("/v1/chat/completions", json=body).is_success
    assert sorted(bool(each["computed_tokens"]) for each in stats_of(server.http)["replicas"].values()) == [False, True]


def test_abort_finds_the_replica(serve):
    server = serve()
    server.slow_down(0.01)
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(server.http.post, "/generate", json=endless(5 + i, rid=f"r{i}")) for i in range(2)]
        wait_for_load(server.http, 2)
        assert [stats.running for stats in server.stats().by_replica().values()] == [1, 1]
        for i, reply in enumerate(replies):
            server.http.post("/abort_request", json={"rid": f"r{i}"})
            assert reply.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
            wait_for_load(server.http, 1 - i)


def test_a_lost_replica_fails_only_its_own_requests_and_no_counter_falls(serve):
    server = serve()
    server.slow_down(0.01)
    with ThreadPoolExecutor(2) as pool:
        replies = []
        for i in range(2):
            replies.append(pool.submit(server.http.post, "/generate", json=endless(5 + i)))
            wait_for_load(server.http, i + 1)
        wait_until(lambda: server.stats().by_replica()[0].accepted_draft_tokens)
        before = server.stats()
        server.run(server.fleet.kill(0))
        assert (replies[0].result().status_code, replies[0].result().headers["retry-after"]) == (503, "1")
        after = server.stats()
        for name in "computed_tokens", "drafted_tokens", "accepted_draft_tokens", "draft_steps":
            assert getattr(after, name) >= getattr(before, name) > 0
        assert not replies[1].done()
        assert server.http.get("/health").status_code == 200
        server.run(server.fleet.kill(1))
    for reply in (
        server.http.get("/health"),
        server.http.get("/metrics"),
        server.http.post("/generate", json=endless(5)),
    ):
        assert reply.status_code == 503
    server.run(server.fleet.grow())
    Chat(0, SYSTEM).turn(server.http)
    server.check_idle()


def test_a_retired_replica_finishes_its_requests_and_gets_no_more(serve):
    server = serve()
    server.slow_down(0.005)
    chat = Chat(0, SYSTEM)
    chat.turn(server.http)
    number = holder(server)

    async def retire():
        server.fleet.retire(server.fleet._links[number])

    with server.http.stream("POST", "/v1/messages", json=chat.body(stream=True, max_tokens=200)) as reply:
        server.run(retire())
        assert chat.turn(server.http)["cache_read_input_tokens"] == 0
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: ")]
    assert events[-2]["usage"]["output_tokens"] == 200
    wait_until(lambda: list(server.stats().by_replica()) == [1 - number])


def test_a_replica_that_was_down_hears_of_a_flush(serve, monkeypatch):
    server, flushes = serve(), []
    monkeypatch.setattr("radix.tiers.bookkeeping.Tiers.flush", lambda tiers: flushes.append(tiers))
    server.run(server.fleet.kill(1))
    server.http.post("/flush_cache")
    server.run(server.fleet.grow())
    assert len(set(flushes)) == 2


def test_new_quotas_reach_replicas_that_are_up_loading_or_yet_to_come(serve):
    server = serve(dp_size=1)
    is_loading, may_finish = threading.Event(), threading.Event()

    class SlowToLoad(ScriptedRunner):
        def __getattribute__(self, name):
            if name == "info":
                is_loading.set()
                may_finish.wait()
            return super().__getattribute__(name)

    def written(seed):
        return Chat(seed, prose(seed, 600)).turn(server.http)["cache_creation_input_tokens"]

    assert written(0) > 0
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(server.run, server.fleet.grow(SlowToLoad()))
        is_loading.wait()
        server.run(server.service.set_quotas({"default": 0}))
        may_finish.set()
        growing.result()
    server.run(server.fleet.grow())
    for number in range(3):  # each in turn is among those that serve, and the last serves alone
        assert [written(f"{number} {seed}") for seed in range(6)] == [0] * 6
        assert server.stats().by_replica()[number].computed_tokens
        server.run(server.fleet.kill(number))


def test_a_late_replica_with_a_shorter_context_is_turned_away(serve, caplog):
    server = serve()
    server.run(server.fleet.grow(ScriptedRunner(context_length=4096)))
    assert list(server.stats().by_replica()) == [0, 1] and "its context is 4096 tokens" in caplog.text


def test_a_replica_that_cannot_start_fails_the_start(serve):
    with pytest.raises(ConfigError, match="--lease-budget-tokens"):
        serve(lease_budget_tokens=32000)


def test_an_engine_is_one_replica(tiny_model):
    with pytest.raises(ConfigError, match="python -m runtime"):
        Engine(tiny_model, dp_size=2)


def test_replicas_find_a_cache_folder_in_the_home_as_one_server_does(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fleet = serve().fleet
    fleet._start = replace(fleet._start, config=Config(cache_dir="~/kv"))
    assert fleet._config_of(1).cache_dir == str(tmp_path / "kv" / "replica-1")

    monkeypatch.chdir(tmp_path)
    released = tmp_path / "~" / "kv" / "replica-1"  # where the first release put it
    released.mkdir(parents=True)
    assert fleet._config_of(1).cache_dir == str(released)
