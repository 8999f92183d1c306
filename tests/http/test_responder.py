"""Large replies go out whole, and without holding the event loop."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from runtime.http import responder
from runtime.http.json_pieces import json_pieces
from runtime.protocols.anthropic.conventions import ANTHROPIC

LEAVES = st.none() | st.integers(-9, 9) | st.text('"\\é[],', max_size=3) | st.just(list(range(130)))
KEYS = st.text('"a', max_size=2) | st.integers(0, 3)


@pytest.mark.slow
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=10))
def test_the_pieces_add_up_to_the_json(value):
    assert b"".join(json_pieces(value, 7)).decode() == json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def test_little_of_a_large_reply_is_encoded_in_one_turn_of_the_loop():
    value = {"choices": [{"logprobs": {"content": [Raw(b"1" * 4000)] * 4000}}]}
    sent = []

    async def send(message):
        sent.append(message)

    async def scenario():
        writing = asyncio.create_task(responder.Responder(send, ANTHROPIC, "id").json(200, {}, value))
        while not writing.done():
            before, _ = tracemalloc.get_traced_memory()
            await asyncio.sleep(0)
            assert tracemalloc.get_traced_memory()[0] - before < 2**21

    tracemalloc.start()
    try:
        asyncio.run(scenario())
    finally:
        tracemalloc.stop()
    size = sum(len(message["body"]) for message in sent[1:])
    assert size > 16_000_000 and (b"content-length", b"%d" % size) in sent[0]["headers"]
    assert [message["more_body"] for message in sent[1:]] == [True] * (len(sent) - 2) + [False]


def test_a_large_event_goes_out_in_pieces_with_no_ping_between_them(monkeypatch):
    monkeypatch.setattr(responder, "PING_INTERVAL_S", 0.001)
    event, pieces = {"type": "large", "text": "a" * 2**21}, []

    async def send(message):
        pieces.append(message.get("body", b""))
        await asyncio.sleep(0.003)

    async def stream():
        yield []
        yield [event]

    asyncio.run(responder.Responder(send, ANTHROPIC, "id").stream(stream()))
    sent = [json.loads(line[6:]) for line in b"".join(pieces).splitlines() if line.startswith(b"data: ")]
    assert event in sent and max(map(len, pieces)) <= 2**18
