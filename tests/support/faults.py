"""Ways to make a real process of the server stuck, and checks on what is left afterwards."""

import os
import re
import signal
from contextlib import suppress

import psutil

from tests.support.server import ROOT

# Python imports this in every process. A call through PyDLL keeps the interpreter lock, and this one never returns.
SITECUSTOMIZE = """
import ctypes, signal

def deadlock_in_native_code(*_):
    mutex = ctypes.create_string_buffer(64)
    while True:
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

signal.signal(signal.SIGUSR2, deadlock_in_native_code)
"""

STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (DEBUG|INFO|WARNING|ERROR|CRITICAL) ")


def freezable_environment(folder):
    """In processes that have this environment, `freeze` works."""
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT), str(ROOT / "kernels")])}


def freeze(process):
    process.send_signal(signal.SIGUSR2)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def unstamped(log):
    """The lines that have no time and level."""
    return [line for line in log.splitlines() if not STAMP.match(line)]
