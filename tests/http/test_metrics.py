"""What gateways read: `/metrics` and `/v1/loads`."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime.front.throughput import Throughput
from tests.support.server import LiveServer, ScriptedRunner, wait_until

MODEL_NAME = 'org/"é"\\n\n{x="1"}'


@pytest.fixture(scope="module")
def server(tiny_model):
    runner = ScriptedRunner(capacity=2**18, context_length=2**17, max_rows=1)
    with LiveServer(runner, model=tiny_model, served_model_name=MODEL_NAME) as server:
        yield server


def samples(response):
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def test_every_series_names_the_model(server):
    server.http.post("/generate", json={"input_ids": [9], "sampling_params": {"max_new_tokens": 2}})
    server.check_idle()
    page = samples(server.http.get("/metrics"))
    assert {sample.labels["model_name"] for sample in page} == {MODEL_NAME}
    labels = {sample.name: sample.labels for sample in page}
    assert {"sglang:num_queue_reqs", "sglang:num_running_reqs", "sglang:token_usage"} < labels.keys()
    assert labels["radixserve:requests_total"]["tenant"] == "default"
    assert labels["sglang:time_to_first_token_seconds_bucket"]["le"] == "+Inf"
    assert labels["sglang:cache_config_info"]["num_pages"] == str(2**18)


def test_the_load_counts_queued_tokens_and_running_output(server):
    def load():
        return server.http.get("/v1/loads").json()["loads"][0]

    def stream(tokens):
        params = {"max_new_tokens": None, "ignore_eos": True}
        return server.http.stream(
            "POST", "/generate", json={"input_ids": tokens, "stream": True, "sampling_params": params}
        )

    server.http.post("/generate", json={"input_ids": [5] * 300, "sampling_params": {"max_new_tokens": 0}})
    server.runner.step_s = 0.003
    with stream([6]):
        wait_until(lambda: load()["gen_throughput"] > 1)  # more than the requests that have ended can account for
        with stream([5] * 300 + [7] * 200), stream([8] * 40):
            server.wait_for(running=1, waiting=2)
            busy = load()
    server.check_idle()
    assert busy["num_total_tokens"] - busy["num_used_tokens"] == 540
    assert (busy["num_waiting_reqs"], busy["num_waiting_uncached_tokens"], busy["utilization"]) == (2, 240, 1)
    assert load()["num_total_tokens"] == 0 == load()["num_waiting_uncached_tokens"]


def test_the_load_of_one_replica_and_in_the_prometheus_format(server):
    assert [len(server.http.get(f"/v1/loads?dp_rank={rank}").json()["loads"]) for rank in (0, 1)] == [1, 0]
    page = {sample.name: sample for sample in samples(server.http.get("/v1/loads?format=prometheus"))}
    assert page["sglang_max_total_num_tokens"][1:3] == ({"dp_rank": "0", "model_name": MODEL_NAME}, 2**18)
    assert [server.http.get(f"/v1/loads?{query}").status_code for query in ("dp_rank=x", "format=xml")] == [400, 200]


def test_throughput_follows_a_steady_rate_and_falls_to_zero():
    throughput = Throughput()
    for tick in range(1, 206):
        throughput.add(7, tick / 10)
    assert throughput.per_second(20.55) == pytest.approx(70, rel=0.02)
    assert throughput.per_second(27) == 0
