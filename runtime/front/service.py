"""The engine as every front door sees it: jobs in, generations out. It belongs to one event loop.

Tokenizing happens in worker threads and the steps in another process, so nothing here takes long.
"""

import asyncio
import itertools
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self, TypeVar

from msgspec.structs import replace

from radix.contract.billing import effective
from radix.tokens import WIDTH, pack, unpack
from radix.views.view import TreeView
from runtime import wire
from runtime.config import Config
from runtime.errors import ConfigError, EngineError, InvalidRequestError, PromptTooLongError
from runtime.front.checks import check_job, check_token_ids
from runtime.front.generation import Choice, Generation, Record
from runtime.front.job import Admission, Job
from runtime.front.link import Connect, Link, ThreadCore
from runtime.front.logline import log_request
from runtime.front.misses import Fingerprint, MissFinder, fingerprint
from runtime.front.request_log import RequestLog
from runtime.model.config import ModelConfig, resolve
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Prompt
from runtime.prompt.reply import ReplyReader
from runtime.scheduling.request import Admitted, Event, Finished, Request
from runtime.scheduling.step import RunnerInfo

log = logging.getLogger("radixserve")

T = TypeVar("T")

_TENANT_THREADS = 4  # half of the workers, so that one tenant's large prompts leave some to the others
_SEED_STRIDE = 0x9E3779B97F4A7C15  # sets the choices of a job far apart from those of the next seed


class _Prepared(NamedTuple):
    prompt: Prompt
    request: Request  # but for the id and the seed
    fingerprint: Fingerprint


class _Active(NamedTuple):
    generation: Generation
    fingerprint: Fingerprint
    in_core: set[int]  # the requests whose `Finished` is still to come


