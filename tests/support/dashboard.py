"""Servers and traffic for the tests of the dashboard's data and of its page."""

import threading
from contextlib import contextmanager

from runtime.front.job import Job
from runtime.scheduling.request import SamplingParams
from tests.support.server import wait_until

TENANTS = """
[[tenant]]
name = "acme"
keys = ["acme-key"]
lease_quota_tokens = 1000

[[tenant]]
name = "globex"
keys = ["globex-key"]
"""
MANUAL = "A radix tree shares the tokens that several prompts start with. " * 8


def keyed_flags(model, folder):
    (folder / "tenants.toml").write_text(TENANTS)
    keys = {"tenants": str(folder / "tenants.toml"), "admin_api_key": "admin-key"}
    return {"model_path": str(model), "min_cacheable_tokens": 32, **keys}


def ask(server, key, system=MANUAL, question="Hello", *, history=(), marked=True):
    marker = {"cache_control": {"type": "ephemeral"}} if marked else {}
    body = {
        "model": "any",
        "max_tokens": 2,
        "system": [{"type": "text", "text": system, **marker}],
        "messages": [*history, {"role": "user", "content": question}],
    }
    reply = server.http.post("/v1/messages", json=body, headers={"x-api-key": key}).raise_for_status().json()
    wait_until(lambda: not server.service._jobs)
    usage = reply["usage"]
    return {
        "prompt": usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"],
        "cached": usage["engine"]["cached_tokens"],
        "loss": usage["engine"]["loss"],
        "history": [*body["messages"], {"role": "assistant", "content": reply["content"]}],
    }


def converse(server, key, systems, *, marked=False):
    """One chat, with a turn for each of these system prompts."""
    replies = []
    for turn, system in enumerate(systems):
        history = replies[-1]["history"] if replies else ()
        replies.append(ask(server, key, system, f"What is step {turn} of the plan?", history=history, marked=marked))
    return replies


def with_clock(turns):
    return [f"It is 10:{turn:02}:00. {MANUAL}" for turn in range(turns)]


def data(server, key="", **query):
    return server.http.get("/cache/dashboard", headers={"x-api-key": key}, params=query).raise_for_status().json()


@contextmanager
def hung_step(server, prompt):
    """Starts a request whose first step lasts as long as the block. Yields its generation."""
    has_begun, may_end = threading.Event(), threading.Event()
    launch = server.runner.launch

    def hang(step):
        has_begun.set()
        may_end.wait()
        return launch(step)

    server.runner.launch = hang
    try:
        job = Job(id="hung", tenant="default", prompt=prompt, params=SamplingParams(max_new_tokens=1))
        generation = server.run(server.service.submit(job))
        has_begun.wait()
        yield generation
    finally:
        may_end.set()
        del server.runner.launch
    wait_until(lambda: not server.service._jobs)
