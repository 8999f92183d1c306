"""The encoder's process: `python -m runtime.encoder.worker`. It lives as long as its socket to the core."""

import gc
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runtime import logs, memory
from runtime.encoder.messages import Answer, Kind, Load, send_answer
from runtime.errors import InvalidRequestError, RadixserveError
from runtime.scheduling.request import PromptImage
from runtime.wire import Channel
from runtime.wire.process import has_hung_up, join_parent

if TYPE_CHECKING:
    from runtime.encoder.features import FeatureMaker

log = logging.getLogger("radixserve")

_NICENESS = 5  # where both want a core, the steps get three quarters of it, and an image still comes to its end
_ENVIRONMENT = {  # the libraries read these as they are imported
    "OMP_WAIT_POLICY": "PASSIVE",  # a thread that spun while it waited would take its core from the steps
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def _yield_to_the_core() -> None:
    """Call it before torch starts its threads, which inherit the niceness."""
    os.nice(_NICENESS)
    with suppress(OSError):  # if a large image exhausts the machine, Linux is to end this process, not the core
        Path("/proc/self/oom_score_adj").write_text("1000")


def _exit_on_hang_up(connection: socket.socket) -> None:
    """Nothing reads the socket while the tower loads or an image is encoded."""
    has_hung_up(connection, wait=True)
    os._exit(0)


def _load(load: Load) -> "FeatureMaker":
    gc.disable()  # the imports make millions of objects, which all stay
    from runtime.encoder.features import FeatureMaker

    logs.redirect_library("transformers")
    maker = FeatureMaker(load)
    gc.freeze()
    gc.enable()
    return maker


def _failure(error: Exception) -> Answer:
    if isinstance(error, RadixserveError):
        kind = Kind.REFUSED if isinstance(error, InvalidRequestError) else Kind.FAILED
        return Answer(kind, str(error).encode(errors="replace"))
    # Some errors outlast their image, as CUDA's do.
    log.debug("an exception ends this process", exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    return Answer(Kind.BROKEN, f"{type(error).__name__}: {first_line}".encode(errors="replace"))


def _answer(encode: Callable[[PromptImage], bytes], image: PromptImage) -> Answer:
    try:
        return Answer(Kind.DONE, encode(image))
    except Exception as error:
        return _failure(error)


def _serve(connection: socket.socket) -> None:
    load = Channel(connection, Load).receive()
    if load is None:
        return
    try:
        maker = _load(load)
    except Exception as error:
        send_answer(connection, Answer(Kind.BROKEN, _failure(error).body))
        return
    memory.trim()
    send_answer(connection, Answer(Kind.DONE, maker.arithmetic.encode()))
    for image in iter(Channel(connection, PromptImage).receive, None):
        send_answer(connection, _answer(maker.encode, image))
        memory.trim()


def main() -> None:
    connection, _ = join_parent()
    os.environ.update(_ENVIRONMENT)
    _yield_to_the_core()
    threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
    with suppress(ConnectionError):
        _serve(connection)


if __name__ == "__main__":
    main()
