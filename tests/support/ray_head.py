"""A Ray cluster of one node for the tests, in a network that has only loopback."""

import ctypes
import fcntl
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.server import wait_until

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
PORT = 6379  # the network is new, so every port is free

RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-token-for-tests",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def only_loopback():
    """Move this thread, and all that it starts, to a network with nothing else in it. Skips the test if it may not."""
    if sys.platform != "linux":
        pytest.skip("needs a network namespace")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            assert not libc.setns(outside.fileno(), CLONE_NEWNET)


def calls_without_route():
    """How many packets in this thread's network were meant for an address outside it."""
    names, counts = map(str.split, Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


@contextmanager
def ray_head(env):
    """Yields the head's process and its address. `env` has `RAY_ENVIRONMENT`, and an empty HOME."""
    home = Path(env["HOME"])
    # Without this file, or with a TPU to look for, Ray would ask cloud metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={PORT}"]
    command += ["--node-ip-address=127.0.0.1", "--num-cpus=2", '--resources={"TPU": 0}', "--include-dashboard=false"]
    command += [f"--object-store-memory={2**28}", "--disable-usage-stats"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as head:
        try:
            wait_until(lambda: head.poll() is not None or (home / "ray" / "ray_current_cluster").exists(), 120)
            assert head.poll() is None, "Ray could not start"
            yield psutil.Process(head.pid), f"127.0.0.1:{PORT}"
        finally:
            children = psutil.Process(head.pid).children(recursive=True) if head.poll() is None else []
            head.terminate()
            for survivor in psutil.wait_procs(children, 10)[1]:
                survivor.kill()
            head.kill()
