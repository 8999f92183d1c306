"""Servers as child processes on loopback."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_START_TIMEOUT_S = 300
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float  # from the start of the process until /health answered

    def post(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        with _WITHOUT_PROXY.open(request, timeout=900) as response:
            return json.load(response)

    def peak_bytes(self) -> int:
        """The peak resident memory of all the server's processes."""
        front = psutil.Process(self.pid)
        return sum(_peak_bytes(process) for process in (front, *front.children(recursive=True)))


def _peak_bytes(process: psutil.Process) -> int:
    """Only Linux keeps the peak; elsewhere this is the present size."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return process.memory_info().rss
    kilobytes = status.read_text().split("VmHWM:")[1].split()[0]
    return 1024 * int(kilobytes)


def _is_healthy(url: str) -> bool:
    try:
        _WITHOUT_PROXY.open(url + "/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def serving(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Run a server that takes `--host` and `--port`, and wait until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() - start > _START_TIMEOUT_S:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield Server(url, process.pid, time.perf_counter() - start)
        finally:
            process.terminate()
