"""The core's side of tensor and pipeline parallelism: a `Runner` that hands each step to the rank processes.

The core holds no weights and makes no collective calls, so a dead rank cannot block it. Every rank gets every step, in
the same order, and a step is complete when all have answered. After the first rank that dies or fails, every call
raises, the other ranks are ended, and so is the core. A rank that is stuck holds up the step loop, which the front's
watchdog notices.
"""

import dataclasses
import itertools
import logging
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from radix.tokens import IntArray
from runtime.config import Config
from runtime.errors import ConfigError, EngineError
from runtime.execution.sizing import check_sizes
from runtime.model.config import ModelConfig
from runtime.model.place import Place
from runtime.parallel import torchrun
from runtime.parallel.copies import SharedMover, anonymous_file, row_bytes
from runtime.parallel.layout import check_layout
from runtime.parallel.messages import (
    Copy,
    Done,
    Failed,
    FromRank,
    LoadRank,
    Region,
    RollCall,
    RunStep,
    SizePool,
    StopRank,
    model_digest,
)
from runtime.scheduling.step import RunnerInfo, Step, StepResult
from runtime.wire import Channel, frame
from runtime.wire.process import Child, has_hung_up, kill, spawn

log = logging.getLogger("radixserve")

_POLL_S = 0.2


class _OpenCall(NamedTuple):
    id: int
    answers: dict[int, Done]  # by rank, so far
    all_answers: Future[dict[int, Done]]


