"""What a client can cost before, between and after its requests: heads, silence, pipelining and open files."""

import asyncio
import http.client
import json
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from runtime.http import body_budget, connection, endpoint
from runtime.http.framing import MAX_HEAD_BYTES, MAX_HEADERS, Framer
from tests.support.server import ROOT, LiveServer, ScriptedRunner, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
POST = b"POST /generate HTTP/1.1\r\nhost: localhost\r\nx-api-key: a-key\r\n"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n"
ENDLESS = {"text": "a", "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
TENANTS = '[[tenant]]\nname = "a"\nkeys = ["a-key"]\n[[tenant]]\nname = "b"\nkeys = ["b-key"]\n'


@pytest.fixture(scope="module", params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def _server(request, tiny_model, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("sockets") / "tenants.toml"
    tenants.write_text(TENANTS)
    runner = ScriptedRunner(capacity=2**19, context_length=2**17)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio, "new_event_loop", request.param)
        server = LiveServer(runner, model=tiny_model, tenants=str(tenants))
    with server:
        server.connections = server._server._connections
        yield server


@pytest.fixture
def server(_server, caplog):
    _server.say("!", then_stop=False)
    _server.runner.step_s = 0.001
    yield _server
    _server.check_idle()
    wait_until(lambda: not _server.connections.open and not _server.connections.waiting)
    assert not [record for record in caplog.get_records("call") if record.levelname != "INFO"]


def post(body, key=b"a-key"):
    data = json.dumps(body).encode()
    return POST.replace(b"a-key", key) + b"content-length: %d\r\n\r\n%b" % (len(data), data)


def short(text="a", **more):
    return {"text": text, "sampling_params": {"max_new_tokens": 1}} | more


def connect(server, data=b"", receive_buffer=None):
    client = socket.socket()
    client.settimeout(20)  # shorter than any of the server's own deadlines, so none of them can pass a test for another
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.connect(("127.0.0.1", server.http.base_url.port))
    client.sendall(data)
    return client


def reply(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def health_status(server):
    with connect(server, HEALTH) as client:
        return reply(client)[0]


def is_closed(client):
    with suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (POST + b"x: " + b"a" * 2**23, 431, "64 KiB"),
        (POST + b"x" * 2**17, 431, "64 KiB"),
        (POST + (b"x: " + b"a" * 1000 + b"\r\n") * 66 + b"\r\n", 431, "64 KiB"),
        (POST + b"x: a\r\n" * MAX_HEADERS + b"\r\n", 431, "256 headers"),
        (b"GET /" + b"a" * 2**17, 414, "URL"),
        (b"\r\n" * 2**16, 431, "64 KiB"),
        (CHUNKED + b"1;" + b"a" * 2**16, 431, "chunk extensions"),
        (CHUNKED + b"1\r\n{\r\n0\r\nx: " + b"a" * 2**16, 431, "trailers"),
        (CHUNKED + b"1\r\n{\r\n0\r\n" + b"x: a\r\n" * MAX_HEADERS, 431, "256 headers"),
        (CHUNKED + b"zz\r\n", 400, "not valid HTTP"),
        (POST + b"content-length: " + b"0" * 5000 + b"2\r\n\r\n{}", 400, "not valid HTTP"),
        (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
        (POST + b"connection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\n{}", 400, "no Upgrade"),
    ],
    ids=range(13),
)
def test_a_head_past_a_limit_is_refused_without_waiting_for_its_end(server, data, status, words):
    with connect(server, HEALTH) as client:  # the limits hold for each request, and not only the first
        assert reply(client)[0] == 200
        client.sendall(data)
        got, body = reply(client)
        assert got == status and words in json.loads(body)["error"]["message"]
        assert is_closed(client)


def test_heads_at_the_limits_and_bodies_of_any_shape_are_served(server):
    many = HEALTH[:-2] + b"x: a\r\n" * (MAX_HEADERS - 1) + b"\r\n"
    large = HEALTH[:-2] + b"x: " + b"a" * (MAX_HEAD_BYTES - len(HEALTH) - 5) + b"\r\n\r\n"
    body = json.dumps(short()).encode() + b"\r\n" * 10_000
    tiny_chunks = CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with connect(server) as client:
        for request in many, large, large, tiny_chunks, post(short(ignored="a" * 2**20)):
            client.sendall(request)
            assert reply(client)[0] == 200


@st.composite
def requests(draw):
    chunks = draw(st.lists(st.sampled_from([b"a", b"\r\n\r\n", b"0\r\n\r\n", b"\n" * 300, HEALTH]), max_size=3))
    if draw(st.booleans()):
        return POST + b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, chunks)), b"".join(chunks))
    trailer = draw(st.sampled_from([b"", b"x: 1\r\n"]))
    return CHUNKED + b"".join(b"%x;e\r\n%b\r\n" % (len(each), each) for each in chunks) + b"0\r\n%b\r\n" % trailer


