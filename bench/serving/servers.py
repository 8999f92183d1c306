"""Servers as child processes on loopback, and the cost of starting ours."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from runtime.checkpoint.files import weight_files
from runtime.model.config import ModelConfig

_START_TIMEOUT_S = 300
_POOL_TOKENS = 4096
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_s: float

    def post(self, route: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"content-type": "application/json"}
        )
        with _DIRECT.open(request, timeout=900) as response:
            return json.load(response)


def radixserve_command(model: str, threads: int) -> list[str]:
    return [sys.executable, "-m", "runtime", "--model-path", model, "--device", "cpu", "--threads", str(threads)]


def _is_healthy(url: str) -> bool:
    try:
        _DIRECT.open(url + "/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as process,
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


def _peak_bytes(process: psutil.Process) -> int:
    """Only Linux keeps the peak; elsewhere this is the present size."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return process.memory_info().rss
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])


def measure_start(model: str, folder: Path, threads: int, repeats: int) -> dict[str, float]:
    """The time until `/health` answers, and the peak memory of all processes, less a small pool that is filled."""
    command = [*radixserve_command(model, threads), "--max-total-tokens", str(_POOL_TOKENS)]
    with serving(command) as server:  # not timed: it may have to compile the kernels
        prompts = [[token] * (_POOL_TOKENS // 16 - 8) for token in range(16)]
        params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        server.post("/generate", {"input_ids": prompts, "sampling_params": params})
        front = psutil.Process(server.pid)
        peak = sum(map(_peak_bytes, [front, *front.children(recursive=True)]))
    ready = []
    for _ in range(repeats):
        with serving(command) as server:
            ready.append(server.ready_s)
    return {
        "ready_s": median(ready),
        "beyond_pool_mb": (peak - _POOL_TOKENS * ModelConfig.load(folder).kv_bytes_per_token("float16")) / 1e6,
        "checkpoint_mb": sum(path.stat().st_size for path in weight_files(folder)) / 1e6,
    }
