"""`stop_regex` against Python's `re`, which is tried on every prefix of the whole text."""

import random
import re

import pytest

from runtime.errors import InvalidRequestError
from runtime.prompt.replies import stops as stops_module
from runtime.prompt.replies.stops import stops_of

PATTERNS = [
    r"ab|bé",
    r"a+b{2}",
    r"(?i)A\sB",
    r"[.é]\s*$",
    r"^ab",
    r"(?m)^b.a",
    r"(?s)b\..*é\.",
    r"(?P<x>ab){2,}|\u00e9{,2}\.\Z",
    r"[^ab\n]{3}",
    r"\bab\b",
    r"a\B",
    r"\x61[]é]",
]


def expected(text, strings, patterns, keep):
    for end in range(1, len(text) + 1):
        # What is tried one character later loses to a match of the same end.
        for is_late in (False, True):
            found = []
            for name, regex in [*((each, re.escape(each)) for each in strings), *((each, each) for each in patterns)]:
                if is_late == (r"\b" in regex.lower()):
                    flags, regex = re.fullmatch(r"(\(\?\w\))?(.*)", regex, re.DOTALL).groups("")
                    rest = re.escape(text[end : end + is_late])
                    if match := re.search(rf"{flags}(?:{regex}){rest}\Z", text[: end + is_late], re.ASCII):
                        found.append((match.start(), name))
            if found:
                start, name = min(found)
                return text[: end if keep else start], name
    return text, None


def read(pieces, strings, patterns, keep=False):
    stops = stops_of(strings, patterns, keep=keep)
    text = ""
    for index, piece in enumerate([*pieces, ""]):
        text += stops.feed(piece, final=index == len(pieces))
        if stops.matched:
            break
    return text, stops.matched


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_match_that_ends_first_ends_the_reply_wherever_the_text_is_cut(pattern):
    rng = random.Random(pattern)
    matched = set()
    for _ in range(150):
        text = "".join(rng.choices("aabb é.\n", k=rng.randrange(30)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        arguments = (
            rng.choice([[], [".\n", "é a"]]),
            [pattern, *rng.sample(PATTERNS, rng.randrange(2))],
            rng.random() < 0.5,
        )
        result = read(pieces, *arguments)
        assert result == expected(text, *arguments), (pieces, arguments)
        matched.add(result[1])
    assert {pattern, None} <= matched


def test_only_what_may_begin_a_match_is_held_back():
    stops = stops_of([], [r"Q\d+:"], keep=False)
    assert [stops.feed(text, final=False) for text in ("So Q", "1", "2 and", " Q3")] == ["So ", "", "Q12 and", " "]


def test_a_pattern_that_backtracking_never_finishes_is_searched():
    assert read(["aaaa"] * 100, [], [r"(a+)+b"]) == ("a" * 400, None)


def test_a_search_that_is_often_slow_fails_its_request(monkeypatch):
    monkeypatch.setattr(stops_module, "_SLOW_S", -1)
    with pytest.raises(InvalidRequestError, match="stop_regex: it takes too long"):
        read(["a"] * 100, [], ["b"])


@pytest.mark.parametrize(
    "pattern", ["(?=a)b", r"(a)\1", "a)|(b", "[a", "a*", r"\C", r"\Qa", "\ud800", r"(\pL{1000}){1000}", r"\pL{99}"]
)
def test_a_pattern_that_cannot_be_served_is_refused(pattern):
    with pytest.raises(InvalidRequestError, match=r"^stop_regex: "):
        stops_of([], [pattern], keep=False)
