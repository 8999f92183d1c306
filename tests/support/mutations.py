"""Hypothesis strategies that spoil something valid a little, which reaches further into a parser than noise does."""

import copy

from hypothesis import strategies as st

ODD_NUMBERS = [0, -1, 2**31, 2**63, 2**64, -(10**400), 0.5, 1e300, float("nan"), float("inf")]
ODD_TEXTS = ["", " ", "\0", "\ud800", "a\udfff", "\ufffe\ufdd0", "\r\n", "x" * 2000]
EXTREMES = st.sampled_from([None, True, 1, 17, 10**6, [], {}, [[]], [0], {"": 0}, "[/b]", *ODD_NUMBERS, *ODD_TEXTS])

_SPLICES = [b"", b"\0", b"\xff", b"\n", b'"', b"\\", b"-", b"9" * 5000, b"[" * 2000, b"{", b"\\ud800", b"e999"]


def places(value):
    """Every (container, key) in a JSON value."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, list | dict):
            yield from places(item)


@st.composite
def mutated(draw, valid, values):
    """A copy of a JSON value, with up to three parts replaced or left out."""
    value = copy.deepcopy(valid)
    for _ in range(draw(st.integers(1, 3))):
        if spots := list(places(value)):
            holder, key = draw(st.randoms(use_true_random=True)).choice(spots)
            if draw(st.integers(0, 4)):
                holder[key] = copy.deepcopy(draw(values))
            else:
                del holder[key]
    return value


@st.composite
def damaged(draw, valid):
    """Bytes with up to three stretches overwritten, cut out or put in."""
    data = bytearray(valid)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.randoms(use_true_random=True)).randrange(len(data) + 1)
        length = draw(st.sampled_from([1, 1, 1, 0, 4, len(data)]))
        data[start : start + length] = draw(st.binary(min_size=1, max_size=1) | st.sampled_from(_SPLICES))
    return bytes(data)
