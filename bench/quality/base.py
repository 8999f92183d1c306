"""The 16-bit model's logprobs, in the file format of `llama-perplexity --kl-divergence-base`, and the distance to them.

The second half of each chunk is judged. The sums are those of llama-perplexity, so that both engines' figures compare.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAGIC = b"_logits_"
_FLOOR = -16.0  # a token with a lower logprob adds nothing to the divergence
_STEPS = 65535


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error, with tokens taken as independent

    @classmethod
    def of(cls, values: Tensor) -> Estimate:
        values = values.double()
        return cls(values.mean().item(), values.std().item() / math.sqrt(len(values)))


class Quality(NamedTuple):
    divergence: Estimate
    same_top_percent: Estimate
    perplexity: Estimate


def targets(chunk: np.ndarray) -> np.ndarray:
    """The tokens whose prediction is judged."""
    return chunk[len(chunk) // 2 + 1 :]


def _position_type(vocab_size: int) -> np.dtype:
    """A logprob is `lowest + step * count`."""
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), ("counts", "<u2", vocab_size + vocab_size % 2)])


def write_header(path: Path, chunks: np.ndarray, vocab_size: int) -> None:
    count, length = chunks.shape
    path.write_bytes(_MAGIC + np.array([length, vocab_size, count, *chunks.flat], "<i4").tobytes())


def append(path: Path, logits: Tensor) -> None:
    logprobs = logits.log_softmax(1)
    highest = logprobs.amax(1)
    lowest = torch.maximum(logprobs.amin(1), highest + _FLOOR)
    step = (highest - lowest) / _STEPS
    positions = np.zeros(len(logits), _position_type(logits.shape[1]))
    positions["step"] = step
    positions["lowest"] = lowest
    counts = (logprobs - lowest[:, None]) / step[:, None]
    positions["counts"][:, : logits.shape[1]] = counts.round().clamp(0, _STEPS)
    with path.open("ab") as file:
        positions.tofile(file)


def _read(path: Path, chunks: np.ndarray, number: int, vocab_size: int) -> Tensor:
    kind = _position_type(vocab_size)
    count = len(targets(chunks[0]))
    offset = len(_MAGIC) + 4 * (3 + chunks.size) + number * count * kind.itemsize
    positions = np.fromfile(path, kind, count, offset=offset)
    counts = positions["counts"][:, :vocab_size].astype(np.float32)
    return torch.from_numpy(positions["lowest"][:, None] + positions["step"][:, None] * counts)


def compare(path: Path, chunks: np.ndarray, all_logits: Iterable[Tensor]) -> Quality:
    """`all_logits` has [targets, vocabulary] for each chunk."""
    divergences = []
    same_top = []
    losses = []
    for number, logits in enumerate(all_logits):
        base = _read(path, chunks, number, logits.shape[1])
        logprobs = logits.log_softmax(1)
        divergences.append((base.exp() * (base - logprobs)).masked_fill(base <= _FLOOR, 0).sum(1))
        same_top.append(100 * (base.argmax(1) == logprobs.argmax(1)))
        losses.append(-logprobs.gather(1, torch.tensor(targets(chunks[number])).long()[:, None]).flatten())
    loss = Estimate.of(torch.cat(losses))
    perplexity = Estimate(math.exp(loss.mean), math.exp(loss.mean) * loss.error)
    divergence = Estimate.of(torch.cat(divergences))
    divergence = divergence._replace(mean=max(divergence.mean, 0.0))  # the base's rounding can take it just below
    return Quality(divergence, Estimate.of(torch.cat(same_top)), perplexity)
