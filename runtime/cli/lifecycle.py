"""The life of a server process: check what is cheap to check, load the model, serve, stop.

SIGTERM lets open requests finish; Ctrl-C, or a second signal, does not. However it ends, the core process ends too.
"""

import asyncio
import dataclasses
import gc
import logging
import signal
import socket
import sys

from runtime.api.access import is_loopback
from runtime.api.app import create_app
from runtime.api.endpoint import first_of
from runtime.api.server import Server, bind
from runtime.api.tenants import Tenants
from runtime.config import Config
from runtime.engine.service import Service
from runtime.errors import EngineError

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

logger = logging.getLogger("radixserve")


def serve(config: Config) -> None:
    tenants = Tenants(config)
    with bind(config.host, config.port) as listener, asyncio.Runner(loop_factory=new_event_loop) as runner:
        if tenants.keyless and not is_loopback(listener.getsockname()[0]):
            logger.warning("anybody who can reach %s may use this server, as it has no key; set --api-key", config.host)
        runner.run(_serve(dataclasses.replace(config, port=listener.getsockname()[1]), tenants, listener))


class _Signals:
    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: loop.is_closed() or loop.call_soon_threadsafe(self._on, number))

    def _on(self, number: int) -> None:
        if number == signal.SIGINT or self.stop.is_set():
            self.hurry.set()
        self._number = number
        self.stop.set()

    def die(self) -> None:
        signal.signal(self._number, signal.SIG_DFL)
        signal.raise_signal(self._number)


async def _serve(config: Config, tenants: Tenants, listener: socket.socket) -> None:
    signals = _Signals()
    service = await first_of(Service.start(config, quotas=tenants.quotas), signals.stop.wait())
    if not isinstance(service, Service):
        signals.die()  # the core has gone, but a download cannot be cancelled, and would be waited for
    server = None
    try:
        server = Server(create_app(service, tenants), listener)
        gc.freeze()  # what was made so far lives on, and need not lengthen the collector's pauses
        print(_summary(service, server.url), flush=True)
        await first_of(signals.stop.wait(), service.stopped.wait())
        if not signals.stop.is_set():
            raise EngineError("the engine's process has died; the lines above may say why")
        logger.info("stopping")
        await first_of(server.drain(), signals.hurry.wait(), service.stopped.wait())
    finally:
        await service.close()
        if server:
            await server.close()


def _summary(service: Service, url: str) -> str:
    info, limits = service.info, service.info.limits
    pool_mib = limits.capacity * info.kv_bytes_per_token / 2**20
    return (
        f"model    {service.config.model_path} ({info.dtype} on {info.device}, {info.backend} kernels)\n"
        f"pool     {limits.capacity:,} tokens ({pool_mib:,.0f} MiB of {info.kv_dtype})\n"
        f"context  {limits.context_length:,} tokens\n"
        f"budget   {service.budget_tokens:,} tokens for leases\n"
        f"ready on {url}"
    )
