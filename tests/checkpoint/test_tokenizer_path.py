"""`--tokenizer-path`: whose tokens, template and end tokens apply, and what is refused."""

import json
import re
import shutil

import pytest

from runtime import explain, simulate
from runtime.checkpoint.tokenizer_files import REFUSAL, read_tokenizer
from runtime.cli import inspect
from runtime.cli.flags import parse
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import resolve
from runtime.prompt.codec import Codec
from tests.support.models import EOS, make_config
from tests.support.prompts import TEMPLATES, chat, ids_of, text_of, user, write_tokenizer
from tests.support.server import LiveServer, ScriptedRunner

CAUSE = "the pre-tokenizer 'odd' is not supported"


@pytest.fixture
def model(tiny_model, tmp_path):
    """As the folder of a GGUF file whose tokenizer could not be rebuilt."""
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["chatml"])
    (folder / REFUSAL).write_text(CAUSE)
    return folder


@pytest.fixture
def other(tmp_path):
    return write_tokenizer(tmp_path / "other")


def test_without_it_a_kept_refusal_comes_before_the_core_is_asked_to_load(model, capsys):
    with pytest.raises(ConfigError, match=CAUSE):
        resolve(str(model))
    inspect.main([str(model), "--json"])
    assert json.loads(capsys.readouterr().out)["reason"] == CAUSE


def test_a_server_tokenizes_with_it_and_stops_at_the_end_tokens_of_both(model, other):
    backend = read_tokenizer(other).backend
    words = backend.encode("one two", add_special_tokens=False).ids
    with LiveServer(ScriptedRunner(), model=model, tokenizer=other) as server:
        for route in "/get_model_info", "/server_info":
            assert server.http.get(route).json()["tokenizer_path"] == str(other)
        for end in EOS, backend.token_to_id("</s>"):
            server.runner.script = [*words, end, *words]
            reply = server.http.post("/generate", json={"text": "The weather"}).json()
            assert reply["meta_info"]["prompt_tokens"] == len(backend.encode("The weather").ids)
            assert reply["meta_info"]["completion_tokens"] == len(words) + 1
            assert reply["text"].startswith("one two")


@pytest.mark.slow
def test_grammars_use_it(model, other):
    with LiveServer(model=model, tokenizer_path=other, attention_backend="torch", max_total_tokens=2048) as server:
        body = {"text": "Say", "sampling_params": {"regex": "(weather|日本語) [0-9]{3}"}}
        assert re.fullmatch(body["sampling_params"]["regex"], server.http.post("/generate", json=body).json()["text"])


def test_the_template_is_the_flags_then_the_tokenizers_then_the_models(model, other, tmp_path):
    def prompt(flag=None):
        return text_of(Codec.load(model, flag, None, tokenizer_path=str(other)), chat(user("Hi")))

    assert prompt().startswith("<|im_start|>user\nHi")
    write_tokenizer(other, chat_template=TEMPLATES["strict"])
    assert prompt() == "<s>[INST] Hi[/INST]"
    (tmp_path / "flag.jinja").write_text(TEMPLATES["bare_json"])
    assert prompt(str(tmp_path / "flag.jinja")).startswith("<s><|start_header_id|>")


@pytest.mark.parametrize(("vocab_size", "fits"), [(300, False), (350, True), (1280, True), (32000, False)])
def test_a_tokenizer_of_another_size_is_refused(tmp_path, other, vocab_size, fits, capsys):
    make_config(tmp_path / "model", vocab_size=vocab_size)
    inspect.main([str(tmp_path / "model"), "--json", "--tokenizer", str(other)])
    assert json.loads(capsys.readouterr().out)["supported"] == fits
    if not fits:
        with pytest.raises(ConfigError, match=f"has 363 tokens, but the model's vocabulary has {vocab_size:,}"):
            resolve(str(tmp_path / "model"), "dummy", tokenizer_path=str(other))


@pytest.mark.parametrize("name", ["absent", "model", "other/tokenizer.json"])
def test_a_path_with_no_tokenizer_is_refused(model, other, tmp_path, name):
    with pytest.raises(ConfigError, match=r"--tokenizer-path .* is not a folder with a tokenizer\.json"):
        resolve(str(model), tokenizer_path=str(tmp_path / name))


@pytest.mark.parametrize("args", [["--tokenizer", "a/b"], ["--tokenizer=a/b"], ["--tokenizer-path", "a/b"]])
def test_vllms_name_for_the_flag_is_accepted(args):
    assert parse(Config, args, prog="", description="")[0].tokenizer_path == "a/b"


def test_request_bodies_are_analysed_with_it(model, other):
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "The weather"}]}
    codec = Codec.load(model, None, None, tokenizer_path=str(other))
    flags = {"model": str(model), "tokenizer_path": str(other)}
    assert simulate([body], 1000, **flags).num_tokens == len(ids_of(codec, chat(user("The weather"))))
    assert explain([body], **flags).tenants
    with pytest.raises(ConfigError, match=CAUSE):
        explain([body], model=str(model))
