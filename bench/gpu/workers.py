"""Runs tasks in forked processes, so that one which hangs or crashes costs only itself.

A process serves one task after the other, because starting one on a card takes a second or two. It is replaced after a
failure, since an error on a card lasts until its process ends. Forking is safe as the parent never touches the card.
"""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

import psutil


class Outcome(NamedTuple):
    number: int  # of the task
    status: Literal["passed", "failed", "not run"]
    result: Any  # what the task returned, or why it did not
    seconds: float = 0


class _Worker:
    def __init__(self, tasks: Sequence[Callable[[], object]]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, own_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(tasks, own_end, self.pipe))
        self._process.start()
        own_end.close()

    def begin(self, number: int) -> None:
        self._number = number
        self.began = time.monotonic()
        with suppress(OSError):  # if it has died, `outcome` tells
            self.pipe.send(number)

    def outcome(self, limit_s: float, deadline: float) -> Outcome | None:
        """None while it may go on."""
        seconds = time.monotonic() - self.began
        if self.pipe.poll():
            try:
                status, result = self.pipe.recv()
            except (EOFError, OSError):
                status, result = "failed", "its process died"
            return Outcome(self._number, status, result, seconds)
        if seconds >= limit_s:
            return Outcome(self._number, "failed", f"no result in {limit_s:g} s", seconds)
        if time.monotonic() >= deadline:
            return Outcome(self._number, "not run", "the time ran out while it ran", seconds)
        return None

    def kill(self) -> None:
        """With its children: an engine or a test worker would otherwise keep using the card."""
        children = []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.join(10)
        self.pipe.close()


def _serve(tasks: Sequence[Callable[[], object]], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    with suppress(EOFError):
        while True:
            task = tasks[pipe.recv()]
            try:
                pipe.send(("passed", task()))
            except Exception as error:
                traceback.print_exc()
                first_line = str(error).strip().partition("\n")[0]
                pipe.send(("failed", f"{type(error).__name__}: {first_line}"))


def run_tasks(
    tasks: Sequence[Callable[[], object]], *, width: int, limit_s: float, deadline: float, reuses: bool = True
) -> Iterator[Outcome]:
    """Start the tasks in order, `width` at a time, and yield one outcome for each. `deadline` is a monotonic time."""
    waiting = deque(range(len(tasks)))
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while busy or (waiting and time.monotonic() < deadline):
            while waiting and len(busy) < width and time.monotonic() < deadline:
                busy.append(idle.pop() if idle else _Worker(tasks))
                busy[-1].begin(waiting.popleft())
            first_end = min([deadline, *(worker.began + limit_s for worker in busy)])
            wait([worker.pipe for worker in busy], max(first_end - time.monotonic(), 0))
            for worker in list(busy):
                if outcome := worker.outcome(limit_s, deadline):
                    busy.remove(worker)
                    if reuses and waiting and outcome.status == "passed":
                        idle.append(worker)
                    else:
                        worker.kill()
                    yield outcome
    finally:
        for worker in idle + busy:
            worker.kill()
    for number in waiting:
        yield Outcome(number, "not run", "no time was left")
