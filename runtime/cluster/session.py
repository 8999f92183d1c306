"""Joins the Ray cluster that `--ray-address` names. The cluster's own settings are shared, and stay as they are."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from runtime.errors import ConfigError


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    """Enter this on the main thread, and before importing a module that needs Ray."""
    if "://" in address or address == "local":
        raise ConfigError(f"--ray-address takes `auto` or the head's HOST:PORT, not {address!r}; run this on a node")
    if not (find_spec("ray") and find_spec("fastapi")):
        raise ConfigError("--ray-address needs Ray Serve: pip install 'radixserve[cluster]'")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    import ray

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            first_line = str(error).strip().partition("\n")[0]
            raise ConfigError(f"cannot join Ray at {address}: {first_line}") from None
        yield
    finally:
        ray.shutdown()
