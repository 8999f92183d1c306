"""One scenario for each way in which schedulers are known to break. The harness checks every token and slot."""

import pytest

from radix import Breakpoint, Scope
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.scheduling.step import PENDING
from tests.support.fake_runner import GARBAGE
from tests.support.harness import Harness

overlap = pytest.mark.parametrize("steps_in_flight", [1, 2])


def text(length, first=0):
    return list(range(first, first + length))


def cached_tokens(harness):
    return harness.cache.stats().evictable


def test_a_queued_request_ends_once_by_abort_or_overflow():
    harness = Harness(Config(max_queued_requests=1), max_rows=1)
    running = harness.submit(text(10), 50)
    harness.step(2)
    queued, surplus = harness.submit(text(12)), harness.submit(text(12))
    harness.abort(queued)
    harness.abort(queued)
    harness.drain()
    assert [each.finish.reason for each in (running, queued, surplus)] == ["length", "abort", "overloaded"]


@pytest.mark.parametrize("chunks", range(6))
def test_an_abort_between_chunks_keeps_exactly_the_finished_ones(chunks):
    harness = Harness(step_tokens=4)
    first = harness.submit(text(20), 5)
    harness.step(chunks)
    harness.abort(first)
    kept = harness.cache.peek(text(20), Scope("a")).slots
    harness.runner.pool[[slot for slot in range(256) if slot not in kept]] = GARBAGE
    assert harness.run(text(20), 5).cached == min(4 * chunks, 19)


@overlap
@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("reason", ["length", "stop", "abort"])
def test_the_tree_gets_all_but_the_last_token(steps_in_flight, outputs, reason):
    harness = Harness(steps_in_flight=steps_in_flight)
    if reason == "length":
        outcome = harness.submit(text(10), outputs)
    elif reason == "stop":
        tokens = Harness().run(text(10), 3, seed=3).tokens
        assert len(set(tokens)) == 3
        outcome = harness.submit(text(10), 50, seed=3, stop_token_ids=frozenset([tokens[outputs - 1]]))
    else:  # as after a stop string, which is found some steps late
        outcome = harness.submit(text(10), 50)
        harness.step(6)
        harness.abort(outcome, outputs)
    harness.drain()
    assert (outcome.finish.reason, cached_tokens(harness)) == (reason, 10 + outputs - 1)


@overlap
def test_requests_that_end_in_their_prefill_step_give_back_their_rows(steps_in_flight):
    harness = Harness(steps_in_flight=steps_in_flight)
    long = harness.submit(text(5), 120)
    short = [harness.submit(text(3, first)) for first in range(50)]
    harness.step(60)
    assert all(each.finish for each in short) and not long.finish
    harness.drain()


@overlap
def test_a_failed_step_publishes_nothing(steps_in_flight):
    harness = Harness(steps_in_flight=steps_in_flight)
    harness.runner.failures = 1
    failed = harness.run(text(30), 3)
    assert failed.finish.reason == "error" and "planted failure" in failed.finish.message
    assert harness.run(text(30), 3).cached == 0


def test_a_hit_is_not_counted_as_evictable_memory():
    harness = Harness(capacity=100, context_length=100, step_tokens=64)
    harness.run(text(60))
    harness.submit(text(30, 500), 5)
    harness.step()
    assert harness.cache.stats()[1:] == (10, 60, 0, 30)
    outcome = harness.run(text(60) + text(30, 900))
    assert (outcome.finish.reason, outcome.cached) == ("length", 60)


@pytest.mark.parametrize("leased", [False, True])
def test_a_sequence_that_would_outgrow_the_pool_ends_at_the_context(leased):
    harness = Harness(
        Config(min_cacheable_tokens=16, lease_budget_tokens=192 * leased), capacity=64 + 192 * leased, context_length=64
    )
    for first in range(4 * leased):
        harness.run(text(48, 1000 * first + 1000), breakpoints=[Breakpoint(48)])
    assert harness.cache.stats().leased == 192 * leased
    outcome = harness.run(text(60), 20)
    assert (outcome.finish.reason, len(outcome.output)) == ("context", 4)


def test_a_budget_that_could_wedge_the_server_is_refused():
    with pytest.raises(ConfigError, match="at most 128"):
        Harness(Config(lease_budget_tokens=129))


