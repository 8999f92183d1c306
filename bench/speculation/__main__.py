"""How much do drafts gain? `python -m bench.speculation COMMAND`."""

import tyro

from bench.speculation import replay

if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"replay": replay.main}, description=__doc__)
