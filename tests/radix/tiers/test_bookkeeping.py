"""The scheduler with tiers whose copies finish, or fail, when the test says so."""

from dataclasses import replace
from itertools import chain, repeat

import pytest

from radix import Breakpoint
from radix.tiers.copies import TierSpec
from runtime.config import Config
from runtime.errors import ConfigError
from tests.support.harness import Harness


def text(length, first=0):
    return list(range(first, first + length))


def tiered(host=1000, disk=0, config=None, **limits):
    tiers = [TierSpec(name, size, 16) for name, size in (("host", host), ("disk", disk)) if size]
    return Harness(config, tiers=tiers, **{"capacity": 100, "context_length": 100} | limits)


def push_out(harness):
    harness.cache.evict(harness.limits.capacity)
    assert harness.cache.stats().free == harness.limits.capacity


@pytest.mark.parametrize("length", [2, 16, 40])
def test_a_prompt_comes_back_from_the_fastest_tier_that_has_it(length):
    harness = tiered(host=50, disk=1000)
    harness.run(text(length))
    push_out(harness)
    assert harness.run(text(length)).loaded == {"host": length - 1}
    harness.run(text(50, 500))
    push_out(harness)
    outcome = harness.run(text(length))
    assert (outcome.cached, outcome.loaded) == (length - 1, {"disk": length - 1})


def test_a_slow_load_stalls_no_decode_and_is_made_once():
    harness = tiered(capacity=200)
    harness.run(text(40))
    push_out(harness)
    decoding = harness.submit([900], 30)
    loading = [harness.submit([*text(40), 700 + i]) for i in range(3)]
    harness.step(10)
    assert len(decoding.output) == 10 and len(harness.storage.lanes["load"]) == 1 and not loading[0].usage
    harness.drain()
    assert [(each.cached, each.loaded) for each in loading] == [(40, {"host": 40}), (40, {}), (40, {})]


@pytest.mark.parametrize("lane", ["host", "load"])
@pytest.mark.parametrize("race", ["evict", "abort", "split", "recompute", "flush"])
def test_a_copy_in_flight_keeps_its_slots(lane, race):
    harness = tiered()
    if lane == "load":
        harness.run(text(40))
        push_out(harness)
    first = harness.submit(text(40), 9)
    harness.step(4)
    assert harness.storage.lanes[lane]
    if race == "abort":
        harness.abort(first)
    elif race == "split":
        harness.submit([*text(7), 99])
    elif race == "recompute":
        harness.submit(text(40), score_from=1)
    elif race == "flush":
        harness.scheduler.tiers.flush()
    harness.submit(text(30, 300), 9)
    harness.step(20)
    harness.cache.evict(100)
    harness.drain()
    push_out(harness)
    assert harness.run(text(40)).finish.reason == "length"  # the harness has compared every slot and token


@pytest.mark.parametrize("host", [80, 1000])
def test_two_loads_that_do_not_fit_together_both_finish(host):
    harness = tiered(host)
    for first in 0, 500:
        harness.run(text(40, first))
    push_out(harness)
    outcomes = [harness.submit(text(80, first)) for first in (0, 500)]
    harness.drain()
    assert [each.finish.reason for each in outcomes] == ["length"] * 2 and outcomes[0].cached == 40


def test_leases_outgrow_the_device_and_survive_a_flood():
    harness = tiered(host=800)
    assert harness.scheduler.contract.budget_tokens == 400
    marked = [text(64, 100 * i) for i in range(6)]
    for prompt in marked:
        assert harness.run(prompt, breakpoints=[Breakpoint(64)]).usage.cache_creation_input_tokens == 64
    harness.run(text(64, 900))
    for i in range(50):
        harness.run(text(90, 1000 + 100 * i))
    for prompt in marked:
        outcome = harness.run(prompt, breakpoints=[Breakpoint(64)])
        assert (outcome.usage.cache_read_input_tokens, outcome.cached) == (64, 63)
    assert harness.run(text(64, 900)).cached == 0


