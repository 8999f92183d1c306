"""Bills worked out by hand. From look-back on, they follow the examples of Anthropic's prompt-caching guide."""

import pytest

from radix import Breakpoint, PromptCache, RadixCache, Scope, block_hashes
from radix.hashing import namespace


def text(*parts):
    """A prompt from (token, count) pairs."""
    return [token for token, count in parts for _ in range(count)]


def same(count):
    return text((1, count))


class Caller:
    def __init__(self, capacity=100_000, **options):
        self.contract = PromptCache(RadixCache(capacity), **options)

    def __call__(self, tokens, *points, now=0, tenant="acme", **more):
        """(read, written for 1h, written for 5m, plain). A number is a 5m breakpoint."""
        points = [Breakpoint(point) if isinstance(point, int) else point for point in points]
        self.usage = usage = self.contract.bill(tokens, points, tenant=tenant, now=now, **more)
        self.contract.check()
        written = usage.ephemeral_1h_input_tokens, usage.ephemeral_5m_input_tokens
        return usage.cache_read_input_tokens, *written, usage.input_tokens


@pytest.fixture
def bill():
    return Caller()


def hour(position, scope="org"):
    return Breakpoint(position, "1h", scope)


def test_a_global_hour_and_a_private_five_minutes(bill):
    shared = hour(2050, "global")
    assert bill(same(5000), shared, 4990) == (0, 2048, 2928, 24)
    assert bill(same(5000), shared, 4990, tenant="other") == (2048, 0, 2928, 24)
    assert bill(same(5600), shared, 5600) == (4976, 0, 624, 0)
    assert bill.contract.cache.stats().leased == 5600 + 2928


def test_a_change_loses_all_that_follows_it(bill):
    def turn(tools=1, tail=3, history=800):
        tokens = text((tools, 800), (2, 800), (tail, 48), (4, history))
        return bill(tokens, 1600, len(tokens))

    assert turn() == (0, 0, 2448, 0)
    assert turn(history=960) == (2448, 0, 160, 0)
    assert turn(tail=9) == (1600, 0, 848, 0)
    assert turn(tools=9) == (0, 0, 2448, 0)


def test_without_a_marker_or_below_the_minimum_all_is_plain_input(bill):
    assert bill(same(2000), 1023) == (0, 0, 0, 2000)
    assert bill(same(2000), hour(1023), 1024) == (0, 0, 1024, 976)
    assert bill(same(2000)) == (0, 0, 0, 2000)
    assert bill(same(2000), 1023) == (0, 0, 0, 2000)


def test_a_read_renews_its_entry_and_its_own_breakpoints_but_no_others(bill):
    bill(same(4000), 1600, 2400, 3200)
    assert bill(same(4000), 2400, 4000, now=299) == (3200, 0, 800, 0)
    reads = [bill.contract.probe(same(4000), [Breakpoint(end)], tenant="acme", now=598) for end in (1600, 2400, 3200)]
    assert [usage.cache_read_input_tokens for usage in reads] == [0, 2400, 3200]
    assert bill(same(4000), 4000, now=599) == (0, 0, 4000, 0)  # a probe renews nothing


def test_a_breakpoint_under_a_read_gets_an_entry_for_free(bill):
    bill(same(3200), hour(3200))
    assert bill(same(3200), hour(1600), 3200) == (3200, 0, 0, 0)
    assert bill(text((1, 1600), (2, 1600)), 3200, now=3599) == (1600, 0, 1600, 0)


def test_the_ttl_scale_shortens_both_ttls():
    bill = Caller(ttl_scale=0.01)
    bill(same(3200), hour(1600), 3200)
    assert bill(same(3200), 3200, now=3) == (1600, 0, 1600, 0)
    assert bill(same(3200), 3200, now=39) == (0, 0, 3200, 0)


