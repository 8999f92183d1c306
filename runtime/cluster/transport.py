"""Carries a link's bytes over Ray, in place of a socket to the core."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from runtime.cluster.replica import ReplicaLog, deliver, end_stuck_core
from runtime.front.link import Link

log = logging.getLogger("radixserve")

RAY_ERRORS = RayError, RayServeException

_REPORT_S = 30.0


class RayTransport(asyncio.Transport):
    """Reads from a replica's stream, and writes to its actor.

    Only one write is in flight at a time. That keeps the writes in order, and batches those that wait.
    """

    def __init__(self, link: Link, actor: Any, stream: AsyncIterator[ReplicaLog | bytes]) -> None:
        super().__init__()
        self._link = link
        self._actor = actor
        self._stream = stream
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._closing = False
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        for task in self._tasks:
            task.add_done_callback(lambda _: self.abort())
        link.end_stuck_core = self._end_stuck_core
        link.connection_made(self)

    def is_closing(self) -> bool:
        return self._closing

    def write(self, data: Any) -> None:
        self._unsent += data
        self._has_unsent.set()

    def abort(self) -> None:
        if self._closing:
            return
        self._closing = True
        for task in self._tasks:
            task.cancel()
        self._actor.__ray_call__.remote(deliver, None)
        asyncio.get_running_loop().call_soon(self._link.connection_lost, None)

    async def _end_stuck_core(self) -> list[str]:
        try:
            reports: list[str] = await asyncio.wait_for(self._actor.__ray_call__.remote(end_stuck_core), _REPORT_S)
        except (*RAY_ERRORS, TimeoutError):
            ray.kill(self._actor)  # Serve replaces it, and its core ends as an orphan
            return [f"{self._link.name}: its Ray actor does not answer"]
        return [f"{self._link.name}: {report}" for report in reports]

    async def _read(self) -> None:
        with suppress(*RAY_ERRORS):
            async for piece in self._stream:
                if isinstance(piece, ReplicaLog):
                    log.log(piece.level, "%s: %s", self._link.name, piece.text)
                else:
                    self._link.data_received(piece)

    async def _write(self) -> None:
        with suppress(*RAY_ERRORS):
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                data = bytes(self._unsent)
                self._unsent.clear()
                await self._actor.__ray_call__.remote(deliver, data)
