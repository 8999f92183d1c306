"""The dashboard in a real browser, as an operator uses it."""

import json
import os
import re
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from runtime.http.dashboard import engine_watch
from tests.support.dashboard import MANUAL, ask, converse, hung_step, keyed_flags, with_clock
from tests.support.fake_runner import FakeRunner
from tests.support.server import LiveServer, ScriptedRunner

HOSTILE = "<img src=x onerror=alert(1)>\u202e"
POLL_MS = 2000

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

OFF_THE_SCREEN = """body => [...body.querySelectorAll("*")]
  .filter(each => each.checkVisibility())
  .filter(each => each.getBoundingClientRect().right > innerWidth || each.getBoundingClientRect().left < 0)
  .map(each => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS, chromium_sandbox=not is_root)


@pytest.fixture
def page(browser):
    """Fails the test on any exception in the page, on anything that its policy blocks, and on a figure gone wrong."""
    expect.set_options(timeout=30_000)
    problems = []
    with browser.new_page() as page:
        page.clock.install()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Failed to load resource" in message.text or problems.append(message.text))
        yield page
        assert not re.search(r"NaN|undefined|Infinity|null|\[object", page.text_content("main"))
    assert not problems


@pytest.fixture(scope="module")
def busy(tiny_model, tmp_path_factory):
    """A server with two tenants and some of everything. Tests only look at it."""
    with LiveServer(ScriptedRunner(), **keyed_flags(tiny_model, tmp_path_factory.mktemp("keys"))) as server:
        first, _ = converse(server, "globex-key", [f"Secret. {MANUAL}"] * 2)
        ask(server, "globex-key", f"Secret! {MANUAL}", history=first["history"], marked=False)
        server.clock_losses = [reply["loss"] for reply in converse(server, "acme-key", with_clock(4))[1:]]
        converse(server, "acme-key", [HOSTILE + MANUAL[::-1]] * 15, marked=True)
        yield server


@pytest.fixture
def keyless(tiny_model):
    with LiveServer(ScriptedRunner(), model_path=str(tiny_model), min_cacheable_tokens=32) as server:
        yield server


def use_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def sign_in(page, server, key):
    page.goto(server.url)
    use_key(page, key)
    expect(page.locator("#verdict")).to_have_text(re.compile("Serving|Ready"))


def poll_until(page, selector, text):
    """Moves the page's clock, so that no test waits for a poll in real time."""
    deadline = time.monotonic() + 30
    while text not in page.text_content(selector):
        assert time.monotonic() < deadline, page.text_content(selector)
        page.clock.fast_forward(POLL_MS)
        page.wait_for_timeout(50)


