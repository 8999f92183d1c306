"""Finds the entries of a step whose numbers have overflowed, without making the launch wait for the device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from radix.tokens import IntArray
from runtime.execution.transfer import download
from runtime.scheduling.step import RunnerInfo, Step


def tokens_to_check(step: Step, ends: IntArray, window: int) -> tuple[IntArray, IntArray]:
    """The entries, and the places in the step, of the tokens whose states are needed only to be checked.

    A token's state shows an overflow in any KV that it attends to. So an entry's last token stands for all of them,
    or with a `window`, for that many. A token that samples is checked by its logits.
    """
    if len(step.sampled) == len(step.tokens):
        return step.sampled[:0], step.sampled[:0]
    longest = step.lengths.max()
    distances = np.arange(0, longest, window or longest)  # from the entry's last token
    checked = distances < step.lengths[:, None]
    checked[step.sampled, 0] = False
    entries, columns = np.argwhere(checked).astype(np.int32).T
    return entries, ends[entries] - 1 - distances[columns]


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
