"""What this process may use of the host: cores and memory, within its affinity and its cgroups' limits."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(*paths: Path) -> int | None:
    """From the first of these files that starts with one. "No limit" is spelled `max` or -1."""
    return next((int(words[0]) for words in map(_words, paths) if words and words[0].isdigit()), None)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits apply too. Version 1 or 2."""
    mount = root / "sys/fs/cgroup"
    folders = []
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [mount / (controller if controllers else "") / part for part in (group, *group.parents)]
    return folders


def host_memory(root: Path = ROOT) -> Memory:
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for group in _cgroups(root, "memory"):
        limit = _number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is None:
            continue
        used = _number(group / "memory.current", group / "memory.usage_in_bytes") or 0
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # Cached files count as used, the checkpoint above all, but the kernel drops them on demand.
        cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
        total, free = min(total, limit), min(free, limit - max(0, used - cached))
    return Memory(total, max(0, free))


def usable_cores(root: Path = ROOT) -> int:
    """Physical ones: a second thread on a core only competes for its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({"".join(_words(root / topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, int(limit[0]) // int(limit[1]))  # rounded down: one throttled thread stalls them all
    return max(1, cores)
