"""The default command: serve a model. The server's imports wait until the flags are read, which keeps --help quick."""

import logging
import os
import signal
import sys
from importlib import import_module

from runtime import logs
from runtime.cli.flags import parse
from runtime.cli.main import COMMANDS, error_line
from runtime.config import Config
from runtime.errors import RadixserveError

log = logging.getLogger("radixserve")


def main(args: list[str]) -> None:
    # A reload that comes before the server can take it must wait, and not end the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    commands = f"The commands, each with its own --help: {', '.join(COMMANDS)}. --version prints the version."
    config, notices = parse(Config, args, prog="radixserve [serve] [MODEL]", description=f"{Config.__doc__} {commands}")
    logs.take_over(logs.BackgroundHandler(), config.log_level)
    for notice in notices:
        log.warning("%s", notice)
    if not os.path.exists(config.model_path):  # otherwise this slow import is not needed
        import_module("huggingface_hub.utils")
        logs.redirect_library("huggingface_hub")
    try:
        _serve(config)
    except RadixserveError as error:
        logs.write_last_line(error_line(error))
        sys.exit(1)


def _serve(config: Config) -> None:
    from runtime.parallel import torchrun

    if rank := torchrun.adopt(config):
        from runtime.parallel.worker import join

        join(config, rank)
    else:
        from runtime.cli.lifecycle import serve

        serve(config)
