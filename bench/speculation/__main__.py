"""How much do drafts gain? `python -m bench.speculation COMMAND`."""

from collections.abc import Callable
from typing import Any

import tyro

from bench.speculation import cost, edit, prose, replay, trace
from runtime.errors import RadixserveError

_COMMANDS: dict[str, Callable[..., Any]] = {
    "replay": replay.main,
    "cost": cost.main,
    "edit": edit.main,
    "trace": trace.main,
    "prose": prose.main,
}

if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict(_COMMANDS, description=__doc__)
    except RadixserveError as error:
        raise SystemExit(str(error)) from None
