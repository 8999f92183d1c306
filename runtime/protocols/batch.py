"""The jobs of one call, run together. However the call ends, all of them are closed."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self, TypeAlias

from runtime.front.generation import Generation
from runtime.front.job import Admission, Finish, Job, Output
from runtime.front.service import Service
from runtime.prompt.conversation import CallStart, Delta
from runtime.protocols.bodies import MAX_BATCH, check_count
from runtime.protocols.call import Json
from runtime.protocols.logprob_budget import LogprobBudget
from runtime.scheduling.request import Logprob

_STARTED_TOGETHER = 256  # starting more jobs at once would hold up other callers
_MANY_TOKENS = 4096  # from here on, a reply is written in a thread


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


class Submission:
    """Merges the outputs of several jobs. With more than one, each has a task that waits for its next outputs."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.groups: list[list[Choice]] = []  # the choices of each job
        self._readers: dict[asyncio.Task[list[Output]], list[Choice]] = {}
        self._ready: asyncio.Queue[asyncio.Task[list[Output]]] = asyncio.Queue()
        self._num_unfinished = 0

    def add(self, job: Job, generation: Generation) -> None:
        group = [Choice(len(self.choices) + index, job, generation) for index in range(job.n)]
        self.groups.append(group)
        self.choices += group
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

    async def write(self, write_choice: Callable[[Choice], Json]) -> list[Json]:
        """Write each finished choice as JSON. With many tokens this runs in a thread, so that other streams go on."""
        written = map(write_choice, self.choices)
        num_tokens = sum(len(choice.tokens) + len(choice.prompt_logprobs) for choice in self.choices)
        if num_tokens < _MANY_TOKENS:
            return list(written)
        return await asyncio.to_thread(list, written)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for group in self.groups:
            group[0].generation.close()
        for reader in self._readers:
            if not reader.done():
                reader.cancel()
            elif not reader.cancelled():
                reader.exception()  # marks it as seen: an earlier failure has ended the call, and was reported

    def _watch(self, group: list[Choice]) -> None:
        reader = asyncio.create_task(_read(group))
        reader.add_done_callback(self._ready.put_nowait)
        self._readers[reader] = group

    def _record(self, group: list[Choice], outputs: list[Output]) -> list[Update]:
        updates = [(group[output.index], output) for output in outputs]
        for choice, output in updates:
            choice.add(output)
            if output.finish is not None:
                self._num_unfinished -= 1
        return updates


async def _read(group: list[Choice]) -> list[Output]:
    """Wait for the next outputs of one job. The first time, wait for its admission too."""
    if not hasattr(group[0], "admission"):
        admission = await group[0].generation.admission()
        for choice in group:
            choice.admission = admission
    return await group[0].generation.next()


async def submit(service: Service, jobs: Sequence[Job]) -> Submission:
    """Start all the jobs, or none: one that is refused aborts the others. Use the batch in a `with`."""
    if len(jobs) > 1:
        check_count("the batch", sum(job.n for job in jobs), MAX_BATCH, "sequences (prompts times n)")
    batch = Submission()
    budget = LogprobBudget(jobs, service.info.limits.context_length)
    jobs = [budget.fit_output(job) for job in jobs]
    with ExitStack() as undo:

        async def start(job: Job) -> Generation:
            generation = undo.enter_context(await service.submit(job))
            budget.add_prompt(job, generation.num_prompt_tokens)
            return generation

        # The core answers only between steps, so starting the jobs one by one would cost a step for each.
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
