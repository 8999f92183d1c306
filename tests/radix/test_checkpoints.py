"""Checkpoints in the cache and under the contract, by example."""

import pytest

from radix import Breakpoint, PromptCache, RadixCache, Scope
from radix.cache import count_checkpoints

SIZE = 10


def text(first, length):
    return list(range(first, first + length))


def hit(cache, tokens, *scope):
    return cache.peek(tokens, *scope).length


@pytest.fixture(params=["lru", "adaptive"])
def cache(request):
    cache = RadixCache(1000, request.param, checkpoint_slots=SIZE)
    yield cache
    cache.check()


def test_a_hit_is_the_deepest_checkpoint_on_the_matched_path(cache):
    cache.insert(text(0, 100), checkpoints=[7, 61])
    assert [hit(cache, text(0, length)) for length in (6, 7, 60, 61, 100)] == [0, 7, 7, 61, 61]
    assert cache.stats().evictable == 100 + 2 * SIZE


def test_the_second_to_take_a_fork_leaves_a_checkpoint_for_the_third(cache):
    assert [cache.insert(text(0, 37) + text(question, 5)) for question in (100, 200, 300)] == [0, 0, 37]


def test_asking_for_a_checkpoint_behind_the_hit_resumes_before_it(cache):
    cache.insert(text(0, 100), checkpoints=[20, 100])
    assert cache.insert(text(0, 100), checkpoints=[50]) == 20
    assert hit(cache, text(0, 60)) == 50


def test_kv_with_no_checkpoint_beyond_it_goes_first_however_fresh(cache):
    cache.insert(text(0, 100))
    cache.insert(text(200, 100), checkpoints=[40])
    assert cache.evict(60) == 60
    assert (hit(cache, text(0, 100)), hit(cache, text(200, 100))) == (100, 40)


def test_a_checkpoint_that_saves_little_goes_before_an_older_one_that_saves_much(cache):
    cache.insert(text(0, 301), checkpoints=[300, 301])
    assert cache.evict(1) == SIZE
    assert hit(cache, text(0, 301)) == 300


def test_a_conversation_is_thinned_from_behind_while_its_kv_stays(cache):
    for turn in range(1, 9):
        cache.insert(text(0, 50 * turn))
    cache.evict(7 * SIZE)
    assert (count_checkpoints(cache), hit(cache, text(0, 400))) == (1, 400)


def test_a_system_prompt_is_not_left_behind_by_the_conversations_that_start_from_it():
    cache = RadixCache(1000, checkpoint_slots=SIZE)
    for question in 100, 200, 300:
        cache.insert(text(0, 50) + text(question, 30))
    for turn in 60, 90:
        cache.insert(text(0, 50) + text(300, turn))
    cache.evict(2 * SIZE)
    assert (hit(cache, text(0, 50)), hit(cache, text(0, 50) + text(300, 89))) == (50, 50)


def test_a_public_checkpoint_serves_every_tenant_and_a_private_one_only_its_own(cache):
    cache.insert(text(0, 80), Scope("a", public_length=32), checkpoints=[32, 80])
    assert hit(cache, text(0, 80), Scope("a", public_length=32)) == 80
    assert hit(cache, text(0, 80), Scope("b", public_length=32)) == 32
    with cache.open([*text(0, 20), 999, *text(21, 59)], Scope("b", public_length=32)) as guess:
        assert (guess.hit, guess.fork) == (0, 0)


def test_a_dense_cache_has_a_free_checkpoint_everywhere():
    cache = RadixCache(100)
    cache.insert(text(0, 50), checkpoints=[10])
    with cache.open([*text(0, 33), 99]) as sequence:
        assert (sequence.hit, sequence.fork, len(sequence.resumes_from), len(sequence.checkpoint(34))) == (33, 0, 0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: RadixCache(10, checkpoint_slots=10), "between 0 and 9"),
        (lambda cache: RadixCache(10, checkpoint_slots=-1), "between 0 and 9"),
        (lambda cache: cache.insert([1, 2], checkpoints=[3]), "between 1 and the 2 tokens"),
        (lambda cache: cache.insert([1, 2], checkpoints=[0]), "between 1 and the 2 tokens"),
        (lambda cache: cache.insert([1, -(2**31) + SIZE - 1]), "stand for checkpoints"),
    ],
)
def test_misuse_is_named(cache, call, message):
    with pytest.raises(ValueError, match=message):
        call(cache)
    assert cache.stats().free == cache.capacity


def buckets(usage):
    return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens


def test_an_entry_lies_before_the_last_token_and_its_checkpoint_is_leased_but_not_billed(cache):
    contract = PromptCache(cache, min_cacheable_tokens=16)
    assert buckets(contract.bill(text(0, 64), [Breakpoint(64)], now=0)) == (0, 48, 16)
    assert cache.stats().leased == 48 + SIZE
    cache.evict(cache.capacity)
    assert hit(cache, text(0, 64)) == 48
    assert buckets(contract.bill(text(0, 64), [Breakpoint(64, lookback_from=64)], now=1)) == (48, 0, 16)


def test_a_breakpoint_behind_the_read_renews_an_entry_but_creates_none(cache):
    contract = PromptCache(cache, min_cacheable_tokens=16)
    contract.bill(text(0, 70), [Breakpoint(16), Breakpoint(64)], now=0)
    contract.bill(text(0, 70), [Breakpoint(16), Breakpoint(32), Breakpoint(64)], now=200)
    assert contract.probe(text(0, 40), [Breakpoint(32)], now=400).cache_read_input_tokens == 16


@pytest.mark.parametrize(("limit", "reason"), [("budget_tokens", "over_budget"), ("quotas", "over_quota")])
def test_a_checkpoint_counts_against_the_budget_and_the_quota(cache, limit, reason):
    def bill(tokens):
        limits = {limit: tokens if limit == "budget_tokens" else {"default": tokens}}
        return PromptCache(cache, min_cacheable_tokens=16, **limits).probe(text(0, 40), [Breakpoint(32)], now=0)

    assert bill(32 + SIZE - 1).shortfalls == (reason,)
    assert buckets(bill(32 + SIZE)) == (0, 32, 8)
