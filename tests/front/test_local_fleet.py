"""What is particular to local replicas. tests/cluster/test_replicas.py has what they share with those on Ray."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.front.local_fleet import count_cards, share_machine
from tests.support.cluster import cores_under, endless, stats_of, wait_for_load
from tests.support.models import make_checkpoint
from tests.support.server import ROOT, server_process, wait_until

TWO_REPLICAS = "--dp-size", "2", "--device", "cpu", "--attention-backend", "torch"


def have_ended(processes):
    return all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, 30)[1])


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ({"dp_size": 3}, ["cuda:0", "cuda:1", "cuda:2"]),
        ({"dp_size": 2, "tp_size": 2, "pp_size": 2, "device": "cuda"}, ["cuda:0", "cuda:4"]),
        ({"dp_size": 2, "tp_size": 2, "device": "cuda:4"}, ["cuda:4", "cuda:6"]),
        ({"dp_size": 2, "device": "cpu"}, ["cpu", "cpu"]),
    ],
)
def test_each_rank_of_each_replica_gets_a_card_of_its_own(flags, devices):
    assert [share.device for share in share_machine(Config(**flags), num_cores=64, num_cards=8)] == devices


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dp_size": 3, "tp_size": 4}, "needs 12 GPUs, but there are 8"),
        ({"dp_size": 2, "device": "cuda:7"}, "needs 2 GPUs from cuda:7 on, but there are 8"),
        ({"dp_size": 2, "device": "cuda:x"}, "is no card"),
    ],
)
def test_cards_that_are_not_there_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        share_machine(Config(**flags), num_cores=64, num_cards=8)


@pytest.mark.parametrize(
    ("dp_size", "given", "num_cores", "threads"), [(2, None, 16, 8), (3, None, 16, 5), (3, None, 2, 1), (2, 3, 16, 3)]
)
def test_replicas_divide_the_cores_unless_threads_are_given(dp_size, given, num_cores, threads):
    shares = share_machine(Config(dp_size=dp_size, threads=given), num_cores, num_cards=0)
    assert [(share.device, share.threads) for share in shares] == [("cpu", threads)] * dp_size


@pytest.mark.slow
def test_the_cards_are_counted_as_torch_counts_them():
    assert count_cards() == torch.cuda.device_count()


@pytest.mark.slow
def test_no_extra_is_imported_and_sigterm_lets_a_request_finish(tiny_model, tmp_path):
    for name in "ray", "fastapi", "zmq":
        (tmp_path / f"{name}.py").write_text("import os; os._exit(3)")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), str(ROOT / "kernels")])}
    with (
        server_process("--model", tiny_model, *TWO_REPLICAS, env=env) as (server, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor() as pool,
    ):
        assert "replicas 2, each with" in server.banner
        front = psutil.Process(server.pid)
        cores = cores_under(server.pid)
        assert len(cores) == len(front.children(recursive=True)) == 2
        assert not any("libtorch" in each.path for each in front.memory_maps())
        body = endless(5) | {"sampling_params": {"max_new_tokens": 400, "ignore_eos": True}}
        reply = pool.submit(http.post, "/generate", json=body)
        wait_for_load(http, 1)
        for process in front, *cores:  # as systemd does
            process.terminate()
        assert reply.result().json()["meta_info"]["completion_tokens"] == 400
        assert server.wait(30) == 0
        assert have_ended(cores)


@pytest.mark.slow
def test_a_replacement_that_cannot_start_is_tried_again_and_a_killed_front_leaves_no_core(tiny_model, tmp_path):
    log = tmp_path / "log"
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with (
        log.open("w") as stderr,
        server_process("--model", model, *TWO_REPLICAS, stderr=stderr) as (server, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        moved = model.rename(tmp_path / "moved")
        cores_under(server.pid)[0].kill()
        wait_until(lambda: "replica 0 could not start" in log.read_text())
        assert list(stats_of(http)["replicas"]) == ["1"]

        moved.rename(model)
        wait_until(lambda: "replica 0 is up" in log.read_text(), 120)
        assert list(stats_of(http)["replicas"]) == ["0", "1"]
        cores = cores_under(server.pid)
        assert len(cores) == len(psutil.Process(server.pid).children()) == 2  # the dead ones were reaped
        server.kill()
        assert have_ended(cores)


@pytest.mark.slow
def test_a_replacement_gets_the_first_sizes_although_less_memory_is_free_by_then(tmp_path):
    # With so large a token and so long a context, the free memory decides the pool and the context.
    shape = {"num_hidden_layers": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 2**30}
    model = make_checkpoint(tmp_path / "model", **shape)
    log = tmp_path / "log"
    with log.open("w") as stderr, server_process("--model", model, *TWO_REPLICAS, stderr=stderr) as (server, _):
        ballast = b"x" * 2**30
        cores_under(server.pid)[0].kill()
        wait_until(lambda: "is up" in log.read_text() or "could not start" in log.read_text(), 120)
        del ballast
    assert "could not start" not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["refusal", "ctrl-c"])
def test_a_start_that_does_not_finish_leaves_no_core(tiny_model, ending):
    command = [sys.executable, "-m", "runtime", "--port", "0", "--model", str(tiny_model), *TWO_REPLICAS]
    if ending == "refusal":
        command += ["--lease-budget-tokens", "99999999"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_until(lambda: len(cores_under(server.pid)) == 2)
            cores = cores_under(server.pid)
            if ending == "ctrl-c":
                server.send_signal(signal.SIGINT)
            stderr = server.communicate(timeout=120)[1]
        finally:
            server.kill()
    if ending == "refusal":
        assert server.returncode == 1
        assert stderr.startswith("radixserve: error: --lease-budget-tokens") and stderr.count("\n") == 1
    else:
        assert (server.returncode, stderr) == (-signal.SIGINT, "")
    assert have_ended(cores)


@pytest.mark.slow
def test_replicas_may_have_ranks(tiny_model):
    with (
        server_process("--model", tiny_model, *TWO_REPLICAS, "--tp-size", 2) as (server, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        assert [len(core.children()) for core in cores_under(server.pid)] == [2, 2]
        processes = psutil.Process(server.pid).children(recursive=True)
        body = {"text": ["One", "Another"], "sampling_params": {"max_new_tokens": 50, "ignore_eos": True}}
        assert [len(reply["output_ids"]) for reply in http.post("/generate", json=body).json()] == [50, 50]
        assert all(each["computed_tokens"] for each in stats_of(http)["replicas"].values())
        server.terminate()
        assert server.wait(60) == 0
        assert have_ended(processes)
