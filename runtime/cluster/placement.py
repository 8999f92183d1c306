"""The Ray that replicas run on, and what each of them asks of it.

A local Ray listens on loopback alone, takes only calls with this process's token, and contacts nothing outside.
"""

import dataclasses
import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.machine import usable_cores

QUIET = {"log_level": "ERROR", "enable_access_log": False}

_OBJECT_STORE_BYTES = 2**28  # only long prompts pass through it
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what makes loopback the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller sets off Ray's own
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Enter it on the main thread, before anything imports Ray: a local Ray ends with the thread that started it."""
    if not (find_spec("ray") and find_spec("fastapi")):
        raise ConfigError("--dp-size and --ray-address need Ray Serve: pip install 'radixserve[cluster]'")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if address is None:
        os.environ.update(_LOCAL_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray
    from ray import serve

    try:
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        if address is None:
            _start_local()
            serve.start(proxy_location="Disabled", logging_config=QUIET)
        else:
            _connect(address)  # Serve's settings there are for its other users too, and stay as they are
        yield
    finally:
        ray.shutdown()


def _start_local() -> None:
    import ray

    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, and that asks three cloud
    # metadata services where it runs. No option prevents it, and nothing here needs the process.
    with patch("ray._private.node.Node.start_api_server"):
        try:
            ray.init(
                "local",
                num_cpus=usable_cores(),
                resources={"TPU": 0},  # finding one would ask a metadata service too
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:  # Ray raises plain ones
            raise ConfigError(f"Ray could not start: {_first_line(error)}") from None


def _connect(address: str) -> None:
    import ray

    if "://" in address or address == "local":
        raise ConfigError(f"--ray-address takes `auto` or the head's HOST:PORT, not {address!r}; run this on a node")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def place(config: Config, nodes: list[dict[str, float]]) -> tuple[Config, dict[str, Any]]:
    """The settings of one replica, and its actor's options, on nodes with these resources."""
    num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if config.device.startswith("cuda:"):
        raise ConfigError("Ray picks each replica's cards; use --device cuda, and CUDA_VISIBLE_DEVICES to limit them")
    if config.device == "cuda" or (config.device == "auto" and num_gpus):
        needed = config.dp_size * config.num_ranks
        if needed > num_gpus and config.ray_address is None:  # a cluster may grow
            raise ConfigError(f"--dp-size {config.dp_size} needs {needed} GPUs, but there are {num_gpus}")
        return dataclasses.replace(config, device="cuda"), {"num_gpus": config.num_ranks, "num_cpus": 0}
    cores = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    share = min(cores) / math.ceil(config.dp_size / len(cores))
    threads = config.threads or max(int(share), 1)
    device = "cpu" if config.device == "auto" else config.device
    # Replicas may outnumber the cores. Ray counts in ten-thousandths, and rounding up would leave one without a place.
    num_cpus = min(threads, int(share) or math.floor(share * 1000) / 1000)
    return dataclasses.replace(config, device=device, threads=threads), {"num_cpus": num_cpus}
