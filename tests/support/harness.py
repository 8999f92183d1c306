"""Drives the real scheduler on the fake runner and a virtual clock, and checks every event as it comes."""

from collections import deque
from dataclasses import dataclass, field

from radix import Usage, pack
from radix.contract.billing import effective
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner, expected_output
from tests.support.fake_storage import FakeStorage


@dataclass
class Outcome:
    request: Request
    prompt: list
    expected_scores: list
    expected_output: list
    cached: int | None = None
    loaded: dict | None = None
    usage: Usage | None = None
    scores: list = field(default_factory=list)
    output: list = field(default_factory=list)
    finish: Finished | None = None

    @property
    def tokens(self):
        return [logprob.token for logprob in self.output]


class Harness:
    def __init__(self, config=None, quotas=None, tiers=(), **limits):
        self.config = config or Config(min_cacheable_tokens=16)
        self.runner = FakeRunner(**limits)
        self.limits = self.runner.info.limits
        self.scheduler = Scheduler(self.config, self.limits, quotas, tiers)
        self.storage = FakeStorage(self.runner)
        self.cache = self.scheduler.cache
        self.now = 0.0
        self.num_steps = 0
        self.num_requests = 0
        self.unfinished = {}
        self.in_flight = deque()
        self.on_event = lambda outcome, event: None

    def submit(self, prompt, max_new_tokens=1, *, tenant="a", namespace="", breakpoints=(), store=True, **params):
        prompt, params = list(prompt), SamplingParams(max_new_tokens=max_new_tokens, **params)
        request = Request(
            id=self.num_requests,
            prompt=pack(prompt),
            params=params,
            tenant=tenant,
            namespace=namespace,
            breakpoints=effective(breakpoints, len(prompt), self.config.min_cacheable_tokens),
            store=store,
        )
        self.num_requests += 1
        outcome = Outcome(request, prompt, *expected_output(prompt, params, self.limits.context_length))
        self.unfinished[request.id] = outcome
        self.scheduler.submit(request, self.now)
        self._take_events()
        return outcome

    def abort(self, outcome, num_output_tokens=None):
        self.scheduler.abort(outcome.request.id, num_output_tokens)
        self._take_events()

    def launch(self):
        """Plan and launch a step, if there is one and the runner has room for it."""
        if len(self.in_flight) == self.limits.steps_in_flight:
            return False
        step = self.scheduler.plan(self.now)
        self._take_events()
        self.order_copies()
        if step:
            self.num_steps += 1
            num_wrong = len(self.runner.wrong)
            try:
                result = self.runner.launch(step)()
            except (RuntimeError, KeyError, IndexError, AssertionError) as error:
                assert "planted" in str(error) or self._after_failure(), error
                result = RuntimeError("planted failure")
            if self._after_failure():
                del self.runner.wrong[num_wrong:]  # it ran on a failed step's leavings, and must be thrown away
            assert not self.runner.wrong
            self.in_flight.append((step, result))
        return bool(step)

    def _after_failure(self):
        return any(isinstance(result, Exception) for _, result in self.in_flight)

    def complete(self):
        if self.in_flight:
            step, result = self.in_flight.popleft()
            self.scheduler.complete(step, result, self.now)
            self._take_events()

    def order_copies(self):
        for order in self.scheduler.tiers.take_orders():
            self.storage.start(order)

    def copy(self, lane, *, fail=False):
        """Finish the oldest copy of a lane: a tier's name, or "load"."""
        if outcome := self.storage.finish(lane, fail):
            self.scheduler.copied(*outcome, self.now)
            self._take_events()

    def copy_all(self):
        self.order_copies()
        while lane := self.storage.busy_lane():
            self.copy(lane)
            self.order_copies()

    def step(self, count=1):
        for _ in range(count):
            while self.launch():
                pass
            self.complete()

    def drain(self, max_steps=20_000):
        """Run until every request has ended, then make the idle check."""
        for _ in range(max_steps):
            self.copy_all()
            if not self.unfinished and not self.in_flight:
                break
            self.step()
        assert not self.unfinished, "requests are stuck"
        self.scheduler.check()
        assert self.scheduler.num_running == self.scheduler.num_waiting == self.cache.stats().in_use == 0
        assert not self.scheduler.contract._claims, "a request has ended, but still holds its entry or its budget"

    def run(self, *args, **kwargs):
        outcome = self.submit(*args, **kwargs)
        self.drain()
        return outcome

    def _take_events(self):
        for event in self.scheduler.take_events():
            outcome = self.unfinished[event.id]  # nothing follows a request's last event
            match event:
                case Admitted():
                    assert outcome.usage is None and event.usage.prompt_tokens == len(outcome.prompt)
                    assert event.cached_tokens < len(outcome.prompt)
                    outcome.cached, outcome.loaded, outcome.usage = (
                        event.cached_tokens,
                        event.loaded_tokens,
                        event.usage,
                    )
                case Scored():
                    outcome.scores += event.logprobs
                case Sampled():
                    assert outcome.usage and outcome.scores == outcome.expected_scores
                    assert event.logprob == outcome.expected_output[len(outcome.output)]
                    outcome.output.append(event.logprob)
                case Finished():
                    outcome.finish = event
                    del self.unfinished[event.id]
                    if event.reason in ("stop", "length", "context"):
                        assert (outcome.scores, outcome.output) == (outcome.expected_scores, outcome.expected_output)
            self.on_event(outcome, event)
