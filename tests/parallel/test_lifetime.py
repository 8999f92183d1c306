"""Whole servers with ranks: how they start, and that any death ends them with no process or file left behind."""

import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from runtime import Engine
from runtime.errors import ConfigError, EngineError
from tests.support.models import make_checkpoint
from tests.support.server import ROOT, server_process, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}
QUICK_START = "--device", "cpu", "--attention-backend", "torch"


def family(pid, size):
    """The core, then its ranks."""
    wait_until(lambda: len(psutil.Process(pid).children(recursive=True)) >= size)
    return psutil.Process(pid).children(recursive=True)


def wait_for_end(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, processes)), 30)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield
    assert not list(folder.glob("radixserve-*"))


@pytest.mark.parametrize(("victim", "layout"), [("rank", "--tp-size"), ("front", "--pp-size")])
def test_a_kill_under_load_ends_the_request_and_every_process(tiny_model, scratch, victim, layout):
    with server_process("--model", tiny_model, layout, 2, *QUICK_START, stderr=subprocess.PIPE) as (server, url):
        assert "pool     65,536 tokens (64 MiB" in server.banner and "each with 32 MiB of the pool" in server.banner
        processes = family(server.pid, 3)
        body = {"text": "Hello", "sampling_params": ENDLESS, "stream": True}
        with httpx.stream("POST", f"{url}/generate", json=body, timeout=30, trust_env=False) as response:
            lines = response.iter_lines()
            next(lines)
            os.kill(processes[-1].pid if victim == "rank" else server.pid, signal.SIGKILL)
            if victim == "rank":
                assert any("the engine has stopped" in line for line in lines)
                assert server.wait(30) == 1
                assert "the replica stops, because of rank" in server.stderr.read()
        wait_for_end(processes)


def test_an_engine_starts_its_own_ranks_even_under_torchrun_and_they_end_with_its_core(
    tiny_model, scratch, monkeypatch
):
    for name, value in {"TORCHELASTIC_RUN_ID": "training", "WORLD_SIZE": "8", "RANK": "5", "LOCAL_RANK": "5"}.items():
        monkeypatch.setenv(name, value)
    with Engine(tiny_model, tp_size=2, device="cpu", attention_backend="torch") as engine:
        core = psutil.Process(engine._service._link._process.pid)
        ranks = core.children()
        assert len(ranks) == 2 and not any("libtorch" in each.path for each in core.memory_maps())
        stream = engine.generate("Hello", ENDLESS, stream=True)
        next(stream)
        ranks[0].suspend()  # so that the other one is inside a collective
        core.kill()
        with pytest.raises(EngineError):
            list(stream)
        wait_for_end(ranks[1:])
        ranks[0].resume()
        wait_for_end(ranks)


@pytest.mark.parametrize("victim", ["rank", "core", "front"])
def test_a_kill_during_the_start_ends_every_process(tiny_model, scratch, victim):
    command = sys.executable, "-m", "runtime", "--port", "0", "--model", tiny_model, "--tp-size", "2", *QUICK_START
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            core, *ranks = family(server.pid, 3)
            wait_until(lambda: all(rank.num_threads() > 1 for rank in ranks))
            {"rank": ranks[0], "core": core, "front": server}[victim].kill()
            assert server.wait(30)
            wait_for_end([core, *ranks])
            assert victim != "rank" or "has died" in server.stderr.read()
        finally:
            server.kill()


def test_a_refusal_by_a_rank_is_the_error_of_the_start(tmp_path, scratch):
    folder = make_checkpoint(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    before = psutil.Process().children(recursive=True)
    with pytest.raises(ConfigError, match=r"^rank [01]: model\.layers\.0\.mlp\.gate_proj\.weight has the shape"):
        Engine(folder, pp_size=2, device="cpu", attention_backend="torch")
    assert set(psutil.Process().children(recursive=True)) <= set(before)
