"""What every protocol and `Engine` talk to: it takes jobs, and returns generations. It belongs to one event loop.

A job goes down through `submit`: it gets its defaults, is tokenized, and is sent to the core. The core's events come
back up through `_dispatch`, to the job's `Generation`. Tokenizing happens in worker threads, and the steps in another
process, so nothing here takes long.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from radix.tokens import WIDTH
from radix.views.view import TreeView
from runtime import wire
from runtime.config import Config, kv_dtype_notice
from runtime.errors import ConfigError, EngineError, InvalidRequestError
from runtime.front.concurrency import WorkLimit
from runtime.front.console_log import log_request
from runtime.front.defaults import Defaults
from runtime.front.diagnostics import Case, Diagnostics
from runtime.front.generation import ChoiceState, Generation, Record
from runtime.front.job import Admission, Job
from runtime.front.link import Connect, Link, ThreadCore
from runtime.front.preparation import PreparedJob, Preparer, load_codec
from runtime.front.prewarm import Prewarmer
from runtime.front.request_log import RequestLog
from runtime.front.throughput import Throughput
from runtime.images.sight import Blindness, Sight, find_sight
from runtime.model.config import ModelConfig, resolve
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Prompt
from runtime.prompt.replies.reader import ReplyReader
from runtime.scheduling.request import Admitted, Event, Finished, Prewarmed, Sampled
from runtime.scheduling.step import RunnerInfo

log = logging.getLogger("radixserve")

T = TypeVar("T")

_WORKER_THREADS = 8
_TENANT_THREADS = 4  # so that one tenant's large prompts leave some workers to the others
_STATS_AT_ONCE = 4
_FLUSH_POLL_S = 0.01
_SEED_STRIDE = 0x9E3779B97F4A7C15  # sets the seeds of a job's choices far apart from those of the next seed


class _ActiveJob(NamedTuple):
    generation: Generation
    case: Case
    in_core: set[int]  # the requests whose `Finished` is still to come


class Service:
    """Make one with `start`."""

    model: ModelConfig
    codec: Codec
    sight: Sight | Blindness
    defaults: Defaults
    info: RunnerInfo
    budget_tokens: int
    prewarmer: Prewarmer
    _preparer: Preparer
    _diagnostics: Diagnostics

    def __init__(self, config: Config, connect: Connect) -> None:
        self.config = config
        self.observers: list[Callable[[Record], None]] = [log_request]  # each is called for every job that ends
        self.throughput = Throughput()
        self.waits_for_room = False  # with the queue full, a job waits its turn instead of being refused
        self.failure: EngineError | None = None  # why the core was lost, once it is
        self._next_in_line = asyncio.Lock()
        self._request_ended = asyncio.Event()
        self._request_log: RequestLog | None = None
        self._link = connect(self._dispatch, self._lost)
        self._workers = ThreadPoolExecutor(_WORKER_THREADS, "tokenize")
        self._worker_limit = WorkLimit(total=_WORKER_THREADS, per_tenant=_TENANT_THREADS)
        # The core visits the tree or the queue for these, and takes no step until it has answered all that have come.
        self._tree_limit = WorkLimit(total=1, per_tenant=1)
        self._stats_limit = WorkLimit(total=_STATS_AT_ONCE, per_tenant=_STATS_AT_ONCE)
        self._ids = itertools.count()
        self._requests: dict[int, tuple[_ActiveJob, ChoiceState]] = {}
        self._jobs: dict[tuple[str, str], _ActiveJob] = {}  # by tenant and id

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
            await self._load(quotas or {})
        except BaseException:
            await self._link.close(patient=False)
            if self._request_log:
                self._request_log.close()
            raise
        return self

    async def _load(self, quotas: Mapping[str, int]) -> None:
        """Find the model. Then load its tokenizer here, while the core loads its weights."""
        config = self.config
        if notice := kv_dtype_notice(config.kv_cache_dtype):
            log.warning("%s", notice)
        if config.request_log:
            self._request_log = RequestLog(config.request_log, config.min_cacheable_tokens)
            self.observers.append(self._request_log)
        folder = await asyncio.to_thread(
            resolve,
            config.model_path,
            config.load_format,
            config.context_length,
            config.tokenizer_path,
            config.revision,
            config.quantization,
        )
        self.model = ModelConfig.load(folder)
        self.sight = await asyncio.to_thread(find_sight, config, folder)
        self.defaults = Defaults(config, self.model, folder)
        if self.defaults.sampling:
            log.info("the sampling defaults are %s", self.defaults)
        if self.defaults.notice:
            log.warning("%s", self.defaults.notice)
        ready, self.codec = await asyncio.gather(
            self._link.call(wire.Start(config, str(folder), dict(quotas)), wire.Ready, ConfigError),
            asyncio.to_thread(load_codec, config, folder, self.sight),
        )
        self.defaults.check_template_options(self.codec)
        self.info = ready.info
        self.budget_tokens = ready.budget_tokens
        if self.info.limits.checkpoint_slots:
            self.codec.enable_checkpoints()
        self._diagnostics = Diagnostics(config, self.codec)
        self._preparer = Preparer(
            self.codec,
            self.model,
            self.info.limits.context_length,
            config.min_cacheable_tokens,
            has_tokenizer=config.tokenizer_path is not None or (folder / "tokenizer.json").exists(),
        )
        self.prewarmer = Prewarmer(config, self.codec.next_turns, self.info.limits.context_length, self._link.send)
        if self._request_log:
            self._request_log.serves(config, ready)
            self.prewarmer.observers.append(self._request_log.prewarmed)

    async def close(self) -> None:
        self.prewarmer.close()
        try:
            await self._link.close()
        finally:
            self._workers.shutdown(wait=False)
        if self._request_log:
            await asyncio.to_thread(self._request_log.close)

    @property
    def stopped(self) -> asyncio.Event:
        return self._link.stopped

    @property
    def alive(self) -> bool:
        return self._link.alive

    @property
    def model_name(self) -> str:
        return self.config.model_names[0]

    @property
    def max_running_requests(self) -> int:
        """On one replica."""
        return self.info.limits.max_running

    @property
    def max_requests_at_once(self) -> int:
        """The sequences that one idle replica takes, running or queued. Those of a job all go to the same replica."""
        return self.max_running_requests + self.config.max_queued_requests

    async def submit(self, job: Job) -> Generation:
        self._check_size(job)
        started = time.monotonic()
        job = self.defaults.for_job(job)
        first_seed = self.defaults.next_seed(job.tenant) if job.seed is None else job.seed
        # From here on the job has no image's file, as it is kept beyond the request's end.
        (job, prompt, request), case = await self.in_worker(job.tenant, self._prepare, job)
        if self.waits_for_room:
            await self._wait_for_room(job.n)
        name = job.tenant, job.id
        if name in self._jobs and self._jobs[name].generation.num_unfinished:
            raise InvalidRequestError(f"the request id {job.id!r} is in use; choose another, or abort that request")

        choices = [ChoiceState(next(self._ids), index, self._reader(job, prompt)) for index in range(job.n)]
        ids_and_seeds = [(choice.id, (first_seed + choice.index * _SEED_STRIDE) % 2**63) for choice in choices]
        generation = Generation(job, prompt, choices, request.params.stop_token_ids, self._abort, started)
        active = _ActiveJob(generation, case, {choice.id for choice in choices})
        self._jobs[name] = active
        for choice in choices:
            self._requests[choice.id] = active, choice

        try:
            await self._link.call(wire.Submit(request, ids_and_seeds))
        except BaseException:
            generation.close()
            raise
        if generation.error:
            raise generation.error
        return generation

    async def rehearse(self, job: Job) -> bytes:
        """The tokens of a job's prompt, with its images' keys, or the error that `submit` would raise at once."""
        self._check_size(job)
        prepared = await self.in_worker(job.tenant, self._preparer.prepare, self.defaults.for_job(job))
        return prepared.prompt.tokens

    async def count_tokens(self, job: Job, max_tokens: int | None = None) -> int:
        """A prompt that is far beyond `max_tokens` is refused, which is quicker than counting it."""
        prompt = await self.in_worker(job.tenant, self._preparer.encode, self.defaults.for_job(job), max_tokens)
        return len(prompt.tokens) // WIDTH

    async def probe(self, job: Job) -> Admission:
        """The admission that this job would get now, with no effect."""
        prepared, case = await self.in_worker(job.tenant, self._prepare, self.defaults.for_job(job))
        without_files = replace(prepared.request, images=prepared.prompt.images)
        admitted = await self._link.call(wire.Probe(without_files), Admitted)
        return self._diagnostics.probe(case, admitted, time.monotonic())

    def abort(self, tenant: str | None, id: str | None) -> None:
        """Abort a tenant's job. None means every tenant, or every job."""
        for (job_tenant, job_id), active in list(self._jobs.items()):
            if tenant in (job_tenant, None) and id in (job_id, active.generation.job.reply_id, None):
                active.generation.close()

    async def stats(self) -> wire.Stats:
        return await self._stats_limit.run(None, partial(self._link.call, wire.GetStats(), wire.Stats))

    async def tree(self, tenant: str | None = None) -> TreeView:
        view: TreeView = await self._tree_limit.run(tenant, partial(self._link.call, wire.GetTree(tenant), TreeView))
        return view.with_text(self.codec.tokenizer.decode)

    async def memory(self, tenant: str | None, reply_opener: bytes) -> wire.Memory:
        command = wire.GetMemory(tenant, reply_opener)
        memory: wire.Memory = await self._tree_limit.run(tenant, partial(self._link.call, command, wire.Memory))
        return memory

    async def flush(self) -> None:
        """Returns once what was flushed cannot come back, even after a crash."""
        await self._link.call(wire.Flush())
        self.prewarmer.flushed()
        if self._request_log:
            self._request_log.flushed()
        self._diagnostics.flush()
        while (state := await self._link.call(wire.GetFlushState(), str)) == "pending":
            await asyncio.sleep(_FLUSH_POLL_S)
        if state == "failed":
            raise EngineError(
                "the cache is flushed in memory, but the files in --cache-dir could not be removed; the log says why. "
                "They go as soon as the disk allows, and a restart before that may bring them back"
            )

    async def release(self, tenant: str) -> int:
        self.prewarmer.drop(tenant)
        count: int = await self._link.call(wire.Release(tenant), int)
        self._diagnostics.release(tenant)
        return count

    async def set_quotas(self, quotas: Mapping[str, int]) -> None:
        await self._link.call(wire.SetQuotas(dict(quotas)))

    async def check(self) -> None:
        await self._link.call(wire.Check())

    async def in_worker(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """Do slow work for a tenant in a thread, of which no tenant can take all."""

        def start() -> asyncio.Future[T]:
            if self.stopped.is_set():
                raise EngineError("the engine has stopped")
            return asyncio.get_running_loop().run_in_executor(self._workers, work, *args)

        return await self._worker_limit.run(tenant, start)

    def _prepare(self, job: Job) -> tuple[PreparedJob, Case]:
        prepared = self._preparer.prepare(job)
        return prepared, self._diagnostics.open(prepared.job, prepared.prompt, prepared.request.breakpoints)

    def _check_size(self, job: Job) -> None:
        if job.n > self.max_requests_at_once:  # not an overload, since no retry could succeed
            raise InvalidRequestError(
                f"n: this server takes at most {self.max_requests_at_once:,} sequences at once, not {job.n:,}; "
                "ask for fewer, or raise --max-queued-requests"
            )

    async def _wait_for_room(self, num_sequences: int) -> None:
        async with self._next_in_line:  # so that a request that ends wakes one job, and not thousands
            while len(self._requests) + num_sequences > self.max_requests_at_once:
                self._request_ended.clear()
                await self._request_ended.wait()

    def _reader(self, job: Job, prompt: Prompt) -> ReplyReader:
        return self.codec.reader(
            job.conversation,
            prompt,
            constrained=job.constraint is not None,
            stop=job.stop,
            skip_special_tokens=job.skip_special_tokens,
            keep_stop=job.keep_stop,
            stop_regex=job.stop_regex,
        )

    def _abort(self, choice: ChoiceState) -> None:
        self._link.send(wire.Abort(choice.id, choice.num_tokens))

    def _dispatch(self, events: list[Event]) -> None:
        num_sampled = [type(event) for event in events].count(Sampled)
        self.throughput.add(num_sampled, time.monotonic())
        for event in events:
            if isinstance(event, Prewarmed):
                self.prewarmer.ended(event)
                continue
            active, choice = self._requests[event.id]
            generation = active.generation
            try:
                if not isinstance(event, Admitted):
                    generation.take(choice, event)
                elif choice.index == 0:  # the other choices share its prompt, and its bill
                    generation.admit(self._diagnostics.admit(active.case, event, time.monotonic()))
            except InvalidRequestError as error:
                generation.fail(error)
            except Exception:
                log.exception("reading a reply failed")
                generation.fail(EngineError("reading the reply failed; the log has the cause"))
            if isinstance(event, Finished):
                self._retire(event.id)

    def _retire(self, id: int) -> None:
        """Record a job once the core has finished all its requests. Only then is the bill of an aborted job known."""
        active, _ = self._requests.pop(id)
        self._request_ended.set()
        active.in_core.remove(id)
        if active.in_core:
            return
        record = active.generation.record()
        name = record.job.tenant, record.job.id
        if self._jobs.get(name) is active:  # a newer job may have taken the id
            del self._jobs[name]
        remember: Callable[[Record], None] = partial(self._diagnostics.close, active.case)
        for observer in [remember, self.prewarmer.consider, *self.observers]:
            try:
                observer(record)
            except Exception:
                log.exception("an observer failed")

    def _lost(self, error: EngineError) -> None:
        self.failure = error
        for id, (active, _) in list(self._requests.items()):
            active.generation.fail(error)
            self._retire(id)
