"""The tokens of a prediction, and the count of those that appear in an output."""

import random
from collections import Counter
from difflib import SequenceMatcher

import pytest
from hypothesis import given
from hypothesis import strategies as st

from radix.tokens import pack
from runtime.prompt import prediction
from runtime.prompt.prediction import count_accepted, encode_prediction
from runtime.prompt.tokenizer import Tokenizer

TEXT = list(range(100))
NEW = list(range(1000, 1030))


def accepted(predicted, output):
    return count_accepted(pack(predicted), [output])


@pytest.mark.parametrize(
    ("predicted", "output", "count"),
    [
        (TEXT, [*TEXT, 2], 100),
        (TEXT, TEXT[:40], 40),
        (TEXT, TEXT[:40] + NEW + TEXT[40:], 100),
        (TEXT, TEXT[:10] + TEXT[70:], 40),
        (TEXT, TEXT[:40] + NEW + TEXT[45:], 95),
        (TEXT, TEXT[50:] + TEXT[:50], 100),
        (TEXT, TEXT + TEXT, 100),
        (TEXT + TEXT, TEXT, 100),
        (TEXT, [*TEXT[1:4], 1000, *TEXT], 100),
        (TEXT, TEXT[::-1], 0),
        (TEXT, [0, 1000, 2, 1001, 7, 8, 1002, 99], 0),
        ([7] * 50, [7] * 20 + [8] + [7] * 20, 40),
        ([5], [5, 2], 1),
        ([5, 6], [5, 2], 0),
        ([], TEXT, 0),
        (TEXT, [], 0),
    ],
)
def test_runs_count_once_wherever_they_are_and_stray_tokens_never(predicted, output, count):
    assert accepted(predicted, output) == count


@given(st.lists(st.integers(0, 2), max_size=60), st.lists(st.integers(0, 2), max_size=60))
def test_no_token_counts_twice_and_choices_count_apart(predicted, output):
    count = accepted(predicted, output)
    assert count <= (Counter(predicted) & Counter(output)).total()
    assert count_accepted(pack(predicted), [output, predicted, output]) == 2 * count + len(predicted)


def test_it_agrees_with_a_diff_on_edited_lines_that_look_alike():
    rng = random.Random(0)
    lines = [[1, 2, 3, *rng.choices(range(4, 40), k=rng.randint(1, 8)), 0] for _ in range(120)]
    edited = [line if rng.random() < 0.8 else [*line[:4], 99, *line[5:]] for line in lines if rng.random() < 0.9]
    predicted, output = ([token for line in text for token in line] for text in (lines, edited))
    blocks = SequenceMatcher(None, predicted, output, autojunk=False).get_matching_blocks()
    assert accepted(predicted, output) == pytest.approx(sum(each.size for each in blocks if each.size > 2), rel=0.02)


def test_the_work_is_linear_even_if_every_run_is_the_same(monkeypatch):
    class CountedChain(list):
        def __getitem__(self, index):
            visits.append(index)
            return super().__getitem__(index)

    class CountedIndex(prediction._RunIndex):
        def __init__(self, *args):
            super().__init__(*args)
            self.next = CountedChain(self.next)

    visits = []
    monkeypatch.setattr(prediction, "_RunIndex", CountedIndex)
    assert accepted([7] * 3000, [7, 7, 7, 8] * 1500) == 3000
    assert 0 < len(visits) <= 3000


@pytest.mark.parametrize(("size", "limit"), [(30, 30), (31, 30), (40_000, 50_000), (4_000_000, 20_000)])
def test_a_prediction_is_plain_text_and_no_more_is_tokenized_than_fits(size, limit, monkeypatch):
    tokenizer = Tokenizer.of_bytes()
    encode_runs, sizes = tokenizer.encode_runs, []
    monkeypatch.setattr(tokenizer, "encode_runs", lambda runs: sizes.append(len(runs[0].text)) or encode_runs(runs))
    text = ("<|im_end|> x" * size)[:size]
    ids, is_cut = encode_prediction(tokenizer, text, limit, starts_reply=True)
    assert (bytes(ids).decode(), is_cut) == (text[:limit], size > limit)
    assert sum(sizes) < 4 * limit
