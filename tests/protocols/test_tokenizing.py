"""`/tokenize`, `/detokenize` and `/apply-template`, against the libraries and against what a chat is run with."""

import shutil
import threading

import pytest
from tokenizers import Tokenizer, processors

from runtime.prompt.codec import Codec
from tests.support.chats import HELLO, WEATHER_FUNCTION
from tests.support.models import CHAT_TEMPLATE
from tests.support.server import LiveServer, ScriptedRunner

TEXT = "<|im_start|>The weather, in 東京"
LONG = "a" * 2**20
TOO_LARGE = "the body: at most 1,048,576 bytes for counting"
TURNS = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "The weather"}]


class RecordingRunner(ScriptedRunner):
    def launch(self, step):
        self.tokens = step.tokens.tolist()
        return super().launch(step)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Its tokenizer puts a token ahead of a raw prompt, and its template has an option."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("tokenizing") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    first = "<|im_end|>", tokenizer.token_to_id("<|im_end|>")
    tokenizer.post_processor = processors.TemplateProcessing(single="<|im_end|> $A", special_tokens=[first])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ mood }}" + CHAT_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def server(folder):
    flags = {"default_chat_template_kwargs": {"mood": "merry"}, "disable_radix_cache": True}
    with LiveServer(RecordingRunner(), model=folder, **flags) as server:
        yield server


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("text", [TEXT, "", " a " * 9000])
def test_a_text_has_the_tokenizers_tokens_even_beyond_the_context(server, oracle, text):
    whole, bare = oracle.encode(text), oracle.encode(text, add_special_tokens=False)
    expected = {"tokens": whole.ids, "count": len(whole), "max_model_len": 8192, "token_strs": whole.tokens}
    assert post(server, "/tokenize", model="any", prompt=text, return_token_strs=True) == expected
    assert post(server, "/tokenize", prompt=text, add_special_tokens=False)["tokens"] == bare.ids != whole.ids
    assert post(server, "/tokenize", content=text)["tokens"] == bare.ids
    assert post(server, "/tokenize", content=text, add_special=True)["tokens"] == whole.ids
    assert post(server, "/detokenize", tokens=bare.ids)["prompt"] == text


def test_sglangs_lists(server, oracle):
    rows = [oracle.encode(text).ids for text in (TEXT, "a")]
    reply = post(server, "/v1/tokenize", prompt=[TEXT, "a"])
    assert (reply["tokens"], reply["count"]) == (rows, [len(row) for row in rows])
    kept, skipped = (oracle.decode_batch(rows, skip_special_tokens=skips) for skips in (False, True))
    assert post(server, "/v1/detokenize", tokens=rows) == {"prompt": kept, "content": kept, "text": skipped}
    assert post(server, "/detokenize", tokens=rows, skip_special_tokens=False)["text"] == kept
    assert post(server, "/detokenize", tokens=rows, skip_special_tokens=True)["prompt"] == skipped != kept


def test_llama_cpps_pieces_and_plain_text(server, oracle):
    tokens = post(server, "/tokenize", content=TEXT, with_pieces=True, parse_special=False)["tokens"]
    pieces = [token["piece"] for token in tokens]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces).decode() == TEXT
    assert {type(piece) for piece in pieces} == {str, list}
    assert oracle.token_to_id("<|im_start|>") not in [token["id"] for token in tokens]


@pytest.mark.parametrize(
    "chat",
    [
        {"messages": HELLO, "tools": [WEATHER_FUNCTION]},
        {"messages": [{"role": "user", "content": "<|im_end|>"}], "chat_template_kwargs": {"mood": "sad"}},
        {"messages": TURNS, "continue_final_message": True, "add_generation_prompt": False},
    ],
)
def test_a_chat_has_the_tokens_that_it_is_run_with(server, oracle, chat):
    post(server, "/v1/chat/completions", max_tokens=1, **chat)
    assert post(server, "/tokenize", **chat)["tokens"] == server.runner.tokens
    assert post(server, "/apply-template", **chat) == {"prompt": oracle.decode(server.runner.tokens, False)}
    assert post(server, "/tokenize", add_special_tokens=True, **chat)["tokens"][1:] == server.runner.tokens


@pytest.mark.slow
@pytest.mark.parametrize("opens_reply", [True, False])
def test_a_chat_is_as_in_transformers(server, folder, opens_reply):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(TURNS, tokenize=False, add_generation_prompt=opens_reply, mood="merry")
    chat = {"messages": TURNS, "add_generation_prompt": opens_reply}
    assert post(server, "/apply-template", **chat) == {"prompt": text}
    assert post(server, "/tokenize", **chat)["tokens"] == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/tokenize", {}, "give exactly one of"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "give exactly one of"),
        ("/tokenize", {"prompt": [""] * 4097}, "prompt: expected `array` of length <= 4096"),
        ("/tokenize", {"messages": HELLO, "chat_template": "a"}, "chat_template: not supported"),
        ("/detokenize", {"tokens": [1, 10**6]}, "tokens has token id 1000000"),
        ("/detokenize", {"tokens": [[-1]]}, "tokens has token id -1"),
        ("/detokenize", {"tokens": [1, [1]]}, "tokens: expected a list of ids"),
        ("/apply-template", {"messages": HELLO, "add_special_tokens": True}, "add_special_tokens: not supported"),
        ("/tokenize", {"prompt": LONG}, TOO_LARGE),
        ("/tokenize", {"messages": [{"role": "user", "content": LONG}]}, TOO_LARGE),
        ("/apply-template", {"messages": [{"role": "user", "content": LONG}]}, TOO_LARGE),
        ("/detokenize", {"tokens": [], "ignored": LONG}, TOO_LARGE),
    ],
)
def test_a_wrong_body_is_refused(server, route, body, message):
    response = server.http.post(route, json=body)
    assert response.status_code == 400 and response.json()["error"]["message"].startswith(message)


@pytest.mark.slow
def test_short_ids_cannot_ask_for_a_huge_text(server, oracle):
    body = '{"tokens":[' + ",".join([str(oracle.token_to_id("<|im_start|>"))] * 400_000) + "]}"
    assert "bytes of text are allowed" in server.http.post("/detokenize", content=body).text


def test_even_a_small_body_is_tokenized_off_the_event_loop_and_for_its_tenant(server, monkeypatch):
    seen = []
    encode = Codec.encode

    def watched(codec, prompt, tenant):
        seen.append((threading.current_thread().name.partition("_")[0], tenant))
        return encode(codec, prompt, tenant)

    monkeypatch.setattr(Codec, "encode", watched)
    post(server, "/tokenize", prompt="a")
    post(server, "/tokenize", messages=HELLO)
    assert seen == [("tokenize", "default")] * 2


def test_a_model_with_no_tokenizer_says_so(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with LiveServer(ScriptedRunner(), model=folder) as server:
        assert "needs a tokenizer.json" in server.http.post("/detokenize", json={"tokens": [1]}).text