@pytest.mark.parametrize("disabled", [False, True])
def test_a_prompt_that_is_not_stored_is_computed_once(disabled):
    harness = Harness(Config(disable_radix_cache=disabled, min_cacheable_tokens=16), step_tokens=4)
    outcome = harness.run(text(20), store=disabled, breakpoints=[Breakpoint(16)])
    assert (harness.scheduler.computed_tokens, harness.cache.stats().free, outcome.usage.input_tokens) == (20, 256, 20)


@overlap
@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("after", range(1, 12))
def test_a_retraction_at_any_step_leaves_the_stream_and_the_hit_as_they_were(steps_in_flight, store, after):
    harness = Harness(step_tokens=4, steps_in_flight=steps_in_flight)
    outcome = harness.submit(text(18), 12, seed=5, score_from=3, store=store)
    for _ in range(2):
        harness.step(after)
        for run in list(harness.scheduler._running.runs.values()):
            harness.scheduler._retract(run)
    harness.drain()
    assert outcome.finish.num_retractions and (outcome.cached, len(outcome.output)) == (0, 12)


@overlap
def test_memory_pressure_retracts_the_newest_and_all_finish(steps_in_flight):
    harness = Harness(capacity=128, steps_in_flight=steps_in_flight)
    outcomes = [harness.submit(text(10, 100 * i), 100) for i in range(4)]
    harness.drain()
    assert outcomes[0].finish.num_retractions == 0 < outcomes[-1].finish.num_retractions
    assert {each.finish.reason for each in outcomes} == {"length"}


