"""The service and the step loop together, on the fake runner."""

import asyncio
import gc
import logging
import threading

import pytest

from radix import Breakpoint
from runtime import wire
from runtime.errors import EngineError, InvalidRequestError, OverloadedError
from runtime.prompt.replies.reader import ReplyReader
from runtime.scheduling.request import SamplingParams
from tests.support.engine import running
from tests.support.fake_runner import FakeRunner, expected_output


class GatedRunner(FakeRunner):
    """A step takes until the gate is open."""

    def __init__(self, **limits):
        super().__init__(**limits)
        self.gate = threading.Event()
        self.gate.set()
        self.in_step = threading.Event()

    def launch(self, step):
        self.in_step.set()
        assert self.gate.wait(60)
        return super().launch(step)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture(params=[1, 2])
def server(tiny_model, request):
    runner = GatedRunner(max_rows=2, steps_in_flight=request.param)
    with running(tiny_model, runner, max_queued_requests=1) as server:
        server.runner, server.records = runner, []
        server.service.observers.append(server.records.append)
        yield server
        assert server.settle().in_use == 0 and not runner.wrong
        assert not server.service._requests and not server.service._jobs


def test_a_failed_step_fails_its_job_and_no_later_one(server):
    server.runner.failures = 1
    with pytest.raises(EngineError, match="planted failure"):
        server.ask([1, 2, 3])
    admission, logprobs = server.ask([1, 2, 3])
    assert admission.cached_tokens == 0
    assert logprobs == expected_output([1, 2, 3], SamplingParams(max_new_tokens=3), 128)[1]
    assert [record.finish for record in server.records] == ["error", "length"]


def test_requests_that_keep_failing_do_not_stop_an_engine_that_works(server):
    for _ in range(10):
        server.runner.failures = 1
        with pytest.raises(EngineError, match="planted failure"):
            server.ask([1, 2, 3])
        assert server.settle().evictable == 0 == server.settle().running


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_an_engine_that_can_no_longer_compute_stops(tiny_model, caplog, steps_in_flight):
    runner = FakeRunner(steps_in_flight=steps_in_flight)
    with pytest.raises(EngineError, match="has stopped"), running(tiny_model, runner) as server:
        runner.failures = 10**9
        with pytest.raises(EngineError, match="planted failure"):
            server.ask([1, 2, 3])
        server.wait(asyncio.wait_for(server.service.stopped.wait(), 20))
    assert "cannot compute" in caplog.text


@pytest.mark.parametrize("part", ["explain", "flush"])
def test_a_bug_in_reading_one_job_fails_only_that_job(server, monkeypatch, part):
    with monkeypatch.context() as patch:
        patch.setattr(ReplyReader if part == "flush" else server.service._diagnostics._misses, part, None)
        with pytest.raises(EngineError, match="reading the reply failed"):
            server.ask([1, 2, 3])
    assert len(server.ask([1, 2, 3])[1]) == 3


def test_a_later_choice_gets_no_lease_that_the_first_was_refused(tiny_model):
    runner, marked = GatedRunner(max_rows=1), [Breakpoint(32)]

    async def scenario():
        runner.gate.clear()
        with await server.service.submit(server.job(list(range(100, 140)), marked, n=2)) as generation:
            assert (await generation.admission()).usage.shortfalls == ("over_budget",)
            release = asyncio.create_task(server.service.release("a"))
            await asyncio.sleep(0)
            runner.gate.set()
            assert await release == 1
            while await generation.next():
                pass

    with running(tiny_model, runner, lease_budget_tokens=32) as server:
        server.ask(list(range(40)), marked)
        server.wait(scenario())
        assert server.settle().leased == 0


def test_choices_share_one_prompt_and_one_record(server):
    admission, logprobs = server.ask(list(range(50)), n=3)
    assert (admission.cached_tokens, len(logprobs), server.settle().computed_tokens) == (0, 9, 50 + 2 + 3 * 2)
    assert [record.output_tokens for record in server.records] == [9]


def test_a_job_that_overflows_the_queue_is_refused_whole(server):
    async def scenario():
        server.runner.gate.clear()
        with await server.service.submit(server.job([1], params=SamplingParams(max_new_tokens=10**6))):
            overflowing = asyncio.create_task(server.service.submit(server.job([1, 2, 3], n=3)))
            await until(lambda: len(server.service._jobs) == 2)
            server.runner.gate.set()
            with pytest.raises(OverloadedError, match="max-queued-requests"):
                await overflowing

    server.wait(scenario())
    assert server.settle().waiting == 0 and "overloaded" in [record.finish for record in server.records]


