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

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1

# The head lives until its input closes. It is not made by `ray start`, which reports to Ray's makers that usage reports
# are off. With a TPU to look for, Ray would ask a metadata service.
HEAD_SCRIPT = """
import sys, ray
context = ray.init(
    "local", num_cpus=2, resources={"TPU": 0}, object_store_memory=2**28, include_dashboard=False, log_to_driver=False
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""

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
    # Without this file, Ray would ask cloud metadata services where it runs.
    (Path(env["HOME"]) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    command = [sys.executable, "-c", HEAD_SCRIPT]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        address = head.stdout.readline().strip()
        assert address, "Ray could not start"
        yield psutil.Process(head.pid), address
