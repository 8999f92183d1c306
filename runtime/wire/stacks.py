"""Finds out where another process is stuck.

On a signal, `faulthandler` writes the stack of every thread to a pipe. It does so from C, so it works while native
code holds the interpreter lock. A stack has files, lines and functions, and no values.
"""

import asyncio
import faulthandler
import os
import signal
from contextlib import suppress

import psutil

_SIGNAL = signal.SIGUSR1
_PAUSE_S = 0.2  # a dump has no end mark, so it is taken to be whole after such a pause
_MAX_PAUSES = 15
_PIPE_BYTES = 2**16


def open_pipe() -> tuple[int, int]:
    """The ends to read and to write. Neither blocks, so a dump that nobody reads cannot stop its process."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    return read_end, write_end


def offer(write_end: int) -> None:
    """Let the holder of the other end `describe` this process."""
    faulthandler.register(_SIGNAL, write_end, all_threads=True)


async def describe(name: str, process: psutil.Process, read_end: int) -> str:
    """The state and the stacks of a process that has called `offer`. If it was stopped, it now runs again."""
    title = f"{name} (process {process.pid})"
    _read_available(read_end)  # what an earlier signal left
    try:
        state: str = process.status()
        process.send_signal(_SIGNAL)
        process.resume()  # a stopped process takes the signal before it does anything else
    except psutil.NoSuchProcess:
        return f"{title} has ended"
    stacks = await _read_dump(read_end)
    if not stacks:
        return f"{title} is in the state {state!r} and takes no signal, as when a driver or a disk hangs"
    if state != psutil.STATUS_STOPPED and "torch/distributed/" in stacks:
        state = "waiting for another rank"
    return f"{title} is {state}, at:\n{stacks}"


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED
    return False


async def _read_dump(read_end: int) -> str:
    dump = b""
    for _ in range(_MAX_PAUSES):
        await asyncio.sleep(_PAUSE_S)
        more = _read_available(read_end)
        if dump and not more:
            break
        dump += more
    return dump.decode(errors="backslashreplace").replace("\n\n", "\n")


def _read_available(read_end: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(read_end, _PIPE_BYTES)
    return b""
