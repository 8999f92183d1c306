from radix import RadixCache
from radix.sharing import shared_prefixes


def test_sequences_are_grouped_by_the_node_that_saves_most():
    cache, common = RadixCache(1000), [0] * 10
    prompts = [[*common, *[group] * 100, own] for group in (1, 2) for own in (7, 8, 9)] + [[5] * 50]
    for prompt in prompts:
        cache.insert(prompt)
    assert shared_prefixes([cache.open(prompt) for prompt in prompts], 8) == [(110, [0, 1, 2]), (110, [3, 4, 5])]
