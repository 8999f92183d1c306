"""Child processes that live as long as their socket: the core under the front, and the ranks under the core.

Each side watches the other through that socket alone. The kernel closes it however a process ends, so a parent learns
of a crash, and a child learns that it is an orphan, with no signals or heartbeats.
"""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import TypeAlias

Child: TypeAlias = subprocess.Popen[bytes]


def spawn(module: str, *arguments: str, files: Sequence[int] = ()) -> tuple[Child, socket.socket]:
    """Run `python -m module`, which calls `join_parent` first. `files` stay open in it under the same numbers."""
    ours, theirs = socket.socketpair()
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
            env=os.environ | {"PYTHONPATH": import_path},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *files],
            process_group=0,  # Ctrl-C and a notebook's interrupt are for the front alone
        )
    return child, ours


def kill(child: Child) -> None:
    """End a child, if it still runs, and reap it."""
    child.kill()
    child.wait()


def join_parent() -> tuple[socket.socket, list[str]]:
    """The child's side of `spawn`. Returns the socket to the parent, and the arguments."""
    ignore_stop_signals()
    return socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]


def ignore_stop_signals() -> None:
    """torchrun and systemd signal every process, but the front needs the others to finish its open requests."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def has_hung_up(connection: socket.socket, *, wait: bool = False) -> bool:
    """Whether the other end has closed. Nothing is read, so any thread may ask."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(None if wait else 0))
