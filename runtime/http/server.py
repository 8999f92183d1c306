"""The HTTP server around the app. Its port is bound first, so a clash shows before the model is loaded."""

import asyncio
import errno
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.http.connection import KEEP_ALIVE_S, Connection, Connections, reporting_replies
from runtime.http.origins import parse_origins
from runtime.http.tls import TlsFiles, checked_tls_files

DRAIN_S = 30.0
MAX_CONNECTIONS = 16_384

_BACKLOG = 2048
_OTHER_FILES = 1024  # descriptors that connections leave to logs, replicas and handshakes
_DRAIN_POLL_S = 1.0
_LAST_ERRORS_S = 1.0


def check_flags(config: Config) -> None:
    """Raise now what a `Server` and its app would raise once the model is loaded."""
    checked_tls_files(config)
    parse_origins(config.allowed_origins)


def bind(host: str, port: int) -> socket.socket:
    """A socket that refuses connections until a `Server` listens on it."""
    with _as_config_error(host, port):
        choices = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        ipv4_choices = [choice for choice in choices if choice[0] == socket.AF_INET]
        family, kind, protocol, _, address = (ipv4_choices or choices)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


@contextmanager
def _as_config_error(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is in use on {host}; stop what is there, or pass another --port") from None
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot listen on {host}, port {port}: {reason}; check --host and --port") from None


def _make_room_for_connections() -> int:
    """Raise the limit on open files, which often starts at 1,024. Returns how many connections fit under it."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    wanted = MAX_CONNECTIONS + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit - min(_OTHER_FILES, limit // 4)


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the owner of the process."""
        yield


class Server:
    """Serves an app from now until `close`."""

    def __init__(self, app: ASGIApp, listener: socket.socket, config: Config | None = None) -> None:
        tls = checked_tls_files(config) if config else TlsFiles()
        host, port = listener.getsockname()[:2]
        with _as_config_error(host, port):
            listener.listen(_BACKLOG)
        scheme = "https" if tls.certificate else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self._connections = Connections(_make_room_for_connections())
        protocol: Any = partial(Connection, self._connections)
        settings = uvicorn.Config(
            reporting_replies(app),
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            ssl_certfile=tls.certificate,
            ssl_keyfile=tls.key,
        )
        settings.load()  # here, and not in the task, where nobody would see it fail
        self._uvicorn = _Uvicorn(settings)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))

    async def drain(self, timeout_s: float = DRAIN_S) -> None:
        """Take no more connections, and wait for the open requests."""
        self._uvicorn.should_exit = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self._serving.done():
                    await asyncio.wait([self._serving], timeout=_DRAIN_POLL_S)
                    for connection in list(self._connections.open):
                        if connection.has_sent_all:
                            connection.abort()

    async def close(self) -> None:
        """Call this after closing the service, whose errors then get a moment to reach the clients."""
        await self.drain(_LAST_ERRORS_S)
        for connection in list(self._connections.open):
            connection.abort()
        await self._serving
