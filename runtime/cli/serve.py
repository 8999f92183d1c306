"""The default command: serve a model. The server's imports wait until the flags are read, which keeps --help quick."""

import logging

from runtime.cli.flags import ServerFlags, parse
from runtime.cli.main import COMMANDS
from runtime.config import Config


def main(args: list[str]) -> None:
    commands = f"The commands, each with its own --help: {', '.join(COMMANDS)}. --version prints the version."
    config = parse(ServerFlags, args, prog="radixserve [serve]", description=f"{Config.__doc__} {commands}").config()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("radixserve").setLevel(logging.INFO)

    from runtime.parallel import torchrun

    if rank := torchrun.adopt(config):
        from runtime.parallel.worker import join

        join(config, rank)
    else:
        from runtime.cli.lifecycle import serve

        serve(config)
