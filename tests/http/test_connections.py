"""Clients that leave, wait or read slowly, and a server that is full or failing."""

import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest

from runtime.front.job import Job
from runtime.http import responder
from runtime.protocols.anthropic.request import MessagesBody
from runtime.protocols.call import Call
from runtime.protocols.sglang import info
from tests.support.chats import HELLO, anthropic_client, events_of, openai_client
from tests.support.server import LiveServer, ScriptedRunner, wait_until

FOREVER = {"max_tokens": 10**6, "ignore_eos": True}


def body_for(route, prompt="Hello", n=1):
    if route == "/generate":
        return {"text": [prompt, prompt], "sampling_params": {"max_new_tokens": None, "ignore_eos": True, "n": n}}
    return FOREVER | {"prompt": prompt, "messages": [{"role": "user", "content": prompt}], "n": n}


def open_request(server, route, body, receive_buffer=None):
    """A raw socket, since a client library would read on, or close politely."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    data = json.dumps(body).encode()
    connection.sendall(
        b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (route.encode(), len(data), data)
    )
    return connection


@pytest.fixture(scope="module")
def _narrow(tiny_model):
    runner = ScriptedRunner(capacity=2**18, context_length=2**17, max_rows=1, step_tokens=4)
    with LiveServer(runner, model=tiny_model, max_queued_requests=8) as server:
        yield server


@pytest.fixture
def narrow(_narrow):
    """One row, four tokens a step, and room for far more steps than a test may last."""
    _narrow.runner.step_s = 0.003
    _narrow.say("!", then_stop=False)
    yield _narrow
    _narrow.check_idle()
    _narrow.run(_narrow.service.flush())


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("route", "n"), [("/generate", 1), ("/v1/completions", 4), ("/v1/chat/completions", 1), ("/v1/messages", 1)]
)
def test_a_disconnect_frees_a_request_wherever_it_is(narrow, route, n, stream):
    body, size = body_for(route, n=n) | {"stream": stream}, 2 if route == "/generate" else n
    with open_request(narrow, "/v1/completions", body_for("")):
        narrow.wait_for(running=1)
        with open_request(narrow, route, body):
            narrow.wait_for(running=1, waiting=size)
        narrow.wait_for(running=1)
    narrow.wait_for(running=0)

    for prompt in ("Hello", "!" * 20_000):  # it is left in decode, then in prefill
        before = narrow.stats().computed_tokens
        with open_request(narrow, route, body_for(route, prompt, n) | {"stream": stream}):
            wait_until(lambda before=before: narrow.stats().computed_tokens > before + 24)
        narrow.wait_for(running=0)
        assert narrow.stats().computed_tokens < before + 20_000


def test_a_client_that_leaves_in_the_middle_of_its_body_leaves_no_trace(narrow, caplog):
    with socket.create_connection(("127.0.0.1", narrow.http.base_url.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{")
        assert narrow.http.get("/health").status_code == 200
    narrow.check_idle()
    assert not caplog.records


def test_pings_fill_the_silence_and_a_retry_keeps_the_finished_chunks(narrow, monkeypatch):
    monkeypatch.setattr(responder, "PING_INTERVAL_S", 0.02)
    body = body_for("", "!" * 50_000) | {"stream": True}
    with ExitStack() as blocker:
        blocker.enter_context(open_request(narrow, "/v1/completions", body_for("")))
        narrow.wait_for(running=1)
        with narrow.http.stream("POST", "/v1/messages", json=body) as response:
            events = (line for line in response.iter_lines() if line.startswith("event: "))
            assert [next(events), next(events)] == ["event: ping"] * 2
            blocker.close()
            assert next(each for each in events if each != "event: ping") == "event: message_start"
            assert [next(events), next(events)] == ["event: ping"] * 2
            wait_until(lambda: narrow.stats().in_use > 20)
    narrow.wait_for(running=0)
    assert narrow.http.post("/cache/probe", json=body).json()["engine"]["cached_tokens"] >= 16


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_full_queue_refuses_with_a_status_and_a_time_to_retry(narrow, stream):
    with open_request(narrow, "/v1/completions", body_for("")):
        narrow.wait_for(running=1)
        with open_request(narrow, "/v1/completions", body_for("", n=8)):
            narrow.wait_for(running=1, waiting=8)
            with pytest.raises(anthropic.APIStatusError) as overloaded:
                anthropic_client(narrow).messages.create(model="m", max_tokens=1, messages=HELLO, stream=stream)
            with pytest.raises(openai.RateLimitError) as limited:
                openai_client(narrow).chat.completions.create(model="m", messages=HELLO, stream=stream)
            assert narrow.http.get("/health").status_code == 200
    assert (overloaded.value.status_code, overloaded.value.body["error"]["type"]) == (529, "overloaded_error")
    assert overloaded.value.response.headers["retry-after"] == limited.value.response.headers["retry-after"] == "1"


def test_a_client_that_does_not_read_holds_up_nobody(server):
    server.say("!", then_stop=False)
    body = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 3000}}
    with open_request(server, "/generate", body, receive_buffer=1024) as connection:
        wait_until(lambda: server.stats().evictable == 3000)
        assert server.http.post("/generate", json={"text": "b"}).json()["text"] == "!" * 128
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        last = next(line for line in connection.makefile("rb") if b'"length"' in line)
    assert json.loads(last.removeprefix(b"data: "))["text"] == "!" * 3000


def test_streams_and_health_checks_go_on_while_a_huge_prompt_is_tokenized(server, monkeypatch):
    encode, entered, released = server.service.codec.encode, threading.Event(), threading.Event()

    def slow(prompt, *args):
        if isinstance(prompt, str) and len(prompt) > 10**6:
            entered.set()
            assert released.wait(60)
            prompt = "!" * 10_000
        return encode(prompt, *args)

    monkeypatch.setattr(server.service.codec, "encode", slow)
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.http.post, "/generate", json={"text": "one " * 1_250_000})
        wait_until(lambda: entered.is_set() or huge.done())
        assert server.http.get("/health").status_code == 200
        assert (
            events_of(server.http.post("/generate", json={"text": "a", "stream": True}))[-1]["text"] == "Hello world!"
        )
        released.set()
    assert huge.result().json()["error"]["message"].startswith("prompt is too long")


def test_a_failed_step_is_an_error_in_each_dialect_and_the_server_goes_on(server, claude, gpt):
    server.runner.error = RuntimeError("out of memory")
    with pytest.raises(anthropic.APIStatusError, match="out of memory") as caught:
        claude.messages.create(model="m", max_tokens=5, messages=HELLO)
    assert caught.value.status_code == 503
    server.say("!", then_stop=False)
    server.runner.error, server.runner.step_s = None, 0.01
    streams = [
        claude.messages.create(model="m", max_tokens=8000, messages=HELLO, stream=True),
        gpt.chat.completions.create(model="m", messages=HELLO, stream=True),
    ]
    server.runner.error = RuntimeError("out of memory")
    for stream in streams:
        with pytest.raises((anthropic.APIError, openai.APIError), match="out of memory"):
            list(stream)
    server.runner.error = None
    assert claude.messages.create(model="m", max_tokens=2, messages=HELLO).content[0].text == "!!"


def test_a_bug_of_ours_is_logged_by_its_place_and_not_by_its_words(server, monkeypatch, caplog):
    def fail(name):
        raise KeyError("a " + "secret")

    monkeypatch.setattr(info, "version", fail)
    response = server.http.get("/server_info")
    assert response.status_code == 500 and "a secret" not in response.text + caplog.text
    assert response.headers["request-id"] in caplog.text and "in server_info" in caplog.text


@pytest.mark.slow
def test_no_body_waits_for_the_garbage_collector(narrow):
    """The server collects rarely, so a body in a reference cycle would keep its megabytes for long."""

    def held():
        return [each for each in gc.get_objects() if type(each) in (Call, Job, MessagesBody)]

    gc.collect()
    gc.disable()
    try:
        before = len(held())
        for stream in (False, True):
            body = {"max_tokens": 2, "messages": HELLO, "stream": stream}
            for change in ({}, {"system": "!" * 2**18}, {"temperature": -1}, {"tool_choice": {"type": "tool"}}):
                narrow.http.post("/v1/messages", json=body | change)
            with open_request(narrow, "/v1/messages", body | FOREVER):
                narrow.wait_for(running=1)
        narrow.check_idle()
        wait_until(lambda: len(held()) <= before, timeout_s=10)
    finally:
        gc.enable()
