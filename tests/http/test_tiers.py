"""Live tiers under the tiny model, as a user of the server sees them."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import LiveServer, wait_until


@pytest.mark.slow
def test_hits_are_reported_by_tier_and_no_store_writes_to_none(tiny_model, tmp_path):
    flags = {"max_total_tokens": 256, "context_length": 256, "host_cache_tokens": 600, "threads": 1}
    with LiveServer(model=tiny_model, cache_dir=str(tmp_path), **flags) as server:

        def ask(token, length=200, **fields):
            params = {"max_new_tokens": 1, "temperature": 0}
            body = {"input_ids": [token] * length, "sampling_params": params, "return_logprob": True} | fields
            meta = server.http.post("/generate", json=body).json()["meta_info"]
            wait_until(lambda: not any(tier.pending for tier in server.stats().tiers))
            return meta["cached_tokens_details"], meta["output_token_logprobs"]

        def files():
            return sorted(tmp_path.rglob("*.safetensors"))

        _, cold = ask(1, no_store=True)
        stats = server.stats()
        assert not files() and [stats.evictable, *(tier.tokens for tier in stats.tiers)] == [0, 0, 0]
        assert ask(1) == (None, cold)
        ask(2, 255)
        assert ask(1) == ({"device": 0, "host": 199, "storage": 0}, cold)
        for token in 3, 4, 5:
            ask(token, 255)
        before = files(), server.stats().tiers
        assert ask(1, no_store=True) == ({"device": 0, "host": 0, "storage": 199}, cold)
        assert (files(), server.stats().tiers) == before

        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]

        def metric(name, label):
            return {sample.labels[label]: sample.value for sample in samples if sample.name == name}

        for source in "host", "storage":
            assert metric("sglang:cached_tokens_total", "cache_source")[source] == 199
        assert metric("radixserve:tier_tokens", "tier")["disk"] == 200 + 4 * 255
        dashboard = server.http.get("/cache/dashboard").json()
        assert dashboard["total"]["loaded"] == {"host": 199, "disk": 199}
        assert [tier["name"] for tier in dashboard["pool"]["tiers"]] == ["host", "disk"]
