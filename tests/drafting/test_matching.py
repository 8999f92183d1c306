"""What is drafted, against a search of all the text that a request may read."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radix.tokens import pack
from runtime.drafting import text
from runtime.drafting.drafter import Drafter
from tests.support.guessing import decode, noise, remember

OWNERS = [("a", ""), ("a", "salt"), ("b", ""), ("", "a")]
TOKENS = st.lists(st.integers(0, 5) | st.just(2**31 - 1), max_size=30)
REQUESTS = st.lists(st.tuples(st.sampled_from(OWNERS), TOKENS, TOKENS, TOKENS, st.integers(0, 9)), max_size=6)
FILE = noise(0, 200)


@pytest.fixture
def roomy_tables(monkeypatch):
    """A collision may lose a match, which would hide what a test is about."""
    monkeypatch.setattr(text, "_SLOTS_PER_TOKEN", 1024)


def occurs(part, whole):
    return any(whole[start : start + len(part)] == part for start in range(len(whole)))


def repeats(draft, known):
    """Whether the draft copies from some distance back. It may run on into itself."""
    both = known + draft
    return any(both[len(known) - back : -back] == draft for back in range(1, len(known) + 1))


@settings(max_examples=40)
@given(REQUESTS)
def test_a_draft_is_a_piece_of_one_text_that_its_request_may_read(requests):
    drafter = Drafter()
    earlier = {owner: [] for owner in OWNERS}
    for owner, prompt, output, prediction, most in requests:
        for done, draft, _ in decode(drafter, prompt, output, owner, prediction, most):
            assert len(draft.tokens) == len(draft.chances) <= most
            assert [1, *draft.chances, 0] == sorted([1, *draft.chances, 0], reverse=True)
            if draft.tokens and not repeats(draft.tokens, prompt + output[:done]):
                assert any(occurs(draft.tokens, source) for source in [prediction, *earlier[owner]])
        if output:
            earlier[owner].append(prompt[-text.KEY_TOKENS :] + output)


@settings(max_examples=40)
@given(REQUESTS)
def test_drafts_and_their_chances_are_the_same_without_the_traffic_of_others(requests):
    shared = Drafter()
    alone = {owner: Drafter() for owner in OWNERS}
    for owner, prompt, output, prediction, most in requests:
        request = prompt, output, owner, prediction, most
        assert decode(shared, *request) == decode(alone[owner], *request)


@settings(max_examples=40)
@given(TOKENS, TOKENS, TOKENS)
def test_asking_again_or_for_nothing_changes_no_draft(prompt, output, prediction):
    plain, pestered = (Drafter().open("a", "", len(prompt), pack(prediction)) for _ in range(2))
    tokens = array("i", prompt)
    for token in output:
        assert not pestered.propose(tokens, 0).tokens
        draft = plain.propose(tokens, 4)
        assert pestered.propose(tokens, 4) == draft == pestered.propose(array("i", tokens), 4)
        tokens.append(token)  # this raises an error if the drafter has kept a view of the array


@pytest.mark.parametrize("num_skipped", [0, 3, 100], ids=["at once", "after a few tokens", "after many"])
@pytest.mark.parametrize("length", [1, 2, 4, 8])
def test_the_longest_match_wins_over_later_ones(length, num_skipped, roomy_tables):
    suffix = FILE[-length:]
    prompt = [*suffix, 11, 12, *noise(1, 20), *suffix[1:], 13, 14, 15]
    guesser = Drafter().open("a", "", 2)
    guesser.propose(prompt[:2], 2)
    assert guesser.propose([*prompt, *noise(2, num_skipped), *suffix], 2).tokens == [11, 12]


def test_a_match_that_runs_into_itself_repeats():
    assert Drafter().open("a", "", 5).propose([9, 1, 2, 1, 2], 7).tokens == [1, 2, 1, 2, 1, 2, 1]


def test_a_source_that_has_been_right_is_kept_though_its_words_occur_again():
    shared = noise(1, 30)
    copied = [*FILE[:40], *shared, *FILE[40:80]]
    steps = decode(Drafter(), [*copied, *shared, *noise(2, 20)], copied)
    assert all(right == len(draft.tokens) for _, draft, right in steps[:-1])


def test_another_source_takes_over_where_one_ends():
    drafter = Drafter()
    remember(drafter, FILE[:100])
    remember(drafter, FILE[80:])
    assert [done for done, _, right in decode(drafter, FILE[:8], FILE[8:]) if not right] == []


def test_the_start_of_a_reply_is_found_by_the_end_of_its_prompt():
    drafter = Drafter()
    decode(drafter, [*noise(1, 50), 1, 2, 3], FILE)
    assert decode(drafter, [*noise(2, 50), 1, 2, 3], FILE)[0][1].tokens == FILE[:8]


def test_of_an_earlier_prompt_only_the_end_is_kept():
    drafter = Drafter()
    decode(drafter, FILE, [1, 2, 3])
    assert not any(right for _, _, right in decode(drafter, [4], FILE[: -text.KEY_TOKENS]))


@pytest.mark.parametrize("num_sampled", [0, 1, 50])
def test_a_prediction_is_drafted_from_its_first_token(num_sampled):
    guesser = Drafter().open("a", "", 3, pack(FILE))
    draft = guesser.propose([1, 2, 3, *FILE[:num_sampled]], 2, least_chance=0.45)
    assert draft.tokens == FILE[num_sampled : num_sampled + 2]


@pytest.mark.parametrize("source", ["prediction", "prompt", "history"])
@pytest.mark.parametrize(
    ("added", "num_removed", "num_missed"),
    [([7], 1, 1), ([7, 8, 9], 2, 4), ([7, 8, 9], 0, 4), ([], 20, 1), ([], 80, 1)],
    ids=["a token replaced", "several replaced", "added", "left out", "much left out"],
)
def test_a_copy_goes_on_as_soon_after_an_edit_as_can_be_known(source, added, num_removed, num_missed, roomy_tables):
    output = FILE[1:60] + added + FILE[60 + num_removed :]
    drafter = Drafter()
    if source == "history":
        remember(drafter, FILE)
    prompt = [*FILE, FILE[0]] if source == "prompt" else FILE[:1]
    steps = decode(drafter, prompt, output, prediction=FILE[1:] if source == "prediction" else (), most=1000)
    assert len(steps) == num_missed + 1


def test_after_an_edit_the_copy_goes_on_in_place_and_not_where_the_token_came_last():
    prompt = [*FILE, FILE[62], 1, 2, 3]
    guesser = Drafter().open("a", "", len(prompt))
    guesser.propose(prompt + FILE[:50], 4)
    assert guesser.propose(prompt + FILE[:60] + [FILE[62]], 4).tokens == FILE[63:67]


def test_a_prediction_is_found_after_a_preamble():
    steps = decode(Drafter(), [1], noise(1, 30) + FILE, prediction=FILE, most=1000)
    assert len(steps) == 32


def test_a_key_that_collides_makes_no_false_match(monkeypatch):
    monkeypatch.setattr(text, "_keys", lambda *tokens: (tokens[0] * 0,) * 4)
    assert not any(draft.tokens for _, draft, _ in decode(Drafter(), FILE, noise(1, 50)))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(st.integers(-3, 2), max_size=30), st.lists(st.integers(0, 2), max_size=20))))
def test_no_key_of_an_image_is_drafted_from_a_prompt_or_from_a_history(requests):
    drafter = Drafter()
    for tokens, output in requests:
        prompt = [token if token >= 0 else -(2**30) - token for token in tokens]
        for _, draft, _ in decode(drafter, prompt, output, OWNERS[0], [], 9):
            assert min(draft.tokens, default=0) >= 0
