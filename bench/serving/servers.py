"""Servers as child processes on loopback."""

import json
import shutil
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

_START_TIMEOUT_S = 600
_REPLY_TIMEOUT_S = 1800
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float  # from the start of the process until /health answered

    def get(self, route: str) -> Any:
        with _WITHOUT_PROXY.open(self.url + route, timeout=_REPLY_TIMEOUT_S) as response:
            return json.load(response)

    def post(self, route: str, body: dict[str, Any]) -> Any:
        with self._open(route, body) as response:
            return json.load(response)

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """The data of each server-sent event, as it arrives."""
        with self._open(route, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def _open(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        return _WITHOUT_PROXY.open(request, timeout=_REPLY_TIMEOUT_S)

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
    with _running([*command, "--host", "127.0.0.1", "--port", str(port)], port, env=environment) as server:
        yield server


@contextmanager
def serving_offline(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Server]:
    """Run a server with no network, an empty home, and only these variables.

    It cannot open a port that we reach, so it inherits a listening socket, whose number is its last argument.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as home:
        command = [*without_network(), *command, str(listener.fileno())]
        settings = {"env": {**variables, "HOME": home}, "cwd": home, "pass_fds": [listener.fileno()]}
        with _running(command, listener.getsockname()[1], **settings) as server:
            yield server


def without_network() -> list[str]:
    """What to put before a command, so that it reaches no other machine."""
    if unshare := shutil.which("unshare"):
        prefix = [unshare, "--map-root-user", "--net"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    if _has_only_loopback():
        return []
    raise SystemExit(
        "`unshare --map-root-user --net` does not work here, so a peer cannot be cut off from the network; "
        "run the whole benchmark where there is only loopback, as in `docker run --network none`"
    )


def keep_to_loopback(this_program: list[str]) -> None:
    """Returns only where there is no other network. Elsewhere it runs the program again in such a place, and exits."""
    if _has_only_loopback():
        return
    if not (ip := shutil.which("ip")):
        raise SystemExit("`ip` is needed to bring up loopback in a network namespace; install iproute2")
    with_loopback = ["sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    raise SystemExit(subprocess.run([*without_network(), *with_loopback, *this_program]).returncode)


def _has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextmanager
def _running(command: list[str], port: int, **settings: Any) -> Iterator[Server]:
    url = f"http://127.0.0.1:{port}"
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **settings) as process,
    ):

        def failure(what: str) -> SystemExit:
            log.seek(0)
            return SystemExit(f"{' '.join(command)} {what}:\n{log.read()[-2000:]}")

        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() - start > _START_TIMEOUT_S:
                    raise failure("did not start")
                time.sleep(0.05)
            yield Server(url, process.pid, time.perf_counter() - start)
        except OSError as error:
            raise failure(f"did not answer ({error})") from None
        finally:
            process.terminate()
