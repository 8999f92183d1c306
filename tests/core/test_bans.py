"""`bad_words` and `allowed_token_ids`: the masks against a search of the text, alone and under a grammar."""

import json
import random
import re
from itertools import accumulate

import numpy as np
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from runtime.core.grammar.guide import Guide, Rules, Vocabulary
from runtime.errors import InvalidRequestError
from runtime.prompt.grammars.constraints import choice_regex, with_bans
from tests.support.driver import grammar_of

CORPUS = "cat category bobcat cat. big cat (cat) at dog, small dog кот который 猫猫 café end " * 20


@pytest.fixture(scope="module")
def tokenizer():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    trained.add_special_tokens(["<|end|>", "<think>"])
    return LLTokenizer(trained.to_str(), eos_token=trained.token_to_id("<|end|>"))


@pytest.fixture
def start(tokenizer):
    def start(grammar=None, words=(), ids=()):
        return Guide(Rules(with_bans(grammar, words, ids), Vocabulary(tokenizer, (1 << tokenizer.vocab_size) - 1)))

    return start


def allowed(guide, token=None):
    return np.unpackbits(np.frombuffer(guide.next_mask(token), np.uint8), bitorder="little").nonzero()[0].tolist()


def replies(tokenizer, start, *arguments, count=40):
    """Of a model that picks at random."""
    for seed in range(count):
        rng, guide, tokens = random.Random(seed), start(*arguments), [None]
        while tokens[-1] != tokenizer.eos_token:
            tokens.append(rng.choice(allowed(guide, tokens[-1])))
        yield tokenizer.decode_str(tokens[1:-1])


def has_word(pieces, word):
    """Anywhere, unless a letter of the same token touches it."""
    text = b"".join(pieces)
    cuts = set(accumulate(map(len, pieces), initial=0))

    def is_edge(offset):
        before, after = text[:offset].decode(errors="replace")[-1:], text[offset:].decode(errors="replace")[:1]
        return offset in cuts or not re.fullmatch("[a-zéа-я]{2}", before + after)  # noqa: RUF001

    starts = [found.start() for found in re.finditer(b"(?=%b)" % re.escape(word.encode()), text)]
    return any(is_edge(start) and is_edge(start + len(word.encode())) for start in starts)


@pytest.mark.parametrize("words", [["cat"], [" big cat", "at d"], ["кот", "猫"], ["t t", "(c", " "]])
def test_exactly_the_tokens_that_complete_a_word_are_banned(tokenizer, start, words):
    texts = [word.lstrip() or word for word in words]
    pieces = {token: tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size - 2)}
    likely = [token for token, piece in pieces.items() if token >= 256 or (piece and piece in " ".join(texts).encode())]
    rng = random.Random(0)
    num_masks = set()
    for _ in range(3):
        # Each reply tries to spell a word, in pieces of any length, after a random token.
        guide, tokens, rest = start(words=words), [None], b""
        for _ in range(8):
            mask = allowed(guide, tokens[-1])
            so_far = [pieces[token] for token in tokens[1:]]
            for token in likely:
                assert (token in mask) != any(has_word([*so_far, pieces[token]], text) for text in texts)
            num_masks.add(len(mask))
            spelling = [token for token in likely if token in mask and rest.startswith(pieces[token])]
            tokens.append(rng.choice(spelling or [token for token in likely if token in mask]))
            rest = rest[len(pieces[tokens[-1]]) :] if spelling else rng.choice(texts).encode()
    assert len(num_masks) > 1


def test_a_control_token_is_banned_only_by_its_name_and_hides_no_word(tokenizer, start):
    end, think = tokenizer.vocab_size - 2, tokenizer.vocab_size - 1
    assert {end, think} <= set(allowed(start(words=["end", "think"])))
    assert {end, think} - set(allowed(start(words=["<think>"]))) == {think}
    [x], [y] = map(tokenizer.greedy_tokenize, "xy")
    guide = start(words=["xy"])
    assert [y in allowed(guide, token) for token in (None, x, think)] == [True, False, False]


@pytest.mark.parametrize(
    ("grammar", "expected"),
    [
        (grammar_of("regex", "cat|dog|cow"), {"dog", "cow"}),
        (grammar_of("regex", "big cat|small dog|x"), {"small dog", "x"}),
        (grammar_of("regex", "[cb]a[tr]"), {"car", "bat", "bar"}),
        (grammar_of("json_schema", {"enum": [["a cat", 1], ["dog"]]}), {'["dog"]'}),
    ],
)
def test_a_grammar_is_steered_around_a_word_that_it_would_force(tokenizer, start, grammar, expected):
    assert set(replies(tokenizer, start, grammar, ["cat"])) == expected


def test_a_grammar_that_needs_a_bad_word_fails(tokenizer, start):
    with pytest.raises(InvalidRequestError, match=r"^bad_words: no token is left"):
        list(replies(tokenizer, start, grammar_of("regex", "a cat"), ["cat"]))


def test_allowed_ids_leave_out_eos_unless_a_grammar_has_ended(tokenizer, start):
    ids = sorted(token for letter in "xyz" for token in tokenizer.greedy_tokenize(letter))
    assert allowed(start(ids=ids)) == ids
    assert set(replies(tokenizer, start, grammar_of("regex", "xw|[x-z]{2}|q"), ["z"], ids)) == {"xx", "xy", "yx", "yy"}


def test_choices_are_taken_literally(tokenizer, start):
    choices = ["a.b", "<c>|\\d", "é /\n", "", json.dumps({"x": [1]})]
    assert set(replies(tokenizer, start, grammar_of("regex", choice_regex(choices)))) == set(choices)
