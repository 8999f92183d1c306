import sys

import numpy as np
import pytest

from radix import RadixCache
from radix.tree.nodes import descendants


def lengths(cache):
    return [node.length for node in descendants(cache.index.root)]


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


@pytest.mark.slow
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
