"""`--dp-size 2` through the real command, with local processes and on Ray.

The tests of each kind share one server, and the last one stops it.
"""

import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support.chats import anthropic_client, openai_client
from tests.support.cluster import Chat, converse, cores_under, endless, open_request, prose, stats_of, wait_for_load
from tests.support.faults import unstamped
from tests.support.ray_head import RAY_ENVIRONMENT, calls_without_route, only_loopback, ray_head
from tests.support.server import ROOT, server_process, wait_until

pytestmark = pytest.mark.slow

SYSTEM = prose("system", 400)


@pytest.fixture(scope="module", params=["local", "ray"])
def cluster(request, tiny_model):
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for Ray's sockets
        flags = ["--model", tiny_model, "--dp-size", 2, "--attention-backend", "torch", "--min-cacheable-tokens", 64]
        flags += ["--cache-dir", f"{home}/kv", "--request-log", f"{home}/log", "--watchdog-timeout", 8]
        env = {"PATH": os.environ["PATH"], "HOME": home, "PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
        env["CUDA_VISIBLE_DEVICES"] = ""
        head = None
        if request.param == "ray":
            pytest.importorskip("fastapi", reason="needs the cluster extra")
            stack.enter_context(only_loopback())
            env |= RAY_ENVIRONMENT | {"RAY_TMPDIR": home}
            head, address = stack.enter_context(ray_head(env))
            flags += ["--ray-address", address]
        stderr = stack.enter_context(open(f"{home}/stderr", "w"))
        process, url = stack.enter_context(server_process(*flags, env=env, process_group=0, stderr=stderr))
        http = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        yield SimpleNamespace(process=process, head=head, url=url, http=http, home=Path(home))


def cores(cluster):
    return cores_under((cluster.head or cluster.process).pid)


def test_later_turns_read_what_the_turn_before_wrote(cluster):
    chats = [Chat(seed, SYSTEM) for seed in range(12)]
    converse(cluster.http, chats, 4, 12)
    stuck = [stuck for chat in chats for stuck in chat.stuck()]
    assert sum(stuck) >= 0.95 * len(stuck)
    stats = stats_of(cluster.http)
    assert all(each["computed_tokens"] > 0.2 * stats["computed_tokens"] for each in stats["replicas"].values())
    assert sorted(path.name for path in (cluster.home / "kv").iterdir()) == ["replica-0", "replica-1"]
    wait_until(lambda: len((cluster.home / "log").read_text().splitlines()) == 48)

    cluster.http.post("/flush_cache")
    assert all(each["free"] == each["capacity"] for each in stats_of(cluster.http)["replicas"].values())


def test_the_official_clients_stream_through_it(cluster):
    asked = {"model": "m", "max_tokens": 20, "messages": [{"role": "user", "content": "Hi"}]}
    whole = openai_client(cluster).chat.completions.create(**asked, temperature=0).choices[0].message.content
    chunks = openai_client(cluster).chat.completions.create(**asked, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
    with anthropic_client(cluster).messages.stream(**asked, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text() == whole


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_reaches_the_replica(cluster, stream):
    before = stats_of(cluster.http)["computed_tokens"]
    with open_request(cluster.url, endless(5, n=4, stream=stream)):
        wait_for_load(cluster.http, 4)
    wait_for_load(cluster.http, 0)
    assert stats_of(cluster.http)["computed_tokens"] - before < 8000


@pytest.mark.parametrize("victim", ["core", "actor", "stuck"])
def test_a_lost_replica_gives_retryable_errors_and_comes_back_with_its_disk(cluster, victim):
    if victim == "actor" and not cluster.head:
        pytest.skip("only a replica on Ray has an actor")
    http, done = cluster.http, threading.Event()
    chats = [Chat(seed, prose(f"{victim} {seed}", 300)) for seed in range(4)]
    converse(http, chats, 1, 1)
    wait_until(lambda: not stats_of(http)["tiers"][0]["pending"])

    def keep_asking():
        statuses = set()
        while not done.wait(0.2):
            statuses.add(
                http.post("/generate", json={"text": "a", "sampling_params": {"max_new_tokens": 4}}).status_code
            )
        return statuses

    with ThreadPoolExecutor() as pool:
        try:
            steady, long = pool.submit(keep_asking), []
            while not all(each["running"] > 1 for each in stats_of(http)["replicas"].values()):
                long.append(pool.submit(http.post, "/generate", json=endless(10 + len(long), n=2)))
                wait_until(lambda: stats_of(http)["running"] >= 2 * len(long))
            core = cores(cluster)[0]
            if victim == "stuck":
                core.suspend()
                wait_until(lambda: "is stuck" in (cluster.home / "stderr").read_text())
            else:
                (core if victim == "core" else core.parent()).kill()
            wait_until(lambda: any(each.done() for each in long))
            assert len(stats_of(http)["replicas"]) == 1 and http.get("/health").status_code == 200
        finally:
            http.post("/abort_request", json={"abort_all": True})
            try:
                wait_until(lambda: done.wait(0.2) or len(stats_of(http)["replicas"]) == 2, 200)
            finally:
                done.set()
    assert {200} <= steady.result() <= {200, 503}
    assert {(each.result().status_code, each.result().headers.get("retry-after")) for each in long} == {
        (200, None),
        (503, "1"),
    }
    if victim == "stuck":
        assert f"(process {core.pid}) is stopped, at:" in (cluster.home / "stderr").read_text()
    assert len(cores(cluster)) == 2 and core not in cores(cluster)
    converse(http, chats, 1, 1)
    assert all(stuck for chat in chats for stuck in chat.stuck())
    assert http.get("/cache/check").status_code == 200


def test_ctrl_c_ends_every_core(cluster):
    processes = cores(cluster) + psutil.Process(cluster.process.pid).children(recursive=True)
    with open_request(cluster.url, endless(5)):
        wait_for_load(cluster.http, 1)
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal does
        assert cluster.process.wait(60) == 0
    assert not [each for each in psutil.wait_procs(processes, 20)[1] if each.status() != psutil.STATUS_ZOMBIE]
    assert not unstamped((cluster.home / "stderr").read_text())
    if cluster.head:
        assert cluster.head.status() != psutil.STATUS_ZOMBIE  # the cluster is not the server's to end
        assert calls_without_route() == 0