class Service:
    model: ModelConfig
    codec: Codec
    info: RunnerInfo
    budget_tokens: int
    _has_tokenizer: bool

    def __init__(self, config: Config, connect: Connect) -> None:
        self.config = config
        self.observers: list[Callable[[Record], None]] = [log_request]
        self._request_log: RequestLog | None = None
        self._link = connect(self._dispatch, self._lost)
        self._workers = ThreadPoolExecutor(2 * _TENANT_THREADS, "tokenize")
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_TENANT_THREADS))
        self._misses = MissFinder(config.ttl_scale)
        self._ids = itertools.count()
        self._requests: dict[int, tuple[_Active, Choice]] = {}
        self._jobs: dict[tuple[str, str], _Active] = {}  # by tenant and id

    @classmethod
    async def start(
        cls,
        config: Config,
        quotas: Mapping[str, int] | None = None,
        core: ThreadCore | None = None,
        connect: Connect = Link,
    ) -> Self:
        if config.is_cluster and connect is Link:
            raise ConfigError("dp_size and ray_address are for `python -m runtime`; an Engine is one replica")
        self = cls(config, connect)
        await self._link.open(core, has_ranks=config.num_ranks > 1)
        try:
            if config.request_log:
                self._request_log = RequestLog(config.request_log, config.min_cacheable_tokens)
                self.observers.append(self._request_log)
            folder = await asyncio.to_thread(resolve, config.model_path, config.load_format, config.context_length)
            self.model, self._has_tokenizer = ModelConfig.load(folder), (folder / "tokenizer.json").exists()
            start = wire.Start(config, str(folder), dict(quotas or {}))
            ready, self.codec = await asyncio.gather(
                self._link.call(start, wire.Ready, ConfigError),
                asyncio.to_thread(
                    Codec.load, folder, config.chat_template, config.lookback_blocks, config.template_date
                ),
            )
        except BaseException:
            await self._link.close(patient=False)
            if self._request_log:
                self._request_log.close()
            raise
        self.info, self.budget_tokens = ready.info, ready.budget_tokens
        return self

    async def close(self) -> None:
        self._workers.shutdown(wait=False)
        await self._link.close()
        if self._request_log:
            await asyncio.to_thread(self._request_log.close)

    @property
    def stopped(self) -> asyncio.Event:
        return self._link.stopped

    @property
    def alive(self) -> bool:
        return self._link.alive

    async def submit(self, job: Job) -> Generation:
        started = time.monotonic()
        prompt, request, identity = await self._off_loop(self._prepare, job)
        name = job.tenant, job.id
        if name in self._jobs and self._jobs[name].generation.num_unfinished:
            raise InvalidRequestError(f"the request id {job.id!r} is in use; choose another, or abort that request")
        seed = random.getrandbits(63) if job.seed is None else job.seed
        settings = [replace(request.params, seed=(seed + i * _SEED_STRIDE) % 2**63) for i in range(job.n)]
        requests = [replace(request, id=next(self._ids), params=each, billed=not i) for i, each in enumerate(settings)]
        choices = [Choice(each.id, i, self._reader(job, prompt)) for i, each in enumerate(requests)]
        generation = Generation(job, prompt, choices, request.params.stop_token_ids, self._abort, started)
        active = self._jobs[name] = _Active(generation, identity, {choice.id for choice in choices})
        self._requests.update((choice.id, (active, choice)) for choice in choices)
        try:
            await self._link.call(wire.Submit(requests))
        except BaseException:
            generation.close()
            raise
        if generation.error:
            raise generation.error
        return generation

    async def count_tokens(self, job: Job) -> int:
        return len((await self._off_loop(self._encode, job)).tokens) // WIDTH

    async def probe(self, job: Job) -> Admission:
        """The admission that this job would get now, with no effect."""
        prepared = await self._off_loop(self._prepare, job)
        admitted = await self._link.call(wire.Probe(prepared.request), Admitted)
        return self._admission(job, prepared.fingerprint, admitted)

    def abort(self, tenant: str | None, id: str | None) -> None:
        """None stands for all."""
        for (job_tenant, job_id), active in list(self._jobs.items()):
            if tenant in (job_tenant, None) and id in (job_id, None):
                active.generation.close()

    async def stats(self) -> wire.Stats:
        return await self._link.call(wire.GetStats(), wire.Stats)

    async def tree(self, tenant: str | None = None) -> TreeView:
        view: TreeView = await self._link.call(wire.GetTree(tenant), TreeView)
        return view.with_text(self.codec.tokenizer.decode)

    async def flush(self) -> None:
        await self._link.call(wire.Flush())
        self._misses.forget(None)

    async def release(self, tenant: str) -> int:
        count: int = await self._link.call(wire.Release(tenant), int)
        self._misses.forget(tenant)
        return count

    async def check(self) -> None:
        await self._link.call(wire.Check())

    async def _off_loop(self, work: Callable[[Job], T], job: Job) -> T:
        if self.stopped.is_set():
            raise EngineError("the engine has stopped")
        async with self._turns[job.tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._workers, work, job)

    def _encode(self, job: Job, max_tokens: int | None = None) -> Prompt:
        if isinstance(job.prompt, list):
            check_token_ids("the prompt", job.prompt, self.model.vocab_size)
            return Prompt(pack(job.prompt))
        return self.codec.encode(job.prompt, job.tenant, max_tokens)

    def _prepare(self, job: Job) -> _Prepared:
        vocab_size, context_length = self.model.vocab_size, self.info.limits.context_length
        check_job(job, vocab_size)
        prompt = self._encode(job, context_length - 1)
        tokens = unpack(prompt.tokens)
        if not len(tokens):
            raise InvalidRequestError("the prompt is empty; send at least one token")
        if len(tokens) >= context_length:
            raise PromptTooLongError(len(tokens), context_length - 1)
        check_token_ids("the tokenized prompt", [int(tokens.max())], vocab_size)
        params = job.params
        grammar = self.codec.grammar(_conversation(job), job.constraint)
        if grammar and not self._has_tokenizer:
            raise InvalidRequestError("structured output and forced tools need a tokenizer.json in the model's folder")
        eos = self.model.eos_token_ids | frozenset(self.codec.tokenizer.eos_token_ids)
        params = replace(
            params,
            max_new_tokens=min(params.max_new_tokens, context_length),
            min_new_tokens=min(params.min_new_tokens, context_length),
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            score_from=None if params.score_from is None else min(max(params.score_from, 1), len(tokens)),
            stop_token_ids=params.stop_token_ids
            | frozenset(token for token in eos if token < vocab_size and (grammar or not job.ignore_eos)),
            grammar=grammar,
            grammar_owner=job.tenant if grammar else "",
        )
        request = Request(
            id=-1,
            prompt=prompt.tokens,
            params=params,
            tenant=job.tenant,
            namespace=job.namespace,
            breakpoints=effective(prompt.breakpoints, len(tokens), self.config.min_cacheable_tokens),
            store=job.store,
        )
        return _Prepared(prompt, request, fingerprint(job, prompt, self.config.min_cacheable_tokens))

    def _reader(self, job: Job, prompt: Prompt) -> ReplyReader:
        return self.codec.reader(
            _conversation(job),
            prompt,
            constrained=job.constraint is not None,
            stop=job.stop,
            skip_special_tokens=job.skip_special_tokens,
            keep_stop=job.keep_stop,
        )

    def _admission(self, job: Job, identity: Fingerprint, admitted: Admitted) -> Admission:
        return Admission(
            usage=admitted.usage,
            cached_tokens=admitted.cached_tokens,
            loaded_tokens=admitted.loaded_tokens,
            miss=self._misses.explain(identity, admitted.usage, time.monotonic()),
            comparison=None if job.compare_with is None else self._misses.compare(identity, job.compare_with),
        )

    def _abort(self, choice: Choice) -> None:
        self._link.send(wire.Abort(choice.id, choice.num_tokens))

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            active, choice = self._requests[event.id]
            generation = active.generation
            try:
                if not isinstance(event, Admitted):
                    generation.take(choice, event)
                elif not choice.index:  # the other choices share its prompt, and its bill
                    generation.admit(self._admission(generation.job, active.fingerprint, event))
                    self._misses.remember(active.fingerprint, event.usage, time.monotonic())
            except Exception:
                log.exception("reading a reply failed")
                generation.fail(EngineError("reading the reply failed; the log has the cause"))
            if isinstance(event, Finished):
                self._retire(event.id)

    def _retire(self, id: int) -> None:
        """A job is recorded when the core is done with it, so that even one aborted just then has its bill."""
        active, _ = self._requests.pop(id)
        active.in_core.remove(id)
        if active.in_core:
            return
        record = active.generation.record()
        if self._jobs.get(name := (record.job.tenant, record.job.id)) is active:
            del self._jobs[name]
        for observer in self.observers:
            try:
                observer(record)
            except Exception:
                log.exception("an observer failed")

    def _lost(self, error: EngineError) -> None:
        for id, (active, _) in list(self._requests.items()):
            active.generation.fail(error)
            self._retire(id)


def _conversation(job: Job) -> Conversation | None:
    return job.prompt if isinstance(job.prompt, Conversation) else None
