"""The steps that a runner takes before any request: one that measures a card's working memory, and two to warm up.

Nothing is cached yet, so they may use any slots.
"""

import numpy as np
import torch
from msgspec.structs import replace

from radix.tokens import IntArray
from runtime.errors import ConfigError
from runtime.execution.runner import ModelRunner
from runtime.model.transformer import Transformer
from runtime.scheduling.request import SamplingParams
from runtime.scheduling.step import PENDING, Binding, Limits, RunnerInfo, Step

_MARGIN_BYTES = 2**30  # for what the measured step lacks: graphs, penalties, grammars, images, a fragmented heap
_WARM_UP_TOKENS = 16


def warm_up(runner: ModelRunner) -> None:
    """Run a prefill and a decode, so that the first request finds the kernels compiled and the weights paged in."""
    limits = runner.info.limits
    fitting_tokens = limits.capacity // (1 + limits.window_slots)
    length = min(_WARM_UP_TOKENS, limits.step_tokens, limits.context_length - 1, fitting_tokens - 1)
    runner.launch(lone_step(limits, np.zeros(length, np.int32)))()
    runner.launch(lone_step(limits, np.array([PENDING], np.int32), start=length))()
    if runner.device.type == "cuda" and runner.model.place.is_last:
        _warm_up_head(runner.model, limits.max_samples)


def _warm_up_head(model: Transformer, max_samples: int) -> None:
    """On a card, its kernel depends on the number of rows."""
    backend = model.backend
    states = torch.zeros(max_samples, model.config.hidden_size, dtype=backend.activation_dtype, device=backend.device)
    for power in range(max_samples.bit_length() + 1):
        model.logits(states[: 1 << power])


def lone_step(limits: Limits, tokens: IntArray, start: int = 0) -> Step:
    """A step of the only sequence in the pool: its prompt, or with a `start`, a decode. It samples, with logprobs."""
    # The sequence's state takes the first slots. Then each token has its own slot, followed by its window slots.
    state = np.arange(limits.state_slots, dtype=np.int32)
    slots_per_token = 1 + limits.window_slots
    first_slot = len(state) + start * slots_per_token
    slots = first_slot + np.arange(len(tokens) * slots_per_token, dtype=np.int32).reshape(len(tokens), -1)
    binding = Binding(0, SamplingParams(top_logprobs=1), tokens, len(tokens), state)
    zero = np.zeros(1, np.int32)
    return Step(
        rows=zero,
        starts=zero + start,
        lengths=zero + len(tokens),
        num_decodes=1 if start else 0,
        sampled=zero,
        tokens=tokens,
        slots=slots[:, 0].flatten(),
        window_slots=slots[:, 1:].flatten(),
        bindings=[] if start else [binding],
    )


def measure_working_bytes(model: Transformer, info: RunnerInfo) -> int:
    """What a card needs beside weights and pool, measured on the largest step with a pool of one slot."""
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    runner = ModelRunner(model, replace(info, limits=replace(info.limits, capacity=1)))
    try:
        runner.launch(largest_step(info.limits))()
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"too little memory for a step of {info.limits.step_tokens} tokens; "
            "lower --chunked-prefill-size or --max-running-requests"
        ) from None
    return torch.cuda.max_memory_reserved() - before + _MARGIN_BYTES


def largest_step(limits: Limits) -> Step:
    """As many tokens, rows and samples as a step may have, all in slot 0, and with logprobs."""
    rows = np.arange(min(limits.max_rows, limits.step_tokens), dtype=np.int32)
    even_lengths = (limits.step_tokens + rows) // len(rows)  # they differ by 1 at most, and add up to the step
    lengths = even_lengths.clip(max=limits.context_length - 1)
    num_samples = np.minimum((limits.max_samples + rows) // len(rows), lengths)
    zeros = np.zeros(lengths.sum(), np.int32)
    state = np.zeros(limits.state_slots, np.int32)
    params = SamplingParams(top_p=0.9, top_logprobs=1)
    return Step(
        rows=rows,
        starts=np.zeros_like(rows),
        lengths=lengths,
        num_decodes=0,
        sampled=rows.repeat(num_samples),
        tokens=zeros,
        slots=zeros,
        window_slots=zeros.repeat(limits.window_slots),
        bindings=[Binding(row, params, zeros[:1], 1, state) for row in rows.tolist()],
    )
