"""A runner made of ranks. It lives in the core, which holds no weights, joins no collective, and so hangs in none.

Every rank gets every step, in the same order, and a step is complete when all have answered. The replica stops as a
whole: after the first rank that dies or fails, every call raises, every other rank is ended, and so is the core.
"""

import itertools
import logging
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace as replace_flags
from pathlib import Path

from msgspec.structs import replace

from radix.tokens import IntArray
from runtime.config import Config
from runtime.errors import ConfigError, EngineError
from runtime.execution.sizing import check_sizes
from runtime.model.config import ModelConfig
from runtime.parallel import torchrun
from runtime.parallel.copies import SharedMover, anonymous_file
from runtime.parallel.layout import check_layout
from runtime.parallel.messages import Copy, Done, Failed, FromRank, Pipe, Region, Run, Start, Stop, frame
from runtime.scheduling.step import RunnerInfo, Step, StepResult

log = logging.getLogger("radixserve")

_POLL_S = 0.2


class Replica:
    info: RunnerInfo

    def __init__(self, config: Config, folder: Path, front: socket.socket) -> None:
        """Start the ranks, and wait until all are ready. `front` is the core's socket, which is shut if one is lost."""
        model = ModelConfig.load(folder)
        check_layout(config, model)
        check_sizes(config, model.max_position_embeddings)
        self._front = front
        self._speaker = config.num_ranks - config.tp_size  # the rank whose results count
        self._pipes: list[Pipe] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._listeners: list[threading.Thread] = []
        self._ids = itertools.count()
        self._lock = threading.Lock()  # over the next three
        self._calls: dict[int, tuple[Future[dict[int, Done]], dict[int, Done]]] = {}  # with the answers so far, by rank
        self._ended: str | None = None  # the cause
        self._serving = False
        self._cleanup = ExitStack()
        self._memory = self._cleanup.enter_context(anonymous_file()).fileno()
        try:
            shares = self._start(config, model, folder)
        except BaseException:
            self._end("the replica could not start")
            self.close()
            raise
        self.info = replace(
            shares[0],
            kv_bytes_per_token=model.kv_bytes_per_token(shares[0].kv_dtype),
            rank_kv_bytes_per_token=tuple(share.kv_bytes_per_token for share in shares),
        )
        self.mover = SharedMover(self._memory, self.info.kv_bytes_per_token, self._copy)

    def launch(self, step: Step) -> Callable[[], StepResult]:
        id, answers = self._expect()
        self._broadcast(Run(id, step))

        def read() -> StepResult:
            result = answers.result()[self._speaker].result
            assert result
            return result

        return read

    def close(self) -> None:
        with self._lock:
            self._serving = False
        self._broadcast(Stop())
        self._end("the replica was closed")
        for process in self._processes:
            process.kill()
            process.wait()
        for listener in self._listeners:
            listener.join()
        self._cleanup.close()

    def _start(self, config: Config, model: ModelConfig, folder: Path) -> list[RunnerInfo]:
        if torchrun.is_adopted():
            own = self._spawn()
            meeting, others = torchrun.accept_ranks(config.num_ranks, self._check_front, self._cleanup)
            connections = [own, *others]
        else:
            scratch = tempfile.mkdtemp(prefix="radixserve-")
            self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            meeting, connections = f"{scratch}/store", [self._spawn() for _ in range(config.num_ranks)]
        self._pipes = [Pipe(connection, FromRank) for connection in connections]

        id, answers = self._expect()
        keyless = replace_flags(config, api_key=None, admin_api_key=None)
        for rank, pipe in enumerate(self._pipes):
            self._cleanup.callback(pipe.close)
            pipe.send(frame(Start(id, keyless, model, str(folder), rank, meeting)))
            self._listeners.append(threading.Thread(target=self._listen, args=(rank,), daemon=True))
            self._listeners[-1].start()
        while not wait([answers], _POLL_S).done:
            self._check_front()
        with self._lock:
            if self._ended:
                raise ConfigError(self._ended)
            self._serving = True
        return [done.info for _, done in sorted(answers.result().items()) if done.info]

    def _spawn(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            files = theirs.fileno(), self._memory
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runtime.parallel.worker", *map(str, files)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=files,
            )
        self._processes.append(process)
        return self._cleanup.enter_context(ours)

    def _check_front(self) -> None:
        """The front says nothing until the core is ready, so a socket that can be read is closed."""
        poll = select.poll()
        poll.register(self._front, select.POLLIN)
        if poll.poll(0):
            raise ConnectionResetError

    def _expect(self) -> tuple[int, Future[dict[int, Done]]]:
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            id = next(self._ids)
            self._calls[id] = Future(), {}
            return id, self._calls[id][0]

    def _broadcast(self, message: Run | Copy | Stop) -> None:
        framed = frame(message)
        for pipe in self._pipes:
            pipe.send(framed)

    def _copy(self, saves: bool, slots: IntArray, region: Region, rows: IntArray) -> None:
        id, answers = self._expect()
        self._broadcast(Copy(id, saves, slots, region, rows))
        for rank, done in answers.result().items():
            if done.error:
                raise EngineError(f"rank {rank}: {done.error}")

    def _listen(self, rank: int) -> None:
        message = None
        try:
            while isinstance(message := self._pipes[rank].receive(), Done):
                with self._lock:
                    if self._ended:
                        return
                    future, answers = self._calls[message.id]
                    answers[rank] = message
                    if len(answers) == len(self._pipes):
                        del self._calls[message.id]
                        future.set_result(answers)
        finally:
            self._end(f"rank {rank}: {message.cause}" if isinstance(message, Failed) else f"rank {rank} has died")

    def _end(self, cause: str) -> None:
        """Only the first cause is told: the others follow from it."""
        with self._lock:
            if self._ended:
                return
            self._ended = cause
            if self._serving:
                log.error("the replica stops, because of %s", cause)
                with suppress(OSError):
                    self._front.shutdown(socket.SHUT_RDWR)
            for pipe in self._pipes:
                pipe.hang_up()
            for future, _ in self._calls.values():
                future.set_exception(EngineError(cause))
