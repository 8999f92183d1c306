"""Runs the jobs of one call together, and merges their outputs. However the call ends, all of them are closed."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Self, TypeAlias

from radix.tokens import WIDTH
from runtime.errors import InvalidRequestError
from runtime.front.generation import ChoiceState, Generation
from runtime.front.job import Admission, Finish, Job, Output
from runtime.front.service import Service
from runtime.prompt.conversation import Delta
from runtime.prompt.replies.alignment import Aligner
from runtime.protocols.bodies import MAX_BATCH, check_count
from runtime.protocols.call import Json
from runtime.protocols.logprob_budget import LogprobBudget
from runtime.scheduling.request import Logprob

_STARTED_TOGETHER = 256  # starting more jobs at once would hold up other callers
_GRAMMAR_WAIT_S = 3.0
_IMAGES_WAIT_S = 50.0  # encoding takes seconds on a CPU, and proxies give up on a silence of 60 s
_MANY_VALUES = 4096  # from here on, JSON is written in a thread


class Choice:
    """What the writer of a reply has been handed of one sequence so far.

    The front's `ChoiceState` runs ahead of this, since it takes the core's events whether or not the caller listens.
    """

    admission: Admission  # set before the first output

    def __init__(self, index: int, job: Job, generation: Generation, state: ChoiceState) -> None:
        self.index = index  # among all the choices of the batch
        self.job = job
        self.generation = generation
        self.tokens: list[int] = []
        self.num_steps = 0  # that gave those tokens
        self.step_counter = state.steps  # it runs ahead of `tokens` until the choice has finished
        self.deltas: list[Delta] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.finish: Finish | None = None
        self._reader = state.reader

    def add(self, output: Output) -> None:
        self.tokens += output.tokens
        self.num_steps += len(output.tokens) - output.num_gained
        self.deltas += output.deltas
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.finish = output.finish

    @cached_property
    def aligner(self) -> Aligner:
        return self._reader.aligner()

    @property
    def num_logprobs(self) -> int:
        return (len(self.logprobs) + len(self.prompt_logprobs)) * (1 + (self.job.params.top_logprobs or 0))


Update: TypeAlias = tuple[Choice, Output]
SizeOf: TypeAlias = Callable[[Choice, Output], int]


def update_size(choice: Choice, output: Output) -> int:
    """About how many JSON values an update takes, at most. Much JSON is written in a thread, not on the event loop.

    A logprob may be held until its text is given out, so all of the choice's count.
    """
    num_tokens = len(choice.tokens if output.finish else output.tokens)  # at the end, the whole reply is looked over
    return num_tokens + choice.num_logprobs


class Submission:
    """Merges the outputs of several jobs. With more than one, each has a task that waits for its next outputs."""

    def __init__(self, service: Service, size_of: SizeOf) -> None:
        self.choices: list[Choice] = []
        self.groups: list[list[Choice]] = []  # the choices of each job
        self.num_prompt_tokens = 0  # a prompt counts once, however many choices continue it
        self.num_output_tokens = 0
        self._service = service
        self._size_of = size_of
        self._readers: dict[asyncio.Task[list[Output]], list[Choice]] = {}
        self._ready: asyncio.Queue[asyncio.Task[list[Output]]] = asyncio.Queue()
        self._latest_group: list[Choice] = []
        self._backlog: deque[Output] = deque()  # of that group: fetched, but not yet handed out
        self._num_unfinished = 0

    def add(self, job: Job, generation: Generation) -> None:
        group = [Choice(len(self.choices) + each.index, job, generation, each) for each in generation.choices]
        self.groups.append(group)
        self.choices += group
        self.num_prompt_tokens += generation.num_prompt_tokens
        self._num_unfinished += job.n

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    async def wait_for_refusal(self) -> None:
        """Before a stream begins, give the core time to refuse a grammar or an image, which is then a plain refusal.

        Not without end, because a request may wait long in the queue, and its caller needs a sign of life.
        """
        first = self.choices[0]
        conversation = first.job.conversation
        if with_images := [group[0].generation for group in self.groups if group[0].generation.prompt.images]:
            await _wait_for_admission(with_images, _IMAGES_WAIT_S)
        elif first.job.constraint or first.job.bad_words or (conversation and conversation.tools):
            await _wait_for_admission([first.generation], _GRAMMAR_WAIT_S)

    async def next(self) -> list[Update]:
        """More of what the jobs have produced, in portions that suit one write; nothing once all have finished."""
        if self.finished:
            return []
        if not self._backlog:
            self._backlog.extend(await self._fetch())
        updates = []
        size = 0
        while self._backlog and size < _MANY_VALUES:
            update = self._record(self._backlog.popleft())
            updates.append(update)
            size += self._size_of(*update)
        return updates

    async def finish(self) -> None:
        while await self.next():
            pass

    async def write_updates(self, updates: list[Update], write: Callable[[Choice, Output], list[Json]]) -> list[Json]:
        size = sum(self._size_of(*update) for update in updates)
        return await self._write(size, lambda: [each for update in updates for each in write(*update)])

    async def write_choices(self, write: Callable[[Choice], Json]) -> list[Json]:
        """Write each choice whole, once all have finished."""
        size = sum(self._size_of(choice, Output(index=0, finish=choice.finish)) for choice in self.choices)

        def write_and_free(choice: Choice) -> Json:
            written = write(choice)
            choice.logprobs.clear()  # freeing those of all choices at once would hold up the event loop
            choice.prompt_logprobs.clear()
            return written

        return await self._write(size, lambda: list(map(write_and_free, self.choices)))

    async def _write(self, size: int, write: Callable[[], list[Json]]) -> list[Json]:
        """Much JSON is written in a thread, so that other streams go on."""
        if size < _MANY_VALUES:
            return write()
        return await self._service.in_worker(self.choices[0].job.tenant, write)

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

    async def _fetch(self) -> list[Output]:
        """Wait for the next outputs of any one job."""
        if len(self.groups) == 1:
            self._latest_group = self.choices
            return await _read(self.choices)
        if not self._latest_group:
            for group in self.groups:
                self._watch(group)
        elif any(choice.finish is None for choice in self._latest_group):
            self._watch(self._latest_group)
        await asyncio.sleep(0)  # thousands of jobs may be ready, and other callers must not wait for them all
        reader = await self._ready.get()
        self._latest_group = self._readers.pop(reader)
        return reader.result()

    def _record(self, output: Output) -> Update:
        choice = self._latest_group[output.index]
        choice.add(output)
        self.num_output_tokens += len(output.tokens)
        if output.finish is not None:
            self._num_unfinished -= 1
        return choice, output


async def _wait_for_admission(generations: list[Generation], timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for generation in generations:
                await generation.admission()


async def _read(group: list[Choice]) -> list[Output]:
    """Wait for the next outputs of one job. The first time, wait for its admission too."""
    if not hasattr(group[0], "admission"):
        admission = await group[0].generation.admission()
        for choice in group:
            choice.admission = admission
    return await group[0].generation.next()


def _check_size(num_sequences: int, max_at_once: int) -> None:
    check_count("the batch", num_sequences, MAX_BATCH, "sequences (prompts times n)")
    if num_sequences > max_at_once:  # not an overload, since it would overflow the queue of an idle server too
        raise InvalidRequestError(
            f"the batch: this server takes at most {max_at_once:,} sequences (prompts times n) at once, "
            f"not {num_sequences:,}; send it in parts, or raise --max-queued-requests"
        )


async def submit(service: Service, jobs: Sequence[Job], size_of: SizeOf = update_size) -> Submission:
    """Start all the jobs, or none: one that is refused aborts the others. Use the batch in a `with`."""
    if len(jobs) > 1:
        _check_size(sum(job.n for job in jobs), service.max_requests_at_once * service.config.dp_size)
    batch = Submission(service, size_of)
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


async def rehearse(service: Service, job: Job) -> bytes:
    """Make the checks that `submit` would make of one job, but run nothing. Returns the tokens of its prompt."""
    budget = LogprobBudget([job], service.info.limits.context_length)
    tokens = await service.rehearse(budget.fit_output(job))
    budget.add_prompt(job, len(tokens) // WIDTH)
    return tokens
