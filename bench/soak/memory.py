"""A measure of memory that only the server's own allocations move. It needs Linux."""

from pathlib import Path

import psutil

from bench.rig import Server

# Anonymous pages, in memory or swapped out. Pages of mapped files are left out: the system drops and rereads them at
# any time, which could hide a leak or look like one.
_FIELDS = "RssAnon:", "VmSwap:"


def measure(server: Server) -> dict[str, float]:
    """Megabytes, for each process that lives as long as the server. A grammar's own process comes and goes."""
    forkers = server.core.children()
    return {"front": _own_mb(server.front), "core": _own_mb(server.core), "forker": sum(map(_own_mb, forkers))}


def _own_mb(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(_FIELDS)) * 1024 / 1e6
