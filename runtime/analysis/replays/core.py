"""The real scheduler with no model and no clock: a step samples what the trace says that the model wrote."""

import dataclasses
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from radix.contract.billing import Breakpoint, effective, public_length
from radix.tiers.copies import TierSpec
from radix.tokens import WIDTH
from runtime.analysis.traces.trace import Trace
from runtime.config import Config
from runtime.scheduling.request import (
    Admitted,
    Event,
    Finished,
    Logprob,
    Prewarm,
    Prewarmed,
    Request,
    Sampled,
    SamplingParams,
)
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, Step, StepResult

# An output that the trace does not tell is negative, so that no prompt hits it. -1 means "pending" to the scheduler.
_FIRST_UNKNOWN_TOKEN = -2
_COAST_EVICTION_SHARE = 1 / 1024  # of the pool


@dataclass
class Tally:
    """The results of a replay, which all its replicas add to."""

    cached_tokens: int = 0
    billed_tokens: int = 0
    cost: float = 0.0
    refused: int = 0
    loaded_tokens: Counter[str] = field(default_factory=Counter)
    ttfts_s: list[float] = field(default_factory=list)


class Choice(NamedTuple):
    request: Request
    output: Sequence[int]  # as far as the trace tells it
    cut_at: int | None = None  # it is aborted during its last step, and only so many tokens were seen
    drafted_per_step: float = 0.0  # this and the next are the means on a log's server
    accepted_per_step: float = 0.0


@dataclass(eq=False)
class SimulatedJob:
    """One request of a trace."""

    index: int | None  # None for a prewarm that was forced
    choices: list[Choice]
    prewarms: list[Prewarm]  # those that the log's server computed after it
    arrived_at: float = 0.0
    num_sampled: int = 0  # by its longest choice
    num_finished: int = 0

    @property
    def is_finished(self) -> bool:
        return self.num_finished == len(self.choices)


def job_of(trace: Trace, index: int, markers: tuple[Breakpoint, ...], limits: Limits) -> SimulatedJob:
    """The id of a choice is the index of its request, plus the number of requests for each choice before it."""
    item = trace.items[index]
    logged = item.logged
    prompt = trace.tokens(index)
    unreached = logged.unreached_tokens if logged and item.has_replies else 0
    if unreached:  # it was aborted there
        prompt = prompt[: (item.num_tokens - unreached + 1) * WIDTH]
    num_tokens = len(prompt) // WIDTH
    markers = tuple(marker for marker in markers if marker.position <= num_tokens)
    at_most = num_tokens - 1 if limits.checkpoint_slots else None
    request = Request(
        id=index,
        prompt=prompt,
        params=SamplingParams(max_new_tokens=max(item.output_tokens, 1), seed=index),
        tenant=item.scope.tenant,
        namespace=item.scope.namespace,
        breakpoints=effective(markers, num_tokens, trace.min_cacheable_tokens, at_most=at_most),
        checkpoints=tuple(sorted({min(end, at_most) for end in trace.likely_forks(item)})) if at_most else (),
        output_recurs=logged.output_recurs if logged else True,
        store=item.store,
    )
    if not logged or not logged.replies:
        return SimulatedJob(index, [Choice(request, ())], [])

    score_from = None if logged.score_from is None else min(max(logged.score_from, 1), num_tokens)
    written = list(map(trace.spell, trace.replies[index]))
    choices = []
    for number, (reply, tokens) in enumerate(zip(logged.replies, written, strict=True)):
        id = index + number * len(trace.items)
        is_step_lost = reply.was_cut and reply.tokens > 0 and bool(logged.server and logged.server.overlaps_steps)
        num_sampled = reply.tokens + reply.unseen_tokens + is_step_lost
        is_cut = reply.was_cut and num_sampled > reply.tokens
        params = SamplingParams(max_new_tokens=num_sampled, seed=id, score_from=score_from)
        own = replace(request, id=id, params=params, billed=number == 0)
        output = array("i", tokens[item.num_tokens * WIDTH :])
        steps = max(reply.decode_steps, 1)
        cut_at = reply.tokens if is_cut else None
        choices.append(Choice(own, output, cut_at, reply.drafted_tokens / steps, reply.accepted_tokens / steps))
    scope = item.scope._replace(public_length=public_length(request.breakpoints))
    prewarms = [
        Prewarm(
            id=index + number * len(trace.items),
            history=trace.spell(pieces),
            written=written[choice],
            num_prompt=num_tokens,
            scope=scope,
            checkpoints=request.checkpoints,
        )
        for number, ((choice, _), pieces) in enumerate(zip(item.prewarms, trace.prewarms[index], strict=True))
    ]
    return SimulatedJob(index, choices, prewarms)


def _as_request(prewarm: Prewarm, id: int) -> Request:
    tenant, namespace, public = prewarm.scope
    return Request(
        id=id,
        prompt=prewarm.history,
        params=SamplingParams(max_new_tokens=0, seed=id),
        tenant=tenant,
        namespace=namespace,
        breakpoints=(Breakpoint(public, scope="global"),) if public else (),
        billed=False,
    )


