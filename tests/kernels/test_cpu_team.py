"""The kernels' threads: every item runs once and in its task's turn, and idle helpers sleep and end."""

from __future__ import annotations

import gc
import threading
import time

import numpy as np
import pytest

from radix_kernels.cpu.compiler import Words, native
from radix_kernels.cpu.team import Team, encode


def follow(item: int, scratch: Words, out: Words, before: Words, count: int, delay: int) -> None:
    """Adds to its own cell, from a cell of the task before. The scratch memory has to stay its own meanwhile."""
    scratch[0] = before[(item + 1) % count]
    for i in range(delay * (item % 3)):
        scratch[1 + scratch[1] % 2] += i
    out[item] += scratch[0] + 1


def run_chain(team, length, items, delay=300):
    team.reserve(8)
    cells = np.zeros((length + 1, items), np.int64)
    cells[0] = np.arange(items)
    rows = [row.ctypes.data for row in cells]
    team.run(encode((native(follow).address, items, rows[i + 1], rows[i], items, delay) for i in range(length)))
    steps = np.arange(length + 1)[:, None]
    assert np.array_equal(cells, (np.arange(items) + steps) % items + steps)


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize("items", [1, 2, 7, 100])
def test_each_item_runs_once_and_after_the_task_before(threads, items):
    run_chain(Team(threads), 2000, items)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_helpers_sleep_when_idle_wake_for_work_and_end_with_their_team():
    others = set(threading.enumerate())
    team = Team(4)
    helpers = set(threading.enumerate()) - others
    assert len(helpers) == 3

    def cpu_times():
        return [time.clock_gettime(time.pthread_getcpuclockid(helper.ident)) for helper in helpers]

    for _ in range(2):
        before = cpu_times()
        run_chain(team, 100, 8)
        eventually(lambda: len(team._asleep) == 3)
        assert all(now > then for now, then in zip(cpu_times(), before, strict=True))
    team = None
    gc.collect()
    eventually(lambda: not any(helper.is_alive() for helper in helpers))
