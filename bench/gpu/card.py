"""Where a row runs: on a card, in Triton's interpreter on the CPU, or on the `meta` device, to list its kernels."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from triton.testing import do_bench

from bench.gpu.launches import Recorder
from radix_kernels.gpu.backend import TritonBackend
from radix_kernels.gpu.tiles import Chip
from radix_kernels.reference import TorchBackend

Figures: TypeAlias = dict[str, Any]


class Work(NamedTuple):
    """What a kernel cannot avoid."""

    num_bytes: float = 0  # read or written
    flops: float = 0  # on tensor cores
    float32_flops: float = 0


@dataclass(frozen=True)
class Card:
    device: torch.device
    chip: Chip | None = None  # by default the device's own
    per_second: Work | None = None  # the most of each kind of work, once it has been measured
    sglang: Path | None = None

    @property
    def is_real(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else torch.bfloat16

    @property
    def num_copies(self) -> int:
        """A timed call takes turns on so many copies of its data, so that it finds none of it in the L2 cache."""
        return 4 if self.is_real else 1

    @cached_property
    def launcher(self) -> Recorder:
        return Recorder(self.device, self.dtype, self.chip)

    def backend(self, deterministic: bool = False, kind: type[TritonBackend] = TritonBackend) -> TritonBackend:
        backend = kind(self.device, self.dtype, deterministic)
        backend.launcher = self.launcher
        return backend

    def reference(self, dtype: torch.dtype = torch.float32) -> TorchBackend:
        return TorchBackend(self.device, dtype)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, dtype=torch.int32, device=self.device)

    def microseconds(self, calls: Sequence[Callable[[], object]]) -> float:
        """The mean time of the calls. On a card they replay from a graph, so that launching does not count."""
        start = time.perf_counter()
        for call in calls:
            call()
        if not self.is_real:
            return 1e6 * (time.perf_counter() - start) / len(calls)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in [*calls, *calls]:
                call()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        replay_ms = median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
        return 1000 * replay_ms / (2 * len(calls))

    def limit_us(self, work: Work) -> float:
        """The roofline: the longest of the times that each kind of work takes by itself."""
        assert self.per_second
        return 1e6 * max(amount / rate for amount, rate in zip(work, self.per_second, strict=True))


def measure_card(card: Card) -> Figures:
    """The limits are what torch reaches: in a copy (bytes read plus written), and in two large square products."""
    side = 8192 if card.is_real else 64
    source = card.random(8 * side, side)
    target = torch.empty_like(source)
    copy_us = card.microseconds([lambda: torch.neg(source, out=target)])
    if card.is_real:  # `copy_` is timed outside a graph. Inside one it goes to the copy engines, which are slower.
        copy_us = min(copy_us, 1000 * do_bench(lambda: target.copy_(source), return_mode="median"))

    def flops_per_s(square: Tensor) -> float:
        return 2e6 * side**3 / card.microseconds([lambda: square @ square])

    # By default, torch multiplies float32 without tensor cores.
    per_second = Work(2e6 * source.nbytes / copy_us, flops_per_s(source[:side]), flops_per_s(source[:side].float()))
    if not card.is_real:
        return {"name": "Triton's interpreter", "per_second": per_second}
    properties = torch.cuda.get_device_properties(card.device)
    return {
        "name": properties.name,
        "per_second": per_second,
        "memory_bytes": properties.total_memory,
        "chip": Chip.of(card.device),
    }
