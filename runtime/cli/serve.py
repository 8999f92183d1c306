"""The default command: serve a model. The server's imports wait until the flags are read, which keeps --help quick."""

import logging
import os
import signal
import sys
from importlib import import_module

from runtime import logs
from runtime.cli.flags import parse
from runtime.cli.main import error_line
from runtime.config import Config
from runtime.errors import RadixserveError

log = logging.getLogger("radixserve")

_DESCRIPTION = """\
Serve an LLM from a radix tree of KV cache. MODEL is the same as --model-path.
--config FILE reads flags from YAML, and --version prints the version.

The other commands, each with its own --help:
  inspect    whether a model runs, and what fits
  simulate   the hit rate of a log or a trace, at each size of the cache
  explain    what each tenant hit and paid, and where its prompts break
  flags      the flags of vLLM and SGLang, most of which work here too
"""


def main(args: list[str]) -> None:
    # A reload that comes before the server can take it must wait, and not end the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    config, notices = parse(Config, args, prog="radixserve [serve]", description=_DESCRIPTION)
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
