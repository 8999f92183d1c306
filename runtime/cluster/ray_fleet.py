"""A fleet whose replicas are a Ray Serve application. Serve places, checks, restarts and scales them.

The front takes a roll call every second. It attaches to each new replica, and retires those that Serve has withdrawn.
"""

import asyncio
import dataclasses
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve
from ray.serve.handle import DeploymentHandle

from runtime.cluster.placement import place
from runtime.cluster.replica import HEALTH_CHECK_S, Replica, ReplicaGreeting
from runtime.cluster.transport import RAY_ERRORS, RayTransport
from runtime.errors import ConfigError, EngineError
from runtime.front.fleet import Fleet
from runtime.front.link import Link
from runtime.http.server import DRAIN_S
from runtime.scheduling.request import Event

log = logging.getLogger("radixserve")

_ROLL_CALL_S = 1.0
_STARTING_ROLL_CALL_S = 0.1
_ROLL_CALL_TIMEOUT_S = 10.0
_STATUS_S = 10.0


class RayFleet(Fleet):
    def __init__(self, on_events: Callable[[list[Event]], None], on_lost: Callable[[EngineError], None]) -> None:
        super().__init__(on_events, on_lost)
        self._name = f"radixserve-{secrets.token_hex(4)}"
        self._deployment: asyncio.Future[DeploymentHandle] | None = None
        self._attached: dict[str, Link] = {}  # by Serve's id for the replica

    async def close(self, *, patient: bool = True) -> None:
        await super().close(patient=patient)
        if self._deployment:
            with suppress(*RAY_ERRORS, TimeoutError):
                await self._deployment
                await asyncio.wait_for(asyncio.to_thread(serve.delete, self._name), 2 * DRAIN_S)

    async def _recruit(self) -> None:
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        config, actor_options = place(self._start.config, resources)
        if config.tokenizer_path is not None:
            config = dataclasses.replace(config, tokenizer_path=_for_actors(config.tokenizer_path))
        self._start = replace(self._start, config=config)
        # The deployment is shielded from cancellation, because `close` must wait for it in order to delete it.
        self._deployment = asyncio.ensure_future(asyncio.to_thread(self._deploy, actor_options))
        handle = await asyncio.shield(self._deployment)
        log.info("the replicas are the Serve application %s", self._name)
        self._run_task(self._watch_status())
        while True:
            with suppress(*RAY_ERRORS, TimeoutError):
                await self._take_roll_call(handle)
            await asyncio.sleep(_ROLL_CALL_S if self._ready.done() else _STARTING_ROLL_CALL_S)

    def _deploy(self, actor_options: dict[str, Any]) -> DeploymentHandle:
        config = self._start.config
        deployment = serve.deployment(
            Replica,
            num_replicas=config.dp_size,
            ray_actor_options=actor_options,
            health_check_period_s=HEALTH_CHECK_S,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=DRAIN_S,
            logging_config={"log_level": "ERROR", "enable_access_log": False},
        )
        model = _for_actors(config.model_path), config.load_format, config.context_length, config.tokenizer_path
        application = deployment.bind(*model, config.revision, config.num_ranks > 1)
        target = serve.RunTarget(application, self._name, route_prefix=None, external_scaler_enabled=True)
        return serve.run_many([target], wait_for_applications_running=False)[0]

    async def _watch_status(self) -> None:
        """While no replica serves, ask Serve why. If it has given up, so does the server."""
        last_cause = ""
        while True:
            await asyncio.sleep(_STATUS_S)
            if self._ready.done() and self.alive:
                continue
            with suppress(*RAY_ERRORS):
                cause = await asyncio.to_thread(self._cause_of_wait)
                if cause and cause != last_cause:
                    log.info("waiting for replicas: %s", cause)
                    last_cause = cause

    def _cause_of_wait(self) -> str:
        """What Serve says about the missing replicas. Raises if they will never come."""
        status = serve.status().applications.get(self._name)
        if not status:
            raise EngineError(f"the Serve application {self._name} has been deleted")
        cause = " ".join(each.message for each in status.deployments.values()).strip() or status.message
        if status.status == "DEPLOY_FAILED":
            raise ConfigError(f"Ray Serve could not start the replicas: {cause}")
        return cause

    async def _take_roll_call(self, handle: DeploymentHandle) -> None:
        broadcast = handle.broadcast("roll_call")
        answers = await broadcast.results_async(timeout_s=_ROLL_CALL_TIMEOUT_S, return_exceptions=True)
        present = {answer for answer in answers if isinstance(answer, str)}
        # A replica that failed to answer may still be there, so only a complete roll call retires anybody.
        if len(present) == len(answers):
            for id in self._attached.keys() - present:
                self.retire(self._attached[id])
                if not self._attached[id].alive:
                    del self._attached[id]
        # Serve chooses who gets `attach`. It prefers a replica with no stream, and one that has a stream declines.
        for _ in range(2 * len(present)):
            if present <= self._attached.keys():
                break
            await self._attach(handle)

    async def _attach(self, handle: DeploymentHandle) -> None:
        stream: Any = handle.options(stream=True).attach.remote()
        greeting: ReplicaGreeting | None = await anext(stream, None)
        if greeting is None:
            return
        number = self.free_number()
        link = self.add_link(number)
        self._attached[greeting.id] = link
        RayTransport(link, greeting.actor, stream)
        self._run_task(self.bring_up(number, link, greeting.folder))


def _for_actors(name_or_path: str) -> str:
    """An actor has another working directory."""
    return os.path.abspath(name_or_path) if os.path.exists(name_or_path) else name_or_path