def test_a_budget_beyond_the_largest_tier_is_refused():
    with pytest.raises(ConfigError, match="at most 1000"):
        tiered(config=Config(lease_budget_tokens=1001))


def test_a_lease_stays_on_the_device_until_it_is_copied():
    harness = tiered()
    harness.submit(text(64), breakpoints=[Breakpoint(64)])
    harness.step(6)
    waiting = harness.submit(text(90, 500))
    harness.step(5)
    assert harness.cache.evict(100) == 0 and not waiting.usage
    harness.drain()
    assert harness.run(text(64), breakpoints=[Breakpoint(64)]).cached == 63


@pytest.mark.parametrize("lane", ["host", "load"])
def test_a_lease_whose_copy_fails_is_recomputed_and_billed_as_a_read(lane):
    harness = tiered()
    copy = harness.copy
    harness.copy = lambda which: copy(which, fail=which == lane)
    harness.run(text(64), breakpoints=[Breakpoint(64)])
    harness.run(text(99, 500))
    outcome = harness.run(text(64), breakpoints=[Breakpoint(64)])
    assert outcome.usage.cache_read_input_tokens == 64 and outcome.cached < 63


def test_a_tier_that_is_slower_than_the_model_is_passed_over():
    harness = tiered(host=5000, capacity=400, context_length=400, step_tokens=400)
    harness.storage.seconds_per_token = 1.0
    harness.submit(text(300))
    harness.launch()
    harness.now += 3
    harness.drain()
    push_out(harness)
    assert harness.run(text(300)).cached == 299  # a tier is trusted until it has been measured
    push_out(harness)
    assert harness.run(text(300)).cached == 0


def test_a_request_that_does_not_store_reads_but_writes_to_no_tier():
    harness = tiered(disk=1000)
    harness.run(text(32))
    push_out(harness)
    before = harness.scheduler.tiers.stats()
    assert harness.run(text(60), 5, store=False).cached == 32
    assert harness.scheduler.tiers.stats() == before and harness.cache.stats().evictable == 32


def test_tiers_keep_owners_apart():
    harness, public = tiered(), [Breakpoint(32, scope="global")]
    harness.run(text(60), breakpoints=public)
    for prompt, breakpoints, hit in [(text(60), public, 32), (text(60), [], 0), ([*text(31), 999], public, 0)]:
        push_out(harness)
        assert harness.run(prompt, tenant="b", breakpoints=breakpoints, store=False).cached == hit


@pytest.mark.parametrize("rival", ["running", "loading"])
def test_unleased_copies_in_use_give_way_to_a_lease(rival):
    harness = tiered(host=210, capacity=200, context_length=200)
    marked = [text(48, 100 * i) for i in range(2)]
    harness.run(marked[0], breakpoints=[Breakpoint(48)])
    harness.run(text(130, 500))
    if rival == "loading":
        push_out(harness)
    harness.submit(text(130, 500), 20)
    harness.submit(marked[1], breakpoints=[Breakpoint(48)])
    for _ in range(10):
        harness.step()
        harness.copy("host")
    harness.drain()
    push_out(harness)
    assert [harness.run(prompt, breakpoints=[Breakpoint(48)]).cached for prompt in marked] == [47, 47]


def durable(disk, host=0, after=None):
    tiers = [TierSpec("host", host, 16)] * bool(host) + [TierSpec("disk", disk, 16, durable=True)]
    harness = Harness(tiers=tiers, capacity=400, context_length=100)
    if after:
        harness.restore(after)
    return harness


@pytest.mark.parametrize("host", [0, 2000])
def test_a_disk_that_is_not_the_largest_tier_brings_leases_back(host):
    first = durable(200, host)
    first.run(text(64), breakpoints=[Breakpoint(64)])
    for i in range(10):
        first.run(text(90, 1000 + 100 * i))
    second = durable(200, host, after=first)
    for i in range(10):
        second.run(text(90, 3000 + 100 * i))
    outcome = second.run(text(64), breakpoints=[Breakpoint(64)])
    assert (outcome.usage.cache_read_input_tokens, outcome.loaded) == (64, {"disk": 63})


