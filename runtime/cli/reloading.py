"""Reads the tenants file again while the server runs. If anything is wrong with it, the old tenants stay."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn

from runtime.config import Config
from runtime.errors import ConfigError, EngineError
from runtime.front.service import Service
from runtime.http.tenants import Tenants

log = logging.getLogger("radixserve")

_READ_S = 10.0
_QUOTAS_S = 1.0


async def keep_reloading(asked: asyncio.Event, tenants: Tenants, service: Service) -> NoReturn:
    while True:
        await asked.wait()
        await reload_if(asked, tenants, service)


async def reload_if(asked: asyncio.Event, tenants: Tenants, service: Service) -> None:
    if not asked.is_set():
        return
    asked.clear()
    if service.config.tenants is None:
        log.warning("SIGHUP reloads the file of --tenants, but this server has none")
        return
    try:
        fresh = await _read(service.config)
    except ConfigError as error:
        log.error("the tenants stay as they were: %s", error)
        return
    changes = tenants.update(fresh)
    # Cores take commands in order, so the quotas reach them ahead of any request with a new key. There is no need to
    # wait out a long step for their answer, and the next reload should not have to.
    with suppress(EngineError, TimeoutError):
        async with asyncio.timeout(_QUOTAS_S):
            await service.set_quotas(tenants.quotas)
    log.info("reloaded the tenants: %s", changes)


async def _read(config: Config) -> Tenants:
    """The disk may hang. So this reads in a daemon thread, which unlike an executor's cannot hold up the exit."""
    outcome: Future[Tenants] = Future()
    outcome.set_running_or_notify_cancel()  # so that giving up on it does not cancel it under the thread

    def read() -> None:
        try:
            outcome.set_result(Tenants(config))
        except ConfigError as error:
            outcome.set_exception(error)

    threading.Thread(target=read, name="tenants", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), _READ_S)
    except TimeoutError:
        raise ConfigError(f"the tenants file {config.tenants} could not be read within {_READ_S:g} s") from None
