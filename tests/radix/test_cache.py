import sys

import numpy as np
import pytest

from radix import CacheFullError, RadixCache, Scope, block_hashes, pack
from radix.hashing import namespace
from radix.sharing import shared_prefixes
from radix.tree.nodes import descendants
from radix.tree.slots import SlotAllocator


def lengths(cache):
    return [node.length for node in descendants(cache._index.root)]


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


@pytest.mark.parametrize("form", [list, tuple, np.array, pack, lambda tokens: np.array(tokens, np.uint16)])
def test_tokens_may_come_in_any_form(form):
    cache = RadixCache(10)
    cache.insert(form([5, 6, 7]))
    assert cache.peek([5, 6, 8]).length == 2


@pytest.mark.parametrize("wrong", [[1.5], [2**40], "text", b"abc", np.ones((2, 2), int), np.array([2**40]), np.ones(2)])
def test_what_is_not_tokens_is_refused(wrong):
    with pytest.raises(ValueError, match="token"):
        RadixCache(10).insert(wrong)


def test_a_split_does_not_refresh_the_half_that_did_not_match():
    cache = RadixCache(10)
    cache.insert([1, 2, 3, 4])
    cache.insert([9, 9])
    cache.match_prefix([1, 2, 7])
    cache.evict(2)
    assert (cache.peek([1, 2, 3, 4]).length, cache.peek([9, 9]).length) == (2, 2)


def test_a_chain_merges_once_nothing_tells_its_nodes_apart():
    cache = RadixCache(100)
    cache.insert(range(10))
    with cache.open(range(4)):
        cache.match_prefix(range(10))
        assert lengths(cache) == [4, 6]
    cache.match_prefix(range(10))
    assert lengths(cache) == [10]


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


def test_the_allocator_refuses_a_second_free():
    allocator = SlotAllocator(4)
    slots = allocator.take(2)
    allocator.free(slots)
    with pytest.raises(AssertionError, match="twice"):
        allocator.free(slots)


def test_a_very_deep_tree_needs_no_recursion():
    cache, tokens = RadixCache(5000), np.arange(5000)
    for length in range(5000, 0, -1):  # each split is younger than what is below it, so nothing merges
        cache.insert(tokens[:length])
    assert len(lengths(cache)) == 5000
    assert repr(cache)
    with cache.open(np.append(tokens[:4000], -1)) as sequence:
        assert sequence.hit == 4000
        assert cache.evict(10) == 10
    cache.check()
    cache.flush()
    assert cache.stats().free == 5000


def lines_run(work):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("held", [False, True])
def test_eviction_does_no_more_work_in_a_large_tree(held):
    def churn(leaves):
        cache = RadixCache(2 * leaves)
        for leaf in range(leaves):
            cache.insert([leaf, 0])
            if held and leaf >= 10:
                cache.open([leaf, 0])
        return lines_run(lambda: [cache.insert([-leaf, 0]) for leaf in range(1, 100)])

    assert churn(10_000) < 1.2 * churn(100)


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


def test_sequences_are_grouped_by_the_node_that_saves_most():
    cache, common = RadixCache(1000), [0] * 10
    prompts = [[*common, *[group] * 100, own] for group in (1, 2) for own in (7, 8, 9)] + [[5] * 50]
    for prompt in prompts:
        cache.insert(prompt)
    assert shared_prefixes([cache.open(prompt) for prompt in prompts], 8) == [(110, [0, 1, 2]), (110, [3, 4, 5])]


def test_hashes_chain_tokens_owners_and_namespace():
    tokens = list(range(50))
    hashes = block_hashes(tokens, tenant="ab", namespace="c")
    assert len(hashes) == 3 and hashes[:2] == block_hashes([*tokens[:40], *[0] * 8], tenant="ab", namespace="c")[:2]
    assert not set(hashes) & set(block_hashes([9, *tokens[1:]], tenant="ab", namespace="c"))
    assert not set(hashes) & set(block_hashes(tokens, tenant="a", namespace="bc"))
    ours, theirs = (block_hashes(tokens, tenant=tenant, public_length=32) for tenant in "ab")
    assert ours[:2] == theirs[:2] and ours[2] != theirs[2]
    assert namespace("ab", "c") != namespace("a", "bc")
