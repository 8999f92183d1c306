"""`--dp-size 2` on a real local Ray. The tests share one server, and the last one stops it."""

import ctypes
import fcntl
import ipaddress
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support.chats import anthropic_client, openai_client
from tests.support.cluster import Chat, converse, endless, open_request, prose, stats_of, wait_for_load
from tests.support.server import server_process, wait_until

pytest.importorskip("fastapi", reason="needs the cluster extra")

SYSTEM = prose("system", 400)
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@contextmanager
def only_loopback():
    """Where that is allowed, move this thread, and all that it starts, to a network with nothing else in it."""
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield True
        finally:
            assert not libc.setns(outside.fileno(), CLONE_NEWNET)


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with only_loopback() as isolated, tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for Ray's sockets
        flags = ["--model", tiny_model, "--dp-size", 2, "--attention-backend", "torch", "--min-cacheable-tokens", 64]
        flags += ["--cache-dir", f"{home}/kv", "--request-log", f"{home}/log"]
        env = {"PATH": os.environ["PATH"], "HOME": home, "RAY_TMPDIR": home, "CUDA_VISIBLE_DEVICES": ""}
        with (
            server_process(*flags, env=env, process_group=0) as (process, url),
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        ):
            front = psutil.Process(process.pid)
            yield SimpleNamespace(process=process, front=front, url=url, http=http, home=Path(home), isolated=isolated)


def cores(cluster):
    return [each for each in cluster.front.children(recursive=True) if "runtime.core" in each.cmdline()]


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


@pytest.mark.parametrize("victim", ["core", "actor"])
def test_a_killed_replica_gives_retryable_errors_and_comes_back_with_its_disk(cluster, victim):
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
    assert len(cores(cluster)) == 2 and core not in cores(cluster)
    converse(http, chats, 1, 1)
    assert all(stuck for chat in chats for stuck in chat.stuck())
    assert http.get("/cache/check").status_code == 200


def test_nothing_listens_or_calls_beyond_loopback(cluster):
    for process in cluster.front, *cluster.front.children(recursive=True):
        assert not any(word.endswith("dashboard.py") for word in process.cmdline())
        for connection in process.net_connections():
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()[:3]
    if cluster.isolated:
        names, counts = map(str.split, Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
        assert counts[names.index("OutNoRoutes")] == "0"


def test_ctrl_c_leaves_no_process(cluster):
    children = cluster.front.children(recursive=True)
    with open_request(cluster.url, endless(5)):
        wait_for_load(cluster.http, 1)
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal does
        assert cluster.process.wait(60) == 0
    assert not [each for each in psutil.wait_procs(children, 20)[1] if each.status() != psutil.STATUS_ZOMBIE]
