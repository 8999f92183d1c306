"""Joins the Ray cluster that `--ray-address` names. The cluster's own settings are shared, and stay as they are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from runtime import logs
from runtime.errors import ConfigError


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    """Enter this on the main thread, and before importing a module that needs Ray."""
    if "://" in address or address == "local":
        raise ConfigError(f"--ray-address takes `auto` or the head's HOST:PORT, not {address!r}; run this on a node")
    if not (find_spec("ray") and find_spec("fastapi")):
        raise ConfigError("--ray-address needs Ray Serve: pip install 'radixserve[cluster]'")
    import ray

    logs.redirect_library("ray")
    logging.getLogger("ray.serve").addFilter(_redirect_errors)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            first_line = str(error).strip().partition("\n")[0]
            raise ConfigError(f"cannot join Ray at {address}: {first_line}") from None
        yield
    finally:
        ray.shutdown()


def _redirect_errors(record: logging.LogRecord) -> bool:
    """Serve sets its own handlers up again as it likes, so its records are taken before they reach any."""
    if record.levelno >= logging.ERROR:
        logging.getLogger().handle(record)
    return False
