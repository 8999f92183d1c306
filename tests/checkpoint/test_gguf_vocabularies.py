"""Real models' tokenizers, rebuilt from llama.cpp's vocabulary files, against the ids that it is tested with."""

import os
from pathlib import Path

import pytest

from runtime.checkpoint.gguf.header import read_header
from runtime.checkpoint.gguf.tokenizer import tokenizer_files
from runtime.checkpoint.tokenizer_files import read_tokenizer
from runtime.errors import ConfigError
from runtime.prompt.tokenizer import TextRun, Tokenizer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")]

ACCEPTED = "llama-spm phi-3 gemma-4 llama-bpe qwen2 qwen35 gpt-2 mpt starcoder refact command-r deepseek-coder"
SEPARATOR = "\n__ggml_vocab_test__\n"


def path_of(name, suffix=""):
    return Path(SOURCE, "models", f"ggml-vocab-{name}.gguf{suffix}")


def metadata_of(name):
    return read_header([path_of(name)]).metadata


def rebuilt(metadata, folder):
    for name, text in tokenizer_files(metadata).items():
        (folder / name).write_text(text)
    return Tokenizer(*read_tokenizer(folder))


def check_ids(tokenizer, name):
    texts = path_of(name, ".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path_of(name, ".out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(id) for id in line.split()]
        assert tokenizer.encode(text) == tokenizer.opening + ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ACCEPTED.split())
def test_ids_equal_llama_cpps_and_spelt_out_control_tokens_stay_text(name, tmp_path):
    tokenizer = rebuilt(metadata_of(name), tmp_path)
    check_ids(tokenizer, name)
    runs = [TextRun(text, is_first=False) for text in tokenizer.control_ids]
    spelt = {id for ids, _ in tokenizer.encode_runs(runs) for id in ids}
    assert spelt
    assert spelt.isdisjoint(tokenizer.control_ids.values())


def test_lost_scores_are_found_again_from_the_ids(tmp_path):
    metadata = metadata_of("llama-spm") | {"tokenizer.ggml.scores": [-1000.0] * 32000}
    check_ids(rebuilt(metadata, tmp_path), "llama-spm")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("deepseek-llm", "'deepseek-llm'"), ("falcon", "'falcon'"), ("bert-bge", "'bert'"), ("gpt-neox", "is missing")],
)
def test_the_others_are_refused(name, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*--tokenizer-path"):
        tokenizer_files(metadata_of(name))