@given(st.lists(requests() | st.just(HEALTH), max_size=4), st.integers(1, 1000))
def test_requests_are_told_apart_however_their_bytes_arrive(sent, read_size):
    stream, framer, unread, found = b"".join(sent), Framer(), bytearray(), [b""]
    for start in range(0, len(stream), read_size):
        unread += stream[start : start + read_size]
        while unread:
            found[-1] += framer.take(unread)
            if framer.is_complete:
                framer.begin_request()
                found.append(b"")
    assert found == [*sent, b""]


def test_a_body_of_tiny_chunks_is_parsed_a_little_at_a_time():
    assert len(Framer().take(bytearray(CHUNKED + b"1\r\na\r\n" * 40_000))) < 1000


def test_pipelined_requests_are_answered_in_order(server):
    last = HEALTH[:-2] + b"connection: close\r\n\r\n"
    data = b"".join(post(short(rid=f"r{number}.")) for number in range(20)) + last
    with connect(server, data) as client, client.makefile("rb") as replies:
        text = replies.read().decode()
    places = [text.index(f'"r{number}."') for number in range(20)]
    assert places == sorted(places) and text.count("HTTP/1.1 200") == 21


def test_a_pipelined_request_does_not_hide_a_disconnect(server):
    with connect(server, post(ENDLESS) + HEALTH):
        server.wait_for(running=1)
    wait_until(lambda: not server.stats().running, timeout_s=20)


def test_pipelined_requests_are_not_read_far_ahead(server):
    with connect(server, post(ENDLESS)) as client:
        server.wait_for(running=1)
        client.settimeout(0.2)
        with pytest.raises(TimeoutError):
            client.sendall(HEALTH * 10**6)
        (held,) = server.connections.open
        assert len(held._unread) < 2**19
        server._loop.call_soon_threadsafe(held.abort)


def test_a_connection_that_never_speaks_is_closed(server, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.05)
    with connect(server) as client:
        assert is_closed(client)


def test_a_head_that_is_unfinished_gets_a_408(server, monkeypatch):
    with connect(server, HEALTH) as client:
        assert reply(client)[0] == 200
        monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.05)
        client.sendall(POST)
        assert reply(client)[0] == 408 and is_closed(client)


@pytest.mark.parametrize(
    ("deadline", "start"),
    [
        ("HEAD_TIMEOUT_S", POST + b"x: "),
        ("UNWANTED_BODY_S", POST.replace(b"a-key", b"wrong") + b"content-length: 999999\r\n\r\n"),
        ("LINGER_S", b"GET /" + b"a" * 2**17),
    ],
    ids=["a head", "a body after a 401", "after a refusal"],
)
def test_dribbling_does_not_keep_a_connection(server, monkeypatch, deadline, start):
    monkeypatch.setattr(connection, deadline, 0.1)
    with connect(server, start) as client, pytest.raises(ConnectionError):
        for _ in range(2000):
            client.sendall(b"a")
            time.sleep(0.005)


