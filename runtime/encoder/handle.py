"""The core's side of the encoder: it hands the scheduler's orders to the process, and collects their outcomes.

- One thread does all the waiting, so the step loop does none. Torch is not imported.
- Every order gets its outcome, in the order of their starts.
- A process that dies or is stuck takes only its current image along, and is replaced.
"""

import dataclasses
import logging
import queue
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from runtime.config import Config
from runtime.encoder.messages import Answer, Kind, Load, receive_answer
from runtime.errors import ConfigError, EngineError, InvalidRequestError, RadixserveError
from runtime.images.sight import Sight
from runtime.scheduling.image_encoding import EncodeOrder
from runtime.scheduling.request import PromptImage
from runtime.wire import frame
from runtime.wire.process import Child, has_hung_up, kill, spawn

log = logging.getLogger("radixserve")

_LEAST_LOAD_S = 600.0  # a timeout that suits a step may be too short to import torch and read the weights

Outcome: TypeAlias = tuple[int, bytes | RadixserveError]  # an order's id, and the features or why there are none


class Encoder:
    def __init__(self, config: Config, folder: Path, sight: Sight) -> None:
        """Start the process, which loads the tower while the caller loads the language model."""
        self.ready, self._wake = socket.socketpair()  # readable when `take_outcomes` has something
        self.ready.setblocking(False)
        without_keys = dataclasses.replace(config, api_key=None, admin_api_key=None)
        self._load = Load(without_keys, str(folder), sight.processor_class, sight.processor_settings)
        self._timeout_s = config.watchdog_timeout
        self._first_load: Future[Answer] = Future()
        self._orders: queue.SimpleQueue[EncodeOrder | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards changes of the next two
        self._process: tuple[Child, socket.socket] | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="encoder", daemon=True)
        self._thread.start()

    def wait_until_loaded(self) -> str:
        """Returns the encoder's arithmetic: what decides the last bits of a feature."""
        answer = self._first_load.result()
        if answer.kind != Kind.DONE:
            raise ConfigError(
                f"the image encoder cannot be loaded: {answer.text}; pass --language-model-only to serve only text"
            )
        return answer.text

    def start(self, order: EncodeOrder) -> None:
        self._orders.put(order)

    def take_outcomes(self) -> list[Outcome]:
        with suppress(BlockingIOError):
            self.ready.recv(2**16)  # empty the socket first, so that any later outcome makes it readable again
        return [self._outcomes.get() for _ in range(self._outcomes.qsize())]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                _interrupt(self._process[1])
        self._orders.put(None)
        self._thread.join()
        self.ready.close()
        self._wake.close()

    def _work(self) -> None:
        self._first_load.set_result(self._start_process())
        while (order := self._orders.get()) and not self._is_closed:
            self._outcomes.put((order.id, self._encode(order.image)))
            del order  # its file would stay in memory until the next order
            with suppress(BlockingIOError):  # a socket that is full is readable already
                self._wake.send(b"!", socket.MSG_DONTWAIT)
            if not self._process:  # so that the next image need not wait. If this fails, that one tries again
                self._start_process()
        self._end_process()

    def _encode(self, image: PromptImage) -> bytes | RadixserveError:
        if self._process and has_hung_up(self._process[1]):  # it died while idle, which is not this image's fault
            log.warning("the image encoder has died, and is started again")
            self._end_process()
        answer = None if self._process else self._start_process()
        if answer is None or answer.kind == Kind.DONE:
            answer = self._ask(image, self._timeout_s)
        if answer.kind == Kind.DONE:
            return answer.body
        if answer.kind == Kind.REFUSED:
            return InvalidRequestError(answer.text)
        if not self._is_closed:
            log.error("an image could not be encoded: %s", answer.text)
        return EngineError(f"{image.name} could not be encoded: {answer.text}")

    def _start_process(self) -> Answer:
        with self._lock:
            if self._is_closed:
                return Answer(Kind.BROKEN, b"the server is stopping")
            try:
                self._process = spawn("runtime.encoder.worker", name="image encoder")
            except OSError as error:
                return Answer(Kind.BROKEN, f"no process could be started ({error})".encode())
        return self._ask(self._load, max(self._timeout_s, _LEAST_LOAD_S))

    def _ask(self, message: Struct, timeout_s: float) -> Answer:
        """After an answer that is `BROKEN`, there is no process."""
        assert self._process
        connection = self._process[1]
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            _interrupt(connection)

        timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            connection.sendall(frame(message))
            answer = receive_answer(connection)
        except (OSError, MemoryError):
            cause = "the encoder's process has died, perhaps for lack of memory"
            if is_late.is_set():
                cause = (
                    f"the encoder took over {timeout_s:g} s (--watchdog-timeout), and a smaller image would take less"
                )
            answer = Answer(Kind.BROKEN, cause.encode())
        timer.cancel()
        timer.join()
        if answer.kind == Kind.BROKEN:
            self._end_process()
        return answer

    def _end_process(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            child, connection = process
            connection.close()
            kill(child)


def _interrupt(connection: socket.socket) -> None:
    """Wake the thread that waits on the socket, whatever the process at its other end is doing."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
