"""Reads a command's flags into its dataclass. --help ends the process, and so does a wrong flag."""

import sys
from typing import TypeVar

from runtime.cli.arguments import read_arguments
from runtime.cli.help import print_help
from runtime.cli.main import error_line
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.flags.settings import FlagReader

C = TypeVar("C", bound=Config)
T = TypeVar("T")


def parse(kind: type[C], args: list[str], *, prog: str, description: str) -> tuple[C, list[str]]:
    """For `serve` and `inspect`, which take vLLM's and SGLang's flags too. Also returns the notices about those."""
    _offer_help(kind, args, f"{prog} [MODEL] [FLAGS]", description)
    try:
        values, notices = read_arguments(FlagReader(kind, from_text=True), args)
        return kind(**values), notices
    except ConfigError as error:
        print(error_line(error), file=sys.stderr)
        sys.exit(2)


def parse_for_file(kind: type[T], args: list[str], *, prog: str, file: str) -> T:
    """For `simulate` and `explain`, which take a file and flags of their own."""
    _offer_help(kind, args, f"{prog} {file} [FLAGS]", kind.__doc__ or "")

    import tyro

    options = tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes
    return tyro.cli(kind, prog=prog, args=args, config=options)


def _offer_help(kind: type, args: list[str], usage: str, description: str) -> None:
    if "-h" in args or "--help" in args:
        print_help(kind, usage, description)
        sys.exit(0)


def at_revision(model: str | None, revision: str | None) -> str | None:
    """For commands that need no weights: the folder of that revision stands in for the name."""
    if revision is None:
        return model
    if model is None:
        raise ConfigError("--revision needs --model")

    from runtime.checkpoint.hub import find_folder

    return str(find_folder(model, with_weights=False, revision=revision))
