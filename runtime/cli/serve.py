"""The default command: serve a model. The server's imports wait until the flags are read, which keeps --help quick."""

import logging
import re

import tyro

from runtime.cli.main import COMMANDS
from runtime.config import Config


def main(args: list[str]) -> None:
    config = tyro.cli(
        Config,
        prog="radixserve",
        description=f"{Config.__doc__} The commands, each with its own --help: {', '.join(COMMANDS)}.",
        args=[re.sub(r"^--model(?=$|=)", "--model-path", arg) for arg in args],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("radixserve").setLevel(logging.INFO)

    from runtime.parallel import torchrun

    if rank := torchrun.adopt(config):
        from runtime.parallel.worker import join

        join(config, rank)
    else:
        from runtime.cli.lifecycle import serve

        serve(config)