class Coordinator:
    info: RunnerInfo

    def __init__(
        self, config: Config, folder: Path, front: socket.socket, before_sizing: Callable[[], object] = lambda: None
    ) -> None:
        """Start the ranks, and wait until all are ready. `front` is the core's socket, which a lost rank shuts."""
        model = ModelConfig.load(folder).for_context(config.context_length)
        check_layout(config, model)
        check_sizes(config)
        model.check_context(config.context_length)
        self._front = front
        self._sampling_rank = config.num_ranks - config.tp_size  # the first of the last stage
        self._channels: list[Channel] = []
        self._processes: list[Child] = []
        self._listeners: list[threading.Thread] = []
        self._ids = itertools.count()
        self._last_step: _OpenCall | None = None
        self._lock = threading.Lock()  # guards the next three
        self._calls: dict[int, _OpenCall] = {}
        self._end_cause: str | None = None
        self._serving = False
        self._cleanup = ExitStack()
        self._shared_memory = self._cleanup.enter_context(anonymous_file()).fileno()
        try:
            shares = self._start(config, model, folder, before_sizing)
        except BaseException:
            self._end("the replica could not start")
            self.close()
            raise
        token_bytes = row_bytes(model, shares[0].kv_dtype, Place(config.tp_size, config.pp_size))
        self.info = replace(
            shares[0],
            kv_bytes_per_token=token_bytes,
            checkpoint_bytes=token_bytes * shares[0].limits.checkpoint_slots,
            rank_kv_bytes_per_token=tuple(share.kv_bytes_per_token for share in shares),
        )
        self.mover = SharedMover(self._shared_memory, token_bytes, self._copy)

    def launch(self, step: Step) -> Callable[[], StepResult]:
        call = self._open_call()
        self._last_step = call
        self._broadcast(RunStep(call.id, step))

        def read() -> StepResult:
            result = call.all_answers.result()[self._sampling_rank].result
            assert result
            return result

        return read

    def roll_call(self) -> None:
        """Wait for a sign of life from every rank."""
        if self._last_step and not self._last_step.all_answers.done():
            return  # the step loop will wait for that step anyway, and waiting here would empty a pipeline
        with suppress(EngineError):  # a lost rank has ended the core already
            call = self._open_call()
            self._broadcast(RollCall(call.id))
            call.all_answers.result()

    def close(self) -> None:
        with self._lock:
            self._serving = False
        self._broadcast(StopRank())
        self._end("the replica was closed")
        for process in self._processes:
            kill(process)
        for listener in self._listeners:
            listener.join()
        self._cleanup.close()

    def _start(
        self, config: Config, model: ModelConfig, folder: Path, before_sizing: Callable[[], object]
    ) -> list[RunnerInfo]:
        """Returns what each rank says of its share."""
        meeting, connections = self._connect(config.num_ranks)
        self._channels = [Channel(connection, FromRank) for connection in connections]

        call = self._open_call()
        without_keys = dataclasses.replace(config, api_key=None, admin_api_key=None)
        for rank, channel in enumerate(self._channels):
            channel.send(LoadRank(call.id, without_keys, model_digest(model), str(folder), rank, meeting))
            listener = threading.Thread(target=self._listen, args=(rank,), daemon=True)
            self._listeners.append(listener)
            listener.start()
        before_sizing()
        self._broadcast(SizePool())

        while not wait([call.all_answers], _POLL_S).done:
            self._check_front()
        with self._lock:
            if self._end_cause:
                raise ConfigError(self._end_cause)
            self._serving = True
        return [done.info for _, done in sorted(call.answers.items()) if done.info]

    def _connect(self, num_ranks: int) -> tuple[str, list[socket.socket]]:
        """Returns where the process group meets, and a socket to each rank."""
        if torchrun.is_adopted():
            first = self._spawn(0)
            meeting, others = torchrun.accept_ranks(num_ranks, self._check_front, self._cleanup)
            return meeting, [first, *others]
        scratch = tempfile.mkdtemp(prefix="radixserve-")
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        return f"{scratch}/store", [self._spawn(rank) for rank in range(num_ranks)]

    def _spawn(self, rank: int) -> socket.socket:
        memory = self._shared_memory
        process, connection = spawn("runtime.parallel.worker", str(memory), name=f"rank {rank}", files=[memory])
        self._processes.append(process)
        return self._cleanup.enter_context(connection)

    def _check_front(self) -> None:
        if has_hung_up(self._front):
            raise ConnectionResetError

    def _open_call(self) -> _OpenCall:
        with self._lock:
            if self._end_cause:
                raise EngineError(self._end_cause)
            call = _OpenCall(next(self._ids), {}, Future())
            self._calls[call.id] = call
            return call

    def _broadcast(self, message: SizePool | RunStep | Copy | RollCall | StopRank) -> None:
        data = frame(message)
        for channel in self._channels:
            channel.send_frame(data)

    def _copy(self, saves: bool, slots: IntArray, region: Region, rows: IntArray) -> None:
        call = self._open_call()
        self._broadcast(Copy(call.id, saves, slots, region, rows))
        for rank, done in call.all_answers.result().items():
            if done.error:
                raise EngineError(f"rank {rank}: {done.error}")

    def _listen(self, rank: int) -> None:
        cause = f"rank {rank} has died"
        try:
            for message in iter(self._channels[rank].receive, None):
                if isinstance(message, Failed):
                    cause = f"rank {rank}: {message.cause}"
                    break
                self._take_answer(rank, message)
        finally:
            self._end(cause)

    def _take_answer(self, rank: int, done: Done) -> None:
        with self._lock:
            if self._end_cause:
                return
            call = self._calls[done.id]
            call.answers[rank] = done
            if len(call.answers) == len(self._channels):
                del self._calls[done.id]
                call.all_answers.set_result(call.answers)

    def _end(self, cause: str) -> None:
        """Only the first cause is reported, because the later ones follow from it."""
        with self._lock:
            if self._end_cause:
                return
            self._end_cause = cause
            if self._serving:
                log.error("the replica stops, because of %s", cause)
                with suppress(OSError):
                    self._front.shutdown(socket.SHUT_RDWR)
            for channel in self._channels:
                channel.hang_up()
            for call in self._calls.values():
                call.all_answers.set_exception(EngineError(cause))
