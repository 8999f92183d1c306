"""Drives the real scheduler on the fake runner and a virtual clock, and checks every event as it comes."""

from collections import deque
from dataclasses import dataclass, field

from radix import Scope, Usage, pack
from radix.contract.billing import effective, public_length
from radix.invariants import InvariantError, require
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Prewarm, Prewarmed, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler
from runtime.storage.store import Outcome as Copied
from tests.support.fake_grammars import FakeGrammars
from tests.support.fake_images import FakeEncoder, images_in
from tests.support.fake_runner import FakeRunner, PlantedError, expected_output
from tests.support.fake_storage import FakeStorage


@dataclass
class Outcome:
    """What a request must produce, and what it has got so far."""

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

    def take(self, event):
        match event:
            case Admitted():
                require(self.usage is None, "a request is billed once")
                require(event.usage.prompt_tokens == len(self.prompt), "a bill adds up to the prompt")
                require(event.cached_tokens < len(self.prompt), "a hit leaves a token to compute")
                self.cached = event.cached_tokens
                self.loaded = event.loaded_tokens
                self.usage = event.usage
            case Scored():
                self.scores += event.logprobs
            case Sampled():
                require(self.usage, "the bill comes before the output")
                require(self.scores == self.expected_scores, "prompt logprobs are those of a run with no cache")
                self.output.append(event.logprob)
                expected = self.expected_output[: len(self.output)]
                require(self.output == expected, "the output is that of a run with no cache")
            case Finished():
                self.finish = event
                if event.reason in ("stop", "length", "context"):
                    is_whole = self.scores == self.expected_scores and self.output == self.expected_output
                    require(is_whole, "a request that ends normally has got all of its output")


