"""How requests wait for their grammars. The tests play the part of the grammars' processes."""

from radix import pack
from runtime.config import Config
from runtime.errors import InvalidRequestError
from runtime.scheduling.masks import FirstMask, Masked, NextMask, NoMoreMasks
from runtime.scheduling.request import Finished, Request, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, StepResult
from tests.support.harness import Harness

LARGE = "x" * 20_000


def scheduler_with(*grammars, max_rows=4):
    """Each is a (tenant, grammar), and its place is its id."""
    scheduler = Scheduler(
        Config(speculative_algorithm="none"),
        Limits(capacity=1024, context_length=64, max_rows=max_rows, step_tokens=64),
    )
    for id, (tenant, grammar) in enumerate(grammars):
        params = SamplingParams(grammar=grammar)
        scheduler.submit(Request(id=id, prompt=pack([id]), params=params, tenant=tenant, namespace=""), 0)
    return scheduler


def run(scheduler):
    step = scheduler.plan(0)
    scheduler.complete(step, StepResult([5] * len(step.sampled)), 0)
    return step


def ordered(scheduler):
    scheduler.plan(0)
    return [order.id for order in scheduler.masks.take_orders() if isinstance(order, FirstMask)]


def test_a_grammar_that_compiles_holds_no_row_and_a_late_mask_holds_up_no_step():
    scheduler = scheduler_with(("a", "g"), ("a", None), max_rows=2)
    assert len(run(scheduler).rows) == 1 and scheduler.num_waiting == 1
    assert scheduler.masks.take_orders() == [FirstMask(0, "a", "g")]
    scheduler.masked(0, Masked([b"1"]))
    assert run(scheduler).masks == {1: b"1"}
    assert scheduler.masks.take_orders() == [NextMask(0, [5])]
    assert len(run(scheduler).rows) == 1
    scheduler.masked(0, Masked([b"2"]))
    assert run(scheduler).masks == {1: b"2"}


def test_a_failure_ends_the_request_and_a_mask_after_its_end_is_dropped():
    scheduler = scheduler_with(("a", "g"))
    assert ordered(scheduler) == [0]
    scheduler.masked(0, InvalidRequestError("why"))
    scheduler.masked(0, Masked([b"1"]))
    assert scheduler.take_events() == [Finished(0, "invalid", "why")]
    assert scheduler.masks.take_orders() == [NoMoreMasks(0)]
    scheduler.check()


def test_large_grammars_keep_neither_small_ones_nor_other_tenants_waiting():
    flood = [("a", f"{LARGE}{i}") for i in range(48)]
    scheduler = scheduler_with(*flood, ("a", "small"), ("b", LARGE))
    assert sorted(ordered(scheduler)) == [0, 1, 2, 3, 48, 49]
    assert ordered(scheduler) == []
    scheduler.abort(1)
    assert ordered(scheduler) == [4]


def test_requests_with_one_grammar_share_its_place_and_tenants_share_a_limit():
    assert len(ordered(scheduler_with(*[("a", LARGE)] * 30))) == 30
    many = [(f"tenant{i // 4}", f"{LARGE}{i}") for i in range(80)]
    tenants = [many[id][0] for id in ordered(scheduler_with(*many))]
    assert len(tenants) == 16 == len(set(tenants))


def test_a_compiled_request_starts_however_many_that_wait_for_its_place_rank_before_it():
    harness = Harness(capacity=4000, context_length=200, max_rows=4, step_tokens=64)
    cached = harness.run([7] * 100).prompt
    compiled = [harness.submit([index], grammar=f"early {index}") for index in range(4)]
    harness.step()
    for index in range(260):
        harness.submit([*cached, 1], grammar=f"late {index}")
    harness.answer_masks()
    harness.step()
    assert all(outcome.finish for outcome in compiled)
