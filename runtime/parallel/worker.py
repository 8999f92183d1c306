"""The process of one rank. It lives exactly as long as its socket to the core.

A thread reads that socket from the first moment, and ends the process without unwinding, because the main thread may
be inside a collective that will never return. A rank owns nothing that needs more care.
"""

import gc
import os
import queue
import shutil
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from runtime import logs
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from runtime.model.place import Place
from runtime.parallel import torchrun
from runtime.parallel.copies import ShareCopier
from runtime.parallel.guard import Guard
from runtime.parallel.layout import check_layout
from runtime.parallel.messages import (
    Copy,
    Done,
    Failed,
    LoadRank,
    RollCall,
    RunStep,
    SizePool,
    StopRank,
    ToRank,
    model_digest,
)
from runtime.wire import Channel
from runtime.wire.process import ignore_stop_signals, join_parent

_COPY_THREADS = 3  # as many as the core has


class Worker:
    def __init__(self, connection: socket.socket, shared_memory: int = -1, guard: Guard | None = None) -> None:
        """`shared_memory` is the file that holds the tiers' buffers. Only a rank that the core started has it.

        A rank that torchrun started has a `guard` instead.
        """
        self._channel = Channel(connection, ToRank)
        self._shared_memory = shared_memory
        self._guard = guard
        self._is_in_step = False
        self._may_size = threading.Event()
        self._inbox: queue.SimpleQueue[RunStep | Copy | RollCall] = queue.SimpleQueue()
        self.orders: LoadRank = self._channel.receive()
        if not isinstance(self.orders, LoadRank):
            sys.exit(1)
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def serve(self, config: Config, folder: Path) -> None:
        """Never returns. After a failure it waits to be ended, so that the core hears the cause before its effects."""
        try:
            self._serve(config, folder)
        except ConfigError as error:
            self._channel.send(Failed(str(error)))
        except BaseException:
            self._channel.send(Failed(f"an exception\n{traceback.format_exc()}"))
        self._listener.join()

    def _serve(self, config: Config, folder: Path) -> NoReturn:
        orders = self.orders
        model = ModelConfig.load(folder).for_context(config.context_length)
        if model_digest(model) != orders.model_digest:
            raise ConfigError(f"{folder} holds another model than rank 0's; give all the same --model-path")

        gc.disable()
        from runtime.parallel.rank import load_rank

        place = Place(config.tp_size, config.pp_size, orders.rank)
        if torchrun.is_adopted():
            local_rank, num_local_ranks = torchrun.local_ranks()
        else:
            local_rank = orders.rank
            num_local_ranks = config.num_ranks
        runner = load_rank(
            config, folder, model, place, orders.meeting, local_rank, num_local_ranks, self._may_size.wait
        )
        copier = ShareCopier(self._shared_memory, model, place, runner.mover, runner.info.kv_dtype)
        copy_threads = ThreadPoolExecutor(_COPY_THREADS, "copy")
        gc.freeze()  # a full collection would otherwise walk all of torch between two steps
        gc.enable()
        self._channel.send(Done(orders.id, info=runner.info))

        reports_results = place.is_last and place.part == 0
        while True:
            match self._inbox.get():
                case RunStep(id, step):
                    self._is_in_step = True
                    result = runner.launch(step)()
                    self._is_in_step = False
                    self._channel.send(Done(id, result=result if reports_results else None))
                case Copy() as copy:
                    copy_threads.submit(self._copy, copier, copy)
                case RollCall(id):
                    self._channel.send(Done(id))

    def _copy(self, copier: ShareCopier, copy: Copy) -> None:
        try:
            copier.carry_out(copy)
        except Exception as error:
            self._channel.send(Done(copy.id, error=repr(error)))
        else:
            self._channel.send(Done(copy.id))

    def _listen(self) -> NoReturn:
        was_stopped = False
        try:
            for message in iter(self._channel.receive, None):
                if isinstance(message, StopRank):
                    was_stopped = True
                    break
                if isinstance(message, SizePool):
                    self._may_size.set()
                else:
                    self._inbox.put(message)
            if not torchrun.is_adopted():
                # A core that was killed cannot remove its scratch folder.
                shutil.rmtree(Path(self.orders.meeting).parent, ignore_errors=True)
            elif self._guard and not was_stopped:
                if self._is_in_step or not self._inbox.empty():
                    self._guard.log_stacks()
                logs.write_last_line(f"radixserve: error: rank {self.orders.rank} has lost rank 0; see its log")
        finally:
            os._exit(0 if was_stopped else 1)


def join(config: Config, rank: int) -> None:
    """Be a rank that torchrun started. Its own flags only say where its weights, cards and cores are."""
    folder = resolve(
        config.model_path, config.load_format, config.context_length, config.tokenizer_path, config.revision
    )
    check_layout(config, ModelConfig.load(folder))
    core = torchrun.call_core(rank)
    worker = Worker(core, guard=Guard(rank, core, config.log_level))
    ignore_stop_signals()
    worker.serve(replace(worker.orders.config, device=config.device, threads=config.threads), folder)


def main() -> None:
    connection, (shared_memory,) = join_parent()
    worker = Worker(connection, int(shared_memory))
    worker.serve(worker.orders.config, Path(worker.orders.folder))


if __name__ == "__main__":
    main()
