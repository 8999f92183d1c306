"""Whole models with random weights, driven by the real scheduler and runner, with no front and no socket."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from bench.gpu.card import Card, Figures, Work
from bench.gpu.cases import require
from bench.gpu.shapes import Shapes, TextConfig, config_json
from bench.gpu.weights import RandomBackend, ShapesOnly
from radix.tokens import pack
from radix_kernels.interface import Batch, States, Windows
from runtime.config import Config
from runtime.execution.graphs import BUCKETS
from runtime.execution.loading import Loading
from runtime.execution.runner import ModelRunner
from runtime.execution.states import StateTable
from runtime.execution.windows import WindowTable
from runtime.model.config import ModelConfig
from runtime.model.place import WHOLE
from runtime.model.transformer import Transformer
from runtime.model.weights.opening import open_weights
from runtime.model.weights.sizes import count_bytes
from runtime.scheduling.request import Admitted, Finished, PromptImage, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, Step

_CONTEXT = 8192
_LONGEST_PERIOD = 6  # after so many layers, each of the models has used all its kernels
_MOST_LOGIT_ROWS = 256


@dataclass(frozen=True)
class Setup:
    """A model and the server's flags for it."""

    model: TextConfig
    weights: str = "16bit"  # or "awq", or a value of --quantization
    int8_kv: bool = False
    deterministic: bool = False
    step_tokens: int = 8192
    pool_tokens: int | None = None  # by default, what the weights leave of the card

    def config(self, card: Card, **flags: Any) -> Config:
        own_flags: dict[str, Any] = {
            "load_format": "dummy",
            "device": card.device.type,
            "attention_backend": "triton",
            "quantization": None if self.weights in ("16bit", "awq") else self.weights,
            "kv_cache_dtype": "int8" if self.int8_kv else "auto",
            "enable_deterministic_inference": self.deterministic,
            "context_length": _CONTEXT,
            "chunked_prefill_size": self.step_tokens,
            "max_running_requests": 64,
            "threads": 4,  # several checks share the host
            "max_total_tokens": self.pool_tokens,
        }
        return Config(**own_flags | flags)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config_json(self.model, awq=self.weights == "awq")))
            yield Path(folder)

    def transformer(self, card: Card, folder: Path) -> Transformer:
        """Its weights are made on the card."""
        model = ModelConfig.load(folder).for_context(_CONTEXT)
        weights = ShapesOnly(open_weights(self.config(card), folder, model, torch.device("cpu")), card.device)
        return Transformer(model, weights, model.dtype, card.backend(self.deterministic, RandomBackend))


class Prompt(NamedTuple):
    tokens: bytes
    images: tuple[PromptImage, ...] = ()
    prediction: bytes = b""  # the reply that is expected, for drafts


