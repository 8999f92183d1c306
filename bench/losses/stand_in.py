"""The real server, with its scheduler and its cache, around a stand-in for the model that says what it is told to."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx

from radix.tokens import unpack
from runtime.config import Config
from runtime.core.startup import core_around
from runtime.front.fleet import Fleet
from runtime.front.link import Link
from runtime.front.service import Service
from runtime.http.app import create_app
from runtime.http.server import Server, bind
from runtime.http.tenants import Tenants
from runtime.scheduling.step import Limits, RunnerInfo, Step, StepResult


class Script:
    """The next reply. Requests go one at a time."""

    tokens: list[int]

    def set(self, service: Service, text: str) -> None:
        self.tokens = unpack(service.codec.encode(text, "script").tokens).tolist()
        self.tokens.append(min(service.model.eos_token_ids))


class StandIn:
    def __init__(self, script: Script, limits: Limits) -> None:
        self.info = RunnerInfo(
            limits=limits, device="cpu", backend="script", dtype="float32", kv_dtype="float32", kv_bytes_per_token=4
        )
        self._script = script
        self._prompt_lengths: dict[int, int] = {}  # by row
        script.tokens = [0]  # for the core's trial step

    def launch(self, step: Step) -> Callable[[], StepResult]:
        self._prompt_lengths |= {binding.row: binding.num_prompt_tokens for binding in step.bindings}
        tokens = []
        for row, position in zip(step.rows[step.sampled].tolist(), step.sample_positions.tolist(), strict=True):
            num_written = position - self._prompt_lengths[row]
            tokens.append(self._script.tokens[min(num_written, len(self._script.tokens) - 1)])  # a draft may run on
        return lambda: StepResult(tokens)


@asynccontextmanager
async def serving(config: Config, script: Script, limits: Limits) -> AsyncIterator[tuple[Service, httpx.AsyncClient]]:
    def new_core() -> Any:
        runner: Any = StandIn(script, limits)
        return core_around(runner)

    class ForgetfulFleet(Fleet):
        """Replicas in threads, whose router forgets where the prefixes are, so that chats move between them."""

        async def _recruit(self) -> None:
            for number in range(config.dp_size):
                link = self.add_link(number)
                await link.open(new_core())
                await self.bring_up(number, link, self._start.folder)

        async def call(self, *args: Any, **options: Any) -> Any:
            answer = await super().call(*args, **options)
            self.router.flush()
            return answer

    connect: Any = ForgetfulFleet if config.is_cluster else Link
    service = await Service.start(config, core=None if config.is_cluster else new_core(), connect=connect)
    server = Server(create_app(service, Tenants(config)), bind("127.0.0.1", 0))
    try:
        async with httpx.AsyncClient(base_url=server.url, timeout=60, trust_env=False) as http:
            yield service, http
    finally:
        await asyncio.gather(service.close(), server.close())
