"""The adaptive policy: that it learns, that it keeps the cache's invariants, and that it stays small."""

from random import Random

import numpy as np
import pytest

from bench.workloads import generate
from radix import CacheFullError, RadixCache, Scope, pack
from radix.tree.eviction import ghosts
from radix.tree.eviction.reuse_model import ReuseModel, Traits, age_bin, locate
from radix.tree.nodes import descendants
from runtime import simulate


def run(first, length=64):
    return list(range(first * 1000, first * 1000 + length))


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="'lru' or 'adaptive', not 'lfu'"):
        RadixCache(10, policy="lfu")


def test_with_no_evidence_the_least_recently_used_goes_first():
    cache = RadixCache(64 * 6, policy="adaptive")
    for number in range(7):
        cache.insert(run(number))
    assert [cache.peek(run(number)).length for number in range(7)] == [0] + [64] * 6


def test_some_conversations_stay_whole_when_not_all_fit():
    def hits(policy):
        cache = RadixCache(64 * 10, policy)
        return [cache.insert(run(number % 20)) for number in range(400)][200:]

    assert not any(hits("lru"))
    assert hits("adaptive").count(64) > 0.4 * 200  # the optimum is 9 in 19


def test_prompts_that_never_return_do_not_push_out_those_that_do():
    def hit_rate(policy):
        cache, rng, hits = RadixCache(64 * 30, policy), Random(0), []
        for number in range(250):
            cache.insert(run(100 + number, 512))
            hits.append(cache.insert(run(rng.randrange(15))))
        return np.mean(hits[150:]) / 64

    assert hit_rate("lru") < 0.3 and hit_rate("adaptive") > 0.9


def test_a_tail_is_told_apart_once_the_conversation_has_turned_off_before_it():
    cache = RadixCache(1000, policy="adaptive")
    for tokens in run(1) + run(2), run(3) + run(4), run(1) + run(5), run(3) + run(4) + run(6):
        cache.insert(tokens)
    traits = {leaf.key[:4]: leaf.forecast.traits for leaf in cache.index.learner}
    assert [traits[pack(run(number, 1))] for number in (2, 5, 6)] == [
        Traits(uses=1, turn=0, length=128, tail=64, pace=0, bypassed=True),
        Traits(uses=1, turn=1, length=128, tail=64, pace=2),
        Traits(uses=1, turn=1, length=192, tail=64, pace=2),
    ]


@pytest.mark.parametrize(("workload", "capacity", "least_gain"), [("agents", 12_000, 0.03), ("recency", 40_000, -0.01)])
@pytest.mark.slow
def test_it_beats_lru_where_there_is_something_to_learn_and_matches_it_where_not(workload, capacity, least_gain):
    lru, learned = simulate(generate(workload, 1000), capacity, ["lru", "adaptive"]).rows
    assert 0.1 < lru.hit_rate < learned.hit_rate - least_gain


def test_worth_is_the_hazard_when_reuse_is_memoryless():
    model, rng, due = ReuseModel(), Random(0), {}
    quick, slow = locate(Traits(1, 0, 100, 100, 0)), locate(Traits(1, 0, 10**5, 10**5, 0))
    for now in range(1000):
        for cells, hazard in (quick, 1 / 10), (slow, 1 / 100):
            due.setdefault(now + 1 + int(rng.expovariate(hazard)), []).append(model.watch(cells, 1, now, 1))
        for sample in due.pop(now, ()):
            model.end(sample, now, 1)
        model.learn(now)
    assert model.worth([quick, slow], [age_bin(8), age_bin(60)]) == pytest.approx([1 / 10, 1 / 100], rel=0.3)


def test_a_ghost_is_recognised_after_eviction_but_only_for_its_owner():
    cache = RadixCache(64, policy="adaptive")

    def uses(scope):
        cache.insert(run(1), scope)
        (leaf,) = cache.index.learner
        cache.evict(64)
        return leaf.forecast.traits.uses

    assert [uses(Scope("a")), uses(Scope("a")), uses(Scope("b")), uses(Scope("a", "salt"))] == [1, 2, 1, 1]
    assert [uses(Scope("a", public_length=64)), uses(Scope("b", public_length=64))] == [1, 2]


def test_an_admission_that_fails_teaches_nothing():
    cache = RadixCache(64, policy="adaptive")
    cache.insert(run(1))
    with pytest.raises(CacheFullError):
        cache.insert(run(1) + run(2))
    assert cache.index.learner.now == 1
    assert cache.match_prefix(run(1)).length == 64 and cache.index.learner.now == 2


@pytest.mark.parametrize("seed", range(2))
def test_random_use_keeps_every_invariant_and_the_ghosts_bounded(seed, monkeypatch):
    monkeypatch.setattr(ghosts, "MIN_BYTES", 40 * ghosts.NODE_BYTES)
    cache, rng, held = RadixCache(400, policy="adaptive"), Random(seed), []
    policy = cache.index.learner
    for _ in range(500):
        tokens = [token for _ in range(rng.randrange(6)) for token in run(rng.randrange(3), rng.choice([5, 16, 30]))]
        scope = Scope(rng.choice("ab"), public_length=rng.choice([0, 0, min(21, len(tokens))]))
        action = rng.random()
        if action < 0.5 and len(tokens) <= cache.available - cache.peek(tokens, scope).length:
            held.append(sequence := cache.open(tokens, scope))
            sequence.grow()
            sequence.commit(rng.choice([None, len(tokens) // 2]))
        elif action < 0.8 and held:
            held.pop(rng.randrange(len(held))).close()
        elif action < 0.9:
            expected = cache.peek(tokens, scope)
            assert cache.match_prefix(tokens, scope).slots.tolist() == expected.slots.tolist()
        elif action < 0.99:
            cache.evict(rng.randrange(100))
        else:
            cache.flush()
        cache.check()
        assert len(policy.ghosts) == len(descendants(policy.ghosts.root)) <= 40
        assert len(policy._order) == len(policy._ranked) == sum(map(len, policy._calendar.values()))
    assert policy.now > 100
    assert policy.ghosts.num_bytes == sum(len(node.key) + ghosts.NODE_BYTES for node in descendants(policy.ghosts.root))


def test_the_leaves_ranked_for_each_insertion_do_not_grow_with_the_cache(monkeypatch):
    ranked, worth = [], ReuseModel.worth
    monkeypatch.setattr(ReuseModel, "worth", lambda *args: ranked.append(len(args[1])) or worth(*args))
    cache = RadixCache(16 * 1000, policy="adaptive")
    for number in range(1300):
        cache.insert(run(number, 16))
    assert max(ranked) < 60 and sum(ranked) < 20 * 1300