class SimulatedCore:
    """Its caller plans each step with `scheduler`, and says when that has passed."""

    def __init__(
        self,
        config: Config,
        limits: Limits,
        tally: Tally,
        tiers: Iterable[TierSpec] = (),
        observe: Callable[[Event, float], None] | None = None,
    ) -> None:
        config = dataclasses.replace(config, speculative_algorithm="none")  # made-up tokens say nothing about drafts
        self.scheduler = Scheduler(config, limits, tiers=tiers)
        self._tally = tally
        self._observe = observe
        self._requests: dict[int, tuple[SimulatedJob, Choice]] = {}
        self._follows_a_log = False  # then every eviction should be its server's
        self._drafting: dict[int, Choice] = {}  # those that are decoding, and that had drafts on a log's server
        self._ids: dict[int, int] = {}  # by row
        self._prewarms: dict[int, tuple[int, Prewarm]] = {}  # those that have not ended, by id, each with its request

    def submit(self, job: SimulatedJob, now: float) -> None:
        job.arrived_at = now
        for choice in job.choices:
            self._requests[choice.request.id] = job, choice
            self._follows_a_log |= bool(choice.output)
            self.scheduler.submit(choice.request, now)

    def force_prewarms(self, index: int, now: float) -> list[SimulatedJob]:
        """Submit as unbilled requests the prewarms that have not ended since this request did.

        The log's server found the time for them, in pauses that may be too short for a replay to have them too.
        """
        jobs = []
        for id, (request_index, prewarm) in list(self._prewarms.items()):
            if request_index == index:
                del self._prewarms[id]
                jobs.append(SimulatedJob(None, [Choice(_as_request(prewarm, id=-1 - id), ())], []))
                self.submit(jobs[-1], now)
        return jobs

    def complete(self, step: Step, now: float) -> None:
        for binding in step.bindings:
            self._ids[binding.row] = binding.params.seed  # a binding has no id, so the seed carries it
        rows = step.rows.tolist()
        ends = (step.starts + step.lengths).tolist()
        tokens = []
        for entry in step.sampled.tolist():
            id = self._ids[rows[entry]]
            tokens += self._output(id, ends[entry], 1)
            _, choice = self._requests[id]
            is_last = ends[entry] + 1 == len(choice.request.prompt) // WIDTH + choice.request.params.max_new_tokens
            if is_last and choice.cut_at is not None:
                self.scheduler.abort(id, choice.cut_at)
        scores = [[Logprob(token, 0.0, []) for token in scoring.targets.tolist()] for scoring in step.scorings]
        self.scheduler.complete(step, StepResult(tokens, scores=scores), now)

    def coast(self, most: int) -> int:
        """Take up to `most` decode steps in which nothing happens at once, which is much quicker. Returns how many."""
        limits = self.scheduler.limits
        if limits.window and self._follows_a_log:
            # Step by step, a window would reuse the slots that it leaves. So coasting may evict only a little.
            room = self.scheduler.cache.stats().free + int(limits.capacity * _COAST_EVICTION_SHARE)
            most = min(most, room // (1 + limits.window_slots) // max(self.scheduler.num_running, 1))
        return self.scheduler.coast(most, self._output)

    def decode_s(self, num_rows: int, step_s: Callable[[float], float]) -> float:
        """The time in which so many decodes get one token each. Logged drafts make steps longer, but also fewer."""
        if not self._drafting or not num_rows:
            return step_s(num_rows)
        drafted = sum(choice.drafted_per_step for choice in self._drafting.values())
        accepted = sum(choice.accepted_per_step for choice in self._drafting.values())
        return step_s(num_rows + drafted) * num_rows / (num_rows + accepted)

    def take_events(self, now: float) -> list[int]:
        """Count what has happened. Returns the indices of the requests that have finished."""
        tally = self._tally
        finished = []
        for event in self.scheduler.take_events():
            if isinstance(event, Prewarmed):
                self._prewarms.pop(event.id, None)
                continue
            job, choice = self._requests[event.id]
            if self._observe and job.index is not None:
                self._observe(event, now)
            if type(event) is Sampled:
                if choice.drafted_per_step:
                    self._drafting[event.id] = choice
                if not job.num_sampled:
                    job.num_sampled = 1
                    tally.ttfts_s.append(now - job.arrived_at)
            elif isinstance(event, Admitted) and choice.request.billed:
                tally.cached_tokens += event.cached_tokens
                tally.loaded_tokens.update(event.loaded_tokens)
                tally.billed_tokens += event.usage.prompt_tokens
                tally.cost += event.usage.cost()
            elif isinstance(event, Finished):
                tally.refused += event.reason == "overloaded" and choice.request.billed
                del self._requests[event.id]
                self._drafting.pop(event.id, None)
                job.num_finished += 1
                if job.is_finished and job.index is not None:
                    finished.append(job.index)
                    for prewarm in job.prewarms:
                        assert prewarm.id is not None
                        self._prewarms[prewarm.id] = job.index, prewarm
                        self.scheduler.prewarms.add(prewarm)
        return finished

    def _output(self, id: int, position: int, count: int) -> list[int]:
        job, choice = self._requests[id]
        start = position - len(choice.request.prompt) // WIDTH
        if start:
            job.num_sampled = max(job.num_sampled, start + count)
        known = list(choice.output[start : start + count])
        return known + [_FIRST_UNKNOWN_TOKEN - id] * (count - len(known))
