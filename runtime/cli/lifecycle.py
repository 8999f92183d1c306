"""The life of a server process: make the cheap checks, load the model, serve, and stop.

SIGTERM lets open requests finish. Ctrl-C, or a second signal, does not. SIGHUP reloads the tenants.
However the server ends, its cores end too.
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

from runtime.cli.reloading import keep_reloading, reload_if
from runtime.cli.signals import Signals
from runtime.config import Config
from runtime.errors import EngineError
from runtime.front.concurrency import first_of
from runtime.front.link import Connect, Link
from runtime.front.local_fleet import LocalFleet
from runtime.front.service import Service
from runtime.front.watchdog import StuckError
from runtime.http.access import is_loopback
from runtime.http.app import create_app
from runtime.http.server import Server, bind, check_flags
from runtime.http.tenants import Tenants
from runtime.memory import keep_collecting, keep_trimming
from runtime.protocols.responses.store import ResponseStore

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger("radixserve")

_GC_THRESHOLD = 20_000  # at Python's default, the objects of one step for 256 streams would start a collection
_UNHEALTHY_S = 5.0  # how long a stuck server goes on answering, so that a health check can see it fail


def serve(config: Config) -> None:
    tenants = Tenants(config)
    check_flags(config)
    with bind(config.host, config.port) as listener, asyncio.Runner(loop_factory=new_event_loop) as runner:
        host, port = listener.getsockname()[:2]
        if tenants.keyless and not is_loopback(host):
            log.warning("anybody who can reach %s may use this server, as it has no key; set --api-key", config.host)
        config = dataclasses.replace(config, port=port)
        with _cores(config) as connect:
            interruption = runner.run(_serve(config, tenants, listener, connect))
        if interruption:
            # A download cannot be cancelled, and a normal exit would wait for it. The cores have ended by now.
            logging.shutdown()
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


async def _serve(config: Config, tenants: Tenants, listener: socket.socket, connect: Connect) -> int | None:
    """Returns the signal that interrupted the start, if one did."""
    signals = Signals()
    service = await first_of(Service.start(config, tenants.quotas, connect=connect), signals.stop.wait())
    if not isinstance(service, Service):
        return signals.last_number
    server = None
    try:
        await reload_if(signals.reload, tenants, service)  # a key that was withdrawn during the start must never work
        store = ResponseStore(config, tenants.count)
        server = Server(create_app(service, tenants, store), listener, config)
        gc.freeze()  # the objects made so far live on, so the collector need not visit them again
        gc.set_threshold(_GC_THRESHOLD)
        print(_summary(service, tenants, server.url), flush=True)
        chores = (
            keep_reloading(signals.reload, tenants, service),
            keep_trimming(),
            keep_collecting(),
            store.keep_sweeping(),
        )
        await first_of(signals.stop.wait(), service.stopped.wait(), *chores)
        if signals.stop.is_set():
            log.info("stopping")
            await first_of(server.drain(), signals.hurry.wait(), service.stopped.wait())
        if isinstance(service.failure, StuckError):
            await first_of(asyncio.sleep(_UNHEALTHY_S), signals.stop.wait())
            raise EngineError("the engine was stuck for longer than --watchdog-timeout; the lines above say where")
        if not signals.stop.is_set():
            raise EngineError("the engine's process has died; the lines above may say why")
    finally:
        await service.close()
        if server:
            await server.close()
    return None


def _summary(service: Service, tenants: Tenants, url: str) -> str:
    config = service.config
    info = service.info
    capacity = info.limits.capacity
    lines = []
    if config.is_cluster:
        lines.append(f"replicas {config.dp_size}, each with")
    weights = "quantized" if info.quantized else info.dtype
    lines.append(f"model    {config.model_path} ({weights} on {info.device}, {info.backend} kernels)")
    pool_mib = capacity * info.kv_bytes_per_token / 2**20
    lines.append(f"pool     {capacity:,} tokens ({pool_mib:,.0f} MiB of {info.kv_dtype})")
    if info.rank_kv_bytes_per_token:
        share_mib = capacity * max(info.rank_kv_bytes_per_token) / 2**20
        lines.append(f"ranks    TP {config.tp_size} x PP {config.pp_size}, each with {share_mib:,.0f} MiB of the pool")
    lines.append(f"context  {info.limits.context_length:,} tokens")
    if info.checkpoint_bytes:
        cost = f"{info.checkpoint_bytes / 2**20:.4g} MiB, or {info.limits.checkpoint_slots:,} tokens"
        if info.limits.window:
            lines.append(f"token    {info.kv_bytes_per_token / 2**10:.4g} KiB, in the layers that keep every token")
            lines.append(f"window   {info.limits.window:,} tokens; a checkpoint of it takes {cost}")
        else:
            lines.append(f"state    {cost}, for each checkpoint and each running request")
            lines.append(f"running  at most {info.limits.max_running:,} requests")
    if info.rope_choice:
        lines.append(f"rope     {info.rope_choice}")
    lines.append(f"sampling {service.defaults}")
    drafts = f"suffix, of up to {config.max_draft_tokens} tokens" if config.max_draft_tokens else "none"
    lines.append(f"drafts   {drafts}")
    lines.append(f"budget   {service.budget_tokens:,} tokens for leases")
    if auto_cache := _auto_cache_summary(config, tenants):
        lines.append(f"markers  {auto_cache}")
    lines.append(f"ready on {url}")
    return "\n".join(lines)


def _auto_cache_summary(config: Config, tenants: Tenants) -> str:
    """Empty if no chat gets a marker from the server."""
    num_own = tenants.count_own_auto_cache()
    if not (config.auto_cache or num_own):
        return ""
    if config.disable_radix_cache:
        return "auto-cache has no effect, as --disable-radix-cache keeps nothing"
    summary = f"auto-cache {config.auto_cache or 'off'}"
    if num_own:
        summary += f" ({num_own:,} of the tenants set their own)"
    return f"{summary}, for chats that have no marker and at least {config.min_cacheable_tokens:,} tokens"
