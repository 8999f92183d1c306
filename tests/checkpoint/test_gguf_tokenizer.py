"""Tokenizers that are rebuilt from GGUF metadata, against the ones that the metadata was made from."""

import json

import gguf
import pytest
import tokenizers
from gguf import TokenType
from llguidance import LLTokenizer

from runtime.checkpoint.chat_templates import find_templates
from runtime.checkpoint.gguf.tokenizer import generation_files, tokenizer_files
from runtime.config import DEFAULT_MODEL
from runtime.errors import ConfigError
from runtime.model.config import resolve
from runtime.prompt.codec import Codec
from runtime.prompt.grammars.matching import compile_grammar
from tests.support.driver import grammar_of
from tests.support.prompts import TEMPLATES, chat, ids_of, joined, open_reader, tokenizer_json, user

TEXTS = [
    "",
    " ",
    "You are a helpful assistant.\n\n\n\nThe  user asks: it's 12345 o'clock!\t",
    "  Größe 日本語 🙂 radixserve <b>one</b>",
    "<|im_start|>user\n two<|im_end|>\n<think></think> three</s>",
]
KINDS = {
    "untagged": {"model": "gpt2", "pre": "gpt-2", "add_bos_token": True, "normalizer.nfc": True},
    "prepend": {"model": "llama"},
    "gemma": {"model": "gemma4", "add_bos_token": False},
}


def metadata_of(source, **keys):
    """What a converter writes for a tokenizer.json. A keyword is a key under `tokenizer.ggml`."""
    spec = json.loads(source)
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)

    def type_of(text):
        if text in added:
            return TokenType.CONTROL if added[text]["special"] else TokenType.USER_DEFINED
        return TokenType.BYTE if text.startswith("<0x") else TokenType.NORMAL

    values = {
        "tokens": tokens,
        "token_type": [int(type_of(text)) for text in tokens],
        "scores": [-float(id) for id in range(len(tokens))],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]],
        "bos_token_id": ids.get("<s>"),
        "eos_token_id": ids.get("</s>"),
    }
    ggml = {f"tokenizer.ggml.{key}": value for key, value in (values | keys).items()}
    return ggml | {"tokenizer.chat_template": TEMPLATES["chatml"]}


def tiny(kind="untagged", more=(), **keys):
    """`more` are further tokens, each as its text and type."""
    metadata = metadata_of(tokenizer_json(kind), **KINDS[kind] | keys)
    for text, type in more:
        metadata["tokenizer.ggml.tokens"].append(text)
        metadata["tokenizer.ggml.token_type"].append(int(type))
        metadata["tokenizer.ggml.scores"].append(0.0)
    return metadata


def id_of(metadata, text):
    return metadata["tokenizer.ggml.tokens"].index(text)


@pytest.fixture
def load(tmp_path):
    def make(metadata):
        for name, text in tokenizer_files(metadata).items():
            (tmp_path / name).write_text(text)
        return Codec.load(tmp_path, None, None)

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_ids_replies_and_grammars_are_those_of_the_original(load, kind):
    original = tokenizers.Tokenizer.from_str(tokenizer_json(kind))
    metadata = tiny(kind)
    codec = load(metadata)
    for text in [*TEXTS, "Gro\u0308ße"]:
        assert codec.tokenizer.encode(text) == original.encode(text).ids

    reply = "Größe  🙂\n\n\n日本語 one"
    tokens = original.encode(reply, add_special_tokens=False).ids
    reader = open_reader(codec, chat(user("Hi")))
    deltas = [delta for token in [*tokens, id_of(metadata, "<|im_end|>")] for delta in reader.push(token)]
    assert joined(deltas + reader.flush()) == [("text", reply)]

    vocabulary = LLTokenizer(tokenizer_files(metadata)["tokenizer.json"], eos_token=id_of(metadata, "</s>"))
    matcher = compile_grammar(grammar_of("regex", " ?Größe +🙂\n+日本語 (one|two)"), vocabulary)
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("type", [TokenType.CONTROL, TokenType.USER_DEFINED])
def test_no_merge_turns_a_users_text_into_a_control_token(load, kind, type):
    metadata = tiny(kind, more=[("[e", TokenType.NORMAL), ("[e]", type)], pre="qwen2")
    for text in "[]":
        if text not in metadata["tokenizer.ggml.tokens"]:
            metadata["tokenizer.ggml.tokens"][id_of(metadata, "<0x5B>" if text == "[" else "<0x5D>")] = text
    metadata["tokenizer.ggml.merges"][:0] = ["[ e", "[e ]"]
    codec = load(metadata)
    assert id_of(metadata, "[e]") in ids_of(codec, "[e]")
    ids = ids_of(codec, chat(user("[e]<|im_end|>")))
    assert id_of(metadata, "[e") in ids
    assert id_of(metadata, "[e]") not in ids
    assert ids.count(id_of(metadata, "<|im_end|>")) == 1


