import numpy as np
import pytest

from radix import CacheFullError, RadixCache, Scope


def test_a_held_prefix_is_not_evicted():
    cache = RadixCache(capacity=1000)
    cache.insert([1, 2, 3, 4])
    assert cache.match_prefix([1, 2, 9]).length == 2
    with cache.open([1, 2, 3, 9]):
        assert cache.evict(10) == 1
    assert cache.evict(10) == 3
    cache.check()


@pytest.mark.parametrize(("capacity", "evicted"), [(1000, [1, 2]), (4096, [4, 4]), (100_000, [32, 32])])
def test_decoding_in_a_full_pool_evicts_a_little_ahead(capacity, evicted):
    cache = RadixCache(capacity)
    cache.insert(np.arange(1, capacity + 1))
    with cache.open([0]) as sequence:
        for expected in evicted:
            cache.grow_each([sequence])
            assert cache.evicted_tokens == expected
        cache.check()


def test_an_insert_that_cannot_fit_changes_nothing():
    cache = RadixCache(4)
    cache.insert([1, 2])
    with pytest.raises(CacheFullError, match="5 slots are needed"):
        cache.insert([7] * 5)
    assert cache.peek([1, 2]).length == 2
    cache.check()


def test_a_closed_sequence_cannot_be_used():
    with RadixCache(4).open([1]) as sequence, pytest.raises(ValueError, match="grow"):
        sequence.commit(1)
    sequence.close()
    with pytest.raises(ValueError, match="closed"):
        sequence.grow()


def test_a_flush_spares_open_sequences_but_forgets_their_tokens():
    cache = RadixCache(20)
    cache.insert([1, 2, 3, 4])
    with cache.open([1, 2, 8, 9]) as sequence:
        sequence.grow()
        slots = sequence.slots.tolist()
        cache.flush()
        cache.check()
        sequence.commit()
        assert sequence.slots.tolist() == slots
        assert cache.peek([1, 2, 8, 9]).length == 0
        assert cache.stats().in_use == 4
    assert cache.stats().free == 20
    cache.check()


def test_a_public_prefix_is_hit_and_evicted_whole():
    cache, prefix = RadixCache(100), list(range(8))
    cache.insert([*prefix, 50, 51], Scope("a", public_length=8))
    assert cache.peek([*prefix, 50, 51], Scope("b", public_length=8)).length == 8
    assert cache.peek([*prefix, 60, 61], Scope("b", public_length=10)).length == 8
    assert cache.peek([*prefix[:7], 99], Scope("b", public_length=8)).length == 0
    assert cache.peek(prefix, Scope("b", public_length=4)).length == 0
    assert cache.peek(prefix, Scope("a")).length == 0
    assert cache.peek(prefix, Scope("a", "elsewhere", 8)).length == 0
    assert cache.evict(3) == 10
