"""What the machine can do at all: its multiply-adds and its reads from memory, in a second.

The two probes share only the vector type and the threads with the kernels that they judge.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from radix_kernels.cpu.compiler import Floats, native
from radix_kernels.cpu.memory import aligned
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.team import Task, Team, encode
from radix_kernels.cpu.vector import fma, load, splat, store

_CHAINS = 6  # of multiply-adds in `_multiply_add`
_ROUNDS = 200_000
_READ_BYTES = 1 << 30  # far more than any cache holds
_READ_ITEMS = 256
_TRIALS = 5


def _multiply_add(_: int, scratch: Floats, rounds: int) -> None:
    """Independent chains of multiply-adds in registers, so that none waits for another."""
    x = load(scratch + LANES)
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    for _round in range(rounds):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
    store(scratch, a + b + c + d + e + f)


def _read(item: int, scratch: Floats, data: Floats, floats: int, streams: int) -> None:
    """Add up an item's `floats` numbers, from `streams` places at once."""
    total = splat(0.0)
    length = floats // streams
    for i in range(item * floats, item * floats + length, LANES):
        for stream in range(streams):
            total = total + load(data + i + stream * length)
    store(scratch, total)


def _best_s(team: Team, task: Task) -> float:
    times = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        team.run(encode([task]))
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass(frozen=True)
class Machine:
    flops: float
    bytes_per_s: float

    @classmethod
    def best_of(cls, samples: Sequence[Machine]) -> Machine:
        return cls(max(sample.flops for sample in samples), max(sample.bytes_per_s for sample in samples))

    @classmethod
    def measure(cls, threads: int) -> Machine:
        team = Team(threads)
        team.reserve(2 * LANES)
        items = 32 * threads
        operations = 2 * _CHAINS * LANES * _ROUNDS * items
        arithmetic_s = _best_s(team, (native(_multiply_add).address, items, _ROUNDS))

        data = aligned(_READ_BYTES)
        data[:] = 0  # untouched pages would all be the same one
        read = native(_read).address, _READ_ITEMS, data.ctypes.data, _READ_BYTES // 4 // _READ_ITEMS
        reading_s = min(_best_s(team, (*read, streams)) for streams in (1, 4, 8))
        return cls(operations / arithmetic_s, _READ_BYTES / reading_s)
