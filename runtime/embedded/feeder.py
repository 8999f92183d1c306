"""The half of a batch that lives on the engine's loop: it checks items, and keeps enough of them running."""

import asyncio
import zlib
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple

import numpy as np

from radix.tokens import unpack
from runtime.embedded.calls import Arguments
from runtime.errors import RadixserveError
from runtime.front.job import Job
from runtime.protocols.batch import rehearse
from runtime.protocols.call import Call, Handler, Json

_SORTED_BY_TOKENS = 16
_WAKE_S = 0.5  # so that the progress bar's clock goes on


class Route(NamedTuple):
    handler: Handler
    read_job: Callable[[Call], Awaitable[Job]]  # makes the handler's checks
    noun: str
    numbers_replies: bool = False  # each has an `index` among those of the batch


class Report(NamedTuple):
    number: int  # of its item
    replies: list[Json]  # or chunks of a stream
    is_last: bool = True
    error: Exception | None = None


class _Item(NamedTuple):
    order: bytes
    number: int
    first_reply: int
    arguments: Arguments


class Feeder:
    def __init__(self, route: Route, make_call: Callable[[Arguments], Call], width: int) -> None:
        self.route = route
        self.width = width  # how many items are with the service at once
        self._make_call = make_call
        self._num_checked = 0
        self._num_replies = 0
        self._checked: list[_Item] = []
        self._queue: deque[_Item] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._reports: asyncio.Queue[Report] = asyncio.Queue(width)

    async def check(self, items: list[Arguments]) -> Report | None:
        """Tokenize the next items, up to the first wrong one, which is reported."""
        for arguments in items:
            try:
                call = self._make_call(await arguments.with_pictures_written())
                job = await self.route.read_job(call)
                tokens = await rehearse(call.service, job)
            except RadixserveError as error:
                return Report(self._num_checked, [], error=error)
            self._checked.append(_Item(_order(job, tokens), self._num_checked, self._num_replies, arguments))
            self._num_checked += 1
            self._num_replies += job.n
        return None

    async def start(self) -> None:
        """Queue what has been checked, with the items that share a prefix side by side."""
        self._queue += sorted(self._checked)
        self._checked = []
        for _ in range(min(self.width - len(self._workers), len(self._queue))):
            self._workers.add(asyncio.create_task(self._work()))

    async def reports(self) -> list[Report]:
        """Those that have come. It waits for one, but not for long."""
        reports = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAKE_S):
                reports.append(await self._reports.get())
        return reports + [self._reports.get_nowait() for _ in range(self._reports.qsize())]

    async def close(self) -> None:
        self._queue.clear()
        for worker in self._workers:
            worker.cancel()

    async def _work(self) -> None:
        """An item gets its own task, as a `TaskGroup` that fails may lose a cancellation, or leave one behind."""
        worker = asyncio.current_task()
        assert worker
        while self._queue:
            item = self._queue.popleft()
            try:
                last = Report(item.number, await asyncio.create_task(self._replies(item)))
            except Exception as error:
                last = Report(item.number, [], error=error)
            if worker.cancelling():
                break
            await self._reports.put(last)
        self._workers.remove(worker)

    async def _replies(self, item: _Item) -> list[Json]:
        """The chunks of a stream are reported as they come instead."""
        reply = await self.route.handler(self._make_call(await item.arguments.with_pictures_written()))
        if isinstance(reply, dict | list):
            return self._numbered(item, reply if isinstance(reply, list) else [reply])
        async with aclosing(reply):
            async for chunks in reply:
                await self._reports.put(Report(item.number, self._numbered(item, chunks), is_last=False))
        return []

    def _numbered(self, item: _Item, replies: list[Json]) -> list[Json]:
        if self.route.numbers_replies:
            for reply in replies:
                reply["index"] = item.first_reply + reply.get("index", 0)
        return replies


def _order(job: Job, tokens: bytes) -> bytes:
    """A key that sorts like a prompt, with one byte for each run of tokens. Where two runs collide, the next differ."""
    ids = unpack(tokens)
    runs = ids[: len(ids) - len(ids) % _SORTED_BY_TOKENS].reshape(-1, _SORTED_BY_TOKENS)
    owner = zlib.crc32(f"{job.namespace}{job.tenant}".encode())
    return owner.to_bytes(4) + runs.sum(1).astype(np.uint8).tobytes()
