"""The HTTP server around the app. Its port is bound first, so a clash shows before the model is loaded."""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.http.origins import parse_origins
from runtime.http.tls import TlsFiles, checked_tls_files

DRAIN_S = 30.0

_BACKLOG = 2048
_KEEP_ALIVE_S = 75  # longer than clients' and load balancers' idle times, so that they are the ones to close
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
        settings = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=tls.certificate,
            ssl_keyfile=tls.key,
        )
        settings.load()  # here, and not in the task, where nobody would see it fail
        self._uvicorn = _Uvicorn(settings)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))

    async def drain(self, timeout_s: float = DRAIN_S) -> None:
        """Take no more connections, and wait for the open requests."""
        self._uvicorn.should_exit = True
        await asyncio.wait([self._serving], timeout=timeout_s)

    async def close(self) -> None:
        """Call this after closing the service, whose errors then get a moment to reach the clients."""
        await self.drain(_LAST_ERRORS_S)
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()
        await self._serving
