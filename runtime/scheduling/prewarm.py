"""Computes the histories of turns that are yet to come, while no request runs or waits.

- A prewarm is no request. It has no bill, no lease and no place in the queue, and writes to no tier.
- One runs at a time, with one short step in flight. So a request that arrives waits for that step at most.
- It is paused by closing its sequence, which leaves what it has computed in the tree, with a checkpoint if the model
  needs one. It goes on from there as any hit would.
- It takes unused slots, then those of the old reply, then stale ones, and last those of the prompt's rewritten end.
  When none is left, it ends where it is.
- It has no image's file. So it ends before the first image that is not cached, unless the features are at hand.
"""

from collections.abc import Callable

from radix.cache import RadixCache, count_unused_slots
from radix.contract.billing import floor_before_hashes
from radix.contract.claims import Claim
from radix.prewarm_eviction import PrewarmEviction, resident_length
from radix.sequence import close_ahead_of_use, recurrent_states_of, states_of
from radix.tokens import WIDTH, Scope, common_length
from runtime.scheduling.admission.deferral import WORTH_WAITING_TOKENS
from runtime.scheduling.admission.hits import device_hit
from runtime.scheduling.batching import StepBuilder
from runtime.scheduling.chunks import cut_before_image, least_chunk
from runtime.scheduling.fair_queue import FairQueue
from runtime.scheduling.image_features import FeatureStore
from runtime.scheduling.image_spans import with_features_from
from runtime.scheduling.pacing import Pace
from runtime.scheduling.request import Prewarm, Prewarmed, Request, SamplingParams
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import Limits, Step, StepResult

MAX_QUEUED = 64
STEP_S = 0.05
LEAST_STEP_TOKENS = 16  # at position 0. A step with fewer is hardly quicker, since it must read the weights
STEPS_IN_A_TURN = 32  # then the others that are queued go first

_ROW = 0  # no request has a row while a prewarm runs
_FAR = 2**31  # as a doubling position: a token costs the same everywhere


class _Task:
    """A prewarm, with what follows from it."""

    def __init__(self, prewarm: Prewarm, *, has_checkpoints: bool) -> None:
        self.prewarm = prewarm
        self.scope = prewarm.scope
        self.length = len(prewarm.history) // WIDTH
        self.fork = common_length(prewarm.history, prewarm.written)  # where the rewrite starts
        image_starts = [image.start for image in prewarm.images]
        stops = [floor_before_hashes(position, self.length + 1, image_starts) for position in prewarm.breakpoints]
        self.stops = stops if has_checkpoints else []  # it pauses at each, which leaves a checkpoint
        self.end = self.length  # or the start of an image that it cannot compute
        self.reached = 0  # where its last step ended
        self.is_dropped = False  # it only waits for its step in flight

    def is_overtaken_by(self, request: Request) -> bool:
        """Is that its conversation's next turn? It is if it has the start of the rewrite, whatever follows."""
        start = self.prewarm.history[: (self.fork + WORTH_WAITING_TOKENS) * WIDTH]
        is_same_owner = (request.tenant, request.namespace) == (self.scope.tenant, self.scope.namespace)
        return is_same_owner and request.prompt.startswith(start)


