"""`python -m runtime`: its flags, its first words and the ways it ends."""

import dataclasses
import os
import re
import signal
import socket
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from itertools import takewhile
from types import SimpleNamespace

import httpx
import psutil
import pytest

from runtime import Engine
from runtime.cli.lifecycle import _summary
from runtime.cli.main import COMMANDS
from runtime.config import Config
from runtime.http.tenants import Tenants
from runtime.scheduling.step import Limits, RunnerInfo
from tests.support.models import make_checkpoint
from tests.support.server import ROOT, server_process, wait_until


def run(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, cwd=ROOT)


def flags():
    return ["--" + field.name.replace("_", "-") for field in dataclasses.fields(Config)]


def test_help_lists_every_flag_and_imports_nothing_heavy():
    done = run("-X", "importtime", "-m", "runtime", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "runtime.config" in imported and not imported & {"torch", "numpy", "uvicorn", "huggingface_hub"}
    assert re.findall(r"^  (--[\w-]+)", done.stdout, re.MULTILINE) == flags()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("serve", "\nThe server:\n  --host HOST\n      The address to listen on. Default: 127.0.0.1.\n  --port N\n"),
        ("serve", "  --auto-cache 5m|1h\n"),
        ("inspect", "  --json\n      Print JSON.\n"),
        ("simulate", "\nThe server that --timed imagines:\n  --markers trace|none|5m|1h\n"),
        ("explain", "  LOG\n"),
    ],
)
def test_help_has_headings_values_and_defaults(command, expected, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(signal, "pthread_sigmask", lambda *_: None)
    with pytest.raises(SystemExit) as exit:
        import_module(COMMANDS[command]).main(["--help"])
    text = capsys.readouterr().out
    assert exit.value.code == 0 and expected in text and "None" not in text
    if command == "serve":
        assert all(f"\n  {other} " in text for other in COMMANDS if other != command)


@pytest.mark.slow
def test_the_model_may_follow_serve_but_only_one_may_be_named():
    for args in ["serve", "/no/such/folder", "--port", "0"], ["serve", "--port", "0", "/no/such/folder"]:
        assert run("-m", "runtime", *args).stderr.startswith("radixserve: error: /no/such/folder is not a folder")
    assert "two models are named" in run("-m", "runtime", "serve", "/one", "--model", "/other").stderr
    assert "as in `radixserve serve MODEL`" in run("-m", "runtime", "org/model").stderr


def test_the_version_is_the_packages():
    assert run("-m", "runtime", "--version").stdout == f"radixserve {version('radixserve')}\n"


def test_the_first_lines_say_what_a_checkpoint_costs_if_the_model_has_any():
    def summary(slots, window=0):
        limits = Limits(
            capacity=99_000, context_length=9000, max_rows=14, step_tokens=512, checkpoint_slots=slots, window=window
        )
        sizes = {"kv_bytes_per_token": 2**16, "checkpoint_bytes": slots * 2**16}
        info = RunnerInfo(limits=limits, device="cpu", backend="numba", dtype="", kv_dtype="", **sizes)
        service = SimpleNamespace(config=Config(), info=info, budget_tokens=0, defaults="")
        return _summary(service, Tenants(Config()), "")

    assert "146.8 MiB, or 2,349 tokens, for each checkpoint" in summary(2349)
    assert "at most 14 requests" in summary(2349)
    assert "checkpoint" not in summary(0)
    assert "token    64 KiB" in summary(2560, window=256)
    assert "window   256 tokens; a checkpoint of it takes 160 MiB, or 2,560 tokens" in summary(2560, window=256)


def test_a_port_in_use_is_one_line_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("-m", "runtime", "--model=/no/such/folder", "--port", str(port), "--disable-radix-cache")
    assert done.returncode == 1
    assert (
        done.stderr
        == f"radixserve: error: port {port} is in use on 127.0.0.1; stop what is there, or pass another --port\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "k"], False)])
def test_an_exposed_server_with_no_key_warns(key, warns):
    # The model is missing, so the port is bound but never listens.
    done = run("-m", "runtime", "--model", "/no/such/folder", "--host", "0.0.0.0", "--port", "0", *key)
    *warnings, error = done.stderr.splitlines()
    assert ["has no key" in line for line in warnings] == [True] * warns
    assert done.returncode == 1 and error.startswith("radixserve: error: /no/such/folder")


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers
        hub.settimeout(60)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "runtime", "--model", "some/model", "--port", "0"]
        with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE) as process, hub.accept()[0]:
            (core,) = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            assert process.wait() == -signal.SIGINT
            assert not core.is_running() and b"Traceback" not in process.stderr.read()


@pytest.fixture
def serving(tiny_model):
    """A server, its core process, and a stream from it that has begun."""
    args = ["--model", tiny_model, "--max-total-tokens", 2048, "--attention-backend", "torch", "--threads", 1]
    args += ["--auto-cache", "1h"]
    body = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
    with server_process(*args, stderr=subprocess.PIPE, process_group=0) as (process, url):
        (core,) = psutil.Process(process.pid).children()
        with httpx.stream("POST", f"{url}/generate", json=body, timeout=120, trust_env=False) as response:
            lines = response.iter_lines()
            next(lines)
            yield process, core, lines
        assert process.poll() is not None and not core.is_running()


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish(serving):
    process, core, lines = serving
    core.suspend()
    process.terminate()
    wait_until(lambda: not any(each.status == "LISTEN" for each in psutil.Process(process.pid).net_connections()))
    core.resume()
    assert '"completion_tokens":200' in "".join(lines)
    assert process.wait() == 0
    assert all(line in process.banner for line in ("pool     2,048", "context  1,024", "budget   1,024"))
    assert "drafts   suffix, of up to 15 tokens" in process.banner
    assert "markers  auto-cache 1h, for chats" in process.banner
    assert "output=200" in process.stderr.read()


@pytest.mark.slow
def test_ctrl_c_ends_everything(serving):
    process, _, lines = serving
    os.killpg(process.pid, signal.SIGINT)
    assert [line for line in lines if line][-1] == "data: [DONE]"
    assert process.wait() == 0 and "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_the_server_fails_when_its_core_dies(serving):
    process, core, lines = serving
    core.kill()
    assert "the engine has stopped" in "".join(lines)
    assert process.wait() == 1
    assert process.stderr.read().splitlines()[-1].startswith("radixserve: error: the engine's process has died")


@pytest.mark.slow
def test_the_command_and_the_engine_both_say_what_the_context_decided_about_rope(tmp_path, caplog):
    make_checkpoint(tmp_path, rope_scaling={"type": "dynamic", "factor": 2.0})
    said = "dynamic RoPE treats every sequence as one of 9000 tokens"
    with Engine(tmp_path, context_length=9000):
        assert said in caplog.text
    command = [sys.executable, "-m", "runtime", "serve", tmp_path, "--context-length", "9000", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        lines = list(takewhile(lambda line: not line.startswith("ready on"), server.stdout))
        server.terminate()
    assert f"rope     {said}\n" in lines
