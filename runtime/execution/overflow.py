"""Finds the entries of a step whose numbers have overflowed, without making the launch wait for the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from radix.tokens import IntArray
from runtime.execution.transfer import download
from runtime.scheduling.step import RunnerInfo


class OverflowCheck:
    def __init__(self, info: RunnerInfo) -> None:
        self._info = info
        self._reads: list[tuple[IntArray, Callable[[], list[float]]]] = []

    def add(self, entries: IntArray, values: Tensor) -> None:
        """Row i of `values` belongs to `entries[i]`. A sum is the cheapest test: one inf or NaN spoils it."""
        self._reads.append((entries, download(values.sum(1, dtype=torch.float32))))

    def failures(self) -> dict[int, str]:
        failures = {}
        for entries, read in self._reads:
            for entry, total in zip(entries.tolist(), read(), strict=True):
                if not math.isfinite(total):
                    failures[entry] = f"the model's state became infinite or NaN; {self._advice()}"
        return failures

    def _advice(self) -> str:
        """float16 ends at 65,504. The CPU computes in float32, whatever the type of the weights."""
        info = self._info
        flags = []
        if info.dtype == "float16" and (info.device != "cpu" or info.kv_dtype != "float16"):
            flags.append("--dtype bfloat16")
        if info.kv_dtype == "float16":
            flags.append("--kv-cache-dtype bfloat16")
        if flags:
            return f"float16 has probably overflowed, so start the server with {' '.join(flags)} (or float32)"
        return "no float16 is in use, so the checkpoint is probably damaged; download it again, or try --dtype float32"
