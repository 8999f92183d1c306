"""One job while it runs: the core's events go in, and text comes out.

Events are read as they arrive, whether or not the caller is listening. So a stop string ends its request at once,
and a slow caller gets fewer and larger outputs while holding up nobody.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from msgspec import Struct

from radix.contract.billing import Usage
from radix.tokens import WIDTH, pack
from runtime.errors import EngineError, InvalidRequestError, NonFiniteError, OverloadedError, RadixserveError
from runtime.front.acceptance import Acceptance, StepCounter
from runtime.front.job import Admission, Finish, Job, Output
from runtime.prompt.conversation import Delta, Prompt, ThinkingDelta
from runtime.prompt.replies.reader import ReplyReader
from runtime.scheduling.request import Event, Finished, Logprob, Sampled, Scored

_FAILURES: dict[str, type[RadixserveError]] = {
    "error": EngineError,
    "non_finite": NonFiniteError,
    "invalid": InvalidRequestError,
    "overloaded": OverloadedError,
}


class Reply(Struct, frozen=True):
    """What one choice wrote, as far as the caller was shown it."""

    tokens: bytes  # packed, with the stop token. The last one has no KV
    deltas: list[Delta]
    was_cut: bool = False  # the core ended it because it was told to: at a stop string, or for an abort
    unseen: Acceptance = Acceptance()  # what the core had sampled beyond `tokens` until it was told
    acceptance: Acceptance = Acceptance()  # in the steps that gave `tokens`


class Record(Struct, frozen=True, kw_only=True):
    """A job that has ended, for logs and metrics."""

    job: Job
    prompt: Prompt
    admission: Admission | None  # None if it never left the queue
    time: float  # of its arrival, since the epoch
    prepare_s: float = 0.0  # until it was sent to the core
    ttft_s: float | None
    duration_s: float
    output_tokens: int
    unreached_tokens: int = 0  # the end of the prompt, neither hit nor computed because the job ended first
    replies: tuple[Reply, ...] = ()  # by choice
    finish: str  # the first choice's reason, or "error" or "overloaded"

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance.total(reply.acceptance for reply in self.replies)

    @property
    def computed_tokens(self) -> int:
        """Of its prompt. A job that was aborted may have computed only a part of what it did not hit."""
        if not self.admission:
            return 0
        return self.admission.usage.prompt_tokens - self.admission.cached_tokens - self.unreached_tokens

    @property
    def lost_tokens(self) -> int:
        """Of the computed tokens, those that its conversation had computed before."""
        if not (self.admission and self.admission.loss):
            return 0
        return min(self.admission.loss.tokens_lost, self.computed_tokens)


class ChoiceState:
    """One of a job's `n` sequences. It is a request of its own in the core."""

    __slots__ = (
        "_num_read",
        "deltas",
        "finish",
        "id",
        "index",
        "num_reasoning_tokens",
        "prompt_logprobs",
        "reader",
        "steps",
        "tokens",
        "unseen",
        "was_cut",
    )

    def __init__(self, id: int, index: int, reader: ReplyReader) -> None:
        self.id = id  # of its request in the core
        self.index = index
        self.reader = reader
        self.tokens: list[int] = []
        self.steps = StepCounter()
        self.deltas: list[Delta] = []
        self.num_reasoning_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        self.finish: Finish | None = None
        self.was_cut = False  # this and the next are as in `Reply`
        self.unseen = Acceptance()
        self._num_read = 0  # the tokens whose text has been given out

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    def reply(self) -> Reply:
        return Reply(pack(self.tokens), self.deltas, self.was_cut, self.unseen, self.steps.acceptance())

    def add_deltas(self, deltas: list[Delta]) -> list[Delta]:
        """Keep the reader's output, count its tokens of reasoning, and return it.

        A token whose text is held back, or is a tag, counts with the next text that is given out.
        """
        if deltas:
            if type(deltas[0]) is ThinkingDelta:
                self.num_reasoning_tokens += self.num_tokens - self._num_read
            self._num_read = self.num_tokens
            self.deltas += deltas
        return deltas