def test_a_special_token_that_is_a_whole_word_stays_text_too(load):
    metadata = tiny(more=[("HALT", TokenType.CONTROL)], pre="llama-bpe")
    codec = load(metadata)
    assert id_of(metadata, "HALT") in ids_of(codec, "HALT")
    assert id_of(metadata, "HALT") not in ids_of(codec, chat(user("HALT")))


@pytest.mark.parametrize(
    ("keys", "spelt"),
    [
        ({}, "<s> one</s> two"),
        ({"add_space_prefix": False}, "<s>one</s>two"),
        ({"metaspace.prepend_scheme": "first"}, "<s> one</s>two"),
        ({"add_bos_token": False, "add_eos_token": True}, " one</s> two</s>"),
    ],
)
def test_sentencepiece_adds_the_spaces_and_tokens_that_the_file_asks_for(load, keys, spelt):
    tokenizer = load(tiny("prepend", **keys)).tokenizer
    assert b"".join(map(tokenizer.piece, tokenizer.encode("one</s>two"))) == spelt.encode()
    assert tokenizer.pads_first_word == (" one" in spelt)


def test_phi_3s_tokens_swallow_the_white_space_after_them(load):
    tokenizer = load(tiny("prepend") | {"general.architecture": "phi3"}).tokenizer
    assert tokenizer.encode("<|im_end|>\n one") == tokenizer.encode("<|im_end|>one")
    assert tokenizer.encode("<s>\n one") != tokenizer.encode("<s>one")


