"""Prewarms a chat's next turn, so that it hits although the chat template rewrites the last reply.

When a reply has ended, this renders the history that the next turn will send, and the core computes it while idle.
The rendering has a thread of its own, so it never takes a request's worker. A failure costs only a miss.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from radix.contract.billing import floor_to_block, public_length
from radix.tokens import WIDTH, Scope
from runtime import wire
from runtime.config import Config
from runtime.front.generation import Record, Reply
from runtime.prompt.next_turn import Exchange, History, NextTurnFinder
from runtime.scheduling.fair_queue import FairQueue
from runtime.scheduling.prewarm import MAX_QUEUED
from runtime.scheduling.request import Prewarm, Prewarmed

log = logging.getLogger("radixserve")

MAX_CHOICES = 4  # of a job with `n` of them; any may be the one that the chat goes on with

_WHOLE_ENDINGS = "stop", "stop_string", "length"  # a reply that fills the context leaves no room for another turn
_MAX_UNREPORTED = 16 * MAX_QUEUED  # a replica that is lost never reports its prewarms


class Prewarmer:
    """It belongs to the service's event loop."""

    def __init__(
        self, config: Config, finder: NextTurnFinder, context_length: int, send: Callable[[wire.QueuePrewarm], None]
    ) -> None:
        # Each is called when a prewarm that computed something has ended, with how far into its history it got.
        self.observers: list[Callable[[Record, Prewarm, int], None]] = []
        self._is_on = not (config.disable_prewarm or config.disable_radix_cache)
        self._min_cacheable_tokens = config.min_cacheable_tokens
        self._finder = finder
        self._max_prompt_tokens = context_length - 1
        self._send = send
        self._thread = ThreadPoolExecutor(1, "prewarm")
        self._backlog: FairQueue[Record] = FairQueue(MAX_QUEUED)
        self._in_thread: Record | None = None  # None again if it is no longer wanted
        self._task: asyncio.Task[None] | None = None
        self._ids = itertools.count()
        self._unreported: dict[int, tuple[Record, Prewarm]] = {}  # only kept for observers

    def consider(self, record: Record) -> None:
        """Call this for every job that ends."""
        job = record.job
        has_whole_reply = record.admission and record.output_tokens and record.finish in _WHOLE_ENDINGS
        if self._is_on and job.conversation and job.store and has_whole_reply:
            self._backlog.add(job.tenant, record)
            self._task = self._task or asyncio.create_task(self._work())

    def ended(self, event: Prewarmed) -> None:
        sent = self._unreported.pop(event.id, None)
        if sent and event.reached:
            for observer in self.observers:
                try:
                    observer(*sent, event.reached)
                except Exception:
                    log.exception("an observer failed")

    def drop(self, tenant: str | None = None) -> None:
        """Send nothing for the replies that have ended so far: a tenant's, or with None all."""
        self._backlog.remove(tenant)
        if self._in_thread and tenant in (self._in_thread.job.tenant, None):
            self._in_thread = None

    def flushed(self) -> None:
        self.drop()
        self._unreported.clear()

    def close(self) -> None:
        self._is_on = False
        if self._task:
            self._task.cancel()
        self._thread.shutdown(wait=False)

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._backlog:
            record = self._backlog.pop()
            assert record.admission
            self._in_thread = record
            try:
                prewarms = await loop.run_in_executor(self._thread, self._prewarms_of, record)
                for prewarm in prewarms if self._in_thread else ():
                    self._send(wire.QueuePrewarm(self._numbered(record, prewarm), record.admission.replica))
            except Exception:
                log.exception("a chat's next turn could not be prewarmed")
        self._in_thread = None
        self._task = None

    def _numbered(self, record: Record, prewarm: Prewarm) -> Prewarm:
        """With an id, if anybody wants to hear of its end."""
        if not self.observers:
            return prewarm
        id = next(self._ids)
        self._unreported[id] = record, prewarm
        if len(self._unreported) > _MAX_UNREPORTED:
            del self._unreported[next(iter(self._unreported))]
        return replace(prewarm, id=id)

    def _prewarms_of(self, record: Record) -> list[Prewarm]:
        distinct = {reply.tokens: reply for reply in record.replies[:MAX_CHOICES]}
        return [prewarm for reply in distinct.values() if (prewarm := self._prewarm_of(record, reply))]

    def _prewarm_of(self, record: Record, reply: Reply) -> Prewarm | None:
        job, prompt = record.job, record.prompt
        assert job.conversation
        exchange = Exchange(job.conversation, job.tenant, prompt.tokens, reply.tokens, reply.deltas)
        history = self._finder.rewritten_history(exchange, self._max_prompt_tokens)
        if history is None:
            return None
        breakpoints = prompt.effective_breakpoints(self._min_cacheable_tokens)
        return Prewarm(
            history=history.tokens,
            written=prompt.tokens + reply.tokens,
            num_prompt=len(prompt.tokens) // WIDTH,
            scope=Scope(job.tenant, job.namespace, public_length(breakpoints)),
            checkpoints=prompt.checkpoints or (),
            breakpoints=self._likely_breakpoints(history) if prompt.breakpoints else (),
            images=history.images,
        )

    def _likely_breakpoints(self, history: History) -> tuple[int, ...]:
        """A caller may keep its markers. And one on a short new message is rounded down into the history."""
        positions = {floor_to_block(position) for position in (*history.markers, len(history.tokens) // WIDTH)}
        return tuple(sorted(position for position in positions if position >= self._min_cacheable_tokens))
