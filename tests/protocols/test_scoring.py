"""The three ways to score a prompt give the same numbers, and hit what any of them has left."""

import pytest

from tests.support.scoring_runner import logprob_of


def complete(server, **fields):
    response = server.http.post("/v1/completions", json={"max_tokens": 1} | fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_route_hits_the_scores_of_the_others_until_a_flush(server):
    prompt = list(range(20, 60))
    expected = list(map(logprob_of, prompt[1:]))
    cold, cached = complete(server, prompt=prompt, echo=True, logprobs=2)
    assert (cold["logprobs"]["token_logprobs"][1:-1], cached) == (expected, 0)
    assert complete(server, prompt=prompt, echo=True, logprobs=2) == (cold, 39)

    choice, cached = complete(server, prompt=prompt, prompt_logprobs=1)
    scores = [
        each[str(token)]["logprob"] for token, each in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    ]
    assert (scores, cached) == (expected, 39)

    body = {"input_ids": [*prompt, 7], "return_logprob": True, "logprob_start_len": 0}
    info = server.http.post("/generate", json=body | {"sampling_params": {"max_new_tokens": 0}}).json()["meta_info"]
    assert [each[0] for each in info["input_token_logprobs"]] == [None, *expected, logprob_of(7)]
    assert (info["cached_tokens"], server.http.get("/cache/stats").json()["scored_tokens"]) == (39, 41)

    server.http.post("/flush_cache")
    assert server.http.get("/cache/stats").json()["scored_tokens"] == 0


def test_prompt_logprobs_have_the_form_of_vllm(server):
    def entry(token, logprob, rank):
        return {"logprob": logprob, "rank": rank, "decoded_token": server.service.codec.tokenizer.decode([token])}

    choice, _ = complete(server, prompt=[5, 30, 31], prompt_logprobs=1)
    assert choice["logprobs"] is None
    assert choice["prompt_logprobs"] == [
        None,
        {"30": entry(30, logprob_of(30), 31), "10": entry(10, -0.5, 1)},
        {"31": entry(31, logprob_of(31), 32), "10": entry(10, -0.5, 1)},
    ]


@pytest.mark.parametrize(("for_output", "for_prompt"), [(0, 2), (2, 0)])
def test_the_prompt_and_the_output_each_get_their_own_number_of_alternatives(server, for_output, for_prompt):
    server.say(" one")
    choice, _ = complete(server, prompt=[5, 30], logprobs=for_output, prompt_logprobs=for_prompt)
    assert len(choice["logprobs"]["top_logprobs"][0]) == 1 + for_output
    assert len(choice["prompt_logprobs"][1]) == 1 + for_prompt


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 1, "stream": True}, {"prompt_logprobs": -1}])
def test_prompt_logprobs_that_cannot_be_served_are_refused_by_name(server, fields):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert response.status_code == 400 and "prompt_logprobs" in response.text