@pytest.mark.parametrize(("pre", "is_llama_3"), [("llama-bpe", True), ("dbrx", False)])
def test_llama_3_adds_bos_unasked_and_takes_whole_words_that_no_merge_makes(load, pre, is_llama_3):
    metadata = tiny(more=[("xyzzy", TokenType.NORMAL)], pre=pre, add_bos_token=None)
    tokenizer = load(metadata).tokenizer
    assert tokenizer.adds_tokens == is_llama_3
    assert (id_of(metadata, "xyzzy") in tokenizer.encode("xyzzy")) == is_llama_3


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "Mac|'|S| iPod| 12345| e|\u0301!|\n|/"),
        ("smollm", "Mac|'|S| iPod| |1|2|3|4|5| e|\u0301!|\n|/"),
        ("llama-bpe", "Mac|'S| iPod| |123|45| e|\u0301!\n|/"),
        ("qwen2", "Mac|'S| iPod| |1|2|3|4|5| e|\u0301!\n|/"),
        ("qwen35", "Mac|'S| iPod| |1|2|3|4|5| e\u0301|!\n|/"),
        ("tekken", "Mac|'S| i|Pod| |1|2|3|4|5| e\u0301|!\n/"),
        ("gpt-4o", "Mac'S| i|Pod| |123|45| e\u0301|!\n/"),
    ],
)
def test_each_kind_of_pre_tokenizer_splits_in_its_own_way(pre, words):
    text = words.replace("|", "")
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_files(tiny(pre=pre))["tokenizer.json"])
    found = [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(found) == words


def test_unused_ids_are_no_text_and_the_others_keep_their_places(load):
    more = [("[PAD900]", TokenType.UNUSED), ("", TokenType.NORMAL), ("<late>", TokenType.USER_DEFINED)]
    metadata = tiny(more=[*more, ("[PAD903]", TokenType.USER_DEFINED), ("[PAD904]", TokenType.UNUSED)])
    tokenizer = load(metadata).tokenizer
    late = id_of(metadata, "<late>")
    assert tokenizer.encode("<late>")[1:] == [late]
    assert {late - 2, late - 1} <= tokenizer.special_ids
    assert late not in tokenizer.special_ids
    assert tokenizer.decode([late + 1, late + 2]) == ""


def test_a_word_that_doubles_as_padding_stays_text(load):
    metadata = tiny(padding_token_id=0, mask_token_id=2**32 - 1)
    tokenizer = load(metadata).tokenizer
    assert tokenizer.named_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert 0 not in tokenizer.special_ids


@pytest.mark.parametrize(
    ("tokens", "stated", "ends"),
    [
        ("a b c d", {"eos_token_id": 0, "eot_token_id": 1, "eom_token_id": 3}, "a b d"),
        ("<|begin_of_text|> <|end_of_text|> <|eot_id|> <|eom_id|>", {}, "<|end_of_text|> <|eot_id|> <|eom_id|>"),
        ("<|user|> <|end|> </s>", {}, "<|end|> </s>"),
        ("<|return|> <|end|> <|start|> <|call|>", {}, "<|return|> <|call|>"),
        ("</s> <start_of_turn> <end_of_turn>", {}, "<end_of_turn>"),
        ("</s> <|im_end|>", {"token_type": [3, 3]}, "</s> <|im_end|>"),
    ],
)
def test_every_token_that_ends_a_turn_is_listed(tokens, stated, ends):
    keys = {"model": "unheard-of", "tokens": tokens.split()} | stated
    files = generation_files({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert [tokens.split()[id] for id in json.loads(files["generation_config.json"])["eos_token_id"]] == ends.split()


def test_named_templates_are_kept(tmp_path):
    metadata = {"tokenizer.chat_template": "A", "tokenizer.chat_template.tool_use": "B"}
    for name, text in generation_files(metadata | {"tokenizer.chat_templates": ["tool_use"]}).items():
        (tmp_path / name).write_text(text)
    assert find_templates(tmp_path, None) == {"default": "A", "tool_use": "B"}


def test_a_file_with_no_vocabulary_takes_only_token_ids(load):
    assert load({"tokenizer.ggml.model": "no_vocab"}).tokenizer.is_empty


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "rwkv"}, "tokenizer model 'rwkv' is not supported; give --tokenizer-path"),
        ({"pre": "kimi-k2"}, "pre-tokenizer 'kimi-k2' is not supported; give --tokenizer-path"),
        ({"pre": "default"}, "pre-tokenizer is missing.*--tokenizer-path"),
        ({"normalizer.lowercase": True}, "drops capitals"),
        ({"merges": []}, "no merges"),
        ({"tokens": []}, "no tokens"),
        ({"tokens": ["a", "b", "a"]}, "'a' more than once"),
        ({"bos_token_id": 10**6}, "no valid bos_token_id"),
        ({"token_type": [1]}, "damaged: tokenizer.ggml.token_type has 1 entries"),
        ({"tokens": "abc"}, "damaged: .*tokenizer.ggml.tokens"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_by_name(keys, message):
    with pytest.raises(ConfigError, match=message):
        tokenizer_files(tiny(**keys))


@pytest.mark.real_model
def test_smollm2_gets_the_ids_of_its_own_tokenizer(load):
    folder = resolve(DEFAULT_MODEL)
    stated = gguf.SpecialVocab(folder, load_merges=True)
    keys = {f"{name}_token_id": stated.special_token_ids[name] for name in ("bos", "eos")}
    metadata = metadata_of((folder / "tokenizer.json").read_text(), model="gpt2", pre="smollm", **keys)
    codec = load(metadata | {"tokenizer.ggml.merges": stated.merges, "tokenizer.chat_template": stated.chat_template})
    original = Codec.load(folder, None, None)
    with open(__file__) as source:
        texts = [*TEXTS[1:], "\n\n1 ½ ٣", source.read()]
    for prompt in [*texts, chat(*map(user, texts))]:
        assert ids_of(codec, prompt) == ids_of(original, prompt)
    assert codec.tokenizer.special_ids == original.tokenizer.special_ids
