"""What one request may cost the others, also where each factor is allowed and their product is not."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime import InvalidRequestError
from runtime.front.job import Job
from runtime.http import endpoint
from runtime.protocols import logprob_budget
from runtime.scheduling.request import SamplingParams
from tests.support.chats import HELLO
from tests.support.server import wait_until


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 128, "logprobs": 128, "max_tokens": 64}, "at most 1,048,576 logprobs"),
        ({"prompt": [[5] * 4000] * 3, "echo": True, "logprobs": 128}, "at most 1,048,576 logprobs"),
        ({"prompt": ["a"] * 4096, "regex": "a" * 20_000}, "may take 64 MiB"),
        ({"prompt": ["a"] * 4096, "logit_bias": dict.fromkeys(range(500), 1)}, "may take 64 MiB"),
        ({"prompt": [[5] * 8000] * 32, "n": 128}, "may take 64 MiB"),
    ],
    ids=["output logprobs", "prompt logprobs", "grammars", "biases", "prompts"],
)
def test_a_product_that_is_too_large_is_refused(server, fields, message):
    response = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_chat_with_no_token_limit_ends_at_its_share_of_logprobs(server, monkeypatch):
    monkeypatch.setattr(logprob_budget, "MAX_LOGPROBS", 60)
    body = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["completion_tokens"] == 20
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 2


def test_a_body_that_never_ends_loses_its_connection(server, monkeypatch):
    monkeypatch.setattr(endpoint, "BODY_TIMEOUT_S", 0.01)
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        with connection.makefile("rb") as reply:
            assert reply.read().startswith(b"HTTP/1.1 408")


def test_one_tenants_slow_prompts_leave_threads_for_the_others(server, monkeypatch):
    encode, held, release = server.service.codec.encode, [], threading.Event()

    def slow_encode(prompt, tenant, max_tokens):
        if tenant == "slow":
            held.append(prompt)
            release.wait()
        return encode(prompt, tenant, max_tokens)

    def count(tenant):
        return server.run(server.service.count_tokens(Job(id="x", tenant=tenant, prompt="a", params=SamplingParams())))

    monkeypatch.setattr(server.service.codec, "encode", slow_encode)
    with ThreadPoolExecutor(17) as pool:
        try:
            slow = [pool.submit(count, "slow") for _ in range(16)]
            wait_until(lambda: len(held) >= 4)
            assert pool.submit(count, "other").result(30) == 1 and len(held) == 4
        finally:
            release.set()
    assert [each.result() for each in slow] == [1] * 16


@pytest.mark.parametrize("name", ["", "\ud800", "a\nb", None])
def test_a_tenant_or_a_beta_from_python_must_be_text(server, name):
    for fields in ({"tenant": name}, {"tenant": "a", "betas": frozenset([name])}):
        with pytest.raises(InvalidRequestError, match="printable text"):
            server.run(server.service.submit(Job(id="x", prompt="a", params=SamplingParams(), **fields)))
