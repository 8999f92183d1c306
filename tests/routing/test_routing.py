"""The policy alone, and in the simulator."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radix import Breakpoint, PromptCache, RadixCache, Scope, Usage, pack
from radix.contract.billing import floor_to_block
from radix.hashing import SEGMENT_TOKENS
from radix.image_keys import image_keys
from radix.tokens import unpack
from runtime import simulate
from runtime.analysis.replays import replica as simulated_replica
from runtime.errors import ConfigError
from runtime.routing import keys
from runtime.routing.paths import holdings_of
from runtime.routing.router import BUSY_SEQUENCES, HOT_FORKS, ReplicaRouter, path_of
from runtime.scheduling.request import Admitted, Finished, Request, SamplingParams

IDS = itertools.count()


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def request(tokens, *points, tenant="a", namespace="", **fields):
    fields |= {"tenant": tenant, "namespace": namespace, "breakpoints": points}
    return Request(id=next(IDS), prompt=pack(tokens), params=SamplingParams(), **fields)


class Cluster:
    """A router whose replicas bill with real contracts."""

    def __init__(self, size=4, capacity=1_000_000, max_sequences=1000, checkpoint_slots=0):
        self.router = ReplicaRouter()
        caches = [RadixCache(capacity, checkpoint_slots=checkpoint_slots) for _ in range(size)]
        self.contracts = [PromptCache(cache, min_cacheable_tokens=16) for cache in caches]
        for replica in range(size):
            self.router.add(replica, capacity, max_sequences, has_checkpoints=checkpoint_slots > 0)

    def choose(self, request, now=0):
        return self.router.choose(request, path_of(request), now)

    def send(self, request, now=0, finish=True):
        replica = self.router.route([request], now)
        owner = {"tenant": request.tenant, "namespace": request.namespace}
        self.usage = self.contracts[replica].bill(request.prompt, request.breakpoints, now=now, **owner)
        self.router.observe(Admitted(request.id, 0, self.usage), now)
        if finish:
            self.router.observe(Finished(request.id, "stop"), now)
        return replica


@given(st.integers(1, 1200), st.integers(0, 1200), st.integers(0, 600))
def test_the_expected_hit_is_the_shared_prefix_to_the_block_near_the_end_and_else_to_the_segment(length, keep, more):
    cluster, first, keep = Cluster(capacity=4096), text(0, length), min(keep, length)
    cluster.router.route([request(first)], 0)
    grain = 16 if keep // SEGMENT_TOKENS == length // SEGMENT_TOKENS else SEGMENT_TOKENS
    assert cluster.choose(request(first[:keep] + [1000] * (more + 1))).hit == keep - keep % grain


def test_owners_and_namespaces_share_what_the_tree_shares():
    cluster, tokens, public = Cluster(), text(0, 1000), Breakpoint(400, scope="global")
    cluster.send(request(tokens, public))
    assert cluster.choose(request(tokens, public)).hit == 992
    assert cluster.choose(request(tokens, public, tenant="b")).hit == 400
    assert cluster.choose(request(tokens, public, namespace="salt")).hit == 0
    assert cluster.choose(request(tokens)).hit == 0
    assert cluster.choose(request(tokens, Breakpoint(512, scope="global"))).hit == 0
    assert cluster.choose(request([*tokens[:399], 1000], public, tenant="b")).hit == 0


def test_a_request_that_stores_nothing_is_not_remembered():
    router = Cluster().router
    router.route([request(text(0, 500), store=False, conversation_key="k")], 0)
    assert not (len(router.prefixes) or len(router.keys))


def test_the_indexes_are_bounded_and_keep_what_was_used_last():
    cluster = Cluster(size=2, capacity=4096)
    for seed in range(1, 200):
        cluster.send(request(text(0, 512)), seed * 100)
        cluster.send(request(text(seed, 200), Breakpoint(192)), seed * 100)
        assert len(cluster.router.prefixes) <= 2 * 4096 // 16 and len(cluster.router.leases) <= 3
    assert [cluster.choose(request(text(seed, 512))).hit for seed in (0, 1, 199)] == [512, 0, 192]
    cluster.router.remove(0)
    cluster.router.remove(1)
    assert not (cluster.router.prefixes._forks or len(cluster.router.prefixes) or cluster.router.leases._segments)


def swamp(cluster, home, count=1):
    """Queue ten million tokens on one replica."""
    load = cluster.router._loads[home]
    load.queued, load.sequences = load.queued + 10**7, load.sequences + count


def test_saved_prefill_is_weighed_against_the_queue():
    cluster, tokens = Cluster(), text(0, 2000)
    home = cluster.send(request(tokens), finish=False)
    assert cluster.choose(request([*tokens, 1])).replica == home
    swamp(cluster, home)
    assert cluster.choose(request([*tokens, 1])).replica != home


@pytest.mark.parametrize(("ttl", "ttl_s"), [("5m", 300), ("1h", 3600)])
def test_a_lease_binds_whatever_the_load_while_it_lives_and_a_read_renews_it(ttl, ttl_s):
    cluster, tokens = Cluster(), text(0, 2000)
    home = cluster.send(request(tokens[:1100], Breakpoint(1040, ttl)))
    swamp(cluster, home, 500)
    assert cluster.send(request(tokens[:1500], Breakpoint(1488)), now=ttl_s - 1) == home
    branch = request(tokens[:1100] + text(1, 900), Breakpoint(2000))
    assert cluster.choose(branch, now=2 * ttl_s - 2).replica == home
    assert cluster.choose(request(tokens, Breakpoint(1024)), now=2 * ttl_s - 2).lease is None
    assert cluster.choose(branch, now=2 * ttl_s - 1).replica != home


def test_a_refused_breakpoint_is_no_lease():
    router, asked = Cluster().router, request(text(0, 2000), Breakpoint(1024), Breakpoint(2000))
    router.route([asked], 0)
    router.observe(Admitted(asked.id, 0, Usage(0, 0, 1024, 976)), 0)
    assert len(router.leases) == 1


@pytest.mark.parametrize("trouble", ["full", "down", "retired"])
def test_a_lease_lets_go_of_a_replica_that_cannot_serve(trouble):
    cluster, marked = Cluster(max_sequences=8), request(text(0, 2000), Breakpoint(2000))
    home = cluster.send(marked)
    {"full": lambda home: swamp(cluster, home, 8), "down": cluster.router.remove, "retired": cluster.router.retire}[
        trouble
    ](home)
    assert cluster.choose(marked).replica != home


def test_a_hot_lease_is_written_again_only_under_load_and_once_for_each_replica():
    cluster, system = Cluster(), text(0, 2048)

    def newcomer(seed):
        return request(system + text(seed, 100), Breakpoint(2048))

    assert len({cluster.send(newcomer(seed)) for seed in range(1, 30)}) == 1
    outcomes = [(cluster.send(newcomer(seed), finish=False), cluster.usage) for seed in range(30, 110)]
    writes = [index for index, (_, usage) in enumerate(outcomes) if not usage.cache_read_input_tokens]
    assert len(writes) == 3 and writes[0] == BUSY_SEQUENCES
    assert {replica for replica, _ in outcomes} == {0, 1, 2, 3}


def test_a_lone_conversation_never_moves():
    cluster, tokens = Cluster(), text(0, 30_000)
    assert len({cluster.send(request(tokens[:end])) for end in range(100, 30_000, 100)}) == 1


def test_a_key_keeps_prompts_together_that_share_nothing_and_only_within_its_tenant():
    cluster = Cluster()
    homes = {key: cluster.send(request(text(key, 3000), conversation_key=key)) for key in "abcd"}
    assert len(set(homes.values())) == 4
    for seed, key in enumerate("bbbbbbdcaab"):
        assert cluster.send(request(text(seed, 3000), conversation_key=key)) == homes[key]
    assert cluster.choose(request(text(99, 3000), conversation_key="b", tenant="other")).replica != homes["b"]


def test_a_longer_prefix_elsewhere_wins_over_a_key_even_by_one_block():
    cluster, system = Cluster(size=2), text(0, 16)
    holder = cluster.send(request(system))
    for _ in range(HOT_FORKS):  # the prefix then saves less than a key's head start
        cluster.send(request(system))
    assert cluster.send(request(text(1, 100), conversation_key="k")) != holder
    assert cluster.choose(request(system, conversation_key="k")).replica == holder


@pytest.mark.parametrize(("capacity", "finish"), [(10**6, False), (20_000, True)], ids=["busy", "full"])
def test_conversations_that_share_a_key_spread_with_the_load_and_each_stays_at_home(capacity, finish):
    cluster, system = Cluster(capacity=capacity), text(0, 512)
    prompts = [system + text(seed, 1000) for seed in range(1, 41)]
    homes = [cluster.send(request(each, conversation_key="k"), finish=finish) for each in prompts]
    assert all(7 <= homes.count(replica) <= 13 for replica in range(4))
    assert [cluster.choose(request([*each, 1], conversation_key="k")).replica for each in prompts] == homes


def test_keys_are_bounded_and_go_with_their_replica_or_a_flush(monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 3)
    router = Cluster().router
    asked = {key: request([1], conversation_key=key) for key in "abcd"}
    for replica, key in [(0, "a"), (1, "b"), (2, "c"), (3, "a"), (2, "d")]:
        router.keys.insert(asked[key], replica)
    assert [router.keys.find(each) for each in asked.values()] == [3, None, 2, 2]
    router.remove(2)
    assert [router.keys.find(each) for each in asked.values()] == [3, None, None, None]
    router.flush()
    assert not len(router.keys)


def test_a_new_router_adopts_what_a_replica_holds():
    before, after, public = Cluster(size=1), Cluster(), Breakpoint(304, "1h", "global")
    prompts = [text(0, 304) + text(seed, 50 * seed) for seed in range(1, 8)]
    requests = [
        request(each, public, Breakpoint(floor_to_block(len(each))), tenant=str(len(each) % 3)) for each in prompts
    ]
    for each in requests:
        before.send(each)
    after.router.adopt(2, holdings_of(before.contracts[0], now=100), now=1000)
    for each in requests:
        assert after.choose(each, 1199)[:2] == (2, each.breakpoints[-1].position)
        assert after.choose(each, 1199).lease.name == path_of(each).name(each.breakpoints[-1].position)
    assert after.choose(requests[0], 1200).lease.name == path_of(requests[0]).name(304)


@given(st.lists(st.tuples(st.sets(st.sampled_from([16, 32, 48, 64]), min_size=1), st.sampled_from([0, 200]))))
@settings(max_examples=30)
def test_with_checkpoints_the_router_knows_just_the_leases_that_the_replica_has(traffic):
    cluster, tokens, now = Cluster(size=1, checkpoint_slots=20), text(0, 70), 0
    for positions, wait in traffic:
        now += wait
        cluster.send(request(tokens, *map(Breakpoint, sorted(positions))), now)
        for point in map(Breakpoint, [16, 32, 48, 64]):
            asked = request(tokens, point)
            read = cluster.contracts[0].probe(tokens, [point], now=now, tenant="a").cache_read_input_tokens
            lease = cluster.choose(asked, now).lease
            assert (lease and lease.name) == (path_of(asked).name(read) if read else None)


def test_a_prompt_that_leaves_another_at_a_checkpoint_goes_where_that_is():
    cluster, tokens = Cluster(checkpoint_slots=20), text(0, 1000)
    cluster.send(request(text(1, 100)))
    home = cluster.send(request(tokens, checkpoints=(100, 998)))
    assert cluster.choose(request(tokens[:100] + text(2, 500)))[:2] == (home, 96)


def test_a_new_router_adopts_checkpoints_and_their_leases():
    before, after, tokens = Cluster(size=1, checkpoint_slots=20), Cluster(checkpoint_slots=20), text(0, 1000)
    before.contracts[0].cache.insert(tokens, Scope("a"), checkpoints=[100, 1000])
    before.send(marked := request(text(1, 400), Breakpoint(304)))
    after.router.adopt(2, holdings_of(before.contracts[0], now=0), now=0)
    assert after.choose(request(tokens[:100] + text(2, 500)))[:2] == (2, 96)
    assert after.choose(request([*tokens, 1]))[:2] == (2, 992)
    assert after.choose(marked).lease.name == path_of(marked).name(304)


@pytest.fixture(scope="module")
def chats():
    rng, ids, history, records = random.Random(0), itertools.count(1), {}, []
    for turn in range(300):
        blocks = history.setdefault(rng.randrange(30), [0])
        blocks.append(next(ids))
        lengths = {"input_length": 512 * len(blocks), "output_length": rng.randint(1, 80)}
        records.append({"timestamp": 300 * turn, "hash_ids": list(blocks), **lengths})
    return records


def test_the_simulator_sets_the_policy_beside_round_robin_and_a_pooled_cache(chats):
    result = simulate(chats, "200k", timed=True, replicas=4)
    prefix, round_robin, pooled = result.rows
    assert [row.routing for row in result.rows] == ["prefix", "round-robin", "pooled"]
    assert prefix.hit_rate >= 0.97 * pooled.hit_rate and round_robin.hit_rate < 0.8 * pooled.hit_rate
    assert 1 < max(prefix.timing.busiest.values()) < 1.3 and round_robin.timing.busiest["requests"] == 1
    assert "busiest" in repr(result) and "round-robin" in repr(result)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_choice_does_not_depend_on_which_replica_was_up_first(order):
    router = ReplicaRouter()
    for replica in order:
        router.add(replica, 10_000, 10)
    assert [router.route([request(text(seed, 100))], 0) for seed in range(3)] == [0, 1, 2]


@pytest.mark.slow
def test_skipping_quiet_steps_changes_no_result(chats, monkeypatch):
    (quick,) = simulate(chats, "60k", timed=True, replicas=2, routing="prefix").rows
    monkeypatch.setattr(simulated_replica, "_MAX_COAST", 0)
    (stepwise,) = simulate(chats, "60k", timed=True, replicas=2, routing="prefix").rows
    assert quick.hit_rate == stepwise.hit_rate
    assert quick.timing.ttft_p99_s == pytest.approx(stepwise.timing.ttft_p99_s)


@pytest.mark.parametrize("flags", [{"replicas": 2}, {"timed": True, "replicas": 0}, {"timed": True, "routing": "x"}])
def test_bad_flags_are_named(chats, flags):
    with pytest.raises(ConfigError, match=r"--replicas|--routing"):
        simulate(chats, "60k", **flags)


def test_a_new_conversation_goes_where_the_least_is_warm_not_where_the_least_was_sent():
    cluster, large, small = Cluster(size=2, capacity=10_000), text(0, 8000), text(1, 1000)
    crowded, busy = cluster.send(request(large)), cluster.send(request(small))
    assert crowded != busy and [cluster.send(request(small)) for _ in range(9)] == [busy] * 9
    assert cluster.choose(request(text(2, 4000))).replica == busy
    assert cluster.choose(request(large + text(3, 100))).replica == crowded


def test_the_same_picture_goes_to_the_same_replica_and_another_of_its_size_is_no_hit():
    cluster = Cluster()
    prompts = [[1, *unpack(image_keys(bytes([index]), 600)).tolist()] for index in range(4)]
    homes = [cluster.send(request(prompt, Breakpoint(600))) for prompt in prompts]
    assert len(set(homes)) == 4
    assert [cluster.send(request([*prompt, 2], Breakpoint(600))) for prompt in reversed(prompts)] == homes[::-1]
    assert cluster.usage.cache_read_input_tokens == 592