@pytest.mark.parametrize(
    ("limit", "reason"), [({"budget_tokens": 2000}, "over_budget"), ({"quotas": {"acme": 2000}}, "over_quota")]
)
def test_a_refused_breakpoint_is_plain_input_and_an_earlier_one_still_counts(limit, reason):
    bill = Caller(**limit)
    assert bill(same(3200), 1600, 3200) == (0, 0, 1600, 1600)
    assert bill(same(3200), 3200, now=200) == (1600, 0, 0, 1600)
    assert bill.usage.shortfalls == (reason,)
    assert bill(same(3200), 3200, now=400) == (1600, 0, 0, 1600)


def test_a_tenant_over_its_quota_reads_a_public_entry_but_holds_nothing():
    bill = Caller(quotas={"poor": 1000})
    shared = Breakpoint(1600, scope="global")
    bill(same(1600), shared)
    assert bill(same(1600), shared, tenant="poor", now=200) == (1600, 0, 0, 0)
    assert bill(same(1600), shared, tenant="poor", now=300) == (0, 0, 0, 1600)


def test_a_public_entry_outlives_the_release_of_its_writer_only_if_another_tenant_holds_it(bill):
    bill(same(1600), hour(1600, "global"))
    bill(same(1600), hour(1600, "global"), tenant="reader")
    bill.contract.release("acme")
    assert bill.contract.cache.stats().leased == 1600
    bill.contract.release("reader")
    assert bill(same(1600), hour(1600, "global")) == (0, 1600, 0, 0)


def test_a_public_prefix_cannot_be_guessed_piece_by_piece(bill):
    bill(same(3200), hour(3200, "global"))
    nearly = text((1, 3199), (2, 1))
    assert bill.contract.cache.peek(nearly, Scope("prober", "", 3200)).length == 0
    assert bill.contract.cache.peek(same(3200), Scope("prober", "", 1600)).length == 0
    assert bill(same(3200), hour(1600, "global"), tenant="prober") == (0, 1600, 0, 1600)


def test_a_refusal_does_not_tell_a_right_guess_from_a_wrong_one():
    bill = Caller(budget_tokens=4000)
    bill(same(3200), hour(3200, "global"))
    right, wrong = (bill(text((token, 1600)), hour(1600, "global"), tenant="prober") for token in (1, 2))
    assert right == wrong == (0, 0, 0, 1600)


def test_names_that_join_to_the_same_string_share_nothing(bill):
    assert namespace("ab", "c") != namespace("a", "bc")
    assert block_hashes(same(16), tenant="ab", namespace="c") != block_hashes(same(16), tenant="a", namespace="bc")
    bill(same(1600), 1600, tenant="ab", namespace="c")
    assert bill(same(1600), 1600, tenant="a", namespace="bc") == (0, 0, 1600, 0)
    assert bill(same(1600), 1600, tenant="ab", namespace="c") == (1600, 0, 0, 0)


@pytest.mark.parametrize(
    ("points", "words"),
    [
        ([1600] * 5, "at most 4"),
        ([1600, hour(3200)], "longer TTL first"),
        ([hour(1600), hour(3200, "global")], "global first"),
        ([3201], "outside the prompt"),
    ],
)
def test_bad_breakpoints_are_refused_and_lease_nothing(bill, points, words):
    with pytest.raises(ValueError, match=words):
        bill(same(3200), *points)
    assert bill.contract.cache.stats().free == 100_000


SIZE = 160  # tokens in each content block of the look-back examples


def block(number):
    """A marker on this content block, which sees itself and the 19 before it."""
    return Breakpoint(number * SIZE, lookback_from=max(number - 19, 0) * SIZE)


@pytest.mark.parametrize(
    ("count", "marked", "read"),
    [(35, [35], 0), (35, [15, 35], 15), (34, [34], 15)],
    ids=["too far back", "a second marker", "just within reach"],
)
def test_a_marker_looks_back_twenty_blocks(bill, count, marked, read):
    assert bill(same(10 * SIZE), block(10)) == (0, 0, 10 * SIZE, 0)
    assert bill(same(15 * SIZE), block(15)) == (10 * SIZE, 0, 5 * SIZE, 0)
    assert bill(same(count * SIZE), *map(block, marked)) == (read * SIZE, 0, (count - read) * SIZE, 0)
    assert bill.usage.shortfalls == (() if read else ("beyond_lookback",))


