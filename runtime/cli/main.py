"""`python -m runtime [COMMAND] [FLAGS]`. An expected failure ends in one line on stderr, and the status 1."""

import os
import sys
from importlib import import_module

from runtime.errors import RadixserveError

# Each command is a module with `main(args: list[str]) -> None`, imported only when it is asked for.
COMMANDS = {
    "serve": "runtime.cli.serve",
    "simulate": "runtime.cli.simulate",
    "explain": "runtime.cli.explain",
}


def main() -> None:
    args = sys.argv[1:]
    command = args.pop(0) if args and args[0] in COMMANDS else "serve"
    try:
        import_module(COMMANDS[command]).main(args)
    except RadixserveError as error:
        sys.exit(f"radixserve: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
