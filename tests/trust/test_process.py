"""The real server process: what it tells, how it fails to start, and what it leaves behind."""

import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from runtime import wire
from runtime.config import Config
from runtime.wire.process import kill, spawn
from tests.support.faults import has_ended, unstamped
from tests.support.models import make_config
from tests.support.server import ROOT, server_process, wait_until

pytestmark = pytest.mark.slow

KEY, TEXT = "sesame", "zanzibar"


def test_secrets_stay_out_of_logs_and_a_killed_server_leaves_no_process(tiny_model, tmp_path):
    flags = ["--model", tiny_model, "--max-total-tokens", 2048, "--attention-backend", "torch", "--threads", 1]
    flags += ["--api-key", KEY, "--admin-api-key", KEY, "--request-log", tmp_path / "log", "--min-cacheable-tokens", 16]
    chat = {"messages": [{"role": "user", "content": TEXT * 9}], "max_tokens": 2, "cache_salt": TEXT}
    tool = {"name": TEXT, "input_schema": {"properties": {TEXT: {"type": TEXT}}}, "strict": True}
    requests = [
        ("/v1/messages", chat | {"cache_control": {"type": "ephemeral"}, "metadata": {"user_id": TEXT}}, 200),
        ("/v1/messages", chat | {"cache_control": {"type": "ephemeral"}, "system": TEXT, "stream": True}, 200),
        ("/v1/messages", chat | {"tools": [tool]}, 400),
        ("/v1/chat/completions", chat | {"model": TEXT, "stop": TEXT, "regex": TEXT}, 200),
        ("/v1/completions", {"prompt": TEXT * 2000}, 400),
        ("/generate", {"text": TEXT, "sampling_params": {"ebnf": TEXT}}, 400),
        (f"/{TEXT}?key={KEY}", chat, 404),
    ]
    with (
        server_process(*flags, stderr=subprocess.PIPE) as (process, url),
        httpx.Client(base_url=url, headers={"x-api-key": KEY}, timeout=120, trust_env=False) as http,
    ):
        (core,) = psutil.Process(process.pid).children()
        listening = [each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"] and not core.net_connections()
        for route, body, status in requests:
            assert http.post(route, json=body).status_code == status
        assert http.post("/v1/messages", json=chat, headers={"x-api-key": KEY + "!"}).status_code == 401
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
            connection.sendall(f"{TEXT} {KEY}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 400"
        assert http.get("/cache/check").status_code == 200
        told = "".join(http.get(route).text for route in ("/metrics", "/server_info", "/v1/loads", "/cache/stats"))
        wait_until(lambda: (tmp_path / "log").read_text().count("\n") == 5)

        process.send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(core))
        told += process.banner + process.stderr.read() + (tmp_path / "log").read_text()
    assert "miss=" in told and KEY not in told and TEXT not in told and "Traceback" not in told


ENDLESS_LOAD = """
import sys, time, types
from runtime.core import __main__ as core
slow_runner = types.SimpleNamespace(load_runner=lambda *_: print("loading", file=sys.stderr) or time.sleep(600))
sys.modules["runtime.execution.loading"] = slow_runner
core.main()
"""


def test_a_core_that_is_still_loading_ends_with_its_front(tiny_model, tmp_path, monkeypatch, caplog):
    (tmp_path / "endless_load.py").write_text(ENDLESS_LOAD)
    monkeypatch.syspath_prepend(tmp_path)
    core, ours = spawn("endless_load")
    try:
        with ours:
            ours.sendall(wire.frame(wire.Start(Config(), str(tiny_model), {})))
            wait_until(lambda: "printed: loading" in caplog.text)
        assert core.wait(60) == 1
    finally:
        kill(core)


class Hub(BaseHTTPRequestHandler):
    """Refuses as the Hugging Face Hub does. It lists a gated model, and withholds its files."""

    def do_GET(self):
        is_gated = "org/gated" in self.path
        if is_gated and self.path.startswith("/api/"):
            info = f'{{"id": "org/gated", "sha": "{"0" * 40}", "siblings": [{{"rfilename": "config.json"}}]}}'
            files = '[{"type": "file", "path": "config.json", "size": 1, "oid": "0"}]'
            status, body = 200, (files if "/tree/" in self.path else info).encode()
        else:
            status, body = 401, b""
        self.send_response(status)
        self.send_header("content-length", len(body))
        if status != 200:
            self.send_header("x-error-code", "GatedRepo" if is_gated else "RepoNotFound")
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def last_words(folder, *flags, hub):
    """What a server says that cannot start, given this hub and an empty cache."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub, "HF_HOME": str(folder / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "*"}
    command = [sys.executable, "-m", "runtime", "--port", "0", *map(str, flags)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stdout
    (line,) = unstamped(done.stderr)
    assert line.startswith("radixserve: error: ") and "Traceback" not in done.stderr
    return line


@pytest.mark.parametrize(("name", "advice"), [("org/gated", "set HF_TOKEN"), ("org/unknown", "no Hugging Face model")])
def test_a_model_that_the_hub_withholds_is_one_line(tmp_path, hub, name, advice):
    assert advice in last_words(tmp_path, "--model", name, hub=hub)


def test_no_network_is_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "the network" in last_words(tmp_path, hub=f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_too_little_memory_is_one_line(tmp_path, hub):
    make_config(tmp_path, hidden_size=2**20, num_hidden_layers=2**12)
    assert "too little memory" in last_words(tmp_path, "--model", tmp_path, "--load-format", "dummy", hub=hub)


def test_a_typo_in_the_tenants_file_is_one_line(tmp_path, hub):
    (tmp_path / "tenants").write_text(f'\ufeff[[tenant]]\r\nname = "a"\r\nkey = ["{KEY}"]\r\n', "utf-8")
    line = last_words(tmp_path, "--tenants", tmp_path / "tenants", hub=hub)
    assert "did you mean 'keys'" in line and KEY not in line
