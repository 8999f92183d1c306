"""History is tokenized once for each tenant, with the same result, in bounded memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from radix.tokens import pack
from runtime.errors import PromptTooLongError
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Marker, Text
from runtime.prompt.runs import RunCache
from runtime.prompt.tokenizer import Tokenizer
from tests.support.prompts import WEATHER, assistant, chat, system, user


@pytest.fixture
def tokenized(monkeypatch):
    """Every text that reaches the tokenizer."""
    texts = []
    encode_runs = Tokenizer.encode_runs

    def record(self, runs):
        texts.extend(run.text for run in runs)
        return encode_runs(self, runs)

    monkeypatch.setattr(Tokenizer, "encode_runs", record)
    return texts


def turns(count):
    messages = [
        (assistant if i % 2 else user)(Text(f"Line {i}.", Marker() if i == count - 1 else None)) for i in range(count)
    ]
    return chat(system("Rules."), *messages, tools=(WEATHER,), tools_first=True)


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_warm_turn_tokenizes_only_what_is_new(folder_of, tokenized, kind):
    codec = Codec.load(folder_of("hermes", kind), None, 20)
    codec.encode(turns(41), "acme")
    tokenized.clear()
    warm = codec.encode(turns(43), "acme")
    assert tokenized == ["assistant\nLine 41.", "user\nLine 42."]
    assert warm == Codec.load(folder_of("hermes", kind), None, 20).encode(turns(43), "acme")


def test_tenants_share_nothing(folder_of, tokenized):
    codec = Codec.load(folder_of("hermes"), None, None)
    codec.encode(turns(5), "acme")
    first = tokenized.copy()
    codec.encode(turns(5), "other")
    assert tokenized == first * 2


def test_memory_is_bounded_and_the_oldest_runs_go_first(tokenized):
    cache = RunCache(Tokenizer.of_bytes(), budget_bytes=10_000)
    for text in [*(f"{i:300}" for i in range(50)), "too large " * 1000]:
        assert cache.encode(text, "t")[0] == pack(list(text.encode()))
        cache.encode("kept", "t")
        assert 0 < cache.size_bytes <= 10_000
    assert tokenized.count("kept") == 1
    tokenized.clear()
    cache.encode(f"{49:300}", "t")
    cache.encode(f"{0:300}", "t")
    assert tokenized == [f"{0:300}"]


def test_threads_agree_with_one_thread(folder_of, codec_of):
    codec = Codec.load(folder_of("hermes"), None, None)
    conversations = [turns(1 + i % 25) for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(lambda conversation: codec.encode(conversation, "t"), conversations))
    assert prompts == [codec_of("hermes").encode(conversation, "t") for conversation in conversations]


def test_text_that_cannot_fit_is_refused_without_being_tokenized(tmp_path, tokenized):
    codec = Codec.load(tmp_path, None, None)
    with pytest.raises(PromptTooLongError, match=r"prompt is too long: \d{7} tokens > 100 maximum"):
        codec.encode(chat(user("word " * 1_000_000)), "t", max_tokens=100)
    assert sum(map(len, tokenized)) < 100_000
    with pytest.raises(PromptTooLongError):
        codec.encode("word " * 200_000, "t", max_tokens=100_000)
    assert sum(map(len, tokenized)) < 200_000
    assert codec.encode("<|im_start|>" * 10_000, "t", max_tokens=10_000).tokens == pack([256] * 10_000)
