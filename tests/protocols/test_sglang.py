"""`/generate`, and the routes that SGLang's gateways and load client use."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from radix.contract.billing import Usage
from runtime.front.job import Admission
from runtime.protocols.replies import hits_by_source
from tests.support.chats import HELLO, MARK, events_of, prose, text
from tests.support.server import wait_until


def generate(server, **body):
    response = server.http.post("/generate", json=body)
    assert response.status_code == 200, response.text
    return events_of(response) if body.get("stream") else response.json()


def test_a_reply_has_sglangs_shape(server):
    generate(server, input_ids=[5, 6, 7, 8])
    reply = generate(server, input_ids=[5, 6, 7, 9, 9], rid="mine", lora_path=None, return_routed_experts=False)
    assert (reply["text"], reply["output_ids"]) == ("Hello world!", server.runner.script)
    without_drafts = {name: value for name, value in reply["meta_info"].items() if not name.startswith("spec_")}
    assert without_drafts | {"e2e_latency": 0} == {
        "id": "mine",
        "finish_reason": {"type": "stop", "matched": 2},
        "prompt_tokens": 5,
        "completion_tokens": len(server.runner.script),
        "cached_tokens": 3,
        "cached_tokens_details": {"device": 3, "host": 0, "storage": 0},
        "num_retractions": 0,
        "e2e_latency": 0,
    }


@pytest.mark.parametrize(
    ("params", "output", "finish"),
    [
        ({"max_new_tokens": 0}, "", {"type": "length", "length": 0}),
        ({"stop": ["wor"]}, "Hello ", {"type": "stop", "matched": "wor"}),
        ({"stop": "wor", "no_stop_trim": True}, "Hello wor", {"type": "stop", "matched": "wor"}),
        ({"stop_token_ids": [3]}, "Hello world", {"type": "stop", "matched": 3}),
        ({"ignore_eos": True, "top_k": -1}, "Hello world!", {"type": "length", "length": 128}),
        (
            {"ignore_eos": True, "skip_special_tokens": False, "max_new_tokens": 5},
            "Hello world!<|im_end|>",
            {"type": "length", "length": 5},
        ),
    ],
)
def test_each_ending_is_reported(server, params, output, finish):
    reply = generate(server, text="a", sampling_params=params)
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (output, finish)


def test_a_stream_is_cumulative(server):
    server.runner.step_s = 0.01
    server.say(" one" * 20)
    *earlier, last = generate(server, text="a", stream=True)
    assert earlier and last["text"] == " one" * 20
    for chunk in earlier:
        count = chunk["meta_info"]["completion_tokens"]
        assert last["text"].startswith(chunk["text"]) and chunk["output_ids"] == last["output_ids"][:count]
        assert chunk["meta_info"]["finish_reason"] is None


def test_a_batch_takes_settings_for_each_prompt(server):
    body = {"text": ["a", "b"], "rid": ["x", "y"], "sampling_params": [{"max_new_tokens": 1}, {"n": 2}]}
    expected = [(0, "x", "He"), (1, "y", "Hello world!"), (2, "y", "Hello world!")]
    assert [(each["index"], each["meta_info"]["id"], each["text"]) for each in generate(server, **body)] == expected
    latest = {chunk["index"]: chunk for chunk in generate(server, **body, stream=True)}
    assert [(index, latest[index]["meta_info"]["id"], latest[index]["text"]) for index in range(3)] == expected
    assert isinstance(generate(server, text=["a"]), list)


def test_a_large_batch_keeps_its_order(server):
    prompts = [[5] * (1 + number % 7) for number in range(1000)]
    replies = generate(server, input_ids=prompts)
    assert [(each["meta_info"]["prompt_tokens"], each["text"]) for each in replies] == [
        (len(prompt), "Hello world!") for prompt in prompts
    ]


def test_hits_are_told_apart_by_tier():
    loaded = Admission(usage=Usage(0, 0, 0, 100), cached_tokens=90, loaded_tokens={"host": 20, "disk": 30}, miss=None)
    assert hits_by_source(loaded, loaded) == {"device": 80, "host": 40, "storage": 60}


def test_one_wrong_prompt_refuses_its_whole_batch(server):
    server.runner.step_s = 0.01
    body = {"input_ids": [[5], [6], [512]], "sampling_params": {"ignore_eos": True, "max_new_tokens": None}}
    assert server.http.post("/generate", json=body).status_code == 400


def test_logprobs_of_the_prompt_start_where_they_are_asked_to(tiny_server):
    body = {"input_ids": [5, 6, 7, 8], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    everything = generate(tiny_server, **body, logprob_start_len=0)["meta_info"]["input_token_logprobs"]
    reply = generate(tiny_server, **body, logprob_start_len=2, top_logprobs_num=2, return_text_in_logprobs=True)
    info = reply["meta_info"]
    assert [token for _, token, _ in everything] == [5, 6, 7, 8]
    assert info["input_token_logprobs"] == [[None, 7, "%"], [everything[3][0], 8, "&"]]
    assert [token for _, token, _ in info["output_token_logprobs"]] == reply["output_ids"]
    assert [top and len(top) for top in info["input_top_logprobs"] + info["output_top_logprobs"]] == [None, 2, 2, 2]
    assert generate(tiny_server, **body, logprob_start_len=-1)["meta_info"]["input_token_logprobs"] == []


def test_a_regex_is_enforced(tiny_server):
    assert generate(tiny_server, text="a", sampling_params={"regex": "(yes|no)!"})["text"] in ("yes!", "no!")


def test_wrong_values_never_reach_the_model_or_a_neighbour(tiny_server):
    healthy = {"text": "a", "sampling_params": {"max_new_tokens": 400, "ignore_eos": True, "sampling_seed": 3}}
    wrong = [
        {"input_ids": [-1]},
        {"input_ids": [512]},
        {"input_ids": [10**30]},
        {"input_ids": [5], "text": "a"},
        {"text": "a", "return_logprob": True, "top_logprobs_num": 10**6},
        {"text": "a", "rid": "line\nbreak"},
        {"text": "a", "lora_path": "adapter"},
        {"text": "a", "max_thinking_tokens": 5},
        {"text": "a", "return_hidden_states": True},
        {"text": ["a", "b"], "sampling_params": [{}]},
        {"text": "a", "sampling_params": {"logit_bias": {"512": 1}}},
        {"text": "a", "sampling_params": {"stop_token_ids": [512]}},
        {"text": "a", "sampling_params": {"temperature": -1}},
        {"text": "a", "sampling_params": {"n": 0}},
        {"text": "a", "sampling_params": {"regex": "("}},
        {"text": "a", "sampling_params": {"max_tokens": 5}},
    ]
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(generate, tiny_server, **healthy)
        assert [tiny_server.http.post("/generate", json=body).status_code for body in wrong] == [400] * len(wrong)
        generate(tiny_server, text="a", sampling_params={"top_k": 10**30, "max_new_tokens": 1, "seed": -(10**30)})
    assert neighbour.result()["output_ids"] == generate(tiny_server, **healthy)["output_ids"]


def test_a_batch_may_list_what_it_does_not_use(server):
    replies = generate(server, text=["a", "b"], custom_logit_processor=[None, None], lora_path=[None, None])
    assert [reply["text"] for reply in replies] == ["Hello world!"] * 2


def test_a_request_is_aborted_by_its_id_which_is_then_free(server):
    server.runner.step_s = 0.01
    endless = {"text": "a", "rid": "mine", "sampling_params": {"ignore_eos": True, "max_new_tokens": None}}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, server, **endless)
        server.wait_for(running=1)
        assert "in use" in server.http.post("/generate", json=endless).json()["error"]["message"]
        assert server.http.post("/abort_request", json={"rid": "mine"}).status_code == 200
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert generate(server, text="a", rid="mine")["text"] == "Hello world!"


def test_a_flush_spares_running_requests_and_forgets_their_kv(server):
    server.runner.step_s = 0.01
    server.say(" one" * 30)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, server, text=prose(1))
        server.wait_for(running=1)
        assert server.http.post("/flush_cache?timeout=0").text.startswith("Cache flushed.")
    assert running.result()["text"] == " one" * 30
    assert generate(server, text=prose(1), sampling_params={"max_new_tokens": 1})["meta_info"]["cached_tokens"] == 0


def test_a_gateway_can_discover_the_server(server):
    assert [server.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    assert server.http.get("/version").status_code == 404  # it would be taken for vLLM
    info = server.http.get("/server_info").json()
    assert (info["served_model_name"], info["context_length"], info["max_total_num_tokens"]) == ("tiny", 8192, 32768)
    assert server.http.get("/model_info").json()["architectures"] == ["LlamaForCausalLM"]
    (load,) = server.http.get("/v1/loads?include=core,disagg,queues,memory").json()["loads"]
    assert (load["num_running_reqs"], load["token_usage"], load["max_running_requests"]) == (0, 0, 16)
    assert server.http.get("/v1/loads?include=nonsense").status_code == 400


def test_stats_and_the_tree_show_what_is_cached(server):
    generate(server, text="the quick brown fox", sampling_params={"max_new_tokens": 0})
    stats, tree = server.http.get("/cache/stats").json(), server.http.get("/cache/tree").json()
    assert stats["free"] + stats["evictable"] + stats["leased"] + stats["in_use"] == stats["capacity"]
    assert stats["evictable"] == tree["num_tokens"] > 0
    for kind in ("text", "svg"):
        assert "the quick" in server.http.get(f"/cache/tree?format={kind}").text


def test_metrics_and_the_log_count_tokens_and_quote_no_text(server, caplog):
    def scrape():
        page = server.http.get("/metrics").text
        assert "secret" not in page
        samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
        assert {each.labels.pop("model_name") for each in samples} == {"tiny"}
        return {(each.name, *each.labels.values()): each.value for each in samples}

    body = {"max_tokens": 2, "messages": HELLO, "system": [text("secret " + prose(1), **MARK)]}
    before = scrape()
    with caplog.at_level(logging.INFO, "radixserve"):
        _, warm = (server.http.post("/v1/messages", json=body).json() for _ in range(2))
        wait_until(lambda: warm["id"] in caplog.text)
    moved = {key: value - before.get(key, 0) for key, value in scrape().items()}
    usage = warm["usage"]
    assert moved["sglang:prompt_tokens_total",] == 2 * (usage["input_tokens"] + usage["cache_read_input_tokens"])
    assert moved["sglang:cached_tokens_total", "device"] == usage["engine"]["cached_tokens"]
    assert moved["sglang:generation_tokens_total",] == 4
    assert moved["sglang:time_to_first_token_seconds_count",] == 2
    assert moved["radixserve:billed_tokens_total", "read", "default"] == usage["cache_read_input_tokens"]
    assert moved["radixserve:kv_leased_tokens",] == usage["cache_read_input_tokens"]
    assert moved["sglang:token_usage",] > 0
    assert f"read={usage['cache_read_input_tokens']}" in caplog.text and "secret" not in caplog.text