def paste(command, **variables):
    """The hits of the requests that a shell command sends."""
    if not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    output = subprocess.check_output(["sh", "-c", command], env={"PATH": os.environ["PATH"], **variables}, text=True)
    usages = [json.loads(line)["usage"] for line in output.splitlines()]
    return [usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"] for usage in usages]


@pytest.mark.slow
def test_an_empty_page_has_no_zeros_and_no_key_box_but_a_request_that_makes_a_hit(page, tiny_model):
    with LiveServer(ScriptedRunner(), model_path=str(tiny_model), served_model_name='it\'s-"$HOME"') as server:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(server.url)
        page.click("#copy")
        expect(page.locator("#copied")).to_have_text("Copied")
        assert page.is_hidden("form") and page.is_hidden("main")
        command = page.evaluate("navigator.clipboard.readText()")
        assert "authorization" not in command
        page.locator("#command").select_text()  # as for copying by hand, which must not pause the page
        cold, warm = paste(command)
        assert cold == 0 and warm > 0.9
        poll_until(page, "#hits", f"{warm / 2:.1%}")
        assert page.is_hidden("#start")
    poll_until(page, "#verdict", "The server does not answer")


@pytest.mark.slow
def test_the_first_request_names_the_key_as_a_variable_and_hits_a_checkpoint(page, tiny_model, tmp_path):
    runner = FakeRunner(capacity=4096, context_length=1024, step_tokens=256, checkpoint_slots=100)
    with LiveServer(runner, **keyed_flags(tiny_model, tmp_path)) as server:
        sign_in(page, server, "acme-key")
        assert "acme-key" not in page.content()
        assert paste(page.inner_text("#command"), API_KEY="acme-key")[1] > 0.8
        poll_until(page, "#working-answer", "2 requests")
        count = server.stats().checkpoints.count
        expect(page.locator("#pool")).to_contain_text(f"{100 * count} are in {count} checkpoint")
        expect(page.locator("#prefixes")).to_contain_text(f"{count} checkpoint")


@pytest.mark.slow
def test_a_clock_with_no_markers_is_the_first_cause_with_its_place_and_its_fix(page, busy):
    sign_in(page, busy, "admin-key")
    first = page.locator("#causes li").first
    last = busy.clock_losses[-1]
    expect(first.locator(".figure")).to_have_text(f"{sum(loss['tokens_lost'] for loss in busy.clock_losses):,}")
    expect(first.locator(".reason")).to_have_text("system_changed")
    expect(first.locator(".where")).to_have_text(re.compile(f"system.0, from token {last['token_offset']} .* acme"))
    expect(first.locator(".advice")).to_have_text(last["advice"])
    lost = [int(text.replace(",", "")) for text in page.locator("#causes .figure").all_inner_texts()]
    assert len(lost) > 1 and lost == sorted(lost, reverse=True)
    expect(page.locator("#reasons")).to_contain_text("1 first_write")
    assert "first_write" not in page.inner_text("#causes")


@pytest.mark.slow
def test_the_drafts_card_has_the_tokens_a_step_and_the_acceptance(page, keyless):
    keyless.say(MANUAL)
    meta = keyless.http.post("/generate", json={"text": MANUAL}).json()["meta_info"]
    page.goto(keyless.url)
    poll_until(page, "#drafts", f"of {meta['spec_num_proposed_drafts']:,} drafted tokens")
    assert float(page.inner_text("#drafts .figure")) == pytest.approx(meta["spec_accept_length"], abs=0.006)
    shown = re.search(r"Acceptance: (.*)%", page.inner_text("#drafts"))[1]
    assert float(shown) == pytest.approx(100 * meta["spec_accept_rate"], abs=0.06)


@pytest.mark.slow
def test_a_key_outlives_a_double_submit_and_a_reload_until_it_is_forgotten(page, busy):
    page.goto(busy.url)
    page.fill("#key", "acme-key")
    page.dblclick("text=Use key")
    page.press("#key", "Enter")
    expect(page.locator("#viewer")).to_contain_text("tenant acme")
    page.reload()
    expect(page.locator("#viewer")).to_contain_text("tenant acme")
    assert page.context.storage_state() == {"cookies": [], "origins": []}  # nothing outlives the tab
    page.click("#forget")
    page.reload()
    expect(page.locator("#verdict")).to_contain_text("needs a key")


@pytest.mark.slow
def test_a_wrong_key_is_named_when_only_the_admin_has_one(page, tiny_model):
    with LiveServer(ScriptedRunner(), model_path=str(tiny_model), admin_api_key="admin-key") as server:
        page.goto(server.url)
        for wrong, message in ("clé", "only ASCII"), ("wrong-key", "--admin-api-key"):
            use_key(page, wrong)
            expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#viewer")).to_contain_text("tenant default")
        use_key(page, "admin-key")
        expect(page.locator("#viewer")).to_contain_text("all tenants")
        assert page.is_hidden("#problem")


@pytest.mark.slow
def test_selected_text_stays_put_and_the_page_says_that_it_is_paused(page, keyless):
    ask(keyless, "")
    page.goto(keyless.url)
    page.locator("#hits .figure").select_text()
    expect(page.locator("#paused")).to_be_visible()
    ask(keyless, "")
    poll_until(page, "#detail", "2 requests")
    assert page.evaluate("getSelection().toString()").strip() == "0.0%"
    page.press("#resume", "Enter")
    expect(page.locator("#working-answer")).to_contain_text("2 requests")
    assert page.is_hidden("#paused")
    page.press("#pause", "Enter")
    expect(page.locator("#paused-why")).to_have_text("Paused")


@pytest.mark.slow
def test_a_hung_engine_or_server_does_not_look_healthy(page, keyless, monkeypatch):
    ask(keyless, "")
    page.goto(keyless.url)
    expect(page.locator("#verdict")).to_have_text("Serving")
    with hung_step(keyless, [7]), monkeypatch.context() as patch:
        patch.setattr(engine_watch, "PATIENCE_S", 0.01)
        poll_until(page, "#verdict", "The engine is slow to answer")
        patch.setattr(engine_watch, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
        poll_until(page, "#verdict", "The engine does not answer")
        expect(page.locator("main")).to_have_class("stale")
    poll_until(page, "#verdict", "Serving")

    unanswered = []
    page.route("**/cache/dashboard", lambda route: unanswered.append(route))
    poll_until(page, "#verdict", "The server does not answer")
    expect(page.locator("main")).to_have_class("stale")
    assert unanswered and "does not answer" in page.title()


@pytest.mark.slow
def test_the_memory_has_a_row_for_each_chat_and_the_leases_against_their_limits(page, busy):
    sign_in(page, busy, "admin-key")
    stats = busy.stats()
    expect(page.locator("#leases .headline")).to_have_text(f"{stats.leased:,}of {stats.budget_tokens:,} slots")
    expect(page.locator("#owners tr", has_text="acme")).to_contain_text(f"{stats.leased:,} of 1,000")
    expect(page.locator("#owners tr", has_text="globex")).to_contain_text("0, no quota")
    use_key(page, "acme-key")
    expect(page.locator("#leases .headline")).to_have_text(f"{stats.leased:,}of 1,000 slots")
    assert sorted(note.split(",")[0] for note in page.locator("#prefixes td .note").all_inner_texts()) == [
        "1 chat · 1 lease of 5m",
        "4 near-copies",
    ]
    use_key(page, "globex-key")  # it has no quota, as the tenant of --api-key has none
    expect(page.locator("#leases .headline")).to_have_text(f"0of {stats.budget_tokens:,} slots")


@pytest.mark.slow
def test_the_page_splits_hits_by_tier_and_shows_what_an_abort_left_out(page, keyless):
    observers, records = keyless.service.observers[:], []
    keyless.service.observers[:] = [records.append]
    prompt = ask(keyless, "")["prompt"]
    admission = replace(records[0].admission, cached_tokens=70, loaded_tokens={"host": 20, "disk": 10})
    for observer in observers:
        observer(replace(records[0], admission=admission, ttft_s=0.1))
        observer(replace(records[0], admission=admission, ttft_s=0.3, unreached_tokens=9))
    page.goto(keyless.url)
    expect(page.locator("#hits .value")).to_have_text(["80", "40", "20", f"{2 * (prompt - 70) - 9}", "0", "9"])
    expect(page.locator("#latency .figure")).to_have_text("200 ms")
    expect(page.locator("#latency .tick")).to_have_text(["100 ms", "1 s"])


@pytest.mark.slow
def test_charts_have_axes_and_units_and_nothing_leaves_a_phones_screen(page, busy):
    sign_in(page, busy, "admin-key")
    for summary in page.locator("summary").all():
        summary.press("Enter")
    expect(page.locator("#losses table")).to_be_visible()
    for width in 320, 360, 768:
        page.set_viewport_size({"width": width, "height": 640})
        assert page.locator("body").evaluate(OFF_THE_SCREEN) == []
    page.get_by_role("button", name="24 hours").press("Enter")
    expect(page.locator("#hits figcaption")).to_have_text("Prompt tokens per 30 min")
    expect(page.locator("#hits .x-axis span")).to_have_text(["24 h ago", "12 h ago", "now"])

    # The bars, read against the axis, come to the sum in the legend.
    top = float(page.locator("#hits .tick").last.inner_text().removesuffix("K")) * 1000
    pixels = sum(bar.bounding_box()["height"] for bar in page.locator("#hits .column .warm").all())
    reused = int(page.locator("#hits .value").first.inner_text().replace(",", ""))
    assert pixels / page.locator("#hits .plot").bounding_box()["height"] * top == pytest.approx(reused, rel=0.02)


def test_the_page_shows_what_its_key_may_see_and_users_text_as_text(page, busy):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    sign_in(page, busy, "admin-key")
    expect(page.locator("#viewer")).to_contain_text("all tenants")
    expect(page.locator("#prefixes")).to_contain_text("Secret")

    page.click("#pause")  # which must not keep another key's figures on the page
    use_key(page, " acme-key ")
    expect(page.locator("#viewer")).to_contain_text("tenant acme")
    expect(page.locator("#prefixes")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0
    assert not re.search("Secret|globex|\u202e", page.content())

    use_key(page, "wrong-key")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    assert "acme" not in page.content()
    assert {*urls, page.url} == {f"{busy.url}/", f"{busy.url}/cache/dashboard"}
