"""Connects the core to ranks that torchrun started, perhaps on several machines.

torchrun's process 0 is an ordinary server, whose core starts rank 0 and listens until all the other ranks have called.
They find its address in torchrun's store. Each start has a random name, so an address left in the store by an earlier
attempt is not believed. Torch is imported late, because the front uses this module too.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.parallel.messages import Greeting
from runtime.wire import frame

if TYPE_CHECKING:
    from torch.distributed import Store

PATIENCE = timedelta(minutes=30)  # another machine may still be downloading the model

_ADOPTED = "RADIXSERVE_TORCHRUN"
_ADDRESS = "radixserve/core"
_NAME_BYTES = 8
_POLL_S = 0.2
_GREETING_S = 5.0
# A machine that loses power closes no socket. These give it ten seconds of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


def adopt(config: Config) -> int:
    """If torchrun started this process as one of several, make them the replica's ranks. Returns this one's number.

    Only the command line does so. An `Engine` in somebody's training job keeps to ranks of its own.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0
    count = int(os.environ["WORLD_SIZE"])
    if count == 1:
        return 0
    if count != config.num_ranks:
        raise ConfigError(
            f"torchrun started {count} processes, but --tp-size {config.tp_size} and --pp-size {config.pp_size} "
            f"make {config.num_ranks}; make the two agree"
        )
    if config.is_cluster:
        raise ConfigError("torchrun makes one replica, so it excludes --dp-size and --ray-address; leave them out")
    if config.host_cache_tokens or config.cache_dir:
        raise ConfigError(
            "--host-cache-tokens and --cache-dir do not work under torchrun, as KV never crosses the network; "
            "leave them out, or on one machine start without torchrun"
        )
    os.environ[_ADOPTED] = "1"
    return int(os.environ["RANK"])


def is_adopted() -> bool:
    return _ADOPTED in os.environ


def local_ranks() -> tuple[int, int]:
    """This rank's number on its machine, and how many are there."""
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def open_store(*, may_host: bool = False) -> "Store":
    from torch.distributed import TCPStore

    hosts = may_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return TCPStore(*_master(), is_master=hosts, timeout=PATIENCE, wait_for_workers=False)


def own_address() -> str:
    """This machine's address on the interface that the user gave gloo, or else on the route to torchrun's master."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for address in psutil.net_if_addrs().get(name, []):
        if address.family == socket.AF_INET:
            return address.address
    family, *_, master = min(socket.getaddrinfo(*_master(), type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def accept_ranks(num_ranks: int, check: Callable[[], None], cleanup: ExitStack) -> tuple[str, list[socket.socket]]:
    """The name of this start, and a socket to each rank from 1 on. `check` may end the wait by raising."""
    store = open_store(may_host=True)
    cleanup.callback(lambda: store)  # keeps a store that is served from here alive until the core ends
    name = secrets.token_hex(_NAME_BYTES)
    host = own_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    deadline = time.monotonic() + PATIENCE.total_seconds()
    missing = {_greeting(name, rank): rank for rank in range(1, num_ranks)}
    connections: dict[int, socket.socket] = {}
    with socket.create_server((host, 0), family=family) as listener:
        listener.settimeout(_POLL_S)
        store.set(_ADDRESS, f"{name} {host} {listener.getsockname()[1]}")
        while missing:
            check()
            if time.monotonic() > deadline:
                raise ConfigError(f"ranks {list(missing.values())} never called {host}; see their machines' logs")
            with suppress(OSError):
                connection = cleanup.enter_context(listener.accept()[0])
                connection.settimeout(_GREETING_S)
                greeting = connection.recv(max(map(len, missing)))
                if greeting not in missing:
                    connection.close()
                    continue
                connection.sendall(_greeting(name, 0))
                connections[missing[greeting]] = _tuned(connection)
                del missing[greeting]
    return name, [connections[rank] for rank in sorted(connections)]


def call_core(rank: int) -> socket.socket:
    """Connect to the core, trying again until it listens."""
    store = open_store()
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while True:
        name, host, port = store.get(_ADDRESS).decode().split()
        with suppress(OSError), ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.create_connection((host, int(port)), _GREETING_S))
            connection.sendall(_greeting(name, rank))
            answer = _greeting(name, 0)
            if connection.recv(len(answer)) == answer:
                on_failure.pop_all()
                return _tuned(connection)
        if host.startswith("127.") and not own_address().startswith("127."):
            raise ConfigError(
                f"rank 0 listens on {host}, which other machines cannot reach; "
                "give torchrun a --master-addr that they can, or set GLOO_SOCKET_IFNAME"
            )
        if time.monotonic() > deadline:
            raise ConfigError(f"cannot reach rank 0 at {host}, port {port}; check the firewall")
        time.sleep(_POLL_S)


def _master() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _greeting(name: str, rank: int) -> bytes:
    """Greetings are compared as bytes and never decoded, because anybody may call the port."""
    return frame(Greeting(name, rank))


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection
