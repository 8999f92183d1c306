"""A fleet whose replicas are a Ray Serve application. Serve places, checks, restarts and scales them.

The front takes a roll call every second. It attaches to each new replica, and retires those that Serve has withdrawn.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from runtime.cluster.placement import QUIET, place
from runtime.cluster.replica import HEALTH_CHECK_S, Greeting, Replica, deliver
from runtime.errors import ConfigError, EngineError, RadixserveError
from runtime.front.fleet import Fleet
from runtime.front.link import Link
from runtime.http.server import DRAIN_S
from runtime.scheduling.request import Event

log = logging.getLogger("radixserve")

_ROLL_CALL_S = 1.0
_ROLL_CALL_TIMEOUT_S = 10.0
_STATUS_S = 10.0
_RAY_ERRORS = RayError, RayServeException


class _Transport(asyncio.Transport):
    """The socket to a core, over Ray. One write is in flight at a time, which keeps their order and batches them."""

    def __init__(self, link: Link, actor: Any, stream: Any) -> None:
        super().__init__()
        self._link = link
        self._actor = actor
        self._stream = stream
        self._unsent = bytearray()
        self._writable = asyncio.Event()
        self._closing = False
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        for task in self._tasks:
            task.add_done_callback(lambda _: self.abort())
        link.connection_made(self)

    def is_closing(self) -> bool:
        return self._closing

    def write(self, data: Any) -> None:
        self._unsent += data
        self._writable.set()

    def abort(self) -> None:
        if not self._closing:
            self._closing = True
            for task in self._tasks:
                task.cancel()
            self._actor.__ray_call__.remote(deliver, None)
            asyncio.get_running_loop().call_soon(self._link.connection_lost, None)

    async def _read(self) -> None:
        with suppress(*_RAY_ERRORS):
            async for data in self._stream:
                self._link.data_received(data)

    async def _write(self) -> None:
        with suppress(*_RAY_ERRORS):
            while await self._writable.wait():
                self._writable.clear()
                data, self._unsent = bytes(self._unsent), bytearray()
                await self._actor.__ray_call__.remote(deliver, data)


class Application(Fleet):
    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        super().__init__(on_events, on_lost)
        self._name = f"radixserve-{secrets.token_hex(4)}"
        self._deployment: asyncio.Future[DeploymentHandle] | None = None
        self._attached: dict[str, Link] = {}  # by Serve's id
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self, *, patient: bool = True) -> None:
        self.stopped.set()
        for task in self._tasks:
            task.cancel()
        await super().close(patient=patient)
        if self._deployment:
            with suppress(*_RAY_ERRORS, TimeoutError):
                await self._deployment
                await asyncio.wait_for(asyncio.to_thread(serve.delete, self._name), 2 * DRAIN_S)

    def _recruit(self) -> None:
        self._spawn(self._supervise())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task.cancelled() or not (error := task.exception()):
            return
        if self._ready.done():
            log.error("the cluster has failed: %s", error, exc_info=not isinstance(error, RadixserveError) and error)
            self.stopped.set()
        else:
            self._ready.set_exception(error)

    def _deploy(self, options: dict[str, Any]) -> DeploymentHandle:
        deployment = serve.deployment(
            Replica,
            num_replicas=self._start.config.dp_size,
            ray_actor_options=options,
            health_check_period_s=HEALTH_CHECK_S,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=DRAIN_S,
            logging_config=QUIET,
        )
        config = self._start.config
        model_path = os.path.abspath(config.model_path) if os.path.exists(config.model_path) else config.model_path
        application = deployment.bind(model_path, config.load_format, config.num_ranks > 1)
        target = serve.RunTarget(application, self._name, route_prefix=None, external_scaler_enabled=True)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    async def _supervise(self) -> None:
        config, options = place(self._start.config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        self._start = replace(self._start, config=config)
        self._deployment = asyncio.ensure_future(asyncio.to_thread(self._deploy, options))
        handle = await asyncio.shield(self._deployment)
        log.info("the replicas are the Serve application %s", self._name)
        self._spawn(self._watch_status())
        while True:
            with suppress(*_RAY_ERRORS, TimeoutError):
                await self._take_roll_call(handle)
            await asyncio.sleep(_ROLL_CALL_S if self._ready.done() else _ROLL_CALL_S / 10)

    async def _watch_status(self) -> None:
        """While replicas are missing, ask Serve why. If it has given up, so does the server."""
        said = ""
        while True:
            await asyncio.sleep(_STATUS_S)
            if self._ready.done() and self.alive:
                continue
            with suppress(*_RAY_ERRORS):
                if not (status := (await asyncio.to_thread(serve.status)).applications.get(self._name)):
                    raise EngineError(f"the Serve application {self._name} has been deleted")
                cause = " ".join(each.message for each in status.deployments.values()).strip() or status.message
                if status.status == "DEPLOY_FAILED":
                    raise ConfigError(f"Ray Serve could not start the replicas: {cause}")
                if cause not in ("", said):
                    log.info("waiting for replicas: %s", said := cause)

    async def _take_roll_call(self, handle: DeploymentHandle) -> None:
        answers = await handle.broadcast("roll_call").results_async(
            timeout_s=_ROLL_CALL_TIMEOUT_S, return_exceptions=True
        )
        present = {answer for answer in answers if isinstance(answer, str)}
        if len(present) == len(answers):  # one that failed to answer may yet be there
            for id in self._attached.keys() - present:
                self.retire(self._attached[id])
                if not self._attached[id].alive:
                    del self._attached[id]
        # Serve prefers a replica with no stream, and one that has a stream declines.
        for _ in range(2 * len(present)):
            if present <= self._attached.keys():
                break
            stream: Any = handle.options(stream=True).attach.remote()
            if greeting := await anext(stream, None):
                self._enlist(greeting, stream)

    def _enlist(self, greeting: Greeting, stream: AsyncIterator[bytes]) -> None:
        number, link = self.add_link()
        self._attached[greeting.id] = link
        _Transport(link, greeting.actor, stream)
        self._spawn(self.bring_up(number, link, greeting.folder))
