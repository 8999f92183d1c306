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
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.config import Config
from runtime.errors import EngineError
from runtime.front.link import Connect, Link
from runtime.front.service import Service
from runtime.http.access import is_loopback
from runtime.http.app import create_app
from runtime.http.endpoint import first_of
from runtime.http.server import Server, bind
from runtime.http.tenants import Tenants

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
        config = dataclasses.replace(config, port=listener.getsockname()[1])
        with _cores(config) as connect:
            interruption = runner.run(_serve(config, tenants, listener, connect))
        if interruption:  # the core has gone, but a download cannot be cancelled, and would be waited for
            signal.signal(interruption, signal.SIG_DFL)
            signal.raise_signal(interruption)


@contextmanager
def _cores(config: Config) -> Iterator[Connect]:
    if not config.is_cluster:
        yield Link
        return
    from runtime.cluster.placement import ray_session

    with ray_session(config.ray_address):
        from runtime.cluster.application import Application

        yield Application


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
        self.number = number
        self.stop.set()


async def _serve(config: Config, tenants: Tenants, listener: socket.socket, connect: Connect) -> int | None:
    """Returns the signal that interrupted the start, if one did."""
    signals = _Signals()
    service = await first_of(Service.start(config, tenants.quotas, connect=connect), signals.stop.wait())
    if not isinstance(service, Service):
        return signals.number
    server = None
    try:
        server = Server(create_app(service, tenants), listener)
        gc.freeze()  # what was made so far lives on, and need not lengthen the collector's pauses
        gc.set_threshold(20_000)  # at the default, what one step makes for 256 streams starts a collection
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
    return None


def _summary(service: Service, url: str) -> str:
    info, limits = service.info, service.info.limits
    pool_mib = limits.capacity * info.kv_bytes_per_token / 2**20
    replicas = f"replicas {service.config.dp_size}, each with\n" if service.config.is_cluster else ""
    ranks = ""
    if shares := info.rank_kv_bytes_per_token:
        layout = f"TP {service.config.tp_size} x PP {service.config.pp_size}"
        ranks = f"ranks    {layout}, each with {limits.capacity * max(shares) / 2**20:,.0f} MiB of the pool\n"
    rope = f"rope     {info.rope_choice}\n" if info.rope_choice else ""
    return (
        f"{replicas}"
        f"model    {service.config.model_path} ({info.dtype} on {info.device}, {info.backend} kernels)\n"
        f"pool     {limits.capacity:,} tokens ({pool_mib:,.0f} MiB of {info.kv_dtype})\n"
        f"{ranks}"
        f"context  {limits.context_length:,} tokens\n"
        f"{rope}"
        f"budget   {service.budget_tokens:,} tokens for leases\n"
        f"ready on {url}"
    )
