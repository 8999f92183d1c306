"""Starts a server with a small pool, and does to it what an operator can: all goes through HTTP."""

import random
from contextlib import contextmanager
from pathlib import Path

import httpx

from runtime.embedded.flags import to_config
from runtime.execution.loading import load_runner
from tests.support.server import NO_TLS, LiveServer, server_process, wait_until
from tests.together.protocols import call

POOL_TOKENS = 1536
_FLOOD_TOKENS = 400  # in one prompt
_FLOOD_TIMES = 3
BASE_FLAGS = {
    "device": "cpu",
    "threads": 1,
    "max_total_tokens": POOL_TOKENS,
    "context_length": 448,
    "max_running_requests": 4,
    "min_cacheable_tokens": 32,
}


def command_line(flags):
    return [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))]


@contextmanager
def serve(**flags):
    """Yields a client. Ranks and replicas get the real command. One rank runs here, which saves importing torch."""
    flags = BASE_FLAGS | flags
    config = to_config(flags)
    if config.num_ranks == config.dp_size == 1:
        with LiveServer(load_runner(config, Path(config.model_path)), **flags) as server:
            yield server.http
        return
    with server_process(*command_line(flags)) as (process, url), connect(url) as http:
        yield http
        process.terminate()
        assert process.wait(60) == 0


def connect(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, verify=NO_TLS)


def stats(http):
    return call(http, "/cache/stats")


def settle(http):
    """Wait until no request and no write to a tier is under way."""

    def is_idle():
        now = stats(http)
        return not any([now["running"], now["waiting"], *(tier["pending"] for tier in now["tiers"])])

    wait_until(is_idle)


def flood(http):
    """Send new prompts until each replica has computed several times what its largest tier, or its pool, holds."""

    def replicas():
        now = stats(http)
        return list(now.get("replicas", {0: now}).values())

    def goal(replica):
        largest = max(each["capacity"] for each in [replica, *replica["tiers"]])
        return replica["computed_tokens"] + _FLOOD_TIMES * largest

    rng = random.Random(0)
    goals = [goal(replica) for replica in replicas()]
    while any(replica["computed_tokens"] < least for replica, least in zip(replicas(), goals, strict=True)):
        prompts = [rng.choices(range(3, 500), k=_FLOOD_TOKENS) for _ in range(4)]
        call(http, "/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": 2}})
        settle(http)  # a tier that lags behind would skip the writes that are meant to fill it


def check_idle(http):
    """The whole tree passes its audit. Once the leases are released it still does, and every slot can be had again."""

    def audit():
        settle(http)
        response = http.get("/cache/check")
        assert response.status_code == 200, response.text

    audit()
    wait_until(lambda: not stats(http)["in_use"])  # a prewarm may still be running
    call(http, "/cache/release", {})
    audit()
    now = stats(http)
    assert (now["leased"], now["free"] + now["evictable"]) == (0, now["capacity"])