@pytest.mark.parametrize("length", [1, 2, 16])
def test_a_whole_prompt_hit_computes_one_token(length):
    harness = Harness()
    harness.run(text(length))
    assert harness.run(text(length)).cached == length - 1
    assert (harness.scheduler.computed_tokens, cached_tokens(harness)) == (length + 1, length)
    assert harness.run(text(length)[: length // 2 + 1]).cached == length // 2


@pytest.mark.parametrize("start", [1, 7, 29])
def test_prompt_logprobs_cap_the_hit(start):
    harness = Harness()
    harness.run(text(30))
    outcome = harness.run(text(30), 0, score_from=start)
    assert (outcome.cached, len(outcome.scores)) == (start - 1, 30 - start)


def test_generated_tokens_are_reused():
    harness = Harness(capacity=512, context_length=256)
    reply = harness.run(text(100), 50).tokens
    assert harness.run(text(100) + reply + text(50)).cached == 149


def test_a_flush_spares_running_requests_and_forgets_their_kv():
    harness = Harness()
    running = harness.submit(text(20), 30, breakpoints=[Breakpoint(16)])
    harness.step(5)
    harness.scheduler.contract.flush()
    harness.drain()
    assert running.finish.reason == "length" and harness.cache.stats().free == 256
    assert harness.run(text(20)).cached == 0


@pytest.mark.parametrize(("policy", "order"), [("lpm", [2, 1, 0]), ("fcfs", [0, 1, 2])])
def test_the_policy_orders_admissions(policy, order):
    harness = Harness(Config(schedule_policy=policy), max_rows=1)
    harness.run(text(40))
    admitted = []
    harness.on_event = lambda outcome, event: admitted.append(outcome.request.id - 1)
    for shared in (0, 20, 40):
        harness.submit([*text(shared), 99])
    harness.drain()
    assert list(dict.fromkeys(admitted)) == order


def test_a_cold_request_is_not_passed_by_those_that_came_ten_seconds_later():
    harness = Harness(capacity=40_000, context_length=20_000, max_rows=1, step_tokens=20_000)
    harness.run(text(10_000))
    cold, hot = harness.submit([77_777] * 5), []
    while cold.cached is None:
        hot += [(harness.now, harness.submit([*text(10_000), len(hot) + i])) for i in range(2)]
        harness.step()
        harness.now += 2
    assert 0 < max(arrival for arrival, outcome in hot if outcome.finish) < 10


def test_one_tenants_flood_does_not_starve_another():
    harness = Harness(Config(max_queued_requests=20), max_rows=2)
    flood = [harness.submit(text(5, i), 5) for i in range(40)]
    harness.step()
    other = harness.submit(text(5), 5, tenant="b")
    harness.step(12)
    assert other.finish.reason == "length"
    assert sum(each.finish is not None and each.finish.reason == "overloaded" for each in flood) == 19
    harness.drain()


@pytest.mark.parametrize("limits", [{"capacity": 1024}, {"max_rows": 8, "capacity": 600}], ids=["rows", "memory"])
def test_long_replies_give_way_to_another_tenant(limits):
    harness = Harness(context_length=256, step_tokens=256, **limits)
    flood = [harness.submit(text(100, 1000 * i), 150) for i in range(4)]
    harness.step(20)
    other = harness.submit(text(150, 9000), 3, tenant="b")
    harness.step(3)
    assert other.cached is None and not harness.scheduler.num_retractions
    harness.now += 1
    harness.step(12)
    assert other.finish.reason == "length" and not any(each.finish for each in flood)
    assert harness.scheduler.num_retractions == 1
    harness.drain()


def test_a_long_prefill_holds_up_neither_short_prompts_nor_decodes():
    harness = Harness(capacity=4096, context_length=2048)
    harness.run(text(50, 5000))
    decoding = harness.submit([1], 500)
    long = harness.submit(text(1600, 10))
    harness.step(5)
    warm = harness.submit(text(55, 5000))
    harness.step()
    assert warm.output and len(decoding.output) == 6 and not long.output
    harness.drain()


@overlap
@pytest.mark.parametrize("abort_leader", [False, True])
def test_a_cold_prefix_is_computed_once(steps_in_flight, abort_leader):
    harness = Harness(capacity=4096, context_length=2048, max_rows=16, step_tokens=256, steps_in_flight=steps_in_flight)
    leader, *others = [harness.submit(text(1000) + text(10, 2000 + 10 * i)) for i in range(16)]
    harness.step(2)
    if abort_leader:
        harness.abort(leader)
    harness.drain()
    assert {each.finish.reason for each in others} == {"length"}
    lost = 256 * (abort_leader and steps_in_flight == 2)
    assert harness.scheduler.computed_tokens == 1160 - 10 * abort_leader + lost


@overlap
def test_those_who_waited_for_a_write_are_billed_a_read(steps_in_flight):
    harness = Harness(steps_in_flight=steps_in_flight)
    harness.run(text(64))  # the KV is there, but no entry
    outcomes = [harness.submit(text(64), breakpoints=[Breakpoint(64)]) for _ in range(3)]
    harness.drain()
    assert [each.usage.cache_read_input_tokens for each in outcomes] == [0, 64, 64]


def test_tenants_wait_for_each_other_only_on_an_equal_global_prefix():
    harness = Harness(capacity=1024, step_tokens=512)
    public = [Breakpoint(64, scope="global")]
    harness.submit(text(100), breakpoints=public)
    same = harness.submit(text(100), tenant="b", breakpoints=public)
    near = harness.submit([*text(63), 999], tenant="c", breakpoints=public)
    private = harness.submit(text(100), tenant="d")
    harness.launch()
    assert (same.cached, near.cached, private.cached) == (None, 0, 0)
    harness.drain()
    assert (same.cached, same.usage.cache_read_input_tokens) == (64, 64)


def test_a_queued_request_keeps_its_entry_past_the_deadline():
    harness = Harness(max_rows=1)
    harness.run(text(40), breakpoints=[Breakpoint(32)])
    harness.submit(text(10, 500), 100)
    harness.step()
    queued = harness.submit(text(40), breakpoints=[Breakpoint(32)])
    harness.now = 301
    harness.step()
    assert harness.scheduler.probe(queued.request, harness.now).usage.cache_read_input_tokens == 0
    harness.drain()
    assert (queued.usage.cache_read_input_tokens, queued.cached >= 32) == (32, True)


def test_a_step_is_planned_before_the_last_one_has_returned_unless_a_grammar_needs_its_token():
    harness = Harness(steps_in_flight=2)
    harness.submit([3, 4], 5, grammar="any")
    assert not harness.launch()
    harness.answer_masks()
    harness.submit([1, 2], 5)
    assert harness.launch() and harness.launch()
    assert harness.in_flight[1][0].tokens.tolist() == [PENDING]
    harness.drain()


def test_decodes_on_one_prefix_are_grouped():
    harness = Harness(capacity=1024, step_tokens=128)
    for own in range(3):
        harness.submit([*text(100), 200 + own], 10)
    harness.step(4)
    harness.launch()
    (group,) = harness.in_flight[0][0].shared_prefixes
    assert (group.length, group.entries.tolist()) == (100, [0, 1, 2])
