import os
import re
import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from runtime.http import dashboard
from tests.support.fake_runner import FakeRunner
from tests.support.server import LiveServer, ScriptedRunner, wait_until

TENANTS = """
[[tenant]]
name = "acme"
keys = ["acme-key"]

[[tenant]]
name = "globex"
keys = ["globex-key"]
"""
MANUAL = "A radix tree shares the tokens that several prompts start with. " * 8
HOSTILE = "<img src=x onerror=alert(1)>\u202e"

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def flags(tiny_model, tmp_path):
    (tmp_path / "tenants.toml").write_text(TENANTS)
    keys = {"tenants": str(tmp_path / "tenants.toml"), "admin_api_key": "admin-key"}
    return {"model_path": str(tiny_model), "min_cacheable_tokens": 32, **keys}


@pytest.fixture
def server(flags):
    with LiveServer(ScriptedRunner(), **flags) as server:
        yield server


@pytest.fixture
def hybrid(flags):
    runner = FakeRunner(capacity=4096, context_length=1024, step_tokens=256, checkpoint_slots=100)
    with LiveServer(runner, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS, chromium_sandbox=not is_root)


@pytest.fixture
def page(browser):
    """Fails the test on any exception in the page, and on anything that its security policy had to block."""
    expect.set_options(timeout=30_000)
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Failed to load resource" in message.text or problems.append(message.text))
        yield page
    assert not problems


def ask(server, key, system=MANUAL, question="Hello"):
    body = {
        "model": "any",
        "max_tokens": 2,
        "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": question}],
    }
    usage = server.http.post("/v1/messages", json=body, headers={"x-api-key": key}).raise_for_status().json()["usage"]
    wait_until(lambda: not server.service._jobs)
    prompt = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    return {"prompt": prompt, "cached": usage["engine"]["cached_tokens"]}


def data(server, key):
    return server.http.get("/cache/dashboard", headers={"x-api-key": key}).raise_for_status().json()


def use_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def test_the_page_is_open_and_its_data_is_not(server):
    ask(server, "acme-key")
    reply = server.http.get("/")
    assert reply.status_code == 200 and "acme" not in reply.text
    policy = reply.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert server.http.get("/cache/dashboard").status_code == 401
    assert server.http.get("/cache/dashboard", headers={"x-api-key": "wrong"}).status_code == 401


def test_the_data_adds_up_to_what_callers_were_told(server):
    replies = [ask(server, "acme-key"), ask(server, "acme-key", question="Why?"), ask(server, "globex-key")]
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


def test_a_tenants_data_does_not_move_with_anothers_traffic(server, monkeypatch):
    monkeypatch.setattr(dashboard, "_bucket", lambda: 0)
    ask(server, "acme-key")
    before = data(server, "acme-key")
    ask(server, "globex-key")
    ask(server, "globex-key", system="Secret. " + MANUAL)
    assert data(server, "acme-key") == before
    assert any("Secret" in node["text"] for node in data(server, "admin-key")["prefixes"])


def test_checkpoints_are_counted_alike_everywhere_and_a_tenant_sees_only_its_own(hybrid, server, monkeypatch):
    def counts(server):
        def get(route):
            return server.http.get(route, headers={"x-api-key": "admin-key"})

        gauges = re.findall(r"^radixserve:checkpoint(?:s|_slots){.*} (.*)$", get("/metrics").text, re.MULTILINE)
        stats = get("/cache/stats").json()["checkpoints"]
        assert [*map(float, gauges)] == [stats["count"], stats["slots"]]
        assert get("/cache/tree?format=text").text.count("◆") == stats["count"]
        return stats

    monkeypatch.setattr(dashboard, "_bucket", lambda: 0)
    ask(server, "acme-key")
    assert counts(server) == {"count": 0, "slots": 0}
    ask(hybrid, "acme-key")
    before = data(hybrid, "acme-key")
    own = before["pool"]["checkpoints"]
    assert own == counts(hybrid) and own["slots"] == 100 * own["count"] >= 200
    ask(hybrid, "globex-key")
    assert data(hybrid, "acme-key") == before and counts(hybrid)["count"] == 2 * own["count"]


