"""SIGHUP, through the real command: it reloads the tenants, and ends the server only when its terminal has closed."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from runtime.cli import reloading
from runtime.config import Config
from runtime.http.tenants import Tenants
from tests.support.chats import HELLO, MARK, prose, text
from tests.support.cluster import endless
from tests.support.faults import has_ended, unstamped
from tests.support.server import ROOT, LiveServer, ScriptedRunner, server_process, wait_until

QUICK_START = "--device", "cpu", "--attention-backend", "torch", "--threads", 1, "--min-cacheable-tokens", 64


def tenant(name, key, quota=None):
    return f'[[tenant]]\nname = "{name}"\nkeys = ["{key}"]\n' + (
        "" if quota is None else f"lease_quota_tokens = {quota}\n"
    )


def ask(http, key, seed=1):
    """Returns the tokens that a marked prompt read and wrote, or the status if it was refused."""
    body = {"max_tokens": 1, "messages": HELLO, "system": [text(prose(seed), **MARK)]}
    reply = http.post("/v1/messages", json=body, headers={"x-api-key": key})
    if not reply.is_success:
        return reply.status_code
    usage = reply.json()["usage"]
    return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]


@pytest.fixture
def server(tiny_model, tmp_path):
    """`server.reload(text)` does what SIGHUP does, after writing the file."""
    path = tmp_path / "tenants.toml"
    path.write_text(tenant("a", "sesame-a") + tenant("b", "sesame-b", 0))

    class Reloadable(LiveServer):
        def reload(self, content=None):
            if content is not None:
                path.write_text(content)
            asked = asyncio.Event()
            asked.set()
            self.run(reloading.reload_if(asked, self.tenants, self.service))

    with Reloadable(ScriptedRunner(), model=tiny_model, tenants=path, min_cacheable_tokens=64) as server:
        server.path = path
        server.tenants = server.app.routes[0].app._gate._tenants
        yield server


def test_keys_and_quotas_change_and_leases_stay(server, caplog):
    caplog.set_level("INFO", "radixserve")
    _, leased = ask(server.http, "sesame-a")
    assert leased > 0 and ask(server.http, "sesame-b") == (0, 0)

    server.reload(tenant("a", "sesame-new", 0) + tenant("b", "sesame-b") + tenant("c", "sesame-c"))
    assert ask(server.http, "sesame-a") == 401
    assert (ask(server.http, "sesame-new"), ask(server.http, "sesame-new", seed=2)) == ((leased, 0), (0, 0))
    assert ask(server.http, "sesame-b") == ask(server.http, "sesame-c") == (0, leased)
    assert "added ['c']; changed ['a', 'b']" in caplog.text and "sesame" not in caplog.text


def test_auto_cache_is_turned_on_and_off_by_a_reload(server):
    def written(seed):
        body = {"max_tokens": 1, "messages": HELLO, "system": prose(seed)}
        reply = server.http.post("/v1/messages", json=body, headers={"x-api-key": "sesame-a"})
        return reply.json()["usage"]["cache_creation"]["ephemeral_1h_input_tokens"]

    assert not written(1)
    server.reload(tenant("a", "sesame-a") + 'auto_cache = "1h"')
    assert written(2)
    server.reload(tenant("a", "sesame-a"))
    assert not written(3)


def test_a_removed_tenant_finishes_its_requests_and_finds_its_leases_if_it_returns(server):
    _, leased = ask(server.http, "sesame-a")
    server.runner.step_s = 0.01
    with ThreadPoolExecutor() as pool:
        body = endless(5) | {"sampling_params": {"max_new_tokens": 5000, "ignore_eos": True}}
        reply = pool.submit(server.http.post, "/generate", json=body, headers={"x-api-key": "sesame-a"})
        server.wait_for(running=1)
        server.reload(tenant("c", "sesame-c"))
        assert ask(server.http, "sesame-a") == 401
        server.runner.step_s = 0
        assert reply.result().json()["meta_info"]["completion_tokens"] == 5000
    assert server.tenants.quotas == {"b": 0}  # what b still has in the queue must not lease without limit
    server.reload(tenant("a", "sesame-a"))
    assert ask(server.http, "sesame-a") == (leased, 0)


def test_a_bad_file_keeps_the_old_tenants(server, caplog, monkeypatch):
    good = tenant("c", "sesame-c")
    contents = ["", "# nobody\n", good[:-5], good + tenant("d", "sesame-c"), good + 'sesame-d = "d"']
    for content in contents:
        server.reload(content)
    server.path.unlink()
    server.reload()
    os.mkfifo(server.path)  # reading it hangs
    monkeypatch.setattr(reloading, "_READ_S", 0.05)
    server.reload()

    assert caplog.text.count("the tenants stay as they were") == len(contents) + 2 and "sesame" not in caplog.text
    assert (ask(server.http, ""), ask(server.http, "sesame-c"), ask(server.http, "sesame-b")) == (401, 401, (0, 0))


def test_the_flags_keys_outlast_a_reload(tmp_path):
    (path := tmp_path / "tenants.toml").write_text(tenant("a", "a"))
    config = Config(tenants=str(path), api_key="plain", admin_api_key="admin")
    tenants = Tenants(config)
    assert tenants.update(Tenants(config)) == "nothing changed"
    assert tenants.identify(["admin"]).is_admin and tenants.identify(["plain"]).tenant == "default"


@pytest.mark.slow
def test_sighup_to_every_process_from_the_start_on_only_reloads(tiny_model, tmp_path):
    (path := tmp_path / "tenants.toml").write_text(tenant("a", "sesame-old"))
    flags = "--model", tiny_model, "--tenants", path, "--dp-size", 2, "--port", 0, *QUICK_START
    command = [sys.executable, "-m", "runtime", *map(str, flags)]
    log = tmp_path / "log"
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=stderr, text=True) as server,
    ):
        try:
            front = psutil.Process(server.pid)
            wait_until(lambda: len(front.children()) == 2)
            family = [front, *front.children()]
            path.write_text(tenant("a", "sesame-new"))
            for process in family:
                process.send_signal(signal.SIGHUP)
            url = next(line for line in server.stdout if line.startswith("ready on ")).split()[-1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                assert ask(http, "sesame-old") == 401
                _, leased = ask(http, "sesame-new")

                path.write_text(tenant("a", "sesame-new", 0))
                for process in family:
                    process.send_signal(signal.SIGHUP)
                wait_until(lambda: log.read_text().count("reloaded the tenants") == 2)
                assert ask(http, "sesame-new") == (leased, 0) != (0, 0)
                assert [ask(http, "sesame-new", seed) for seed in range(2, 6)] == [(0, 0)] * 4
            assert not any(map(has_ended, family))
        finally:
            server.terminate()
    assert server.returncode == 0 and not unstamped(log.read_text()) and "sesame" not in log.read_text()


@contextmanager
def on_a_terminal(model, log, *ignored_signals):
    """A server whose controlling terminal is a new one. Yields the process, and the terminal's other end."""
    terminal, line = pty.openpty()

    def take_terminal():
        os.close(os.open(os.ttyname(line), os.O_RDWR))
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
        for number in ignored_signals:
            signal.signal(number, signal.SIG_IGN)

    options = {"start_new_session": True, "preexec_fn": take_terminal, "stdin": line}
    with (
        open(terminal, "rb") as other_end,
        open(line, "rb"),
        log.open("w") as stderr,
        server_process("--model", model, *QUICK_START, stderr=stderr, **options) as (server, _),
    ):
        yield server, other_end


@pytest.mark.slow
def test_with_no_file_sighup_is_harmless_but_a_closed_terminal_stops_the_server(tiny_model, tmp_path):
    log = tmp_path / "log"
    with on_a_terminal(tiny_model, log) as (server, terminal):
        (core,) = psutil.Process(server.pid).children()
        server.send_signal(signal.SIGHUP)
        wait_until(lambda: "this server has none" in log.read_text())
        terminal.close()
        assert server.wait(60) == 0 and has_ended(core)


@pytest.mark.slow
def test_under_nohup_it_outlives_its_terminal(tiny_model, tmp_path):
    log = tmp_path / "log"
    with on_a_terminal(tiny_model, log, signal.SIGHUP) as (server, terminal):
        terminal.close()
        wait_until(lambda: "this server has none" in log.read_text())
        assert server.poll() is None
