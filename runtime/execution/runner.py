"""Runs the scheduler's steps on a model: the KV pool, each row's slots, and the token that each row sampled last.

`launch` never waits for the device, and its host work is whole-array arithmetic. Only the function that it returns
reads results back.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from radix.tokens import IntArray
from radix_kernels import load_backend
from radix_kernels.interface import Backend, Batch, Plan
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.grammar import Grammars
from runtime.execution.graphs import Graphs
from runtime.execution.logprobs import finite, pick_logprobs
from runtime.execution.machine import usable_cores
from runtime.execution.mover import PoolMover
from runtime.execution.placement import choose_backend, choose_device, device_memory
from runtime.execution.sampler import Sampler
from runtime.execution.sizing import check_sizes, choose_limits, gigabytes
from runtime.execution.transfer import download, upload_ints
from runtime.model.config import ITEM_BYTES, ModelConfig
from runtime.model.transformer import Transformer, rope_table
from runtime.model.weights import DummyWeights, StoredWeights
from runtime.scheduling.request import Logprob, SamplingParams
from runtime.scheduling.step import PENDING, Binding, Limits, RunnerInfo, SharedPrefix, Step, StepResult

R = TypeVar("R", bound="ModelRunner")

_SCORED_LOGITS = 2**23  # prompt logprobs are computed for so many logits at a time
_MARGIN_BYTES = 2**30  # for what the profiling pass does not meet: graphs, penalties, grammars, a fragmented heap


class ModelRunner:
    def __init__(self, model: Transformer, info: RunnerInfo, grammars: Grammars) -> None:
        self.model = model
        self.info = info
        self.device = device = model.backend.device
        limits, heads = info.limits, model.heads
        # The last slot is scratch, for padding. Nothing is initialized: the host's pages stay untouched until used.
        shape = len(model.layers), 2, heads.num_kv, limits.capacity + 1, heads.size
        self.pool = torch.empty(shape, dtype=getattr(torch, info.kv_dtype), device=device)
        self.table = torch.zeros(limits.max_rows, limits.context_length, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(limits.max_rows, dtype=torch.int32, device=device)
        self.rope = rope = rope_table(model.config, limits.context_length).to(device)
        fused_draw = getattr(model.backend, "draw", None)
        self.sampler = Sampler(
            limits.max_rows, limits.context_length, model.config.vocab_size, device, grammars, fused_draw
        )
        self.mover = PoolMover(self.pool)
        self._layer_pools = pools = self.pool.unbind()

        def forward_all(tokens: Tensor, plan: Plan) -> Tensor:
            return model.forward(tokens, rope, pools, plan, None)

        # A step that keeps every token always makes the same calls, which a back end may record once and replay.
        replayable = getattr(model.backend, "replayable", None)
        self._forward_all: Callable[[Tensor, Plan], Tensor] = replayable(forward_all) if replayable else forward_all
        self.graphs: Graphs | None = None
        self._shared_source: list[SharedPrefix] = []
        self._shared: list[tuple[int, IntArray]] = []

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], StepResult]:
        self._apply_changes(step)
        ends = step.lengths.cumsum()
        last = ends[step.sampled] - 1
        scored = [scoring.first + np.arange(len(scoring.targets)) for scoring in step.scorings]
        states = self._forward(step, ends, np.concatenate([last, *scored]))
        sampled_states, *scored_states = states.split_with_sizes([len(last), *map(len, scored)])

        read_sampled = self._sample(step, sampled_states, step.tokens[last])
        read_scores = [
            self._score(states, scoring.targets, self.sampler.num_top_logprobs(step.rows[scoring.entry]))
            for scoring, states in zip(step.scorings, scored_states, strict=True)
        ]
        return lambda: StepResult(*read_sampled(), [read() for read in read_scores])

    def _apply_changes(self, step: Step) -> None:
        for binding in step.bindings:
            self.sampler.bind(binding)
        if step.table_writes:
            uploaded = upload_ints(self.device, *(write.slots for write in step.table_writes))
            for write, slots in zip(step.table_writes, uploaded, strict=True):
                self.table[write.row, write.start : write.start + len(slots)] = slots
        if step.shared_prefixes is not self._shared_source:  # back ends may keep their plan while the list stays
            self._shared_source = step.shared_prefixes
            self._shared = [(group.length, group.entries) for group in step.shared_prefixes]

    def _forward(self, step: Step, ends: IntArray, keep: IntArray) -> Tensor:
        """The final states of the step's tokens number `keep`."""
        offsets = (step.starts + step.lengths - ends).repeat(step.lengths)
        tokens, rows, positions, slots, kept = upload_ints(
            self.device, step.tokens, step.rows.repeat(step.lengths), offsets + np.arange(ends[-1]), step.slots, keep
        )
        self.table[rows, positions] = slots
        if (step.tokens == PENDING).any():
            tokens = torch.where(tokens == PENDING, self.last_tokens[rows], tokens)
        batch = Batch(
            self.table, positions, slots, step.rows, step.starts, step.lengths, step.num_decodes, self._shared
        )
        keeps_all = len(step.sampled) == len(keep) == ends[-1]
        if self.graphs and len(tokens) <= self.graphs.sizes[-1]:
            states = self.graphs.run(tokens, batch)
            return states if keeps_all else states[kept]
        plan = self.model.backend.plan(batch, self.model.heads)
        if keeps_all:
            return self._forward_all(tokens, plan)
        return self.model.forward(tokens, self.rope, self._layer_pools, plan, kept)

    def _sample(
        self, step: Step, states: Tensor, previous_tokens: IntArray
    ) -> Callable[[], tuple[list[int], dict[int, Logprob]]]:
        entries = step.sampled
        if not len(entries):
            read_none = download(self.last_tokens[:0])  # it still waits for the step, whose KV is published next
            return lambda: (read_none(), {})
        rows, positions = step.rows[entries], (step.starts + step.lengths)[entries]
        tokens, read_logprobs = self.sampler.sample(self.model.logits(states), rows, positions, previous_tokens)
        self.last_tokens[upload_ints(self.device, rows)] = tokens
        read_tokens = download(tokens)
        return lambda: (read_tokens(), {int(entries[i]): logprob for i, logprob in read_logprobs().items()})

    def _score(self, states: Tensor, targets: IntArray, num_top: int) -> Callable[[], list[Logprob]]:
        (tokens,) = upload_ints(self.device, targets)
        size = max(1, _SCORED_LOGITS // self.model.config.vocab_size)
        reads = [
            pick_logprobs(finite(self.model.logits(states[i : i + size])).log_softmax(1), tokens[i : i + size], num_top)
            for i in range(0, len(targets), size)
        ]
        return lambda: [logprob for read in reads for logprob in read()]

    @torch.inference_mode()
    def use_graphs(self) -> None:
        """From now on, pad short steps and replay them. Off a card they are only padded."""
        limits = self.info.limits
        self.graphs = Graphs(self.model, self._forward_all, limits.capacity, limits.step_tokens)
        if self.device.type == "cuda":
            self.graphs.capture(self.table)

    def warm_up(self) -> None:
        """Run a prefill and a decode, so that the first request finds the kernels compiled and the weights paged in."""

        def ints(*values: int) -> IntArray:
            return np.array(values, np.int32)

        length = min(16, self.info.limits.context_length - 1, self.info.limits.step_tokens)
        prompt = np.zeros(length, np.int32)
        binding = Binding(0, SamplingParams(top_logprobs=1), prompt, length)
        for start, tokens in ((0, prompt), (length, ints(PENDING))):
            step = Step(
                rows=ints(0),
                starts=ints(start),
                lengths=ints(len(tokens)),
                num_decodes=int(start > 0),
                sampled=ints(0),
                tokens=tokens,
                slots=np.arange(start, start + len(tokens), dtype=np.int32),
                bindings=[] if start else [binding],
            )
            self.launch(step)()
        if self.device.type == "cuda":  # the head's kernel depends on the number of rows
            shape = self.info.limits.max_rows, self.model.config.hidden_size
            states = torch.zeros(shape, dtype=self.model.backend.activation_dtype, device=self.device)
            for power in range(len(states).bit_length() + 1):
                self.model.logits(states[: 1 << power])


def _largest_step(limits: Limits) -> Step:
    """As many tokens and rows as a step may have, all in slot 0, and all sampling with logprobs."""
    rows = np.arange(min(limits.max_rows, limits.step_tokens), dtype=np.int32)
    lengths = ((limits.step_tokens + rows) // len(rows)).clip(max=limits.context_length - 1)
    zeros = np.zeros(lengths.sum(), np.int32)
    bindings = [Binding(row, SamplingParams(top_p=0.9, top_logprobs=1), zeros[:1], 1) for row in rows.tolist()]
    return Step(
        rows=rows,
        starts=np.zeros_like(rows),
        lengths=lengths,
        num_decodes=0,
        sampled=rows,
        tokens=zeros,
        slots=zeros,
        bindings=bindings,
    )


def _working_bytes(kind: type[ModelRunner], model: Transformer, info: RunnerInfo, grammars: Grammars) -> int:
    """What a card needs beside weights and pool, measured on the largest step with a pool of one slot."""
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    runner = kind(model, replace(info, limits=replace(info.limits, capacity=1)), grammars)
    try:
        runner.launch(_largest_step(info.limits))()
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"too little memory for a step of {info.limits.step_tokens} tokens; "
            "lower --chunked-prefill-size or --max-running-requests"
        ) from None
    return torch.cuda.max_memory_reserved() - before + _MARGIN_BYTES


def load_runner(config: Config, folder: Path) -> ModelRunner:
    """Load the checkpoint in `folder`, give the pool its memory, and warm up."""
    model_config = ModelConfig.load(folder)
    weights, backend, weight_bytes = open_weights(config, folder, model_config, model_config.num_parameters)
    model = Transformer(model_config, weights, backend)
    return start_runner(ModelRunner, choose_limits, config, folder, model, weights.dtype, weight_bytes)


def open_weights(
    config: Config, folder: Path, model_config: ModelConfig, num_parameters: int
) -> tuple[StoredWeights | DummyWeights, Backend, int]:
    """The weights, still unread; the back end that is to hold them; and the memory that `num_parameters` will take."""
    check_sizes(config, model_config.max_position_embeddings)
    device = choose_device(config.device)
    backend_name = choose_backend(config.attention_backend, device)
    threads = config.threads or usable_cores()
    torch.set_num_threads(threads if backend_name == "torch" else 1)  # an idle pool spins, and would slow Numba's

    dummy = config.load_format == "dummy"
    weights = DummyWeights(model_config, config.dtype, device) if dummy else StoredWeights(folder, config.dtype)
    widened = backend_name == "torch" and device.type == "cpu"
    weight_bytes = num_parameters * ITEM_BYTES["float32" if widened else weights.dtype]
    if weight_bytes > (free_bytes := device_memory(device).free_bytes):
        raise ConfigError(
            f"too little memory on {device}: the weights need {gigabytes(weight_bytes)}, but only "
            f"{gigabytes(free_bytes)} is free; free some, or use a smaller model"
        )
    backend = load_backend(
        backend_name,
        device,
        getattr(torch, weights.dtype),
        threads=threads,
        deterministic=config.enable_deterministic_inference,
    )
    return weights, backend, weight_bytes


def start_runner(
    kind: type[R],
    choose: Callable[..., Limits],
    config: Config,
    folder: Path,
    model: Transformer,
    dtype: str,
    weight_bytes: int,
) -> R:
    """A warm runner around a model, or a part of one. `choose` takes the arguments of `choose_limits`."""
    model_config, backend, device = model.config, model.backend, model.backend.device
    kv_dtype: str = config.kv_cache_dtype
    if kv_dtype == "auto":
        kv_dtype = "float16" if device.type == "cpu" else dtype
    token_bytes = len(model.layers) * 2 * model.heads.num_kv * model.heads.size * ITEM_BYTES[kv_dtype]
    limits_for = partial(
        choose,
        config,
        on_gpu=device.type == "cuda",
        memory=device_memory(device),
        weight_bytes=weight_bytes,
        token_bytes=token_bytes,
        model_context=model_config.max_position_embeddings,
    )
    info = RunnerInfo(
        limits=limits_for(working_bytes=0),
        device=str(device),
        backend=backend.name,
        dtype=dtype,
        kv_dtype=kv_dtype,
        kv_bytes_per_token=token_bytes,
    )
    grammars = Grammars(folder, model_config)
    if device.type == "cuda":
        info = replace(info, limits=limits_for(working_bytes=_working_bytes(kind, model, info, grammars)))
        torch.cuda.empty_cache()
    runner = kind(model, info, grammars)
    if backend.name == "triton" and not config.disable_cuda_graph:
        runner.use_graphs()
    runner.warm_up()
    return runner
