"""Whole models on prompts with images. The features are random, so this needs no encoder and no `transformers`.

No `Engine` takes features from its caller, so the scheduler and the runner are driven directly.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from bench.gpu.serving import LOGPROB_TOLERANCE, random_tokens, require
from radix.image_keys import image_keys
from radix.tokens import WIDTH, pack
from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.scheduling.request import Admitted, Finished, PromptImage, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler

FRAME_ID, FEATURE_ID = 10, 11
# Each is a length of text, or an image's rows and columns. The first image of the long prompt crosses a restart of the
# softmax, and its second has the edge of Gemma's window in it. The short prompt would fit a graph.
LAYOUTS: tuple[tuple[int | tuple[int, int], ...], ...] = ((400, (14, 20), 250, (16, 9), 40), (3, (5, 4), 2))
LONGEST_IMAGE = 14 * 20 + 2
SAMPLING = SamplingParams(max_new_tokens=12, temperature=0.8, seed=1, top_logprobs=0)


class _Prompt(NamedTuple):
    tokens: bytes
    images: tuple[PromptImage, ...]


@dataclass
class _Outcome:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of the scored tokens, then of the sampled ones
    cached: int = field(default=0, compare=False)


def _prompt(layout: tuple[int | tuple[int, int], ...]) -> _Prompt:
    tokens = b""
    images = []
    for part in layout:
        if isinstance(part, int):
            tokens += pack(random_tokens(part, part))
            continue
        inputs = [FRAME_ID, *[FEATURE_ID] * (part[0] * part[1]), FRAME_ID]
        digest = 16 * bytes(part)
        start = len(tokens) // WIDTH
        images.append(PromptImage(start=start, inputs=pack(inputs), feature_id=FEATURE_ID, grid=part, digest=digest))
        tokens += image_keys(digest, len(inputs))
    return _Prompt(tokens, tuple(images))


class _Model:
    """A runner with random weights, and a scheduler with a cache of its own."""

    def __init__(self, shape: dict[str, Any], pool_tokens: int, **flags: Any) -> None:
        config = Config(load_format="dummy", speculative_algorithm="none", max_total_tokens=pool_tokens, **flags)
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(shape))
            self._runner = load_runner(config, Path(folder))
        decoder = self._runner.model.config.decoder
        self._hidden_size = decoder.vocabulary.hidden_size
        # A server learns this length from the files of the image processor.
        limits = replace(self._runner.info.limits, image_block_tokens=LONGEST_IMAGE if decoder.sees_ahead else 0)
        self._scheduler = Scheduler(config, limits)

    def run(self, prompts: list[_Prompt], params: SamplingParams) -> list[_Outcome]:
        scheduler = self._scheduler
        for id, (tokens, images) in enumerate(prompts):
            scheduler.submit(Request(id=id, prompt=tokens, images=images, params=params, tenant="", namespace=""), 0)
        while scheduler.num_running or scheduler.num_waiting:
            if step := scheduler.plan(0):
                scheduler.complete(step, self._runner.launch(step)(), 0)
            for order in scheduler.images.take_orders():
                scheduler.encoded(order.id, self._features(order.image))
        return self._outcomes(len(prompts))

    def _features(self, image: PromptImage) -> bytes:
        generator = np.random.default_rng(list(image.digest))
        return generator.standard_normal((image.num_features, self._hidden_size), np.float32).tobytes()

    def _outcomes(self, count: int) -> list[_Outcome]:
        outcomes = [_Outcome() for _ in range(count)]
        for event in self._scheduler.take_events():
            match event:
                case Admitted():
                    outcomes[event.id].cached = event.cached_tokens
                case Scored():
                    outcomes[event.id].logprobs += [each.logprob for each in event.logprobs]
                case Sampled():
                    assert event.logprob
                    outcomes[event.id].tokens.append(event.token)
                    outcomes[event.id].logprobs.append(event.logprob.logprob)
                case Finished():
                    require(event.reason == "length", f"a request ended with {event.reason}: {event.message}")
        return outcomes


def _misses_and_hits(model: _Model, prompts: list[_Prompt]) -> list[_Outcome]:
    """The prompts are scored too, because a wrong mask shows most inside an image."""
    misses = model.run(prompts, replace(SAMPLING, score_from=1))
    for prompt, miss in zip(prompts, misses, strict=True):
        (hit,) = model.run([prompt], SAMPLING)
        require(hit.cached >= prompt.images[-1].end, f"a prompt hit only {hit.cached} tokens")
        require(hit == _Outcome(miss.tokens, miss.logprobs[-len(miss.tokens) :]), "a hit differs from a miss")
    return misses


def _error(reference: _Model, prompt: _Prompt, outcome: _Outcome) -> float:
    """Let the reference score the same tokens, and return the largest difference."""
    whole = prompt._replace(tokens=prompt.tokens + pack(outcome.tokens))
    (expected,) = reference.run([whole], replace(SAMPLING, max_new_tokens=0, score_from=1))
    return float(np.abs(np.subtract(expected.logprobs, outcome.logprobs)).max())


def check(shape: dict[str, Any], pool_tokens: int) -> dict[str, float]:
    """Graphs against eager steps, a hit against a miss, and the kernels against torch in float32."""
    prompts = [_prompt(layout) for layout in LAYOUTS]
    replayed = _misses_and_hits(_Model(shape, pool_tokens, enable_deterministic_inference=True), prompts)
    eager_flags = {"enable_deterministic_inference": True, "disable_cuda_graph": True}
    require(
        _misses_and_hits(_Model(shape, pool_tokens, **eager_flags), prompts) == replayed, "graphs differ from eager"
    )
    default = _Model(shape, pool_tokens).run(prompts, replace(SAMPLING, score_from=1))

    reference = _Model(shape, pool_tokens, attention_backend="torch", dtype="float32")
    errors = [_error(reference, *pair) for run in (replayed, default) for pair in zip(prompts, run, strict=True)]
    error = float(np.max(errors))
    require(error < LOGPROB_TOLERANCE, f"a logprob differs from float32 by {error:.3f}")
    return {"logprob_error": error}
