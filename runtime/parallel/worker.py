"""The process of one rank. It lives exactly as long as its socket to the core.

A thread reads that socket from the first moment, and ends the process without unwinding, because the main thread may
be inside a collective that will never return. A rank owns nothing that needs more care.
"""

import gc
import os
import queue
import shutil
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from runtime.parallel import torchrun
from runtime.parallel.copies import ShareCopier
from runtime.parallel.layout import Place, check_layout
from runtime.parallel.messages import Copy, Done, Failed, Pipe, Run, Start, Stop, ToRank, frame

_COPY_THREADS = 3  # as many as the core has


class Worker:
    def __init__(self, connection: socket.socket, memory: int = -1) -> None:
        """`memory` is the file that it shares with the core, if the core started it."""
        self._pipe = Pipe(connection, ToRank)
        self._memory = memory
        self._inbox: queue.SimpleQueue[Run | Copy] = queue.SimpleQueue()
        self.start: Start = self._pipe.receive()
        if not isinstance(self.start, Start):
            sys.exit(1)
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def serve(self, config: Config, folder: Path) -> None:
        """Never returns. After a failure it waits to be ended, so that the core hears the cause before its effects."""
        try:
            self._serve(config, folder)
        except ConfigError as error:
            self._pipe.send(frame(Failed(str(error))))
        except BaseException:
            self._pipe.send(frame(Failed(f"an exception\n{traceback.format_exc()}")))
        self._listener.join()

    def _serve(self, config: Config, folder: Path) -> NoReturn:
        start = self.start
        if ModelConfig.load(folder) != start.model:
            raise ConfigError(f"{folder} holds another model than rank 0's; give all the same --model-path")
        gc.disable()
        from runtime.parallel.rank import load_rank

        place = Place(start.model, config.tp_size, config.pp_size, start.rank)
        index, count = torchrun.local_ranks() if torchrun.is_adopted() else (start.rank, config.num_ranks)
        runner = load_rank(config, folder, place, start.meeting, index, count)
        copier = ShareCopier(self._memory, place, runner.mover, runner.info.kv_bytes_per_token)
        threads = ThreadPoolExecutor(_COPY_THREADS, "copy")
        gc.freeze()
        gc.enable()
        self._pipe.send(frame(Done(start.id, info=runner.info)))
        while True:
            match self._inbox.get():
                case Run(id, step):
                    result = runner.launch(step)()
                    self._pipe.send(frame(Done(id, result=result if place.is_last and place.part == 0 else None)))
                case Copy() as copy:
                    threads.submit(self._copy, copier, copy)

    def _copy(self, copier: ShareCopier, copy: Copy) -> None:
        try:
            copier.carry_out(copy)
        except Exception as error:
            self._pipe.send(frame(Done(copy.id, error=repr(error))))
        else:
            self._pipe.send(frame(Done(copy.id)))

    def _listen(self) -> NoReturn:
        message = None
        try:
            while isinstance(message := self._pipe.receive(), Run | Copy):
                self._inbox.put(message)
            if not torchrun.is_adopted():  # a core that was killed cannot clean up
                shutil.rmtree(Path(self.start.meeting).parent, ignore_errors=True)
            elif message is None and self.start.rank:
                print(f"radixserve: error: rank {self.start.rank} has lost rank 0; see its log", file=sys.stderr)
        finally:
            os._exit(0 if isinstance(message, Stop) else 1)


def _leave_signals_to_the_front() -> None:
    """torchrun and systemd signal every process, and the front needs its ranks to finish the open requests."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def join(config: Config, rank: int) -> None:
    """Be a rank that torchrun started. Its own flags only say where its weights, cards and cores are."""
    folder = resolve(config.model_path, config.load_format)
    check_layout(config, ModelConfig.load(folder))
    worker = Worker(torchrun.call_core(rank))
    _leave_signals_to_the_front()
    worker.serve(replace(worker.start.config, device=config.device, threads=config.threads), folder)


def main() -> None:
    _leave_signals_to_the_front()
    connection, memory = map(int, sys.argv[1:])
    worker = Worker(socket.socket(fileno=connection), memory)
    worker.serve(worker.start.config, Path(worker.start.folder))


if __name__ == "__main__":
    main()
