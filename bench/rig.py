"""What the soak, limits and timing benchmarks share: a real server process on loopback, and a light HTTP client.

The model has the default model's tokenizer and chat template, and random weights so few that the steps cost little.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httptools
import psutil

from runtime.config import DEFAULT_MODEL
from runtime.model.config import resolve

ADMIN = "admin"
WORDS = ["time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family"]

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def key_of(tenant: str) -> str:
    return f"secret-of-{tenant}"


def cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


@dataclass
class Reply:
    """An HTTP response, which grows as its bytes arrive. The parser calls the `on_` methods."""

    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    seconds: float = 0.0

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True

    def check(self) -> None:
        assert self.status == 200, (self.status, self.body[:500])

    def json(self) -> Any:
        self.check()
        return json.loads(self.body)


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[str]
    front: psutil.Process
    core: psutil.Process
    folder: Path  # of its model, its tenants file and its log

    @property
    def log(self) -> Path:
        return self.folder / "log"

    async def call(
        self,
        route: str,
        body: Mapping[str, Any] | bytes | None = None,
        tenant: str = ADMIN,
        *,
        beta: str = "",
        read_bytes: int = 2**16,
        on_read: Callable[[Reply], Awaitable[None]] | None = None,
    ) -> Reply:
        """A GET, or a POST of `body`, on a connection of its own. Cancelling the call disconnects."""
        method = "GET" if body is None else "POST"
        data = json.dumps(body).encode() if isinstance(body, Mapping) else body or b""
        head = (
            f"{method} {route} HTTP/1.1\r\nhost: localhost\r\n"
            f"x-api-key: {key_of(tenant)}\r\nanthropic-beta: {beta}\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        loop = asyncio.get_running_loop()
        reply = Reply()
        started = time.perf_counter()
        parser = httptools.HttpResponseParser(reply)
        with closing(socket.socket()) as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, max(read_bytes, 4096))
            await loop.sock_connect(connection, ("127.0.0.1", self.port))
            await loop.sock_sendall(connection, head.encode() + data)
            while not reply.complete and (piece := await loop.sock_recv(connection, read_bytes)):
                parser.feed_data(piece)
                reply.status = parser.get_status_code()
                if on_read and not reply.complete:
                    await on_read(reply)
                await asyncio.sleep(0)  # or a large reply, whose bytes are always ready, would hold up the other calls
        reply.seconds = time.perf_counter() - started
        return reply

    async def stats(self) -> dict[str, Any]:
        return (await self.call("/cache/stats")).json()

    async def until_idle(self) -> None:
        while (stats := await self.stats())["running"] or stats["waiting"]:
            await asyncio.sleep(0.05)


@contextmanager
def serving(
    tenants: Sequence[str],
    flags: str,
    write_weights: Callable[[Path], None] | None = None,
    *,
    module: str = "runtime",
    **shape: int,
) -> Iterator[Server]:
    """Run a server with tenants. `shape` overrides config.json. `{folder}` in the flags is a temporary folder."""
    source = resolve(DEFAULT_MODEL, "dummy")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(source / file, folder)
        config = json.loads((source / "config.json").read_text()) | _SHAPE | shape
        (folder / "config.json").write_text(json.dumps(config))
        if write_weights:
            write_weights(folder)
        tables = [f'[[tenant]]\nname = "{tenant}"\nkeys = ["{key_of(tenant)}"]\n' for tenant in tenants]
        (folder / "tenants.toml").write_text("".join(tables))
        flags = f"--model {{folder}} --tenants {{folder}}/tenants.toml --admin-api-key {key_of(ADMIN)} {flags}"
        flags = f"--load-format {'auto' if write_weights else 'dummy'} --device cpu --threads 1 --port 0 {flags}"
        command = [sys.executable, "-m", module, *(flag.format(folder=folder) for flag in flags.split())]
        log = folder / "log"
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as run,
        ):
            try:
                ready = next((line for line in run.stdout or () if line.startswith("ready on ")), None)
                if not ready:
                    raise SystemExit(f"the server did not start:\n{log.read_text()}")
                front = psutil.Process(run.pid)
                port = int(ready.rpartition(":")[2])
                yield Server(port, run, front, front.children()[0], folder)
            finally:
                run.kill()