def test_old_traffic_leaves_the_window_but_not_the_totals(server, monkeypatch):
    monkeypatch.setattr(dashboard, "NUM_BUCKETS", 3)
    prompts = []
    for bucket in 0, 1, 2, 3, 5:
        monkeypatch.setattr(dashboard, "_bucket", lambda bucket=bucket: bucket)
        prompts.append(ask(server, "acme-key", question="Why? " * (bucket + 1))["prompt"])
    report = data(server, "acme-key")
    assert [bucket["prompt"] for bucket in report["buckets"]] == [prompts[3], 0, prompts[4]]
    assert report["total"]["prompt"] == sum(prompts)


def test_unmarked_requests_are_counted_but_not_listed_as_misses(server):
    body = {"text": "Hello", "sampling_params": {"max_new_tokens": 1}}
    server.http.post("/generate", json=body, headers={"x-api-key": "acme-key"}).raise_for_status()
    wait_until(lambda: not server.service._jobs)
    report = data(server, "acme-key")
    assert (report["reasons"], report["misses"]) == ([["no_marker", 1]], [])


@pytest.mark.slow
def test_the_page_follows_a_server_from_empty_to_stopped(page, tiny_model):
    with LiveServer(ScriptedRunner(), model_path=str(tiny_model), min_cacheable_tokens=32) as server:
        page.goto(server.url)
        expect(page.locator("#prefixes")).to_contain_text("The cache is empty")
        assert not re.search("NaN|undefined|Infinity", page.inner_text("main"))

        replies = [ask(server, ""), ask(server, "", question="Why?"), ask(server, "", system=MANUAL[:-200] + "x" * 99)]
        rate = sum(reply["cached"] for reply in replies) / sum(reply["prompt"] for reply in replies)
        expect(page.locator("#hits .figure")).to_have_text(f"{rate:.1%}")
        expect(page.locator("#misses code")).to_have_text(["system_changed", "first_write"])
        expect(page.locator("#latency .figure")).to_have_text(re.compile(r"[\d.]+ m?s"))
        expect(page.locator("#pool tr", has_text="leased")).to_contain_text(f"{server.stats().leased:,}")
        expect(page.locator("#prefixes td.text").first).to_contain_text(r"<|im_start|>system\nA radix tree")
        assert not re.search("NaN|undefined|Infinity", page.inner_text("main"))
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


@pytest.mark.slow
def test_the_page_splits_hits_by_tier(page, server):
    observers, records = server.service.observers[:], []
    server.service.observers[:] = [records.append]
    ask(server, "acme-key")
    admission = replace(records[0].admission, cached_tokens=70, loaded_tokens={"host": 20, "disk": 10})
    for observer in observers * 2:
        observer(replace(records[0], admission=admission))
    page.goto(server.url)
    use_key(page, "acme-key")
    computed = 2 * (admission.usage.prompt_tokens - 70)
    rows = ["reused on the device80", "loaded from host40", "loaded from disk20", f"tokens computed{computed}"]
    expect(page.locator("#hits tr")).to_have_text(rows)


@pytest.mark.slow
def test_the_page_marks_checkpoints(page, hybrid):
    ask(hybrid, "acme-key")
    count = hybrid.stats().checkpoints.count
    page.goto(hybrid.url)
    use_key(page, "acme-key")
    expect(page.locator("#pool")).to_contain_text(f"{count} checkpoints take {100 * count} of the pool's slots")
    expect(page.locator("#prefixes .mark")).to_have_count(count)
    expect(page.locator("#prefixes .mark.leased")).to_have_count(1)


def test_the_page_shows_what_its_key_may_see_and_users_text_as_text(page, server):
    ask(server, "acme-key", system=HOSTILE + MANUAL)
    ask(server, "globex-key", system="Secret. " + MANUAL)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("needs a key")

    use_key(page, "admin-key")
    expect(page.locator("#viewer")).to_contain_text("all tenants")
    expect(page.locator("#prefixes")).to_contain_text("Secret")

    use_key(page, " acme-key ")
    expect(page.locator("#viewer")).to_contain_text("tenant acme")
    expect(page.locator("#prefixes")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0
    assert not re.search("Secret|globex|\u202e", page.content())

    use_key(page, "wrong-key")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    assert "acme" not in page.content()
    assert {*urls, page.url} == {f"{server.url}/", f"{server.url}/cache/dashboard"}
    assert page.context.storage_state() == {"cookies": [], "origins": []}
