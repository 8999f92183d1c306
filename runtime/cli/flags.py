"""Reads the server's flags, for the commands that take them all: `serve` and `inspect`."""

import sys
from typing import TypeVar

import tyro

from runtime.cli.arguments import read_arguments
from runtime.cli.main import error_line
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.flags.settings import FlagReader

C = TypeVar("C", bound=Config)

_MORE_HELP = (
    "MODEL is the same as --model-path. --config FILE reads flags from YAML. The flags of vLLM and SGLang work too: "
    "`radixserve flags` lists them."
)


def parse(kind: type[C], args: list[str], *, prog: str, description: str) -> tuple[C, list[str]]:
    """The settings, and notices about the flags. --help ends the process, and so does a wrong flag."""
    if "-h" in args or "--help" in args:
        options = tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone
        tyro.cli(kind, prog=prog, description=f"{description} {_MORE_HELP}", args=["--help"], config=options)
    try:
        values, notices = read_arguments(FlagReader(kind, from_text=True), args)
        return kind(**values), notices
    except ConfigError as error:
        print(error_line(error), file=sys.stderr)
        sys.exit(2)


def at_revision(model: str | None, revision: str | None) -> str | None:
    """For commands that need no weights: the folder of that revision stands in for the name."""
    if revision is None:
        return model
    if model is None:
        raise ConfigError("--revision needs --model")

    from runtime.checkpoint.hub import find_folder

    return str(find_folder(model, with_weights=False, revision=revision))
