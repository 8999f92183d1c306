"""What the machine can do at all, and the least time that a piece of work could take on it.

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
from runtime.model.config import ModelConfig

_CHAINS = 6
_READ_BYTES = 1 << 30  # far more than any cache holds
_TRIALS = 5


def _multiply_add(_: int, scratch: Floats, rounds: int) -> None:
    x = load(scratch + LANES)
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    for _round in range(rounds):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
    store(scratch, a + b + c + d + e + f)


def _read(item: int, scratch: Floats, data: Floats, floats: int, streams: int) -> None:
    total, length = splat(0.0), floats // streams
    for i in range(item * floats, item * floats + length, LANES):
        for stream in range(streams):
            total = total + load(data + i + stream * length)
    store(scratch, total)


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

        def best_s(task: Task) -> float:
            times = []
            for _ in range(_TRIALS):
                start = time.perf_counter()
                team.run(encode([task]))
                times.append(time.perf_counter() - start)
            return min(times)

        items, rounds = 32 * threads, 200_000
        flops = 2 * _CHAINS * LANES * rounds * items / best_s((native(_multiply_add).address, items, rounds))
        data = aligned(_READ_BYTES)
        data[:] = 0  # untouched pages would all be the same one
        pieces = 256
        read = native(_read).address, pieces, data.ctypes.data, _READ_BYTES // 4 // pieces
        return cls(flops, _READ_BYTES / min(best_s((*read, streams)) for streams in (1, 4, 8)))


@dataclass(frozen=True)
class Roofline:
    """A step takes at least the longer of its arithmetic and of reading its 16-bit weights and KV once."""

    machine: Machine
    model: ModelConfig

    def arithmetic_s(self, start: int, tokens: int, sampled: int) -> float:
        model = self.model
        keys = tokens * start + tokens * (tokens + 1) // 2
        heads = model.decoder.heads_at()
        attention = 2 * keys * len(model.decoder.blocks) * heads.num_query * heads.size
        return 2 * (tokens * self._layer_weights + sampled * self._head_weights + attention) / self.machine.flops

    def step_s(self, start: int, tokens: int, sequences: int = 1, shared: int = 0) -> float:
        kv_bytes = (shared + sequences * (start + tokens - shared)) * self.model.kv_bytes_per_token("float16")
        reading_s = (2 * (self._layer_weights + self._head_weights) + kv_bytes) / self.machine.bytes_per_s
        return max(sequences * self.arithmetic_s(start, tokens, 1), reading_s)

    @property
    def _head_weights(self) -> int:
        return self.model.vocab_size * self.model.hidden_size

    @property
    def _layer_weights(self) -> int:
        return self.model.num_parameters - self._head_weights * (1 if self.model.decoder.vocabulary.tied else 2)
