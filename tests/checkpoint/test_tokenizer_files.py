"""The files beside tokenizer.json have the effect that they have in `transformers`."""

import json
import platform
import re
import subprocess
import sys

import pytest
import tokenizers

from runtime.errors import ConfigError, InvalidRequestError
from runtime.front.job import Job
from runtime.front.preparation import Preparer
from runtime.model.config import ModelConfig
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Prompt
from runtime.scheduling.request import SamplingParams
from tests.support.models import make_checkpoint, make_config
from tests.support.prompts import TEMPLATES, chat, ids_of, tokenizer_json, user

SIZE = tokenizers.Tokenizer.from_str(tokenizer_json("bytes")).get_vocab_size()
TEMPLATE = "{{ bos_token }}{{ image_token }}{{ messages[0].content }}<new> <other> </s> {{ eos_token }}"
TEXT = "the <new> city<other> [INST]  the </s> newword"


def declared(id, content, **flags):
    return {"added_tokens_decoder": {str(id): {"content": content, "normalized": False, **flags}}}


def write_files(folder, files):
    (folder / "tokenizer.json").write_text(tokenizer_json("bytes"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_as_in_transformers(folder):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    codec = Codec.load(folder, None, None)
    ids = reference.encode(TEXT)
    assert ids_of(codec, TEXT) == ids
    turns = [{"role": "user", "content": "the city"}]
    assert ids_of(codec, chat(user("the city"))) == reference.apply_chat_template(turns, return_dict=False)
    assert codec.tokenizer.eos_token_ids == {reference.eos_token_id} - {None}
    plain = [id for id in ids if id not in codec.tokenizer.special_ids]
    assert codec.tokenizer.decode(plain) == reference.decode(ids, skip_special_tokens=True)


INST = tokenizers.Tokenizer.from_str(tokenizer_json("bytes")).token_to_id("[INST]")
CASES = {
    "a token that only the config has": {"tokenizer_config": declared(SIZE, "<new>", special=True)},
    "a word that only the config has": {"tokenizer_config": declared(SIZE, "newword")},
    "a token under an id that is taken": {"tokenizer_config": declared(INST, "<new>", special=True)},
    "a token that the config makes strip": {"tokenizer_config": declared(INST, "[INST]", special=True, rstrip=True)},
    "added_tokens.json": {
        "added_tokens": {"<other>": SIZE + 1, "<new>": SIZE},
        "special_tokens_map": {"eos_token": "<other>"},
    },
    "added_tokens.json beside a newer list": {
        "added_tokens": {"<other>": SIZE + 1},
        "tokenizer_config": declared(SIZE, "<new>"),
    },
    "an end that is no added token": {"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": "<new>"}}},
    "the map over an old config": {
        "tokenizer_config": {"eos_token": "</s>"},
        "special_tokens_map": {"eos_token": {"content": "<|im_end|>"}},
    },
    "a new config over the map": {
        "tokenizer_config": {"eos_token": "</s>", "added_tokens_decoder": {}},
        "special_tokens_map": {"eos_token": "<|im_end|>"},
    },
    "unnamed special tokens": {"tokenizer_config": {"additional_special_tokens": ["<other>", "<new>"]}},
    "unnamed special tokens in the map": {"special_tokens_map": {"additional_special_tokens": ["<new>"]}},
    "a name of the model's own": {"tokenizer_config": {"image_token": "<|im_start|>"}},
    "such a name among the extras": {"tokenizer_config": {"extra_special_tokens": {"image_token": "<new>"}}},
    "switches for BOS and EOS": {
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False, "add_eos_token": True}
    },
}


@pytest.mark.parametrize("case", CASES)
def test_files_that_add_to_the_tokenizer(tmp_path, case):
    assert_as_in_transformers(write_files(tmp_path, CASES[case]))


def test_padding_and_truncation_that_were_saved_with_a_tokenizer_are_not_applied(tmp_path):
    backend = tokenizers.Tokenizer.from_str(tokenizer_json("bytes"))
    backend.enable_truncation(3)
    backend.enable_padding(length=99, pad_token="</s>")
    backend.save(str(write_files(tmp_path, {}) / "tokenizer.json"))
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": {"text": "</s>"}}},
        {"tokenizer_config": {"added_tokens_decoder": ["<new>"]}},
        {"special_tokens_map": {"bos_token": 1}},
        {"added_tokens": {"<new>": "last"}},
    ],
)
def test_a_token_that_is_declared_wrongly_is_refused(tmp_path, files):
    with pytest.raises(ConfigError, match="declares a token wrongly"):
        Codec.load(write_files(tmp_path, files), None, None)


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model"])
def test_another_format_of_tokenizer_is_refused_with_the_way_to_convert_it(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ConfigError, match=r"has no tokenizer\.json.*save_pretrained"):
        Codec.load(tmp_path, None, None)


@pytest.mark.parametrize("kept", ["model.safetensors", "tokenizer_config.json"])
def test_a_trained_model_without_a_tokenizer_takes_only_ids_and_makes_up_no_text(tmp_path, kept):
    for path in list(make_checkpoint(tmp_path, chat_template=TEMPLATES["chatml"]).iterdir()):
        if path.name not in ("config.json", kept):
            path.unlink()
    codec = Codec.load(tmp_path, None, None)
    for prompt in ("Hello", chat(user("Hello"))):
        with pytest.raises(InvalidRequestError, match=r"needs a tokenizer\.json"):
            codec.encode(prompt, "t")
    options = {"constrained": False, "skip_special_tokens": True, "keep_stop": False}
    with pytest.raises(InvalidRequestError, match=r"a stop string needs a tokenizer\.json"):
        codec.reader(None, Prompt(b""), stop=("a",), **options)
    assert codec.reader(None, Prompt(b""), stop=(), **options).push(97) == []
    assert codec.tokenizer.decode(range(300)) == ""
    assert not codec.tokenizer.eos_token_ids

    assert ids_of(Codec.load(tmp_path, None, None, random_weights=True), "Hi") == list(b"Hi")


def test_a_token_beyond_the_models_vocabulary_fails_only_the_prompts_that_have_it(tmp_path):
    make_config(write_files(tmp_path, {"tokenizer_config": {"eos_token": "<new>"}}), vocab_size=SIZE)
    preparer = Preparer(Codec.load(tmp_path, None, None), ModelConfig.load(tmp_path), 100, 16, has_tokenizer=True)

    def prepare(text):
        return preparer.prepare(Job(id="x", tenant="t", prompt=text, params=SamplingParams()))

    assert SIZE not in prepare("the city").request.params.stop_token_ids
    with pytest.raises(InvalidRequestError, match=f"has token id {SIZE}"):
        prepare("the <new>")


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked to give memory back")
def test_the_garbage_of_parsing_a_large_vocabulary_is_given_back(tmp_path):
    letters = [chr(0x4E00 + number) for number in range(400)]
    merges = [(first, second) for first in letters for second in letters]
    vocabulary = {token: id for id, token in enumerate([*letters, *map("".join, merges)])}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges)).save(str(tmp_path / "tokenizer.json"))
    code = (
        "import pathlib, sys; from runtime.checkpoint.tokenizer_files import read_tokenizer; "
        "kept = read_tokenizer(pathlib.Path(sys.argv[1])); print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    peak, now = map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
    assert now < 0.7 * peak