@pytest.mark.parametrize(("max_rows", "step_tokens", "queue", "most"), [(2, 16, 1, 3), (8, 4, 2, 6), (3, 16, 0, 3)])
def test_a_job_is_served_or_told_that_it_can_never_fit(tiny_model, max_rows, step_tokens, queue, most):
    runner = FakeRunner(max_rows=max_rows, step_tokens=step_tokens)
    with running(tiny_model, runner, max_queued_requests=queue) as server:
        assert len(server.ask([1, 2, 3], n=most)[1]) == 3 * most
        with pytest.raises(InvalidRequestError, match=f"at most {most} sequences.*--max-queued-requests"):
            server.ask([1, 2, 3], n=most + 1)


def test_callers_that_leave_start_no_more_tokenizing_than_those_that_stay(server, monkeypatch, caplog):
    service, started, release = server.service, [], threading.Event()
    encode = service.codec.encode

    def slow_encode(prompt, tenant, *args):
        if tenant == "leaver":
            started.append(prompt)
            release.wait(60)
            raise InvalidRequestError("words of the prompt")
        return encode(prompt, tenant, *args)

    async def scenario():
        for number in range(20):
            caller = asyncio.create_task(service.count_tokens(server.job(str(number), tenant="leaver")))
            await until(lambda number=number: len(started) > min(number, 3))
            await service.stats()
            caller.cancel()
            await asyncio.wait([caller])
            assert len(started) <= 4
        assert await service.count_tokens(server.job("a", tenant="other")) == 1
        release.set()
        assert await service.in_worker("leaver", sum, [1, 2]) == 3

    monkeypatch.setattr(service.codec, "encode", slow_encode)
    try:
        server.wait(scenario())
    finally:
        release.set()
    gc.collect()
    assert sorted(started) == ["0", "1", "2", "3"] and "words of the prompt" not in caplog.text


def test_nothing_is_kept_for_a_tenant_whose_work_has_ended(server):
    for number in range(50):
        server.wait(server.service.count_tokens(server.job("a", tenant=str(number))))
    assert not server.service._worker_limit._shares


@pytest.mark.parametrize(("question", "command", "most"), [("tree", wire.GetTree, 1), ("stats", wire.GetStats, 4)])
def test_costly_questions_do_not_pile_up_between_two_steps(server, monkeypatch, question, command, most):
    service, sent = server.service, []
    send = service._link.send

    async def scenario():
        server.runner.gate.clear()
        with await service.submit(server.job([1])):
            await asyncio.to_thread(server.runner.in_step.wait, 60)
            for _ in range(20):
                caller = asyncio.create_task(getattr(service, question)())
                await asyncio.sleep(0.001)
                caller.cancel()
            server.runner.gate.set()
            assert sent.count(command) == most
            assert (await getattr(service, question)()).capacity

    monkeypatch.setattr(service._link, "send", lambda each: (sent.append(type(each)), send(each)))
    server.wait(scenario())


def test_an_id_is_the_tenants_own_and_is_free_again_after_an_abort(server):
    async def scenario():
        service, long = server.service, SamplingParams(max_new_tokens=100)
        server.runner.gate.clear()
        first = await service.submit(server.job([1], id="x", params=long))
        with pytest.raises(InvalidRequestError, match="in use"):
            await service.submit(server.job([1], id="x"))
        service.abort("b", "x")
        assert first.num_unfinished
        service.abort("a", "x")
        assert (await first.next())[0].finish.reason == "abort"
        server.runner.gate.set()

    server.wait(scenario())
    assert len(server.ask([1], id="x")[1]) == 3
    assert server.records[0].finish == "abort" and server.records[0].admission  # its bill is recorded all the same


def test_a_submission_that_is_cancelled_leaves_nothing_behind(server):
    async def scenario():
        server.runner.gate.clear()
        with await server.service.submit(server.job([1])):
            second = asyncio.create_task(server.service.submit(server.job([2])))
            await until(lambda: len(server.service._jobs) == 2)
            second.cancel()
            await asyncio.wait([second])
        server.runner.gate.set()

    server.wait(scenario())
    assert server.settle().running == 0 and [record.finish for record in server.records] == ["abort"] * 2


def test_the_log_line_has_the_hit_and_keeps_an_id_on_one_line(server, caplog):
    caplog.set_level(logging.INFO, "radixserve")
    for _ in range(2):
        server.ask(list(range(10)), id="a\nb")
    server.settle()
    assert "prompt=10 cached=9 (90%)" in caplog.messages[-1] and "\n" not in caplog.messages[-1]
