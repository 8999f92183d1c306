"""The core's process, which the front starts as `python -m runtime.core ... [--ranks]`.

It lives as long as its socket. Signals are for the front, and when the front is gone, however it went, the core ends.
"""

import gc
import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

from runtime.config import Config
from runtime.core.startup import serve
from runtime.scheduling.step import Runner
from runtime.wire.process import has_hung_up, join_parent


def _exit_if_orphaned(connection: socket.socket, ready: threading.Event) -> None:
    """A model may take minutes to load, during which nothing reads the socket."""
    has_hung_up(connection, wait=True)
    if not ready.is_set():
        os._exit(1)


def main() -> None:
    connection, arguments = join_parent()
    gc.disable()
    ready = threading.Event()
    cleanup = ExitStack()
    call_ranks: Callable[[], None] | None = None

    # With ranks, the model is in their processes, and the coordinator watches the socket while they load.
    if "--ranks" not in arguments:
        threading.Thread(target=_exit_if_orphaned, args=(connection.dup(), ready), daemon=True).start()
        import_module("runtime.execution.loading")  # torch loads while the front is still finding the model

    def load(config: Config, folder: Path, before_sizing: Callable[[], object]) -> Runner:
        nonlocal call_ranks
        if config.num_ranks > 1:
            from runtime.parallel.coordinator import Coordinator

            coordinator = cleanup.enter_context(closing(Coordinator(config, folder, connection, before_sizing)))
            call_ranks = coordinator.roll_call
            return coordinator
        from runtime.execution.loading import load_runner

        return load_runner(config, folder, before_sizing)

    def on_ready() -> None:
        gc.freeze()  # a full collection would otherwise walk all of torch and the compilers between two steps
        gc.enable()
        ready.set()

    def roll_call() -> None:
        if call_ranks:
            call_ranks()

    with cleanup:
        serve(connection, load, on_ready, roll_call)


if __name__ == "__main__":
    main()
