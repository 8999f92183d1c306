"""The drafter's memory and work, and what a flush leaves of them."""

import sys
import tracemalloc
from array import array
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from radix.tokens import pack
from runtime.drafting import histories, matching, text
from runtime.drafting.drafter import Drafter
from tests.support.guessing import decode, noise, recalls, remember

REPLY = noise(0, 40)


@contextmanager
def tracing_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_texts(monkeypatch):
    for module in (text, matching):
        monkeypatch.setattr(module, "MAX_TOKENS", 256)


def test_a_flush_drops_all_and_requests_that_were_open_neither_read_nor_write():
    drafter = Drafter()
    remember(drafter, REPLY)
    following, unstarted = (drafter.open("a", "", 10) for _ in range(2))
    assert following.propose(REPLY[:10], 2).tokens == REPLY[10:12]
    drafter.flush()
    assert drafter.num_bytes == 0 and not recalls(drafter, REPLY)
    for tokens in (REPLY[:10], REPLY[:12], [*REPLY[:12], 7], [*REPLY[:12], 7, REPLY[13]]):
        assert not following.propose(tokens, 2).tokens and not unstarted.propose(tokens, 2).tokens
    following.remember(REPLY)
    assert drafter.num_bytes == 0
    remember(drafter, REPLY)
    assert recalls(drafter, REPLY)


def test_a_flush_also_ends_the_return_to_a_copy_that_was_left():
    drafter = Drafter()
    remember(drafter, REPLY)
    guesser = drafter.open("a", "", 10)
    guesser.propose(REPLY[:10], 2)
    guesser.propose([*REPLY[:10], 7, 8], 2)
    drafter.flush()
    assert not guesser.propose([*REPLY[:10], 7, 8, REPLY[12]], 2).tokens


def test_a_request_that_ends_without_output_leaves_nothing():
    drafter = Drafter()
    guesser = drafter.open("a", "", len(REPLY))
    guesser.propose(REPLY, 8)
    guesser.remember(REPLY)
    assert drafter.num_bytes == 0


def test_a_full_history_forgets_its_oldest_output_and_no_one_elses(small_texts):
    drafter = Drafter()
    remember(drafter, REPLY, ("a", "salt"))
    sizes = []
    for seed in range(1, 60):
        remember(drafter, noise(seed, 40))
        assert recalls(drafter, noise(seed, 40))
        sizes.append(drafter.num_bytes)
    assert max(sizes[30:]) <= max(sizes[:30])
    assert not recalls(drafter, noise(1, 40)) and recalls(drafter, REPLY, ("a", "salt"))


def test_a_copy_goes_on_while_its_source_and_its_request_are_cut_down(small_texts):
    drafter = Drafter()
    copied = noise(1, 200)
    remember(drafter, copied)
    tokens = noise(2, 1000) + copied[:10]
    guesser = drafter.open("a", "", len(tokens))
    for done in range(10, 190, 10):
        assert guesser.propose(tokens, 10).tokens == copied[done : done + 10]
        tokens += copied[done : done + 10]
        remember(drafter, noise(done, 100))


def test_a_prediction_that_is_too_long_keeps_its_start(small_texts):
    assert Drafter().open("a", "", 1, pack(noise(1, 1000))).propose([1], 8).tokens == noise(1, 8)


def test_a_flood_of_namespaces_is_bounded_and_costs_only_its_own_tenant(monkeypatch):
    monkeypatch.setattr(histories, "MAX_BYTES", 300_000)
    drafter = Drafter()
    remember(drafter, REPLY, ("quiet", ""))
    assert drafter.num_bytes < 10_000
    with tracing_memory():
        for number in range(150):
            remember(drafter, REPLY, ("flood", f"{number:0500}"))
            remember(drafter, [1], ("flood", "busy"))
            if number == 0:
                remember(drafter, REPLY, ("flood", "busy"))
        held, _ = tracemalloc.get_traced_memory()
    assert 200_000 < held <= drafter.num_bytes <= 300_000
    assert recalls(drafter, REPLY, ("quiet", "")) and recalls(drafter, REPLY, ("flood", "busy"))
    assert recalls(drafter, REPLY, ("flood", f"{149:0500}")) and not recalls(drafter, REPLY, ("flood", f"{0:0500}"))


def test_among_many_tenants_the_largest_goes_first(monkeypatch):
    monkeypatch.setattr(histories, "MAX_BYTES", 200_000)
    drafter = Drafter()
    remember(drafter, REPLY, ("first", ""))
    remember(drafter, REPLY + noise(1, 4000), ("large", ""))
    for number in range(20):
        remember(drafter, REPLY, (str(number), ""))
    assert not recalls(drafter, REPLY, ("large", ""))
    assert all(recalls(drafter, REPLY, (tenant, "")) for tenant in ["first", *map(str, range(20))])


def test_a_request_holds_nothing_until_it_drafts_and_then_a_bounded_amount(small_texts):
    tokens = array("i", range(100_000))
    prediction = pack(tokens)
    with tracing_memory():
        guesser = Drafter().open("a", "", len(tokens), prediction)
        assert tracemalloc.get_traced_memory()[1] < 10_000
        guesser.propose(tokens, 8)
        assert tracemalloc.get_traced_memory()[0] < 20_000


def work_of(context, output, monkeypatch):
    """After the first draft: the most lines of Python and bytes that one draft takes, and the positions hashed."""
    drafter = Drafter()
    remember(drafter, context)
    guesser = drafter.open("a", "", len(context))
    tokens = array("i", context)
    guesser.propose(tokens, 8)
    folder = str(Path(text.__file__).parent)
    lines = []
    peaks = []
    hashed = []

    def count(frame, event, _):
        lines[-1] += 1
        return count if frame.f_code.co_filename.startswith(folder) else None

    keys = text._keys
    monkeypatch.setattr(text, "_keys", lambda *last: hashed.append(np.size(last[0])) or keys(*last))
    previous = sys.gettrace()
    for number, token in enumerate(output):
        tokens.append(token)
        lines.append(0)
        with tracing_memory():
            sys.settrace(count)
            guesser.propose(tokens, 8)
            sys.settrace(previous)
            peaks.append(tracemalloc.get_traced_memory()[1] if number else 0)  # the first makes an array grow
    return max(lines), max(peaks), sum(hashed)


# Multiples of 2^21 have equal low bits, so all their n-grams fall into one slot.
@pytest.mark.parametrize(("vocab", "stride"), [(1, 1), (2, 1), (1000, 1), (1000, 2**21)])
@pytest.mark.parametrize("length", [600, 100_000])
def test_the_work_for_a_token_has_one_bound_for_any_text_of_any_length(length, vocab, stride, monkeypatch):
    tokens = (np.random.default_rng(0).integers(vocab, size=length + 10) * stride).tolist()
    output = tokens[100:115] + tokens[length:]  # a copy from far back, and then new text
    lines, num_bytes, hashed = work_of(tokens[:length], output, monkeypatch)
    assert lines < 800 and num_bytes < 10_000 and hashed <= 2 * 25


def test_a_text_that_keeps_growing_hashes_each_token_a_few_times(monkeypatch):
    hashed = []
    keys = text._keys
    monkeypatch.setattr(text, "MAX_TOKENS", 1024)
    monkeypatch.setattr(text, "_keys", lambda *last: hashed.append(np.size(last[0])) or keys(*last))
    decode(Drafter(), [1], noise(1, 4000))
    assert sum(hashed) < 5 * 4000
