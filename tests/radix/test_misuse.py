"""A call on a closed, flushed or foreign object is refused or harmless, and leaves every slot and pin accounted for."""

import math

import pytest

from radix import Breakpoint, CacheFullError, PromptCache, RadixCache

TOKENS = list(range(40))


def new_contract():
    return PromptCache(RadixCache(100), min_cacheable_tokens=16)


def admitted(contract):
    claim = contract.claim(TOKENS, [Breakpoint(32)], "default", "", 0)
    assert contract.admit(claim, 0).cache_creation_input_tokens == 32
    return claim


def computed(cache, tokens=TOKENS):
    sequence = cache.open(tokens)
    sequence.grow()
    sequence.commit()
    return sequence


@pytest.mark.parametrize("kind", ["closed", "foreign"])
def test_a_batch_with_one_bad_sequence_grows_none(kind):
    cache = RadixCache(10)
    other = RadixCache(10)
    bad = (cache if kind == "closed" else other).open([1])
    if kind == "closed":
        bad.close()
    with cache.open([2]) as good, pytest.raises(ValueError, match="closed, or belongs to another cache"):
        cache.grow_each([good, bad])
    assert (len(good), len(bad), cache.stats().free) == (0, 0, 10)
    cache.check()
    other.check()


def test_a_batch_that_does_not_fit_grows_none():
    cache = RadixCache(1)
    with cache.open([1]) as first, cache.open([2]) as second, pytest.raises(CacheFullError):
        cache.grow_each([first, second])
    assert (len(first), cache.stats().free) == (0, 1)


def test_cached_tokens_cannot_be_rewritten():
    cache = RadixCache(10)
    cache.insert([1, 2])
    with cache.open([1, 2, 3]) as sequence, pytest.raises(ValueError, match="only append"):
        sequence.tokens[0] = 9
        sequence.grow()
        sequence.commit()
    cache.check()


def test_a_closed_claim_cannot_be_admitted():
    contract = new_contract()
    claim = admitted(contract)
    contract.close(claim)
    with pytest.raises(ValueError, match="closed"):
        contract.admit(claim, 0)
    contract.check()


@pytest.mark.parametrize("call", ["admit", "publish", "close"])
def test_a_claim_of_another_contract_is_refused(call):
    ours = new_contract()
    theirs = new_contract()
    claim = admitted(theirs)
    arguments = {"admit": (0,), "publish": (computed(ours.cache), 0), "close": ()}[call]
    with pytest.raises(ValueError, match="another PromptCache"):
        getattr(ours, call)(claim, *arguments)
    ours.check()
    theirs.check()


@pytest.mark.parametrize("kind", ["foreign", "other tokens", "closed and evicted"])
def test_only_cached_tokens_are_leased(kind):
    contract = new_contract()
    claim = admitted(contract)
    sequence = computed(RadixCache(100) if kind == "foreign" else contract.cache, TOKENS[kind == "other tokens" :])
    if kind == "closed and evicted":
        sequence.close()
        contract.cache.evict(100)
    with pytest.raises(ValueError, match="not cached"):
        contract.publish(claim, sequence, 0)
    contract.close(claim)
    contract.check()


def test_a_sequence_from_before_a_flush_leases_nothing():
    contract = new_contract()
    with computed(contract.cache) as sequence:
        contract.flush()
        contract.publish(admitted(contract), sequence, 0)
    contract.check()
    assert contract.cache.stats().free == 100 and not contract.open_claims


def test_a_time_of_nan_ends_no_lease():
    contract = new_contract()
    contract.bill(TOKENS, [Breakpoint(32)], now=0)
    with pytest.raises(ValueError, match="NaN"):
        contract.expire(math.nan)
    assert contract.cache.stats().leased == 32


def test_expired_leases_are_not_in_the_way_of_an_unmarked_prompt():
    contract = new_contract()
    contract.bill(TOKENS, [Breakpoint(32)], now=0)
    assert contract.bill([7] * 100, now=301).input_tokens == 100
