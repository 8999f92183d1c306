"""The jobs of one call, run together. However the call ends, all of them are closed."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self, TypeAlias

from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.generation import Generation
from runtime.front.job import Admission, Finish, Job, Output
from runtime.front.service import Service
from runtime.prompt.conversation import CallStart, Delta
from runtime.protocols.bodies import MAX_BATCH, MAX_LOGPROBS, check_count
from runtime.protocols.call import Json
from runtime.scheduling.request import Logprob

_STARTED_TOGETHER = 256  # more would hold up other callers
_MANY_TOKENS = 4096


class Choice:
    """All that one sequence has produced so far."""

    admission: Admission  # set before the first output

    def __init__(self, index: int, job: Job, generation: Generation) -> None:
        self.index = index  # among all the choices of the batch
        self.job = job
        self.generation = generation
        self.tokens: list[int] = []
        self.deltas: list[Delta] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.finish: Finish | None = None

    def add(self, output: Output) -> None:
        self.tokens += output.tokens
        self.deltas += output.deltas
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.finish = output.finish

    @property
    def has_calls(self) -> bool:
        return any(type(delta) is CallStart for delta in self.deltas)


Update: TypeAlias = tuple[Choice, Output]


class Batch:
    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.groups: list[list[Choice]] = []  # the choices of each job
        self._readers: dict[asyncio.Task[list[Output]], list[Choice]] = {}
        self._ready: asyncio.Queue[asyncio.Task[list[Output]]] = asyncio.Queue()
        self._num_unfinished = 0

    def add(self, job: Job, generation: Generation) -> None:
        self.groups.append([Choice(len(self.choices) + index, job, generation) for index in range(job.n)])
        self.choices += self.groups[-1]
        self._num_unfinished += job.n

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    async def next(self) -> list[Update]:
        """What one of the jobs has produced since it was last asked; nothing once all have finished."""
        if self.finished:
            return []
        if len(self.groups) == 1:
            return self._record(self.choices, await _read(self.choices))
        if not self._readers:
            for group in self.groups:
                self._watch(group)
        reader = await self._ready.get()
        group = self._readers.pop(reader)
        updates = self._record(group, reader.result())
        if any(choice.finish is None for choice in group):
            self._watch(group)
        return updates

    async def finish(self) -> None:
        while await self.next():
            pass

    async def word(self, function: Callable[[Choice], Json]) -> list[Json]:
        """Word the finished choices. With many tokens it leaves the event loop, so that streams go on."""
        wording = map(function, self.choices)
        if sum(len(choice.tokens) + len(choice.prompt_logprobs) for choice in self.choices) < _MANY_TOKENS:
            return list(wording)
        return await asyncio.to_thread(list, wording)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for group in self.groups:
            group[0].generation.close()
        for reader in self._readers:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # an earlier failure has ended the call, so this one needs no report

    def _watch(self, group: list[Choice]) -> None:
        reader = asyncio.create_task(_read(group))
        reader.add_done_callback(self._ready.put_nowait)
        self._readers[reader] = group

    def _record(self, group: list[Choice], outputs: list[Output]) -> list[Update]:
        updates = [(group[output.index], output) for output in outputs]
        for choice, output in updates:
            choice.add(output)
            self._num_unfinished -= output.finish is not None
        return updates


async def _read(group: list[Choice]) -> list[Output]:
    if not hasattr(group[0], "admission"):
        admission = await group[0].generation.admission()
        for choice in group:
            choice.admission = admission
    return await group[0].generation.next()


class _LogprobBudget:
    """A call holds its logprobs until it ends, and their number is a product of four that are each modest."""

    def __init__(self, jobs: Sequence[Job], context_length: int) -> None:
        self._per_token = sum(map(self._width, jobs))
        self._context_length = context_length
        self._spent = 0

    def fit_output(self, job: Job) -> Job:
        """A job that sets no limit of its own, as a chat does by default, ends when it has had its share."""
        params = job.params
        if self._width(job) and params.max_new_tokens >= self._context_length:
            share = max(MAX_LOGPROBS // max(self._per_token, 1), params.min_new_tokens, 1)
            job = replace(job, params=replace(params, max_new_tokens=min(share, params.max_new_tokens)))
        self._spend(job, min(job.params.max_new_tokens, self._context_length))
        return job

    def add_prompt(self, job: Job, num_tokens: int) -> None:
        if job.params.score_from is not None:
            self._spend(job, num_tokens - job.params.score_from)

    def _spend(self, job: Job, num_tokens: int) -> None:
        self._spent += self._width(job) * max(num_tokens, 0)
        if self._spent > MAX_LOGPROBS:
            raise InvalidRequestError(
                f"a call may ask for at most {MAX_LOGPROBS:,} logprobs (sequences times tokens times alternatives); "
                "lower n, the number of top logprobs or of tokens, or send the batch in parts"
            )

    @staticmethod
    def _width(job: Job) -> int:
        return 0 if job.params.top_logprobs is None else job.n * (job.params.top_logprobs + 1)


async def submit(service: Service, jobs: Sequence[Job]) -> Batch:
    """Start all the jobs, or none: one that is refused aborts the others. Use the batch in a `with`."""
    if len(jobs) > 1:
        check_count("the batch", sum(job.n for job in jobs), MAX_BATCH, "sequences (prompts times n)")
    batch, budget = Batch(), _LogprobBudget(jobs, service.info.limits.context_length)
    jobs = [budget.fit_output(job) for job in jobs]
    with ExitStack() as undo:

        async def start(job: Job) -> Generation:
            generation = undo.enter_context(await service.submit(job))
            budget.add_prompt(job, generation.num_prompt_tokens)
            return generation

        # The core answers only between steps, so one job at a time would cost a step each.
        for offset in range(0, len(jobs), _STARTED_TOGETHER):
            some = jobs[offset : offset + _STARTED_TOGETHER]
            try:
                async with asyncio.TaskGroup() as group:
                    starts = [group.create_task(start(job)) for job in some]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            for job, started in zip(some, starts, strict=True):
                batch.add(job, started.result())
        undo.pop_all()
    return batch
