"""`radixserve explain LOG`: what each tenant hit and paid, and where its prompts break."""

import dataclasses
import json
import sys
from typing import Annotated

import tyro
from rich.console import Console

from runtime.analysis.traces.times import TimeUnit
from runtime.cli.flags import at_revision, parse_for_file


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explain:
    """Report hit rate and cost by tenant, tokens lost by reason, and the places where prefixes break."""

    # Arguments
    log: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="LOG")]
    """A file of --request-log, or of request bodies."""
    model: Annotated[str | None, tyro.conf.arg(aliases=["--model-path"])] = None
    """The name or folder of the model whose tokenizer and template bodies go through. Default: that of `serve`."""
    revision: str | None = None
    """The branch, tag or commit of --model on Hugging Face."""
    tokenizer_path: Annotated[str | None, tyro.conf.arg(aliases=["--tokenizer"])] = None
    """A name or folder whose tokenizer and template request bodies go through, in place of the model's."""
    top: int = 5
    """How many places to list."""
    time_unit: TimeUnit | None = None
    """The unit of the times that are numbers. Default: found from their size."""
    json: bool = False
    """Print JSON."""


def main(args: list[str]) -> None:
    flags = parse_for_file(Explain, args, prog="radixserve explain", file="LOG")

    from runtime.analysis.explanation import explain

    result = explain(
        flags.log,
        model=at_revision(flags.model, flags.revision),
        tokenizer_path=flags.tokenizer_path,
        top=flags.top,
        time_unit=flags.time_unit,
    )
    for note in result.notes:
        print(f"radixserve: warning: {flags.log}: {note}", file=sys.stderr)
    if flags.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(dataclasses.replace(result, notes=[]))