@dataclass
class Reply:
    """Two are equal if their tokens and all bits of their logprobs are."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list, compare=False)  # the logprobs of the prompt
    cached: int = field(default=0, compare=False)


class Session:
    """An empty cache over a runner. Without a `clock`, time stands still, so that drafts do not depend on it."""

    def __init__(
        self, runner: ModelRunner, *, drafts: bool = False, image_tokens: int = 0, clock: Callable[[], float] = float
    ) -> None:
        # A server learns the length of an image from the files of the image processor.
        limits = replace(runner.info.limits, image_block_tokens=image_tokens * runner.model.config.decoder.sees_ahead)
        self.scheduler = Scheduler(Config(speculative_algorithm="auto" if drafts else "none"), limits)
        self.steps: list[tuple[Step, float]] = []  # of the last call, each with the time when it had completed
        self._runner = runner
        self._clock = clock

    def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Reply]:
        for id, (tokens, images, prediction) in enumerate(prompts):
            own = replace(params, seed=len(tokens) + sum(tokens[-8:]))  # the same in any batch
            fields: dict[str, Any] = {"images": images, "prediction": prediction, "tenant": "", "namespace": ""}
            self.scheduler.submit(Request(id=id, prompt=tokens, params=own, **fields), self._clock())
        self._run_steps()
        return self._take_replies(len(prompts))

    def _run_steps(self) -> None:
        scheduler = self.scheduler
        self.steps = []
        in_flight: deque[tuple[Step, Any]] = deque()
        while scheduler.num_running or scheduler.num_waiting or in_flight:
            if step := scheduler.plan(self._clock()):
                in_flight.append((step, self._runner.launch(step)))
            for order in scheduler.images.take_orders():
                scheduler.encoded(order.id, self._features(order.image))
            if in_flight and (not step or len(in_flight) == scheduler.limits.steps_in_flight):
                oldest, wait = in_flight.popleft()
                scheduler.complete(oldest, wait(), self._clock())
                self.steps.append((oldest, self._clock()))

    def _features(self, image: PromptImage) -> bytes:
        shape = image.num_features, self._runner.model.config.hidden_size
        return np.random.default_rng(list(image.digest)).standard_normal(shape, np.float32).tobytes()

    def _take_replies(self, count: int) -> list[Reply]:
        replies = [Reply() for _ in range(count)]
        for event in self.scheduler.take_events():
            reply = replies[event.id]
            match event:
                case Admitted():
                    reply.cached = event.cached_tokens
                case Scored():
                    reply.scores += [each.logprob for each in event.logprobs]
                case Sampled():
                    reply.tokens.append(event.token)
                    reply.logprobs += [event.logprob.logprob] if event.logprob else []
                case Finished():
                    require(event.reason == "length", f"a request ended with {event.reason}: {event.message}")
        return replies


def random_tokens(model: TextConfig, count: int, *seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(20, model["vocab_size"], count).tolist()


def launch_model(setup: Setup, card: Card) -> None:
    """On the `meta` device: a step of each size that has a graph, and the longest. They use all the kernels."""
    with setup.folder() as folder:
        model = setup.transformer(card, folder)
    kv_dtype = "int8" if setup.int8_kv else str(card.dtype).removeprefix("torch.")
    limits = Limits(
        capacity=_CONTEXT,
        context_length=_CONTEXT,
        max_rows=1,
        step_tokens=setup.step_tokens,
        checkpoint_slots=model.config.checkpoint_slots(kv_dtype),
        window=model.config.window,
    )
    memories = model.memories(model.new_pool(limits.capacity + 1, kv_dtype))[:_LONGEST_PERIOD]
    model.blocks = model.blocks[:_LONGEST_PERIOD]
    rope_tables = model.rope_tables(_CONTEXT)
    for size in *BUCKETS, setup.step_tokens:
        batch = _one_prompt(card, limits, size)
        states = model.forward(batch.positions, rope_tables, memories, model.plan(batch), None)
        logits = model.logits(states[:_MOST_LOGIT_ROWS]).float()
    card.backend().draw(logits, logits.new_empty(len(logits), 5))


def _one_prompt(card: Card, limits: Limits, size: int) -> Batch:
    def ints(*shape: int) -> torch.Tensor:
        return card.launcher.empty(*shape, dtype=torch.int32)

    zero = np.zeros(1, np.int32)
    states = windows = None
    if limits.state_slots:
        states = States(StateTable(limits, card.device).slots, zero, np.full(size, -1, np.int32))
    if limits.window:
        windows = Windows(WindowTable(limits, card.device).slots, ints(size, limits.window_slots))
    table = ints(1, limits.context_length)
    return Batch(table, ints(size), ints(size), zero, zero, zero + size, 0, states=states, windows=windows)


def time_model(setup: Setup, shapes: Shapes, card: Card) -> Figures:
    """A lone decode, a long prompt, and a batch of decodes on one prefix. In deterministic mode, also drafts."""
    start = time.perf_counter()
    with setup.folder() as folder:
        loading = Loading(setup.config(card), folder, ModelConfig.load(folder))
        runner = loading.start_runner(setup.transformer(card, folder))
    assert runner.graphs
    require(not card.is_real or len(runner.graphs.captured) == len(runner.graphs.sizes), "a graph was not captured")
    figures: Figures = {"start_s": time.perf_counter() - start}
    session = Session(runner, clock=time.perf_counter)
    params = SamplingParams(max_new_tokens=shapes.reply)

    def prompt(length: int, seed: int, prefix: Sequence[int] = ()) -> Prompt:
        return Prompt(pack([*prefix, *random_tokens(setup.model, length, seed)]))

    lone = prompt(shapes.reply, seed=0)
    (reply,) = session.generate([lone], params)
    figures["decode_ms"], _ = _decode_ms(session)
    figures["decode_of_limit"] = card.limit_us(Work(_bytes_per_token(setup, card))) / 1000 / figures["decode_ms"]

    for seed in 1, 2:  # the first is a warm-up
        start = time.perf_counter()
        session.generate([prompt(shapes.prompt, seed)], replace(params, max_new_tokens=1))
        figures["prefill_ms"] = 1000 * (time.perf_counter() - start)

    prefix = random_tokens(setup.model, shapes.prompt // 4, 3)
    session.generate([prompt(shapes.draft, 4 + index, prefix) for index in range(-(-shapes.batch // 2))], params)
    figures["batch_step_ms"], figures["batch"] = _decode_ms(session)

    if setup.deterministic:  # only then is the reply sure to repeat, so that every draft is right
        session = Session(runner, drafts=True, clock=time.perf_counter)
        session.generate([lone._replace(prediction=pack(reply.tokens))], params)
        figures["drafted_ms"] = 1000 * (session.steps[-1][1] - session.steps[0][1]) / (shapes.reply - 1)
    return figures


def _decode_ms(session: Session) -> tuple[float, int]:
    """The median time of the steps that had the most decodes and nothing else, and how many they had."""
    times: dict[int, list[float]] = {}
    for (_, before), (step, after) in pairwise(session.steps):
        if step.num_decodes == len(step.tokens):
            times.setdefault(step.num_decodes, []).append(after - before)
    most = max(times)
    return 1000 * median(times[most]), most


def _bytes_per_token(setup: Setup, card: Card) -> int:
    """The weights that one token must read: all but the embedding and the experts that it does not choose."""
    top_k = setup.model.get("num_experts_per_tok") or setup.model.get("top_k_experts")
    read = setup.model | {"tie_word_embeddings": True} | ({"num_experts": top_k} if top_k else {})
    with Setup(read, setup.weights).folder() as folder:
        model = ModelConfig.load(folder)
        weights = open_weights(setup.config(card), folder, model, torch.device("cpu"))
    return count_bytes(model.decoder, WHOLE, weights, model.dtype, widens=False)
