"""`radixserve flags`: what becomes of each flag of vLLM and SGLang."""

import tyro

from runtime.cli.help import print_wrapped
from runtime.flags.peers import TABLE, Alias, Lacking, Needless

_HEADINGS = {Alias: "Taken as ours", Needless: "Accepted, with a notice and no effect", Lacking: "Refused"}


def main(args: list[str]) -> None:
    tyro.cli(_print_table, prog="radixserve flags", args=args)


def _print_table() -> None:
    """List the flags of vLLM and SGLang: those that are ours by another name, have no effect, or are refused."""
    for kind, heading in _HEADINGS.items():
        print(f"{heading}:")
        for row in TABLE:
            if isinstance(row, kind):
                names = [name if name.startswith("-") else f"--{name}" for name in row.names.split()]
                print_wrapped(", ".join(names), indent=2)
                print_wrapped(_meaning(row), indent=6)
        print()


def _meaning(row: Alias | Needless | Lacking) -> str:
    match row:
        case Alias(setting, _, _, remark):
            return f"--{setting.replace('_', '-')}" + (f": {remark}" if remark else "")
        case Needless(reason):
            return reason
        case Lacking(advice, _, unless, harmless_keys):
            accepted = [*unless.split(), *(f".{key}" for key in harmless_keys.split())]
            return advice + (f" (accepted: {', '.join(accepted)})" if accepted else "")
