"""Child processes that live as long as their socket: the core under the front, and the ranks under the core.

Each side watches the other through that socket. The kernel closes it however a process ends, so a parent learns of a
crash, and a child learns that it is an orphan. Only a child that is stuck does not; `Child.end_stuck` is for that.
"""

import asyncio
import faulthandler
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import psutil

from runtime import logs
from runtime.wire import stacks
from runtime.wire.relay import Relay, handler_for_parent

log = logging.getLogger("radixserve")

_PYTHON_FLAGS = ["-P", "-m"]
_ORPHAN_EXIT_S = 2.0

# In a child, the pipe for its stacks. Its own children write to the same, so the front needs no help to get theirs.
_inherited_stacks: int | None = None


class Child(subprocess.Popen[bytes]):
    """Make one with `spawn`. Call `release` once it has ended."""

    def __init__(self, module: str, name: str, connection: int, arguments: Sequence[str], files: Sequence[int]) -> None:
        self.name = name
        self._resources = ExitStack()
        self._stacks, stacks_write_end = stacks.open_pipe()
        self._resources.callback(os.close, self._stacks)
        self._resources.callback(os.close, stacks_write_end)
        if _inherited_stacks is not None:
            stacks_write_end = _inherited_stacks
        relay = Relay(name)
        self._resources.callback(relay.finish)

        own_arguments = name, str(connection), relay.mark, str(stacks_write_end)
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with open(relay.write_end, "wb") as stderr, sighup_blocked():
            super().__init__(
                [sys.executable, *_PYTHON_FLAGS, module, *own_arguments, *arguments],
                env=os.environ | {"PYTHONPATH": import_path},
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[connection, stacks_write_end, *files],
                process_group=0,  # Ctrl-C and a notebook's interrupt are for the front alone
            )
        log.debug("%s is process %d", name, self.pid)

    def release(self) -> None:
        """Log the child's last lines, and close its pipes."""
        self._resources.close()

    async def end_stuck(self) -> list[str]:
        """Kill the child and all below it. Returns where each of them was."""
        if self.poll() is not None:
            return []
        own = psutil.Process(self.pid)
        below = own.children(recursive=True)
        named = {own: self.name} | {each: f"{self.name}: {name}" for each in below if (name := _name_of(each))}
        reports = []
        # The stopped ones come last. Asking makes them run again, and then the others would move on too.
        for process in sorted(named, key=stacks.is_stopped):
            reports.append(await stacks.describe(named[process], process, self._stacks))

        self.kill()
        # Those that are not stuck notice, and tidy up as they leave.
        await comes_true(lambda: all(map(_has_ended, below)), _ORPHAN_EXIT_S)
        for process in below:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return reports


def spawn(module: str, *arguments: str, name: str = "", files: Sequence[int] = ()) -> tuple[Child, socket.socket]:
    """Run `python -m module`, which calls `join_parent` first. `files` stay open in it under the same numbers."""
    ours, theirs = socket.socketpair()
    with theirs:
        return Child(module, name or module, theirs.fileno(), arguments, files), ours


def kill(child: Child) -> None:
    """End a child, if it still runs, and reap it."""
    child.kill()
    child.wait()
    child.release()


def join_parent() -> tuple[socket.socket, list[str]]:
    """The child's side of `spawn`. Returns the socket to the parent, and the arguments."""
    global _inherited_stacks
    ignore_stop_signals()
    _name, connection, mark, stacks_write_end, *arguments = sys.argv[1:]
    logs.take_over(handler_for_parent(mark), "debug")  # the parent chooses what to keep
    faulthandler.enable()  # a crash in native code says where
    _inherited_stacks = int(stacks_write_end)
    stacks.offer(_inherited_stacks)
    return socket.socket(fileno=int(connection)), arguments


def ignore_stop_signals() -> None:
    """torchrun and systemd signal every process, but the front needs the others to finish its open requests."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def sighup_blocked() -> Iterator[None]:
    """A process that is started in here inherits the block. So a reload cannot end it, even in its first moments."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def has_hung_up(connection: socket.socket, *, wait: bool = False) -> bool:
    """Whether the other end has closed. Nothing is read, so any thread may ask."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(None if wait else 0))


async def comes_true(condition: Callable[[], bool], timeout_s: float) -> bool:
    """This polls, because an interpreter that is exiting cannot start a thread to wait in."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.01)
    return True


def _name_of(process: psutil.Process) -> str | None:
    """The name that `spawn` gave a process. Others, such as a compiler, have none."""
    with suppress(psutil.Error, ValueError):
        _python, *flags, _module, name = process.cmdline()[: len(_PYTHON_FLAGS) + 3]
        if flags == _PYTHON_FLAGS:
            return name
    return None


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