class Harness:
    def __init__(self, config=None, quotas=None, tiers=(), **limits):
        self.config = config or Config(min_cacheable_tokens=16, speculative_algorithm="none")
        self.runner = FakeRunner(**limits)
        self.limits = self.runner.info.limits
        self.scheduler = Scheduler(self.config, self.limits, quotas, tiers)
        self.storage = FakeStorage(self.runner, tiers)
        self.grammars = FakeGrammars(self.scheduler)
        self.encoder = FakeEncoder(self.scheduler)
        self.cache = self.scheduler.cache
        self.now = 0.0
        self.num_steps = 0
        self.num_requests = 0
        self.unfinished = {}
        self.prewarmed = {}  # how far each prewarm with an id has got, once it has ended
        self.in_flight = deque()
        self.on_event = lambda outcome, event: None
        self.on_plan = lambda: None
        self.on_step = lambda step, is_prewarm: None
        self.on_encode = lambda image, has_retracted: None  # after the plan that ordered it
        self.on_copy = lambda order, num_done, is_late: None  # just before the scheduler hears of it

    def submit(
        self,
        prompt,
        max_new_tokens=1,
        *,
        tenant="a",
        namespace="",
        breakpoints=(),
        checkpoints=(),
        output_recurs=True,
        store=True,
        **params,
    ):
        prompt = list(prompt)
        at_most = len(prompt) - 1 if self.limits.checkpoint_slots else None
        params = SamplingParams(max_new_tokens=max_new_tokens, **params)
        images = images_in(prompt, owner=self.num_requests)
        min_tokens = self.config.min_cacheable_tokens
        starts = [image.start for image in images]
        request = Request(
            id=self.num_requests,
            prompt=pack(prompt),
            params=params,
            tenant=tenant,
            namespace=namespace,
            images=images,
            breakpoints=effective(breakpoints, len(prompt), min_tokens, at_most=at_most, image_starts=starts),
            checkpoints=tuple(checkpoints),
            output_recurs=output_recurs,
            store=store,
        )
        self.num_requests += 1
        expected = expected_output(
            prompt, params, self.limits.context_length, images, is_bidirectional=self.runner.is_bidirectional
        )
        outcome = Outcome(request, prompt, *expected)
        self.unfinished[request.id] = outcome
        self.scheduler.submit(request, self.now)
        self._take_events()
        return outcome

    def prewarm(self, outcome, history, id=None, breakpoints=()):
        """Queue the history of a request's next turn."""
        request = outcome.request
        prewarm = Prewarm(
            history=pack(history),
            written=pack(outcome.prompt + outcome.tokens),
            num_prompt=len(outcome.prompt),
            scope=Scope(request.tenant, request.namespace, public_length(request.breakpoints)),
            checkpoints=request.checkpoints,
            breakpoints=tuple(breakpoints),
            images=images_in(history),
            id=id,
        )
        self.scheduler.prewarms.add(prewarm)
        self._take_events()

    def abort(self, outcome, num_output_tokens=None):
        self.scheduler.abort(outcome.request.id, num_output_tokens)
        self._take_events()

    def launch(self):
        """Plan and launch a step, if there is one and the runner has room for it."""
        if len(self.in_flight) == self.limits.steps_in_flight:
            return False
        num_retractions = self.scheduler.num_retractions
        step = self.scheduler.plan(self.now)
        for order in self.encoder.take_orders():
            self.on_encode(order.image, self.scheduler.num_retractions > num_retractions)
        self._take_events()
        self.order_copies()
        self.on_plan()
        if step:
            self.num_steps += 1
            self.on_step(step, step is self.scheduler.prewarms.step)
            self.in_flight.append((step, self._execute(step)))
        return bool(step)

    def _execute(self, step):
        """The result of a step, or the exception that fails it."""
        follows_a_failure = any(isinstance(result, Exception) for _, result in self.in_flight)
        try:
            result = self.runner.launch(step)()
        except PlantedError as error:
            result = error
        except (KeyError, IndexError, AssertionError):
            if not follows_a_failure:
                raise
            result = PlantedError()
        if follows_a_failure:
            # It ran on what the failed step left behind. That is allowed, since the scheduler must throw it away.
            self.runner.wrong.clear()
        if self.runner.wrong:
            raise InvariantError(self.runner.wrong[0])
        return result

    def complete(self):
        if self.in_flight:
            step, result = self.in_flight.popleft()
            self.scheduler.complete(step, result, self.now)
            self._take_events()

    def answer_masks(self, ids=None, *, fail=False):
        for id in self.grammars.due() if ids is None else ids:
            self.grammars.answer(id, fail=fail)
        self._take_events()

    def encode(self, *, fail=False):
        """Finish the oldest encode, if there is one."""
        if self.encoder.unanswered:
            self.encoder.answer(fail=fail)
            self._take_events()

    def order_copies(self):
        for order in self.scheduler.tiers.take_orders():
            self.storage.start(order)

    def copy(self, lane, *, fail=False):
        """Finish the oldest copy of a lane: a tier's name, or "load"."""
        self.deliver(self.storage.finish(lane, fail))

    def deliver(self, outcomes):
        for order, num_done, seconds, is_late in (Copied(*outcome) for outcome in outcomes):
            self.on_copy(order, num_done, is_late)
            self.scheduler.copied(order, num_done, seconds, self.now, is_late=is_late)
            self._take_events()

    def survey(self):
        """Let each tier report its room, as the real ones do every second."""
        self.deliver(self.storage.survey())

    def restore(self, crashed, *, power_cut=False):
        """Start from the disk that another harness has left."""
        self.now = crashed.now
        stored = self.storage.take_over(crashed.storage, power_cut=power_cut)
        self.scheduler.tiers.restore("disk", stored, self.now)

    def copy_all(self):
        """Finish every copy, or give it up if it hangs."""
        self.order_copies()
        while any(self.storage.lanes.values()):
            if lane := self.storage.busy_lane():
                self.copy(lane)
            else:
                self.deliver(self.storage.give_up())
            self.order_copies()
        is_waiting = any(tier.pending for tier in self.scheduler.tiers.stats())
        require(not is_waiting, "nothing waits for a tier that has failed or hangs")

    def step(self, count=1):
        for _ in range(count):
            while self.launch():
                pass
            self.complete()

    def drain(self, max_steps=20_000):
        """Run until every request and prewarm has ended, then make the idle check."""
        for _ in range(max_steps):
            self.encode()
            self.copy_all()
            self.answer_masks()
            if not (self.unfinished or self.in_flight or self.scheduler.prewarms or self.encoder.unanswered):
                break
            self.step()
        require(not self.unfinished, "every request ends")
        require(not self.scheduler.prewarms, "every prewarm ends")
        self.scheduler.check()
        in_use = self.scheduler.num_running or self.scheduler.num_waiting or self.cache.stats().in_use
        require(not self.grammars.outputs, "a request that has ended leaves nothing in its grammar's process")
        require(not self.scheduler.images.store.held_bytes, "an idle scheduler holds no features")
        require(not in_use, "an idle scheduler has no requests, and no slots in use")

    def run(self, *args, **kwargs):
        outcome = self.submit(*args, **kwargs)
        self.drain()
        return outcome

    def _take_events(self):
        for event in self.scheduler.take_events():
            if isinstance(event, Prewarmed):
                require(event.id not in self.prewarmed, "a prewarm ends once")
                self.prewarmed[event.id] = event.reached
                continue
            require(event.id in self.unfinished, "nothing follows a request's last event")
            outcome = self.unfinished[event.id]
            outcome.take(event)
            if outcome.usage and outcome.request.params.grammar:
                require(event.id in self.grammars.compiled, "a request gets no row until its grammar has compiled")
            if outcome.finish:
                del self.unfinished[event.id]
            self.on_event(outcome, event)