class Generation:
    """The caller's handle on a job. Use it in a `with`, which aborts whatever still runs at its end."""

    def __init__(
        self,
        job: Job,
        prompt: Prompt,
        choices: list[ChoiceState],
        stop_token_ids: frozenset[int],
        abort: Callable[[ChoiceState], None],
        started: float,
    ) -> None:
        self.job = job
        self.prompt = prompt
        self.choices = choices
        self.admitted: Admission | None = None
        self.error: RadixserveError | None = None
        self.num_unfinished = len(choices)
        self._stop_token_ids = stop_token_ids
        self._abort = abort
        self._started = started
        self._prepare_s = time.monotonic() - started
        self._ttft_s: float | None = None
        self._num_prefilled = 0
        self._outputs: dict[int, Output] = {}  # by choice: what the caller has not fetched yet
        self._changed = asyncio.Event()

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt.tokens) // WIDTH

    async def admission(self) -> Admission:
        """Wait until the job leaves the queue. One that is aborted there reads and writes nothing."""
        while not self.admitted:
            if self.error:
                raise self.error
            if self.choices[0].finish:
                return Admission(usage=Usage(0, 0, 0, self.num_prompt_tokens), cached_tokens=0, miss=None)
            await self._wait_for_change()
        return self.admitted

    async def next(self) -> list[Output]:
        """What is new, or [] once every choice has finished."""
        while not self._outputs and self.num_unfinished:
            await self._wait_for_change()
        if self.error:
            raise self.error
        outputs = list(self._outputs.values())
        self._outputs.clear()
        return outputs

    def close(self) -> None:
        """Abort whatever still runs."""
        for choice in self.choices:
            self._end_early(choice, Finish("abort"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods from here on are for the service.

    def admit(self, admission: Admission) -> None:
        self.admitted = admission
        self._changed.set()

    def take(self, choice: ChoiceState, event: Event) -> None:
        if isinstance(event, Finished):
            self._num_prefilled = max(self._num_prefilled, event.num_prefilled)
            choice.was_cut = event.reason == "abort"
        if choice.finish:
            if isinstance(event, Sampled):
                choice.unseen = Acceptance.total([choice.unseen, Acceptance.of(event)])
            return
        if isinstance(event, Sampled):
            self._sampled(choice, event)
        elif isinstance(event, Scored):
            choice.prompt_logprobs += event.logprobs
        elif isinstance(event, Finished):
            match event.reason:
                case "stop" | "length" | "context" | "abort" as reason:
                    self._finish(choice, Finish(reason, event.token, event.num_retractions))
                case failure:
                    self.fail(_FAILURES[failure](event.message))

    def fail(self, error: RadixserveError) -> None:
        if self.num_unfinished:
            self.error = error
            self.close()

    def record(self) -> Record:
        duration_s = time.monotonic() - self._started
        return Record(
            job=self.job,
            prompt=self.prompt,
            admission=self.admitted,
            time=time.time() - duration_s,
            prepare_s=self._prepare_s,
            ttft_s=self._ttft_s,
            duration_s=duration_s,
            output_tokens=sum(choice.num_tokens for choice in self.choices),
            unreached_tokens=self._count_unreached(),
            replies=tuple(choice.reply() for choice in self.choices),
            finish=self._ending(),
        )

    def _count_unreached(self) -> int:
        """A core that is lost cannot say how far it got. Then only a hit or a first token shows that."""
        if self._ttft_s is not None:
            return 0
        hit = self.admitted.cached_tokens if self.admitted else 0
        return self.num_prompt_tokens - max(self._num_prefilled, hit)

    def _ending(self) -> str:
        if isinstance(self.error, OverloadedError):
            return "overloaded"
        if self.error:
            return "error"
        finish = self.choices[0].finish
        assert finish
        return finish.reason

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _sampled(self, choice: ChoiceState, event: Sampled) -> None:
        if self._ttft_s is None:
            self._ttft_s = time.monotonic() - self._started
        output = self._output(choice)
        choice.tokens.append(event.token)
        choice.steps.add(event)
        output.tokens.append(event.token)
        output.num_gained += event.is_gained
        if event.logprob:
            output.logprobs.append(event.logprob)
        if self.job.keep_stop or event.token not in self._stop_token_ids:
            output.deltas += choice.add_deltas(choice.reader.push(event.token))
            if choice.reader.matched_stop is not None:
                self._end_early(choice, Finish("stop_string", choice.reader.matched_stop))

    def _output(self, choice: ChoiceState) -> Output:
        output = self._outputs.get(choice.index)
        if output is None:
            output = Output(index=choice.index, prompt_logprobs=choice.prompt_logprobs)
            self._outputs[choice.index] = output
            choice.prompt_logprobs = []
            self._changed.set()
        return output

    def _end_early(self, choice: ChoiceState, finish: Finish) -> None:
        if not choice.finish:
            self._abort(choice)
            self._finish(choice, finish)

    def _finish(self, choice: ChoiceState, finish: Finish) -> None:
        output = self._output(choice)
        if not self.error:  # after an error nobody reads the output, and the reader may be what failed
            output.deltas += choice.add_deltas(choice.reader.flush())
        output.finish = finish
        choice.finish = finish
        self.num_unfinished -= 1
