"""No request waits on another's account for longer than it must, and none waits for ever."""

import pytest

from radix import Breakpoint
from runtime.config import Config
from runtime.scheduling.admission.preemption import GRACE_S
from tests.support.harness import Harness


def text(length, first=0):
    return list(range(first, first + length))


def with_a_large_prompt_waiting(config=None, reply=100):
    """The pool has room for small requests beside the first, but not for the large one."""
    harness = Harness(config, capacity=600, context_length=300, max_rows=8, step_tokens=300)
    for first in 1000, 2000:
        harness.submit(text(180, first), reply, tenant=f"first-{first}")
    harness.step()
    large = harness.submit(text(290, 3000), 2, tenant="large")
    harness.step(2)
    assert large.cached is None
    return harness, large


@pytest.mark.parametrize("tenant", ["other", "first-1000", "large"])
def test_a_small_prompt_passes_a_large_one_that_does_not_fit(tenant):
    harness, large = with_a_large_prompt_waiting()
    harness.now += 60
    small = harness.submit(text(10), 3, tenant=tenant)
    harness.step(3)
    assert small.finish.reason == "length" and large.cached is None
    harness.drain()
    assert not harness.scheduler.num_retractions


def test_with_fcfs_only_other_tenants_pass():
    harness, _ = with_a_large_prompt_waiting(Config(schedule_policy="fcfs"))
    own, other = [harness.submit(text(10), 3, tenant=tenant) for tenant in ("large", "other")]
    harness.step(3)
    assert other.finish and own.cached is None
    harness.drain()


@pytest.mark.slow
@pytest.mark.parametrize("tenants", [["b"], ["b", "c", "d"], ["large"]])
@pytest.mark.parametrize("reply", [5, 150])
@pytest.mark.parametrize("leased", [False, True])
def test_a_stream_of_small_prompts_does_not_starve_a_large_one(tenants, reply, leased):
    harness, large = with_a_large_prompt_waiting(reply=20)
    points = [Breakpoint(16)] * leased
    for step in range(60):
        harness.submit(text(60, 10_000 + 100 * step), reply, tenant=tenants[step % len(tenants)], breakpoints=points)
        harness.step()
        harness.now += GRACE_S / 10
    assert large.finish, "the first two ended after 20 steps, and the grace is 10 more"
    if reply == 5:
        assert not harness.scheduler.num_retractions, "short replies end within the grace"
    harness.drain()


def test_those_that_gave_way_do_not_come_back_ahead_of_the_one_that_they_passed():
    harness, large = with_a_large_prompt_waiting()
    for first in 10_000, 20_000, 30_000:
        harness.submit(text(30, first), 250, tenant="large")
    while not harness.scheduler.num_retractions:
        harness.step()
    waiting = harness.scheduler._waiting.candidates({"large": 0}, closed=())
    assert next(waiting).request.id == large.request.id
    harness.drain()


def test_a_tenants_new_requests_do_not_pass_its_retracted_one():
    harness = Harness(capacity=200, context_length=200, step_tokens=64)
    for first in 1000, 2000:
        harness.submit(text(20, first), 170)
    while not harness.scheduler.num_retractions:
        harness.step()
    own, other = [harness.submit(text(3), 2, tenant=tenant) for tenant in "ab"]
    harness.step(3)
    assert other.finish and own.cached is None
    harness.drain()


def test_nobody_is_retracted_in_vain():
    """The tenant with more requests holds too little memory to make room."""
    harness, large = with_a_large_prompt_waiting()
    small = [harness.submit(text(3, first), 20, tenant="busy") for first in (10, 20, 30)]
    for _ in range(20):
        harness.step()
        harness.now += GRACE_S
    assert all(each.finish for each in small) and large.cached is None and not harness.scheduler.num_retractions
    harness.drain()


def test_tenants_with_equally_many_requests_running_take_turns():
    harness = Harness(max_rows=1)
    flood = [harness.submit(text(5, 10 * i)) for i in range(20)]
    harness.step()
    harness.now += 1
    late = harness.submit(text(5), tenant="b")
    harness.step(2)
    assert late.finish and sum(each.finish is not None for each in flood) == 2
    harness.drain()


def test_one_tenants_deferred_requests_hide_nobody():
    harness = Harness(capacity=4096, context_length=2048, max_rows=4)
    harness.submit(text(5, 9000), 50, tenant="b")
    harness.submit(text(5, 9100), 50, tenant="b")
    harness.step()
    for _ in range(300):  # all wait for the first to compute their prefix
        harness.submit(text(1000))
    small = harness.submit(text(3, 5000), tenant="b")
    harness.step(2)
    assert small.finish


def test_the_stats_count_queued_tokens_with_and_without_their_hits():
    harness = Harness(max_rows=1)
    harness.submit(text(40), 50)
    harness.step(4)
    harness.submit(text(50))
    harness.submit(text(7, 500))
    assert harness.scheduler.count_waiting_tokens() == (57, 17)

    harness = Harness(step_tokens=16)
    harness.submit(text(40))
    harness.step()
    assert harness.scheduler.count_waiting_tokens() == (0, 24)
