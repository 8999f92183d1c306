"""The chances of drafts, against text whose true chances are known."""

import random
from statistics import fmean

import pytest

from runtime.drafting.drafter import Drafter
from tests.support.guessing import decode, noise


def rated(steps):
    """Each drafted token's chance, and whether it was kept."""
    return [(chance, i < right) for _, draft, right in steps for i, chance in enumerate(draft.chances)]


def word_salad(seed, count):
    """Short matches abound, as in prose, and say next to nothing."""
    return random.Random(seed).choices(range(300), [1 / rank for rank in range(1, 301)], k=count)


def speedup(steps, num_tokens, row_cost):
    return num_tokens / sum(1 + row_cost * len(draft.tokens) for _, draft, _ in steps)


@pytest.mark.parametrize("error_rate", [0.02, 0.1, 0.3])
def test_drafts_are_kept_as_often_as_they_say(error_rate):
    rng = random.Random(0)
    original = noise(1, 3000)
    copy = [rng.randrange(100_000) if rng.random() < error_rate else token for token in original]
    tokens = rated(decode(Drafter(), [1], copy, prediction=original))
    tokens = sorted(tokens, key=lambda pair: pair[0])
    for half in (tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]):
        chances, kept = zip(*half, strict=True)
        assert fmean(chances) == pytest.approx(fmean(kept), abs=0.1)


def test_a_long_copy_is_all_but_sure():
    original = noise(1, 400)
    _, draft, _ = decode(Drafter(), original, original, most=15)[-2]
    assert draft.chances[-1] > 0.99**15


def test_a_draft_ends_where_its_chance_falls_below_the_least():
    tokens = [*noise(1, 30), *noise(1, 5)]
    whole = Drafter().open("a", "", 30).propose(tokens, 15)
    cut = Drafter().open("a", "", 30).propose(tokens, 15, least_chance=whole.chances[2])
    assert (cut.tokens, cut.chances) == (whole.tokens[:3], whole.chances[:3])


@pytest.mark.parametrize("row_cost", [0.15, 0.4])
@pytest.mark.parametrize("prediction", [(), word_salad(2, 400)], ids=["no prediction", "a wrong one"])
def test_text_that_cannot_be_drafted_loses_little_even_after_text_that_could(row_cost, prediction):
    drafter = Drafter()
    decode(drafter, word_salad(3, 1000), word_salad(3, 1000))
    steps = decode(drafter, [1], word_salad(1, 1000), prediction=prediction, least_chance=row_cost)
    assert speedup(steps, 1000, row_cost) > 0.97


def test_a_record_is_learned_from_drafts_that_no_step_took_and_outlives_its_request():
    def chance_of_a_short_match(drafter):
        return drafter.open("a", "", 4).propose([200_000, 200_001, 200_002, 200_000], 1).chances[0]

    drafter = Drafter()
    before = chance_of_a_short_match(drafter)
    original = noise(1, 400)
    scattered = random.Random(0).sample(original, 400)  # each token has a match of length 1, which misleads
    assert not rated(decode(drafter, original, scattered, least_chance=0.99))
    assert chance_of_a_short_match(drafter) < before / 2
