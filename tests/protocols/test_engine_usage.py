"""What every chat API carries between its caller and the diagnosis: `prompt_cache_key` in, and `usage.engine` out."""

import pytest
from msgspec.structs import replace

from runtime.diagnosis.answers import Loss
from runtime.front.generation import Generation
from tests.support.chats import HELLO, events_of
from tests.support.server import wait_until

BODIES = {
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": HELLO},
}
OPENAI_ROUTES = list(BODIES)[1:]
LOSS = {"reason": "evicted", "tokens_lost": 5, "block": None, "token_offset": 0, "advice": "Buy memory."}


@pytest.fixture
def records(server, monkeypatch):
    records = []
    monkeypatch.setattr(server.service, "observers", [records.append])
    return records


@pytest.mark.parametrize("route", BODIES)
def test_a_loss_is_in_the_whole_reply_and_in_the_stream(server, monkeypatch, route):
    assert server.http.post("/cache/probe", json=BODIES[route]).json()["engine"]["loss"] is None
    assert server.http.post(route, json=BODIES[route]).json()["usage"]["engine"]["loss"] is None
    admit = Generation.admit
    monkeypatch.setattr(Generation, "admit", lambda self, admission: admit(self, replace(admission, loss=Loss(**LOSS))))
    whole = server.http.post(route, json=BODIES[route]).json()
    events = events_of(server.http.post(route, json=BODIES[route] | {"stream": True}))
    holders = [whole, *(event.get("message") or event.get("response") or event for event in events)]
    losses = [holder["usage"]["engine"]["loss"] for holder in holders if holder.get("usage")]
    assert losses == [LOSS] * (3 if route == "/v1/messages" else 2)


@pytest.mark.parametrize("route", OPENAI_ROUTES)
def test_the_key_reaches_the_job_and_splits_no_cache(server, records, route):
    for key in ("one", "two", None):
        usage = server.http.post(route, json=BODIES[route] | {"prompt_cache_key": key}).json()["usage"]
        assert (usage["engine"]["cached_tokens"] > 0) == (key != "one")
    wait_until(lambda: len(records) == 3)
    assert [record.job.conversation_key for record in records] == ["one", "two", ""]


def test_a_chat_completion_is_not_refused_for_its_key(server, records):
    for key in (7, "k" * 5000 + "1", "k" * 5000 + "2"):
        assert server.http.post("/v1/chat/completions", json={"messages": HELLO, "prompt_cache_key": key}).is_success
    wait_until(lambda: len(records) == 3)
    keys = {record.job.conversation_key for record in records}
    assert len(keys) == 3 and max(map(len, keys)) <= 1024
