"""The data of the dashboard, and the metrics that tell the same."""

import re
from typing import get_args

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from runtime.diagnosis.answers import Loss, Reason
from runtime.http.dashboard import engine_watch, routes
from runtime.http.dashboard.traffic import SPANS, Traffic
from tests.support.dashboard import MANUAL, ask, converse, data, hung_step, keyed_flags, with_clock
from tests.support.fake_runner import FakeRunner
from tests.support.server import LiveServer, ScriptedRunner, wait_until


@pytest.fixture
def server(tiny_model, tmp_path):
    with LiveServer(ScriptedRunner(step_tokens=256), **keyed_flags(tiny_model, tmp_path)) as server:
        yield server


@pytest.fixture
def hybrid(tiny_model, tmp_path):
    runner = FakeRunner(capacity=4096, context_length=1024, step_tokens=256, checkpoint_slots=100)
    with LiveServer(runner, **keyed_flags(tiny_model, tmp_path)) as server:
        yield server


@pytest.fixture(scope="module")
def record(tiny_model):
    records = []
    with LiveServer(ScriptedRunner(), model_path=str(tiny_model)) as server:
        server.service.observers.append(records.append)
        ask(server, "")
    return records[0]


def metric(server, name):
    """By reason, or under None if it has none."""
    text = server.http.get("/metrics", headers={"x-api-key": "admin-key"}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {sample.labels.get("reason"): sample.value for sample in samples if sample.name == name}


def test_the_page_is_open_and_its_data_is_not(server):
    ask(server, "acme-key")
    reply = server.http.get("/")
    assert reply.status_code == 200 and "acme" not in reply.text
    policy = reply.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert all(f"  {reason}: " in reply.text for reason in get_args(Reason))  # each has its words
    assert server.http.get("/cache/dashboard").status_code == 401
    assert server.http.get("/cache/dashboard", headers={"x-api-key": "wrong"}).status_code == 401
    refusal = server.http.get("/cache/dashboard?span=2d", headers={"x-api-key": "acme-key"})
    assert refusal.status_code == 400 and "5m, 1h, 24h" in refusal.text


def test_the_data_adds_up_to_what_callers_were_told(server):
    replies = [ask(server, "acme-key"), ask(server, "acme-key", question="Why?"), ask(server, "globex-key")]
    server.http.get("/health_generate").raise_for_status()  # which is nobody's traffic
    wait_until(lambda: not server.service._jobs)
    for key, own in ("acme-key", replies[:2]), ("admin-key", replies):
        report = data(server, key)
        assert report["requests"] == len(own)
        for name in "prompt", "cached":
            assert report["total"][name] == sum(reply[name] for reply in own)
            assert report["total"][name] == sum(bucket[name] for bucket in report["buckets"])
        assert [latency["warm"] for latency in report["latencies"]] == [False, True, False][: len(own)]
    assert [miss["tenant"] for miss in report["misses"]] == ["globex", "acme"]
    acme, globex = data(server, "acme-key")["pool"], data(server, "globex-key")["pool"]
    for state in "leased", "evictable":
        assert acme[state] + globex[state] == report["pool"][state] == getattr(server.stats(), state) > 0
    leases = {owner["name"]: (owner["charged"], owner["quota"]) for owner in report["owners"]}
    assert leases == {"acme": (acme["leased"], 1000), "globex": (globex["leased"], None)}
    assert report["charged"] == report["pool"]["leased"]


def test_losses_are_what_callers_were_told_and_their_metrics_start_at_zero(server):
    zeros = dict.fromkeys(get_args(Reason), 0)
    assert metric(server, "radixserve:lost_tokens_total") == metric(server, "radixserve:cache_losses_total") == zeros
    assert metric(server, "radixserve:prewarmed_tokens_total") == {None: 0}
    losses = [reply["loss"] for reply in converse(server, "acme-key", with_clock(3))[1:]]
    lost = sum(loss["tokens_lost"] for loss in losses)
    report = data(server, "acme-key")
    (cause,) = report["causes"]
    assert {name: cause[name] for name in losses[-1]} == losses[-1] | {"tokens_lost": lost}
    assert (cause["requests"], report["recent"]["lost"]) == (2, lost)
    assert (report["reasons"], report["misses"]) == ([["no_marker", 3]], [])
    assert metric(server, "radixserve:lost_tokens_total") == zeros | {"system_changed": lost}
    assert metric(server, "radixserve:cache_losses_total") == zeros | {"system_changed": 2}


def test_a_tenants_data_does_not_move_with_anothers_traffic(server, monkeypatch):
    monkeypatch.setattr(routes, "_clock", lambda: 0)
    ask(server, "globex-key")
    before = data(server, "globex-key")
    converse(server, "acme-key", with_clock(2))
    ask(server, "acme-key", system="Secret. " + MANUAL[::-1])
    assert data(server, "globex-key") == before and "acme" not in str(before)
    assert any("Secret" in prefix["text"] for prefix in data(server, "admin-key")["prefixes"])


def test_checkpoints_are_counted_alike_everywhere_and_a_tenant_sees_only_its_own(hybrid, server, monkeypatch):
    def counts(server):
        def get(route):
            return server.http.get(route, headers={"x-api-key": "admin-key"})

        gauges = re.findall(r"^radixserve:checkpoint(?:s|_slots){.*} (.*)$", get("/metrics").text, re.MULTILINE)
        stats = get("/cache/stats").json()["checkpoints"]
        assert [*map(float, gauges)] == [stats["count"], stats["slots"]]
        assert get("/cache/tree?format=text").text.count("◆") == stats["count"]
        return stats

    monkeypatch.setattr(routes, "_clock", lambda: 0)
    ask(server, "acme-key")
    assert counts(server) == {"count": 0, "slots": 0}
    ask(hybrid, "acme-key")
    before = data(hybrid, "acme-key")
    own = before["pool"]["checkpoints"]
    assert own == counts(hybrid) and own["slots"] == 100 * own["count"] >= 200
    assert before["prefixes"][0]["num_checkpoints"] == own["count"]
    ask(hybrid, "globex-key")
    assert data(hybrid, "acme-key") == before and counts(hybrid)["count"] == 2 * own["count"]


def test_an_aborted_request_counts_only_what_was_computed(server):
    async def abort():
        generation.close()

    with hung_step(server, [7] * 3000) as generation:
        server.run(abort())
    total = data(server, "admin-key")["total"]
    assert total["computed"] == server.stats().computed_tokens == 256
    assert (total["prompt"], total["unreached"]) == (3000, 3000 - 256)
    assert metric(server, "radixserve:computed_tokens_total") == {None: 256}


def test_a_hung_engine_is_reported_with_its_last_answer_and_is_asked_only_once(server, monkeypatch):
    ask(server, "acme-key")
    before = data(server, "admin-key")
    with hung_step(server, [7]), monkeypatch.context() as patch:
        patch.setattr(engine_watch, "PATIENCE_S", 0.01)
        reports = [data(server, "admin-key") for _ in range(3)]
        assert len(server.service._link._calls) == 2  # for the memory and the stats
        assert "pool" not in data(server, "acme-key")
    assert before["silent_s"] == 0 < reports[0]["silent_s"] < reports[2]["silent_s"]
    assert reports[2]["prefixes"] == before["prefixes"]
    assert data(server, "admin-key")["silent_s"] == 0


@pytest.mark.parametrize(("seconds", "median", "p95"), [([3], 3, 3), ([3, 1], 2, 3), (range(1, 21), 10.5, 19)])
def test_the_median_of_an_even_number_lies_between_the_middle_two(record, seconds, median, p95):
    traffic = Traffic()
    for ttft_s in seconds:
        traffic.add(replace(record, ttft_s=ttft_s), 0)
    summary = traffic.report(SPANS["5m"], 0)["ttft_s"]
    assert summary == {"median": median, "p95": p95, "cold_median": median, "warm_median": None}


def with_loss(record, reason, tokens, advice="", **changes):
    return replace(record, admission=replace(record.admission, loss=Loss(reason, tokens, None, 0, advice)), **changes)


def test_causes_are_ranked_by_tokens_and_an_abort_loses_only_what_it_computed(record):
    traffic = Traffic()
    for _ in range(3):
        traffic.add(with_loss(record, "evicted", 10), 0)
    traffic.add(with_loss(record, "system_changed", 50, "a clock"), 0)
    traffic.add(with_loss(record, "system_changed", 20, "an id"), 0)
    traffic.add(with_loss(record, "tools_changed", 90, unreached_tokens=record.admission.usage.prompt_tokens - 5), 0)
    causes = traffic.report(SPANS["5m"], 0)["causes"]
    ranked = [("system_changed", 50), ("evicted", 30), ("system_changed", 20), ("tools_changed", 5)]
    assert [(cause.reason, cause.tokens_lost) for cause in causes] == ranked


def test_old_traffic_leaves_a_span_but_not_the_totals(record):
    traffic = Traffic()
    for now in range(0, 100_000, 100):
        traffic.add(with_loss(record, "evicted", 1), now)
        assert traffic.fitting_span(now) == ("5m" if now < 300 else "1h")
    for name, requests in {"5m": 3, "1h": 36, "24h": 856}.items():
        report = traffic.report(SPANS[name], now + 20)
        assert report["recent"].requests == report["causes"][0].tokens_lost == requests
        assert len(report["latencies"]) == min(requests, 200)
        assert len(traffic._buckets[SPANS[name]]) <= SPANS[name].num_buckets
    assert traffic.total.requests == 1000
    later = traffic.report(SPANS["1h"], now + 3600)
    assert later["causes"] == later["losses"] == later["misses"] == later["latencies"] == []
