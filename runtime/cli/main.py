"""`python -m runtime [COMMAND] [FLAGS]`. An expected failure ends in one line on stderr, and the status 1."""

import os
import sys
from importlib import import_module

from runtime import __version__
from runtime.errors import ConfigError, RadixserveError

# Each command is a module with `main(args: list[str]) -> None`, imported only when it is asked for.
COMMANDS = {
    "serve": "runtime.cli.serve",
    "inspect": "runtime.cli.inspect",
    "simulate": "runtime.cli.simulate",
    "explain": "runtime.cli.explain",
    "flags": "runtime.cli.peer_flags",
}


def main() -> None:
    try:
        _run(sys.argv[1:])
    except RadixserveError as error:
        sys.exit(error_line(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def error_line(error: RadixserveError) -> str:
    return f"radixserve: error: {error}"


def _run(args: list[str]) -> None:
    if args[:1] == ["--version"]:
        print(f"radixserve {__version__}")
        return
    if not args or args[0].startswith("-"):
        args = ["serve", *args]
    command, *rest = args
    if command not in COMMANDS:
        raise ConfigError(f"{command} is no command; use {', '.join(COMMANDS)}, as in `radixserve serve MODEL`")
    import_module(COMMANDS[command]).main(rest)
