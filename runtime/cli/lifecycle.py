"""The life of a server process: make the cheap checks, load the model, serve, and stop.

SIGTERM lets open requests finish. Ctrl-C, or a second signal, does not. However the server ends, its cores end too.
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
from runtime.front.local_fleet import LocalFleet
from runtime.front.racing import first_of
from runtime.front.service import Service
from runtime.http.access import is_loopback
from runtime.http.app import create_app
from runtime.http.server import Server, bind
from runtime.http.tenants import Tenants

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger("radixserve")

_GC_THRESHOLD = 20_000  # at Python's default, the objects of one step for 256 streams would start a collection


def serve(config: Config) -> None:
    tenants = Tenants(config)
    with bind(config.host, config.port) as listener, asyncio.Runner(loop_factory=new_event_loop) as runner:
        host, port = listener.getsockname()[:2]
        if tenants.keyless and not is_loopback(host):
            log.warning("anybody who can reach %s may use this server, as it has no key; set --api-key", config.host)
        config = dataclasses.replace(config, port=port)
        with _cores(config) as connect:
            interruption = runner.run(_serve(config, tenants, listener, connect))
        if interruption:
            # A download cannot be cancelled, and a normal exit would wait for it. The cores have ended by now.
            signal.signal(interruption, signal.SIG_DFL)
            signal.raise_signal(interruption)


@contextmanager
def _cores(config: Config) -> Iterator[Connect]:
    """Choose what stands behind the service: replicas on Ray, replicas on this machine, or one core."""
    if config.ray_address is not None:
        from runtime.cluster.session import ray_session

        with ray_session(config.ray_address):
            from runtime.cluster.ray_fleet import RayFleet

            yield RayFleet
    elif config.dp_size > 1:
        yield LocalFleet
    else:
        yield Link


class _Signals:
    """Turns SIGINT and SIGTERM into events of the running loop."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()  # do not wait for open requests
        self.last_number = 0
        self._loop = asyncio.get_running_loop()
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._set_events, number)

    def _set_events(self, number: int) -> None:
        if number == signal.SIGINT or self.stop.is_set():
            self.hurry.set()
        self.last_number = number
        self.stop.set()


async def _serve(config: Config, tenants: Tenants, listener: socket.socket, connect: Connect) -> int | None:
    """Returns the signal that interrupted the start, if one did."""
    signals = _Signals()
    service = await first_of(Service.start(config, tenants.quotas, connect=connect), signals.stop.wait())
    if not isinstance(service, Service):
        return signals.last_number
    server = None
    try:
        server = Server(create_app(service, tenants), listener)
        gc.freeze()  # the objects made so far live on, so the collector need not visit them again
        gc.set_threshold(_GC_THRESHOLD)
        print(_summary(service, server.url), flush=True)
        await first_of(signals.stop.wait(), service.stopped.wait())
        if not signals.stop.is_set():
            raise EngineError("the engine's process has died; the lines above may say why")
        log.info("stopping")
        await first_of(server.drain(), signals.hurry.wait(), service.stopped.wait())
    finally:
        await service.close()
        if server:
            await server.close()
    return None


def _summary(service: Service, url: str) -> str:
    config = service.config
    info = service.info
    capacity = info.limits.capacity
    lines = []
    if config.is_cluster:
        lines.append(f"replicas {config.dp_size}, each with")
    lines.append(f"model    {config.model_path} ({info.dtype} on {info.device}, {info.backend} kernels)")
    pool_mib = capacity * info.kv_bytes_per_token / 2**20
    lines.append(f"pool     {capacity:,} tokens ({pool_mib:,.0f} MiB of {info.kv_dtype})")
    if info.rank_kv_bytes_per_token:
        share_mib = capacity * max(info.rank_kv_bytes_per_token) / 2**20
        lines.append(f"ranks    TP {config.tp_size} x PP {config.pp_size}, each with {share_mib:,.0f} MiB of the pool")
    lines.append(f"context  {info.limits.context_length:,} tokens")
    if info.rope_choice:
        lines.append(f"rope     {info.rope_choice}")
    lines.append(f"budget   {service.budget_tokens:,} tokens for leases")
    lines.append(f"ready on {url}")
    return "\n".join(lines)
