"""A measure of memory that only the server's own allocations move. It needs Linux."""

from contextlib import suppress
from pathlib import Path

import psutil

from bench.rig import Server

# Anonymous pages, in memory or swapped out, with those that forks share divided among them. Pages of mapped files are
# left out: the system drops and rereads them at any time, which could hide a leak or look like one.
_FIELDS = "Pss_Anon:", "SwapPss:"


def measure(server: Server) -> dict[str, float]:
    """Megabytes, by kind of process."""
    grammars = server.core.children(recursive=True)
    return {"front": _own_mb(server.front), "core": _own_mb(server.core), "grammars": sum(map(_own_mb, grammars))}


def _own_mb(process: psutil.Process) -> float:
    with suppress(FileNotFoundError, ProcessLookupError):  # a grammar's process may just have ended
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(_FIELDS)) * 1024 / 1e6
    return 0.0
