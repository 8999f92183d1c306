"""Many cores that look like one to the service. Nothing here knows Ray: a replica is just a `Link`.

- A job goes to the replica that the router picks. Commands about the cache go to all, and the answers are added up.
- Every request gets one `Finished`. When its replica is lost, or there is none, that is an error worth a retry.
- A replica has the lowest number that was free when it came. That names its cache folder and its port for KV events.
"""

import asyncio
import dataclasses
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from runtime import wire
from runtime.errors import ConfigError, EngineError
from runtime.front.link import Link
from runtime.front.totals import COUNTERS, forest, total_stats
from runtime.routing.paths import Holdings
from runtime.routing.router import ReplicaRouter, path_of
from runtime.scheduling.request import Event, Finished, Request

log = logging.getLogger("radixserve")

_LOST = "the replica that had this request has stopped; send it again"
_NONE_UP = "no replica is up; retry shortly"


class Fleet:
    """A subclass brings the replicas: once `_recruit` is called, it calls `add_link` for each new core."""

    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        """`on_lost` is for a link, whose requests all end with it. Here each gets its own event."""
        self.stopped = asyncio.Event()
        self._on_events = on_events
        self._links: dict[int, Link] = {}  # with those that are loading
        self._up: dict[int, wire.Ready] = {}
        self._leaving: set[int] = set()
        self._missed: dict[int, set[wire.Flush | wire.Release]] = {}  # since each was lost; its disk must hear of them
        self._last_stats: dict[int, wire.Stats] = {}
        self._earlier: Counter[str] = Counter()
        self._ready: asyncio.Future[wire.Ready] = asyncio.get_running_loop().create_future()
        self._context_length = 0  # what the service was told, once it was
        self._start: wire.Start
        self.router: ReplicaRouter

    async def open(self, runner: object, *, has_ranks: bool = False) -> None:
        """Replicas are recruited by `Start`, which says what they are to be."""

    @property
    def alive(self) -> bool:
        return bool(self._up)

    async def call(self, command: wire.Command, kind: Any = None, error: type[Exception] = EngineError) -> Any:
        match command:
            case wire.Start():
                self._start, self.router = command, ReplicaRouter(command.config.ttl_scale)
                self._recruit()
                return await self._ready
            case wire.Submit(requests):
                if len(self._leaving) == len(self._up):
                    return self._fail([request.id for request in requests], _NONE_UP)
                return await self._call_one(self.router.route(requests, time.monotonic()), command, kind)
            case wire.Probe(request):
                return await self._call_one(self._choose(request), command, kind)
            case wire.GetStats():
                answers = await self._call_all(command, kind)
                self._last_stats.update(answers)
                return total_stats(answers, self._earlier)
            case wire.GetTree():
                return forest(await self._call_all(command, kind))
            case wire.Flush():
                self.router.flush()
                self._note_missed(command)
                await self._call_all(command, kind)
            case wire.Release(tenant):
                self.router.leases.release(tenant=tenant)
                self._note_missed(command)
                return sum((await self._call_all(command, kind)).values())
            case _:
                await self._call_all(command, kind)
        return None

    def send(self, command: wire.Abort) -> None:
        if (number := self.router.replica_of(command.id)) is not None:
            self._links[number].send(command)

    async def close(self, *, patient: bool = True) -> None:
        self.stopped.set()
        await asyncio.gather(*(link.close(patient=patient) for link in list(self._links.values())))

    def add_link(self) -> tuple[int, Link]:
        """A link for a new core. Connect it, and then `bring_up` its number."""
        number = next(number for number in itertools.count() if number not in self._links)
        link = self._links[number] = Link(partial(self._dispatch, number), lambda _: self._drop(number))
        return number, link

    async def bring_up(self, number: int, link: Link, folder: str | ConfigError) -> None:
        """Have a core load the model from `folder`, and use it until its link is lost."""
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

    def retire(self, link: Link) -> None:
        """Send a replica nothing new, and let it go once its requests have ended."""
        for number, each in list(self._links.items()):
            if each is link and number in self._up and number not in self._leaving:
                log.info("replica %d is leaving", number)
                self._leaving.add(number)
                self.router.retire(number)
                self._dispatch(number, [])

    def _recruit(self) -> None:
        """Begin to find cores."""

    async def _load(self, number: int, link: Link, folder: str) -> None:
        config = self._start.config
        cache_dir = config.cache_dir and os.path.join(os.path.abspath(config.cache_dir), f"replica-{number}")
        config = dataclasses.replace(config, cache_dir=cache_dir, api_key=None, admin_api_key=None)
        start = replace(self._start, config=config, folder=folder, replica=number)
        ready: wire.Ready = await link.call(start, wire.Ready, ConfigError)
        limits = ready.info.limits
        while True:
            stats: wire.Stats = await link.call(wire.GetStats(), wire.Stats)
            holdings = await link.call(wire.GetHoldings(), Holdings)
            if not (missed := self._missed.get(number)):
                break
            await link.call(missed.pop(), Any)
        if not link.alive:
            raise EngineError("it stopped at once")
        if limits.context_length < self._context_length:
            raise ConfigError(
                f"its context is {limits.context_length} tokens, but the others' is {self._context_length}"
            )
        self._missed.pop(number, None)
        capacity = max([stats.capacity, *(tier.capacity for tier in stats.tiers)])
        self.router.add(number, capacity, limits.max_rows + config.max_queued_requests)
        self.router.adopt(number, holdings, time.monotonic())
        self._up[number] = ready
        if self._ready.done():
            log.info("replica %d is up", number)
        elif len(self._up) >= config.dp_size:
            least = min(self._up.values(), key=lambda each: each.info.limits.context_length)
            self._context_length = least.info.limits.context_length
            self._ready.set_result(least)

    def _choose(self, request: Request) -> int:
        if len(self._leaving) == len(self._up):
            raise EngineError(_NONE_UP)
        return self.router.choose(request, path_of(request), time.monotonic()).replica

    async def _call_one(self, number: int, command: wire.Command, kind: Any) -> Any:
        try:
            return await self._links[number].call(command, kind)
        except EngineError:
            raise EngineError(_LOST) from None

    async def _call_all(self, command: wire.Command, kind: Any) -> dict[int, Any]:
        """The answers of the replicas that live to give one."""
        links = {number: self._links[number] for number in sorted(self._up)}
        outcomes = await asyncio.gather(*(link.call(command, kind) for link in links.values()), return_exceptions=True)
        answers = {
            number: outcome for (number, link), outcome in zip(links.items(), outcomes, strict=True) if link.alive
        }
        for answer in answers.values():
            if isinstance(answer, BaseException):
                raise answer
        if not answers:
            raise EngineError(_NONE_UP)
        return answers

    def _note_missed(self, command: wire.Flush | wire.Release) -> None:
        for number in (self._missed.keys() | self._links.keys()) - self._up.keys():
            self._missed.setdefault(number, set()).add(command)

    def _dispatch(self, number: int, events: list[Event]) -> None:
        now = time.monotonic()
        for event in events:
            self.router.observe(event, now)
        self._on_events(events)
        if number in self._leaving and self.router.is_idle(number):
            self._links[number].disconnect()

    def _drop(self, number: int) -> None:
        del self._links[number]
        if self._up.pop(number, None) is None:
            return
        if number not in self._leaving and not self.stopped.is_set():
            log.warning("replica %d has stopped; its requests fail, and its prefixes are forgotten", number)
        self._leaving.discard(number)
        self._missed[number] = set()
        if stats := self._last_stats.pop(number, None):
            self._earlier.update({name: getattr(stats, name) for name in COUNTERS})
        self._fail(self.router.remove(number), _LOST)

    def _fail(self, ids: list[int], message: str) -> None:
        self._on_events([Finished(id, "error", message) for id in ids])