class Prewarms:
    """The scheduler calls `plan` while it is idle, and `pause` before it admits anyone."""

    def __init__(
        self, cache: RadixCache, limits: Limits, features: FeatureStore, report: Callable[[Prewarmed], None]
    ) -> None:
        self.computed_tokens = 0
        self.step: Step | None = None  # in flight
        self._cache = cache
        self._limits = limits
        self._features = features
        self._report = report
        self._eviction = PrewarmEviction(cache)
        self._builder = StepBuilder(cache)
        self._pace = Pace(limits.doubling_position or _FAR, STEP_S, LEAST_STEP_TOKENS)
        self._queue: FairQueue[_Task] = FairQueue(MAX_QUEUED)
        self._task: _Task | None = None  # the one whose turn it is
        self._steps_left = 0  # of that turn
        self._run: RunningRequest | None = None  # its open sequence, unless it is paused
        self._planned_at = 0.0
        self._work = 0.0  # of the step in flight, as `Pace` counts it

    def __len__(self) -> int:
        return len(self._queue) + bool(self._task)

    @property
    def holds_slots(self) -> bool:
        return self._run is not None

    def add(self, prewarm: Prewarm) -> None:
        task = _Task(prewarm, has_checkpoints=bool(self._limits.checkpoint_slots))
        is_private = task.scope.public_length <= task.fork  # or it would write where other tenants read
        fits = task.length < self._limits.context_length
        # A prompt that is not there has been flushed.
        if is_private and fits and self._is_cached(prewarm.written, task.scope, prewarm.num_prompt):
            self._enqueue(task)
        else:
            self._report_end(task)

    def drop_overtaken(self, request: Request) -> None:
        """Call this for a request that will store its prompt."""
        self._drop(request.tenant, lambda task: task.is_overtaken_by(request))

    def drop(self, tenant: str | None = None) -> None:
        """Give up a tenant's prewarms, or with None all."""
        self._drop(tenant, lambda task: tenant in (task.scope.tenant, None))

    def flush(self) -> None:
        self.drop()
        self._eviction.reset()

    def plan(self, now: float, *, is_copying: bool) -> Step | None:
        """The next step of a prewarm. One that has no room ends, unless copies to the tiers may soon free some."""
        while task := self._next_task():
            if not self._run and not self._open(task):
                self._end(task)
            elif step := self._plan_step(task, now):
                return step
            elif is_copying:
                self.pause()
                return None
            else:
                self._end(task)
        return None

    def complete(self, result: StepResult | Exception, now: float) -> None:
        step, task, run = self.step, self._task, self._run
        assert step and task and run
        self.step = None
        if isinstance(result, Exception) or result.failures:
            self._end(task)
            return
        self.computed_tokens += len(step.tokens)
        self._pace.measured(self._work, now - self._planned_at)
        run.take_prefill(len(step.tokens))
        task.reached = run.computed
        if task.is_dropped or task.reached == task.end:
            self._end(task)
        elif task.reached in task.stops:
            self.pause()

    def pause(self) -> None:
        """Leave what has been computed in the tree, and give back all other slots. No step may be in flight."""
        assert not self.step
        if self._run:
            self._run.commit_last()
            close_ahead_of_use(self._run.sequence)
            self._run = None

    def _enqueue(self, task: _Task) -> None:
        if dropped := self._queue.add(task.scope.tenant, task):
            self._report_end(dropped)

    def _drop(self, tenant: str | None, is_unwanted: Callable[[_Task], bool]) -> None:
        for task in self._queue.remove(tenant, is_unwanted):
            self._report_end(task)
        if self._task and is_unwanted(self._task):
            self._task.is_dropped = True
            if not self.step:
                self._end(self._task)

    def _end(self, task: _Task) -> None:
        """End the one whose turn it is."""
        self.pause()
        self._task = None
        self._report_end(task)

    def _report_end(self, task: _Task) -> None:
        if task.prewarm.id is not None:
            self._report(Prewarmed(task.prewarm.id, task.reached))

    def _next_task(self) -> _Task | None:
        would_lose_work = self._run and not self._run.is_resumable
        if self._task and self._steps_left <= 0 and self._queue and not would_lose_work:
            self.pause()
            unfinished = self._task
            self._task = self._queue.pop()
            self._enqueue(unfinished)
            self._steps_left = STEPS_IN_A_TURN
        elif not self._task and self._queue:
            self._task = self._queue.pop()
            self._steps_left = STEPS_IN_A_TURN
        return self._task

    def _is_cached(self, key: bytes, scope: Scope, length: int) -> bool:
        """Are about so many tokens on the device? The last few may have gone, if no checkpoint lies beyond them."""
        return resident_length(self._cache, key, scope) >= max(length - WORTH_WAITING_TOKENS, min(length, 1))

    def _open(self, task: _Task) -> bool:
        """Open its sequence. False if there is nothing to do, or if the conversation has been evicted since."""
        prewarm = task.prewarm
        scope = task.scope
        is_done = resident_length(self._cache, prewarm.history, scope) == task.length
        if is_done or not self._is_cached(prewarm.history, scope, min(task.fork, prewarm.num_prompt)):
            return False
        hit = device_hit(self._cache, prewarm.history, scope, prewarm.images, task.length)
        features, task.end = self._features_at_hand(task, hit)
        if not scope.public_length <= hit < task.end:
            return False

        params = SamplingParams(max_new_tokens=0)
        request = Request(
            id=-1,
            prompt=prewarm.history,
            params=params,
            tenant=scope.tenant,
            namespace=scope.namespace,
            images=prewarm.images,
        )
        ticket = Ticket(request, Claim(prewarm.history, (), scope), 0.0, self._limits.context_length, stores=True)
        ticket.features = features
        sequence = self._cache.open(prewarm.history, scope, max_hit=hit)
        self._run = RunningRequest(ticket, sequence, _ROW)
        if self._limits.checkpoint_slots:
            states = states_of(sequence)
            states.prompt_end = task.length
            # Going on does not leave these behind: the next turn, a retry or an edit may want them.
            states.expected = {*task.stops, *prewarm.checkpoints, scope.public_length}
        return True

    def _features_at_hand(self, task: _Task, hit: int) -> tuple[dict[bytes, bytes], int]:
        """Those of the images beyond `hit`, by digest, and how far into the history they reach."""
        features: dict[bytes, bytes] = {}
        for image in with_features_from(task.prewarm.images, hit):
            values = self._features.at_hand(task.scope.tenant, task.scope.namespace, image.digest)
            if not values:
                return features, image.start
            features[image.digest] = values
        return features, task.length

    def _plan_step(self, task: _Task, now: float) -> Step | None:
        """None if there is no room for even one token, or for an image that must be computed whole."""
        run = self._run
        assert run
        state_slots = 0 if run.bound else self._limits.state_slots
        token_slots = 1 + self._limits.window_slots
        end = next((stop for stop in task.stops if run.computed < stop < task.end), task.end)
        length = self._pace.chunk_alone(run, min(end - run.computed, self._limits.step_tokens))
        if self._limits.image_block_tokens:
            length = cut_before_image(run, length) or least_chunk(run)
        room = self._make_room(task, state_slots + length * token_slots)
        length = min(length, (room - state_slots) // token_slots)
        if self._limits.image_block_tokens and length > 0:
            length = cut_before_image(run, length)
        if length <= 0:
            return None
        if self._limits.window and end < run.computed + length:  # it cannot pause at a stop inside an image
            run.sequence.checkpoint(end)
        if state_slots:
            recurrent_states_of(run.sequence).take_working()
        self._steps_left -= 1
        self._planned_at = now
        self._work = self._pace.work([], [(run, length)])
        self.step = self._builder.build([], {}, [(run, length)])
        return self.step

    def _make_room(self, task: _Task, wanted: int) -> int:
        """Evict what is worth less, until `wanted` slots are unused. Returns how many are."""
        cache = self._cache
        eviction = self._eviction
        written = task.prewarm.written
        reply_start = max(task.fork, task.prewarm.num_prompt)
        while (missing := wanted - count_unused_slots(cache)) > 0:
            has_evicted = (
                eviction.evict_branch(written, task.scope, reply_start, missing)
                or eviction.evict_stale(missing)
                or eviction.evict_branch(written, task.scope, task.fork, missing)  # only a retry would hit this part
            )
            if not has_evicted:
                break
        return count_unused_slots(cache)