def test_a_marker_on_a_varying_block_always_writes_and_one_before_it_reads(bill):
    def ask(question, marker):
        return bill(text((1, 1600), (question, 320)), marker)

    assert [ask(question, 1920) for question in (2, 3)] == [(0, 0, 1920, 0)] * 2
    assert [ask(question, 1600) for question in (4, 5)] == [(0, 0, 1600, 320), (1600, 0, 0, 320)]


def test_a_marker_that_follows_the_conversation_writes_each_turn_once(bill):
    bills = [bill(same(length), length) for length in (1600, 1920, 2400)]
    assert bills == [(0, 0, 1600, 0), (1600, 0, 320, 0), (1920, 0, 480, 0)]


@pytest.mark.parametrize("cached", [100_000, 200_000])
def test_only_what_follows_the_marker_is_input(cached):
    bill = Caller(capacity=500_000)
    bill(same(cached), cached)
    assert bill(same(cached + 50), cached) == (cached, 0, 0, 50)
    assert bill.usage.prompt_tokens == cached + 50


def test_mixed_ttls_split_the_write(bill):
    bill(same(1800), hour(1800))
    assert bill(same(4096), hour(1900), 2048) == (1792, 96, 160, 2048)  # 1,800 and 1,900 are floored


def test_a_pre_warm_writes_all_but_the_placeholder(bill):
    assert bill(same(5128), 5120) == (0, 0, 5120, 8)
    assert bill(text((1, 5120), (2, 100)), 5120) == (5120, 0, 0, 100)


@pytest.mark.parametrize(("start", "read"), [(240 + 59, 1600), (240 + 61, 0)])
def test_four_minutes_of_reply_leave_one_for_the_next_request(bill, start, read):
    bill(same(1600), 1600)
    assert bill(same(1600), 1600, now=start)[0] == read


@pytest.mark.parametrize(("segments", "reused"), [((1, 2, 3, 4, 5), 4), ((1, 2, 3, 9), 3), ((1, 2, 9, 4), 2)])
def test_four_markers_keep_four_segments_apart(bill, segments, reused):
    def ask(segments):
        return bill(text(*((token, 1600) for token in segments)), 1600, 3200, 4800, 1600 * len(segments))

    ask((1, 2, 3, 4))
    assert ask(segments) == (1600 * reused, 0, 1600 * (len(segments) - reused), 0)


def test_a_changed_system_prompt_writes_everything_again():
    bill = Caller(capacity=200_000)
    bill(same(41_892), 41_850)
    assert bill(text((2, 1), (1, 41_891)), 41_850) == (0, 0, 41_840, 52)


@pytest.mark.parametrize(("ttl", "requests", "cost"), [("5m", 2, 1.35), ("1h", 3, 2.2)])
def test_caching_pays_off_after_two_or_three_requests(bill, ttl, requests, cost):
    bills = [bill.contract.bill(same(1600), [Breakpoint(1600, ttl)], now=now) for now in range(requests)]
    assert sum(usage.cost(price=1 / 1600) for usage in bills) == pytest.approx(cost)


def test_at_four_fifths_read_a_prompt_is_five_times_what_is_not_read(bill):
    bill(same(8000), 8000)
    read, *others = bill(same(10_000), 8000)
    assert (read, sum(others)) == (8000, 2000)


def test_a_five_minute_entry_is_no_read_under_a_new_hour(bill):
    bill(same(2000), 2000)
    assert bill(same(3600), hour(3000), 3500) == (0, 2992, 496, 112)
    assert bill.usage.shortfalls == ("ttl_changed",)


def test_unlike_on_the_hosted_api_an_entry_can_be_upgraded_by_paying_for_the_hour(bill):
    bill(same(2000), 2000)
    assert bill(same(2000), hour(2000)) == (0, 2000, 0, 0)
    assert bill(same(2000), hour(2000), now=3599) == (2000, 0, 0, 0)
