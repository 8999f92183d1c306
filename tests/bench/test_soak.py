"""The soak itself takes 20 minutes. This only checks what it counts."""

import asyncio
from types import SimpleNamespace

from bench.rig import Reply
from bench.soak import features, server
from bench.soak.features import Features


def test_a_feature_that_the_load_never_reached_is_named(monkeypatch):
    polls = [(0, 0, 5), (9, 9, 7), (12, 12, 8)]  # drafted tokens, accepted ones, and checkpoints

    async def stats():
        drafted, accepted, count = polls.pop(0)
        return {"drafted_tokens": drafted, "accepted_draft_tokens": accepted, "checkpoints": {"count": count}}

    monkeypatch.setattr(features, "_POLL_S", 0)
    monkeypatch.setattr(features, "time", SimpleNamespace(monotonic=lambda: -len(polls)))
    seen = Features("recurrent")
    asyncio.run(seen.watch(SimpleNamespace(stats=stats), end=0))
    seen.count_served("/v1/responses", {}, Reply(body=bytearray(b'{"engine":{"cached_tokens":0}}')))
    assert +seen.counts == {"drafted tokens accepted": 12, "checkpoints gained": 3, "Responses": 1}
    assert seen.unused == ["drafted tokens rejected", "chained Responses", "chats that hit", "checkpoints evicted"]


def test_the_bounds_that_its_server_lowers_are_still_there():
    assert min(server.history.MAX_TURNS, server.misses.MAX_REQUESTS) > server.REMEMBERED_REQUESTS
