"""On OpenAI's routes, logprobs line up with the text that is returned. `/generate` has one for every token."""

import json

import pytest

from tests.support.chats import HELLO, WEATHER_FUNCTION, call_text, events_of
from tests.support.scoring_runner import logprob_of

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def pieces_of(server, route, stream, **fields):
    response = server.http.post(route, json={"stream": stream, "max_tokens": 200} | fields)
    assert response.status_code == 200, response.text
    return [reply["choices"][0] for reply in (events_of(response) if stream else [response.json()])]


def chat(server, stream, **fields):
    """The content, and its entries."""
    pieces = pieces_of(server, "/v1/chat/completions", stream, messages=HELLO, logprobs=True, **fields)
    content = "".join(piece["delta" if stream else "message"].get("content") or "" for piece in pieces)
    return content, [entry for piece in pieces if piece["logprobs"] for entry in piece["logprobs"]["content"]]


def complete(server, stream, **fields):
    """The text, and the four columns."""
    pieces = pieces_of(server, "/v1/completions", stream, **{"prompt": "a", "logprobs": 2} | fields)
    columns = {name: [each for piece in pieces for each in piece["logprobs"][name]] for name in pieces[0]["logprobs"]}
    return "".join(piece["text"] for piece in pieces), columns


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        (" one two", {}, " one two"),
        (" one two three", {"stop": " two t"}, " one"),
        (" one world", {"stop": "rl"}, " one wo"),
        (" one two three", {"stop": " two five"}, " one two three"),
        ("Ω 🙃 one", {"stop": "🙃"}, "Ω "),
        (" one<|im_start|> two", {}, " one two"),
        (" one\n" + call_text("get_weather", {"city": "one"}) + "\ntwo", {"tools": [WEATHER_FUNCTION]}, " onetwo"),
        ("<think> one two</think> one", {}, " one"),
    ],
    ids=["eos", "stop", "stop inside a token", "held back", "split characters", "special", "call", "reasoning"],
)
def test_a_chats_entries_spell_its_content(thinking_server, stream, said, fields, expected):
    thinking_server.say(said)
    content, entries = chat(thinking_server, stream, **fields)
    assert content == b"".join(bytes(entry["bytes"]) for entry in entries).decode() == expected


def test_each_entry_has_the_logprob_of_its_own_token(thinking_server, stream):
    thinking_server.say("<think> three</think> one two")
    answer = thinking_server.service.codec.tokenizer.encode(" one two")
    _, entries = chat(thinking_server, stream, top_logprobs=2)
    assert [entry["logprob"] for entry in entries] == list(map(logprob_of, answer))
    assert all([top["logprob"] for top in entry["top_logprobs"]] == [-0.5, -1] for entry in entries)


@pytest.mark.parametrize("num_top", [0, 2])
def test_a_completions_alternatives_include_the_sampled_token(server, stream, num_top):
    server.say(" one two world")
    text, columns = complete(server, stream, logprobs=num_top, stop="rl")
    assert text == "".join(columns["tokens"]) == " one two wo"
    for token, logprob, top, offset in zip(*columns.values(), strict=True):
        assert top[token] == logprob and len(top) == num_top + 1
        assert text.startswith(token, offset)


def test_tokens_with_the_same_text_all_keep_their_logprobs(server, stream, monkeypatch):
    tokenizer = server.service.codec.tokenizer
    piece = tokenizer.piece
    monkeypatch.setattr(tokenizer, "piece", lambda token: b"x" if token in (10, 11, 12) else piece(token))
    server.runner.script = [12, 3]
    _, columns = complete(server, stream, max_tokens=2)
    assert columns["top_logprobs"] == [
        {"token_id:10": -0.5, "token_id:11": -1, "x": logprob_of(12)},
        {"x": -0.5, "token_id:11": -1, "!": logprob_of(3)},
    ]


def test_a_completion_that_ends_at_once_still_has_its_alternatives(server, stream):
    server.say("")
    text, columns = complete(server, stream, max_tokens=1, logprobs=2)
    assert (text, columns["tokens"], len(columns["top_logprobs"][0])) == ("", ["<|im_end|>"], 3)


def test_with_an_echo_every_token_has_an_entry(server, stream):
    """Scoring tools ask for one new token and drop the last entry, even if that token is EOS."""
    server.say("")
    text, columns = complete(server, stream, prompt=" one two", echo=True, max_tokens=1)
    assert text == "".join(columns["tokens"][:-1]) == " one two"
    assert (columns["tokens"][-1], columns["text_offset"][-1]) == ("<|im_end|>", len(text))


def test_generate_has_a_logprob_for_each_output_id(server, stream):
    server.say(" one two three")
    body = {"text": "a b", "return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0, "stream": stream}
    response = server.http.post("/generate", json=body | {"sampling_params": {"stop": " two"}})
    replies = events_of(response) if stream else [json.loads(response.text)]
    assert replies[-1]["text"] == " one"
    for reply in replies:
        info = reply["meta_info"]
        assert info["output_token_logprobs"] == [[logprob_of(token), token, None] for token in reply["output_ids"]]
        assert info["output_top_logprobs"] == [[[-0.5, 10, None]]] * len(reply["output_ids"])
        assert len(info["input_token_logprobs"]) == len(info["input_top_logprobs"]) == info["prompt_tokens"]