def test_a_restored_lease_that_was_partly_loaded_frees_the_device_when_it_ends():
    first = durable(200)
    first.run(text(64), breakpoints=[Breakpoint(64)])
    second = durable(200, after=first)
    assert second.run(text(21), store=False).cached == 20 == second.cache.stats().leased
    second.scheduler.contract.release("a")
    push_out(second)


def test_a_disk_that_has_shrunk_below_its_leases_keeps_to_its_size():
    first = durable(200)
    first.run(text(96), breakpoints=[Breakpoint(96)])
    second = durable(50, after=first)
    second.drain()
    assert second.storage.used("disk") == 48


def test_a_lease_on_the_head_of_a_long_chunk_does_not_keep_its_tail():
    harness = Harness(tiers=[TierSpec("host", 400, 128)], capacity=128, step_tokens=128)
    marked = [text(16, 200 * i) for i in range(12)]
    for prompt in marked:
        harness.run(prompt + text(100, 5000))
        assert harness.run(prompt, breakpoints=[Breakpoint(16)]).usage.cache_creation_input_tokens == 16
    push_out(harness)
    assert [harness.run(prompt, breakpoints=[Breakpoint(16)]).cached for prompt in marked] == [15] * 12


def failing(**limits):
    """A harness whose host tier fails each write for which `harness.fails()` is true: at first, all."""
    harness = tiered(**limits)
    harness.fails = lambda: True
    copy = harness.copy
    harness.copy = lambda lane: copy(lane, fail=lane == "host" and harness.fails())
    return harness


def test_leases_whose_writes_fail_stay_on_the_device_but_leave_room_for_a_longest_sequence():
    harness = failing(capacity=170)
    marked = [text(32, 100 * i) for i in range(3)]
    for prompt in marked:
        harness.submit(prompt, breakpoints=[Breakpoint(32)])
    harness.step(10)  # all are granted before the first failure is known
    harness.drain()
    assert harness.run(text(99, 1000)).finish.reason == "length"
    harness.cache.evict(170)
    assert 64 <= harness.cache.stats().leased <= 70
    assert [harness.run(prompt, breakpoints=[Breakpoint(32)]).cached for prompt in marked[:2]] == [31, 31]

    harness.fails = lambda: False
    for _ in range(2):  # the first lets them be written, and the second lets them go
        harness.survey()
        harness.drain()
    push_out(harness)
    assert harness.run(marked[0]).loaded == {"host": 31}


def test_a_public_lease_stays_whole_if_only_its_first_write_fails():
    harness = failing(capacity=400, step_tokens=64)
    harness.fails = chain([True], repeat(False)).__next__
    marked = [Breakpoint(48, scope="global")]
    harness.run(text(48), breakpoints=marked)
    harness.cache.evict(400)
    assert harness.scheduler.cache.stats().leased == 48


def test_a_chunk_stays_if_its_replacement_cannot_be_written():
    harness = Harness(tiers=[TierSpec("host", 400, 128)], capacity=128, step_tokens=128)
    harness.run(text(100))
    harness.submit(text(100), breakpoints=[Breakpoint(16)])
    harness.step()
    harness.copy("host", fail=True)
    harness.drain()
    push_out(harness)
    assert harness.run(text(100)).cached == 99


def test_chunks_that_overlap_after_a_crash_are_all_used():
    first = durable(900)
    first.run(text(40))
    second = durable(900)
    second.run(text(8))
    second.run(text(48))  # its chunks start at 0, 8, 16 and 32
    first.storage.chunks |= {
        ("disk", 100 + id): (replace(write, chunk=replace(write.chunk, id=100 + id)), kv)
        for (_, id), (write, kv) in second.storage.chunks.items()
        if write.chunk.start != 8
    }
    assert durable(900, after=first).run(text(49)).loaded == {"disk": 48}
