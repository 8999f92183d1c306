"""Replays a log through the real scheduler, in the order in which things happened on its server.

No speeds are needed. Whenever the log has a request's first token or its end, the scheduler takes steps until it has
that too. So requests overlap as they did, and outputs, leases, checkpoints and prewarms are those of a server.
A sequence that is longer than the capacity has room of its own, as in `cache_only`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum

from radix.tree.checkpoints import STATES_PER_SEQUENCE
from runtime.analysis.replays.core import SimulatedCore, SimulatedJob, Tally, job_of
from runtime.analysis.replays.deployment import MOST_LOGGED_ROWS, Deployment
from runtime.analysis.replays.logged_server import emptied_before, scheduler_config, server_of, speeds_of
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.analysis.traces.item import OnlinePolicy, TraceItem
from runtime.analysis.traces.trace import Trace
from runtime.config import Config
from runtime.scheduling.step import Limits

_ANY_NUMBER = 2**30


class _Moment(IntEnum):
    ARRIVAL = 0
    FIRST_TOKEN = 1
    END = 2


def replay_log(
    trace: Trace, capacity: int, policy: OnlinePolicy, shape: CheckpointShape, tick: Callable[[], None]
) -> int:
    """Returns the tokens that were hit. The requests must be in order of time. `tick` is called for each."""
    deployment = Deployment().completed(server_of(trace.items), speeds_of(trace.items))
    limits = _limits(trace, capacity, deployment, shape)
    config = replace(scheduler_config(trace, limits, policy), max_queued_requests=_ANY_NUMBER)
    replay = _Replay(trace, deployment, config, limits, capacity)
    for now, moment, index in sorted(_moments(trace.items)):
        replay.now = now
        if moment == _Moment.ARRIVAL:
            replay.arrive(index)
            tick()
        elif moment == _Moment.FIRST_TOKEN:
            replay.run_to_first_token(index)
        else:
            replay.run_to_end(index)
    return replay.tally.cached_tokens


def _limits(trace: Trace, capacity: int, deployment: Deployment, shape: CheckpointShape) -> Limits:
    """The replicas of the log's server become one, with the rows of them all."""
    server = server_of(trace.items)
    num_replicas = server.replicas if server else 1
    assert deployment.max_running_requests and deployment.chunked_prefill_size
    state_slots = STATES_PER_SEQUENCE * shape.slots
    longest = trace.longest_sequence + 1  # a reply that was cut may take one more step
    pool = max(capacity, longest + state_slots)
    return Limits(
        capacity=pool,
        context_length=max(min(server.context_length, pool - state_slots), longest) if server else longest,
        max_rows=min(deployment.max_running_requests * num_replicas, MOST_LOGGED_ROWS),
        step_tokens=deployment.chunked_prefill_size,
        checkpoint_slots=shape.slots,
        window=shape.window,
    )


def _moments(items: list[TraceItem]) -> Iterator[tuple[float, _Moment, int]]:
    for index, item in enumerate(items):
        yield item.queued_at_s, _Moment.ARRIVAL, index
        yield _first_token_at_s(item), _Moment.FIRST_TOKEN, index
        yield item.ended_at_s, _Moment.END, index


def _first_token_at_s(item: TraceItem) -> float:
    """Its end, if it had none."""
    if not item.logged or not item.logged.ttft_s:
        return item.ended_at_s
    return min(max((item.time_s or 0) + item.logged.ttft_s, item.queued_at_s), item.ended_at_s)


def _was_cut(item: TraceItem) -> bool:
    return bool(item.logged and item.logged.finish in ("stop_string", "abort"))


class _Replay:
    def __init__(self, trace: Trace, deployment: Deployment, config: Config, limits: Limits, capacity: int) -> None:
        self.now = 0.0
        self.tally = Tally()
        self._trace = trace
        self._capacity = capacity
        self._deployment = deployment
        self._core = SimulatedCore(config, limits, self.tally)
        self._scheduler = self._core.scheduler
        self._emptied_before = emptied_before(trace)
        self._jobs: dict[int, SimulatedJob] = {}  # those that have not finished

    def arrive(self, index: int) -> None:
        # The core may have ended a reply that was cut well before the log says so.
        first_token = _first_token_at_s(self._trace.items[index])
        for running, job in list(self._jobs.items()):
            if job.num_sampled and _was_cut(item := self._trace.items[running]) and item.ended_at_s < first_token:
                self.run_to_end(running)
        if (earlier := self._trace.answered_by[index]) is not None:
            self.run_to_end(earlier)
            for prewarm in self._core.force_prewarms(earlier, self.now):
                while not prewarm.is_finished and self._step():
                    pass
        self._keep_pace()
        if index in self._emptied_before:
            self._scheduler.flush()
        job = job_of(self._trace, index, self._trace.items[index].markers, self._scheduler.limits)
        self._jobs[index] = job
        self._core.submit(job, self.now)

    def run_to_first_token(self, index: int) -> None:
        while index in self._jobs and not self._jobs[index].num_sampled and self._step():
            pass

    def run_to_end(self, index: int) -> None:
        while index in self._jobs:
            self._core.coast(_ANY_NUMBER)
            has_stepped = self._step()
            assert has_stepped
        while not self._jobs and self._step():  # prewarms
            pass
        cache = self._scheduler.cache
        if cache.capacity > self._capacity:
            stats = cache.stats()
            cache.evict(stats.evictable + stats.leased - self._capacity)

    def _keep_pace(self) -> None:
        """Decode for as long as every reply is behind where it was at this time."""
        lags = [self._tokens_due(index) - job.num_sampled for index, job in self._jobs.items() if job.num_sampled]
        self._core.coast(min(lags, default=0))

    def _tokens_due(self, index: int) -> int:
        item = self._trace.items[index]
        first_token = _first_token_at_s(item)
        if self.now <= first_token:
            return 0
        return int(item.longest_output * (self.now - first_token) / (max(item.ended_at_s, self.now) - first_token))

    def _step(self) -> bool:
        step = self._scheduler.plan(self.now)
        if step:
            # A prewarm sizes its steps by their time.
            is_prewarm = step is self._scheduler.prewarms.step
            self._core.complete(step, self.now + is_prewarm * self._deployment.step_s(len(step.tokens)))
        for index in self._core.take_events(self.now):
            del self._jobs[index]
        return step is not None