def test_a_connection_is_reused_after_an_early_reply_and_closed_when_idle(server, monkeypatch):
    refused = post(short(), key=b"wrong")
    with connect(server, refused[:-5]) as client:
        assert reply(client)[0] == 401
        client.sendall(refused[-5:] + refused[:-5])
        assert reply(client)[0] == 401
        monkeypatch.setattr(connection, "KEEP_ALIVE_S", 0.05)
        client.sendall(refused[-5:])
        assert is_closed(client)


def test_a_body_that_falls_silent_gets_a_408(server, monkeypatch):
    monkeypatch.setattr(endpoint, "BODY_SILENCE_S", 0.05)
    with connect(server, post(short())[:-5]) as client:
        assert reply(client)[0] == 408 and is_closed(client)


def test_no_deadline_runs_while_the_server_is_the_one_that_takes_long(server):
    with connect(server, post(ENDLESS)) as client:
        server.wait_for(running=1)
        (held,) = server.connections.open
        assert not held._read_deadline.is_set and not held._write_deadline.is_set and not server.connections.waiting
        server._loop.call_soon_threadsafe(server.service.abort, None, None)
        assert reply(client)[0] == 200


def test_a_client_that_never_reads_loses_its_connection_and_its_request(server, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_REPLY_S", 0.05)
    with connect(server, receive_buffer=1024) as client:
        wait_until(lambda: server.connections.open)
        (held,) = server.connections.open
        held._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.sendall(post(ENDLESS | {"stream": True}))
        wait_until(lambda: not server.connections.open, timeout_s=40)
        wait_until(lambda: not server.stats().running, timeout_s=20)


def test_at_the_limit_a_client_that_does_not_read_makes_room(server, monkeypatch):
    monkeypatch.setattr(server.connections, "limit", 1)
    with connect(server, b"GET / HTTP/1.1\r\n\r\n" * 2000, receive_buffer=1024):
        wait_until(lambda: any(each._write_deadline.is_set for each in list(server.connections.open)))
        wait_until(lambda: health_status(server) == 200, timeout_s=20)


def test_at_the_limit_the_longest_silence_makes_room_and_no_reply_is_cut(server, monkeypatch):
    monkeypatch.setattr(server.connections, "limit", 3)
    with ExitStack() as stack:
        stack.enter_context(connect(server, post(ENDLESS)))
        server.wait_for(running=1)
        silent = []
        for data in b"", post(short())[:-5]:
            silent.append(stack.enter_context(connect(server, data)))
            wait_until(lambda: len(server.connections.waiting) == len(silent))
        for running, victim in enumerate(silent, start=2):
            stack.enter_context(connect(server, post(ENDLESS)))
            server.wait_for(running=running)
            assert is_closed(victim)
        status, body = reply(stack.enter_context(connect(server)))
        assert status == 503 and b"3 connections are busy" in body and server.stats().running == 3


@pytest.mark.slow
def test_the_limit_on_open_files_is_raised_and_connections_leave_some():
    program = (
        "import resource; from runtime.http.server import _make_room_for_connections as room;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (100, 800));"
        "print(room(), *resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 800
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split() == [b"600", b"800", b"800"]


def test_a_tenants_large_bodies_are_bounded_and_harm_nobody_else(server, monkeypatch):
    monkeypatch.setattr(body_budget, "TENANT_BYTES", 2**20)
    padding = {"ignored": "a" * 800_000}

    def status(body, key=b"a-key"):
        with connect(server, post(body, key)) as client:
            return reply(client)[0]

    with connect(server, post(ENDLESS | padding)):
        server.wait_for(running=1)
        assert [status(short(**padding)), status(short()), status(short(**padding), b"b-key")] == [429, 200, 200]
    server.check_idle()
    with connect(server, post(short(**padding))[:-5]):
        wait_until(lambda: server._server._uvicorn.server_state.tasks)
    server.check_idle()
    for _ in range(3):  # whatever ended, in whichever way, has given its share back
        assert status(short(**padding)) == 200
        server.check_idle()
