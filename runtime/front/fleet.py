"""Makes several cores look like one to the service. To the fleet a replica is just a `Link`, wherever it runs.

- A job goes to the replica that the router picks. Commands about the cache go to all, and the answers are added up.
- A prewarm goes to the replica that had its chat, and adds nothing to that one's load.
- Every request gets one `Finished`. If its replica is lost, or none is up, that is an error which is worth a retry.
- A replica's number names its cache folder and its port for KV events, so a replacement takes the number over.
"""

import asyncio
import dataclasses
import itertools
import logging
import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from msgspec.structs import replace

from runtime import wire
from runtime.config import Config
from runtime.errors import ConfigError, EngineError, RadixserveError
from runtime.front.link import Link, ThreadCore
from runtime.front.totals import COUNTERS, forest, total_memory, total_stats
from runtime.routing.paths import Holdings, PromptPath
from runtime.routing.router import ReplicaRouter, path_of
from runtime.scheduling.request import Admitted, Event, Finished, Prewarmed, Request

log = logging.getLogger("radixserve")

_LOST = "the replica that had this request has stopped; send it again"
_NONE_UP = "no replica is up; retry shortly"


class Fleet(ABC):
    """A subclass provides the replicas: its `_recruit` calls `add_link` and then `bring_up` for each new core."""

    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        """`on_lost` is not used, because a lost replica ends only its own requests, each with an event."""
        self.stopped = asyncio.Event()
        self.router: ReplicaRouter
        self._on_events = on_events
        self._start: wire.Start
        self._ready: asyncio.Future[wire.Ready] = asyncio.get_running_loop().create_future()
        self._context_length = 0  # what the service was told; 0 until the fleet is ready
        self._tasks: set[asyncio.Task[object]] = set()

        self._links: dict[int, Link] = {}  # includes the replicas that are still loading
        self._serials: dict[int, int] = {}  # by number; unlike the number, a replacement gets a new one
        self._up: dict[int, wire.Ready] = {}
        self._leaving: set[int] = set()
        # What each replica missed while it was down. Its cache folder would bring back what these commands ended.
        self._missed: dict[int, set[wire.Flush | wire.Release]] = {}
        self._last_stats: dict[int, wire.Stats] = {}
        self._lost_counts: Counter[str] = Counter()  # the counters of replicas that are gone

    async def open(self, core: ThreadCore | None = None, *, has_ranks: bool = False) -> None:  # noqa: B027
        """Nothing starts yet. The replicas are recruited by the `Start` command, which has their settings."""

    @property
    def alive(self) -> bool:
        return bool(self._up)

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any:
        match command:
            case wire.Start():
                self._start = command
                self.router = ReplicaRouter(command.config.ttl_scale)
                self._run_task(self._recruit())
                return await self._ready
            case wire.Submit():
                requests = command.requests()
                if not self._takes_requests():
                    return self._fail([request.id for request in requests], _NONE_UP)
                number = self.router.route(requests, time.monotonic())
                return await self._call_one(number, command, kind)
            case wire.Probe(request):
                number = self._choose(request)
                return self._with_replica(await self._call_one(number, command, kind), number)
            case wire.GetStats():
                answers = await self._call_all(command, kind)
                self._last_stats.update(answers)
                return total_stats(answers, self._lost_counts)
            case wire.GetTree():
                return forest(await self._call_all(command, kind))
            case wire.GetMemory():
                return total_memory(await self._call_all(command, kind))
            case wire.Flush():
                self.router.flush()
                self._note_missed(command)
                await self._call_all(command, kind)
            case wire.GetFlushState():
                states = (await self._call_all(command, kind)).values()
                return next(state for state in ("pending", "failed", "done") if state in states)
            case wire.Release(tenant):
                self.router.leases.release(tenant=tenant)
                self._note_missed(command)
                counts = await self._call_all(command, kind)
                return sum(counts.values())
            case wire.SetQuotas(quotas):
                self._start = replace(self._start, quotas=quotas)  # for the replicas that are not up yet
                await self._call_all(command, kind)
            case _:
                await self._call_all(command, kind)
        return None

    def send(self, command: wire.Abort | wire.QueuePrewarm) -> None:
        number = self.router.replica_of(command.id) if isinstance(command, wire.Abort) else self._home_of(command)
        if number is not None:
            self._links[number].send(command)

    async def close(self, *, patient: bool = True) -> None:
        self.stopped.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(link.close(patient=patient) for link in list(self._links.values())))

    def free_number(self) -> int:
        return next(number for number in itertools.count() if number not in self._links)

    def add_link(self, number: int) -> Link:
        """Make the link for a new core. The caller connects it, and then calls `bring_up`."""
        assert number not in self._links
        self._serials[number] = max(self._serials.values(), default=0) + 1
        self._links[number] = Link(partial(self._dispatch, number), lambda _: self._drop(number), f"replica {number}")
        return self._links[number]

    async def bring_up(self, number: int, link: Link, folder: str | ConfigError) -> bool:
        """Have a core load the model from `folder`, and begin to route to it. Returns whether that worked."""
        try:
            if isinstance(folder, ConfigError):
                raise folder
            await self._load(number, link, folder)
        except (ConfigError, EngineError) as error:
            if not self._ready.done():
                self._ready.set_exception(error)
            elif self._context_length and not self.stopped.is_set():
                log.error("replica %d could not start: %s", number, error)
            await link.close(patient=False)
            return False
        return True

    def retire(self, link: Link) -> None:
        """Send a replica nothing new, and let it go once its requests have ended."""
        for number in self._up.keys() - self._leaving:
            if self._links[number] is link:
                log.info("replica %d is leaving", number)
                self._leaving.add(number)
                self.router.retire(number)
                self._dismiss_if_idle(number)

    @abstractmethod
    async def _recruit(self) -> None:
        """Start or find the cores."""

    def _config_of(self, number: int) -> Config:
        """The settings of one replica. It gets a cache folder of its own, and no API keys."""
        config = dataclasses.replace(self._start.config, api_key=None, admin_api_key=None)
        if not config.cache_dir:
            return config
        parent = config.cache_dir
        if not os.path.isdir(parent):  # the first release took a ~ literally, and what it stored must stay in use
            parent = os.path.expanduser(parent)
        parent = os.path.abspath(parent)  # a Ray actor has another working directory
        return dataclasses.replace(config, cache_dir=os.path.join(parent, f"replica-{number}"))

    def _run_task(self, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` in the background. If it raises, the start fails, or a fleet that was serving stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error is None:
            return
        if not self._ready.done():
            self._ready.set_exception(error)
            return
        is_expected = isinstance(error, RadixserveError)
        log.error("the cluster has failed: %s", error, exc_info=None if is_expected else error)
        self.stopped.set()

    async def _load(self, number: int, link: Link, folder: str) -> None:
        config = self._config_of(number)
        start = replace(self._start, config=config, folder=folder, replica=number)
        ready: wire.Ready = await link.call(start, wire.Ready, ConfigError)
        stats, holdings = await self._catch_up(number, link, start.quotas)
        if not link.alive:
            raise EngineError("it stopped at once")
        limits = ready.info.limits
        if limits.context_length < self._context_length:
            raise ConfigError(
                f"its context is {limits.context_length} tokens, but the others' is {self._context_length}"
            )

        self._missed.pop(number, None)
        largest_tier_tokens = max([stats.capacity, *(tier.capacity for tier in stats.tiers)])
        max_sequences = limits.max_running + config.max_queued_requests
        self.router.add(number, largest_tier_tokens, max_sequences, has_checkpoints=limits.checkpoint_slots > 0)
        self.router.adopt(number, holdings, time.monotonic())
        self._up[number] = ready

        if self._ready.done():
            log.info("replica %d is up", number)
        elif len(self._up) >= config.dp_size:
            # Any replica may get any prompt, so the service goes by the shortest context.
            smallest = min(self._up.values(), key=lambda each: each.info.limits.context_length)
            self._context_length = smallest.info.limits.context_length
            self._ready.set_result(smallest)

    async def _catch_up(self, number: int, link: Link, quotas: dict[str, int]) -> tuple[wire.Stats, Holdings]:
        """Pass on the commands that a replica missed, and ask what it holds after them. More may come meanwhile."""
        while True:
            stats = await link.call(wire.GetStats(), wire.Stats)
            holdings = await link.call(wire.GetHoldings(), Holdings)
            if quotas != self._start.quotas:
                quotas = self._start.quotas
                await link.call(wire.SetQuotas(quotas))
            elif missed := self._missed.get(number):
                await link.call(missed.pop(), Any)
            else:
                return stats, holdings

    def _takes_requests(self) -> bool:
        return len(self._up) > len(self._leaving)

    def _choose(self, request: Request) -> int:
        if not self._takes_requests():
            raise EngineError(_NONE_UP)
        return self.router.choose(request, path_of(request), time.monotonic()).replica

    def _home_of(self, command: wire.QueuePrewarm) -> int | None:
        """The replica that had the chat, unless it is gone or leaving. The router will send the next turn there."""
        for number in self._up.keys() - self._leaving:
            if self._serials[number] == command.replica:
                prewarm = command.prewarm
                self.router.prefixes.insert(PromptPath(prewarm.history, prewarm.scope).stops, number)
                return number
        return None

    async def _call_one(self, number: int, command: wire.Command, kind: Any) -> Any:
        try:
            return await self._links[number].call(command, kind)
        except EngineError:
            raise EngineError(_LOST) from None

    async def _call_all(self, command: wire.Command, kind: Any) -> dict[int, Any]:
        """Returns the answers by replica. One that dies meanwhile is left out."""
        links = {number: self._links[number] for number in sorted(self._up)}
        outcomes = await asyncio.gather(*(link.call(command, kind) for link in links.values()), return_exceptions=True)
        answers = {}
        for number, outcome in zip(links, outcomes, strict=True):
            if not links[number].alive:
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            answers[number] = outcome
        if not answers:
            raise EngineError(_NONE_UP)
        return answers

    def _note_missed(self, command: wire.Flush | wire.Release) -> None:
        known = self._missed.keys() | self._links.keys()
        for number in known - self._up.keys():
            self._missed.setdefault(number, set()).add(command)

    def _dispatch(self, number: int, events: list[Event]) -> None:
        now = time.monotonic()
        for event in events:
            if not isinstance(event, Prewarmed):
                self.router.observe(event, now)
        self._on_events([self._with_replica(event, number) for event in events])
        self._dismiss_if_idle(number)

    def _with_replica(self, event: Event, number: int) -> Event:
        return replace(event, replica=self._serials[number]) if isinstance(event, Admitted) else event

    def _dismiss_if_idle(self, number: int) -> None:
        if number in self._leaving and self.router.is_idle(number):
            self._links[number].disconnect()

    def _drop(self, number: int) -> None:
        """Forget a replica whose link has closed, and fail its requests."""
        del self._links[number]
        if number not in self._up:
            return
        del self._up[number]
        if number not in self._leaving and not self.stopped.is_set():
            log.warning("replica %d has stopped; its requests fail, and its prefixes are forgotten", number)
        self._leaving.discard(number)
        self._missed[number] = set()
        if stats := self._last_stats.pop(number, None):
            self._lost_counts.update({name: getattr(stats, name) for name in COUNTERS})
        self._fail(self.router.remove(number), _LOST)

    def _fail(self, ids: list[int], message: str) -> None:
        self._on_events([Finished(id, "error", message) for id in ids])
