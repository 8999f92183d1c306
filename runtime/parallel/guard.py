"""A small process beside each rank that torchrun started. It says where that rank is stuck, and ends it.

The front does that for its own descendants, but these ranks may be on another machine. When the front gives a replica
up, their sockets to the core close. A rank that is stopped or holds the interpreter lock cannot notice; its guard can.
"""

import asyncio
import logging
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from runtime import logs
from runtime.wire import stacks
from runtime.wire.process import has_hung_up, join_parent, spawn

log = logging.getLogger("radixserve")

_EXIT_MS = 3000  # how long a rank may take to leave once the core has
_REPORT_S = 10.0


class Guard:
    """The rank's side. The guard lives as long as this object."""

    def __init__(self, rank: int, core: socket.socket, log_level: str) -> None:
        read_end, write_end = stacks.open_pipe()
        stacks.offer(write_end)
        stderr = os.dup(sys.stderr.fileno())  # a stuck rank would relay nothing
        files = core.fileno(), read_end, stderr
        arguments = str(rank), str(os.getpid()), log_level, *map(str, files)
        self._process, self._connection = spawn("runtime.parallel.guard", *arguments, name="guard", files=files)
        os.close(stderr)

    def log_stacks(self) -> None:
        """Have the guard log where this rank is. Call it after the core has gone."""
        self._connection.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REPORT_S)


def main() -> None:
    connection, (rank, pid, log_level, *files) = join_parent()
    core, stacks_read_end, stderr = map(int, files)
    logs.take_over(logs.BackgroundHandler(stderr), log_level)

    poll = select.poll()
    poll.register(connection, select.POLLIN)
    poll.register(core, select.POLLRDHUP)
    poll.poll()
    poll.unregister(core)
    is_frozen = not poll.poll(_EXIT_MS)  # else it has ended, or has called `log_stacks`
    if has_hung_up(connection):
        return

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid))
        log.error("%s", asyncio.run(stacks.describe(f"rank {rank}", process, stacks_read_end)))
        if is_frozen:
            process.kill()


if __name__ == "__main__":
    main()
