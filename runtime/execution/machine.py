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
    """The number in the first of these files that has one. A limit of `max` or -1 means none, and gives None."""
    for path in paths:
        words = _words(path)
        if words and words[0].isdigit():
            return int(words[0])
    return None


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits apply too. Version 1 or 2."""
    mount = root / "sys/fs/cgroup"
    folders = []
    for line in _words(root / "proc/self/cgroup"):
        # A line is "number:controllers:path". Version 2 names no controllers, and has one tree for all of them.
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            tree = mount / controller if controllers else mount
            group = Path(path.lstrip("/"))
            folders += [tree / part for part in (group, *group.parents)]
    return folders


def host_memory(root: Path = ROOT) -> Memory:
    machine = psutil.virtual_memory()
    total = machine.total
    free = machine.available
    for group in _cgroups(root, "memory"):
        limit = _number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is None:
            continue
        used = _number(group / "memory.current", group / "memory.usage_in_bytes") or 0
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # Cached files count as used, the checkpoint above all, but the kernel drops them on demand.
        cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
        total = min(total, limit)
        free = min(free, limit - max(0, used - cached))
    return Memory(total, max(0, free))


def usable_cores(root: Path = ROOT) -> int:
    """Counts physical cores: a second thread on a core only competes for its vector units."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        # The threads of one core have the same list of siblings.
        sibling_lists = {"".join(_words(root / topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)}
        cores = len(sibling_lists)
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, int(limit[0]) // int(limit[1]))  # rounded down: one throttled thread stalls them all
    return max(1, cores)
