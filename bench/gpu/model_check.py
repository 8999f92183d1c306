"""Checks a cut-down model on the card: graphs, hits and drafts change no bit, and its logprobs are those of torch."""

from dataclasses import replace as with_fields
from typing import Any

import numpy as np
from msgspec.structs import replace

from bench.gpu.card import Card, Figures
from bench.gpu.cases import require
from bench.gpu.models import Prompt, Reply, Session, Setup, launch_model, random_tokens
from bench.gpu.shapes import Shapes, config_json
from radix.image_keys import image_keys
from radix.tokens import WIDTH, pack
from runtime.execution.loading import load_runner
from runtime.execution.runner import ModelRunner
from runtime.scheduling.request import PromptImage, SamplingParams

_FRAME_ID = 10
_FEATURE_ID = 11
_LEAST_TOLERANCE = 0.005  # of the mean error of the logprobs


def launch_both_modes(setup: Setup, card: Card) -> None:
    for deterministic in False, True:
        launch_model(with_fields(setup, deterministic=deterministic), card)


def check_model(setup: Setup, shapes: Shapes, card: Card) -> Figures:
    """Our logprobs may be twice as far from those of torch in float32 as torch's own are in the model's type."""
    check = _Check(setup, shapes, card)
    exact = check.same_bits(check.load(enable_deterministic_inference=True))
    default = check.replies(check.load())
    prompts = [*check.prompts, *check.prompts]
    replies = [*exact, *default]
    wholes = [_continued(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]

    def scores_by_torch(dtype: str) -> np.ndarray:
        runner = check.load(attention_backend="torch", dtype=dtype)
        scoring = SamplingParams(max_new_tokens=0, top_logprobs=0, score_from=1)
        return np.concatenate([check.session(runner).generate([whole], scoring)[0].scores for whole in wholes])

    expected = scores_by_torch("float32")
    torch_error = float(np.abs(scores_by_torch(setup.model["dtype"]) - expected).mean())
    tolerance = max(2 * torch_error, _LEAST_TOLERANCE)
    errors = np.abs(np.concatenate([reply.scores + reply.logprobs for reply in replies]) - expected)
    # The few decodes would be lost among the prompts' tokens. Their mean is noisier, so it gets more room.
    is_decode = np.concatenate([[False] * len(reply.scores) + [True] * len(reply.tokens) for reply in replies])
    for name, error, most in (
        ("prompts", errors.mean(), tolerance),
        ("decodes", errors[is_decode].mean(), 2 * tolerance),
    ):
        require(error < most, f"in {name}, logprobs are {error:.3g} from float32; torch's own are {torch_error:.3g}")
    return {"error": float(errors.mean()), "torch_error": torch_error, "accepted_drafts": check.num_accepted}


class _Check:
    def __init__(self, setup: Setup, shapes: Shapes, card: Card) -> None:
        self._setup = setup
        self._card = card
        self._grid = shapes.image_grid
        self._image_tokens = self._grid[0] * self._grid[1] + 2
        self._params = SamplingParams(max_new_tokens=max(shapes.reply // 2, 5), temperature=0.8, top_logprobs=0)
        self.num_accepted = 0

        # At the real sizes, the prefix crosses two restarts of the softmax and the edge of Gemma's window, and is too
        # long for a graph. The decodes after it read it together.
        prefix = Prompt(self._text(shapes.prompt // 10, seed=0))
        if "text_config" in config_json(setup.model):
            prefix = self._with_image(prefix)
        prefix = prefix._replace(tokens=prefix.tokens + self._text(shapes.prompt // 6, seed=1))
        self.prompts = [prefix._replace(tokens=prefix.tokens + self._text(count, count)) for count in (1, shapes.draft)]

    def load(self, **flags: Any) -> ModelRunner:
        """These weights are the server's own dummy ones, which every back end gets alike."""
        with self._setup.folder() as folder:
            return load_runner(self._setup.config(self._card, **flags), folder)

    def session(self, runner: ModelRunner, drafts: bool = False) -> Session:
        return Session(runner, drafts=drafts, image_tokens=self._image_tokens)

    def replies(self, runner: ModelRunner) -> list[Reply]:
        """With the logprobs of the prompts, where a wrong mask shows most."""
        return self.session(runner).generate(self.prompts, replace(self._params, score_from=1))

    def same_bits(self, runner: ModelRunner) -> list[Reply]:
        assert runner.graphs
        require(len(runner.graphs.captured) == len(runner.graphs.sizes) or not self._card.is_real, "a capture failed")
        replies = self.replies(runner)
        self._check_drafts_and_hits(runner, self.prompts[0], replies[0])
        runner.graphs = None
        eager = self.session(runner).generate(self.prompts[1:], self._params)
        require(eager == replies[1:], "eager steps of one request differ from graphs of a batch")
        return replies

    def _check_drafts_and_hits(self, runner: ModelRunner, prompt: Prompt, reply: Reply) -> None:
        """The reply is predicted, with one wrong token. The next turn then hits what those steps have left."""
        prediction = list(reply.tokens)
        prediction[len(prediction) // 2] ^= 1
        session = self.session(runner, drafts=True)
        drafted = session.generate([prompt._replace(prediction=pack(prediction))], self._params)
        require(drafted == [reply], "drafts have changed a token or a logprob")
        speculation = session.scheduler.speculation
        self.num_accepted = speculation.accepted_tokens
        require(0 < self.num_accepted < speculation.drafted_tokens, "the drafts were not both right and wrong")

        next_turn = _continued(prompt, reply)
        params = replace(self._params, max_new_tokens=2)
        (hit,) = session.generate([next_turn], params)
        require(hit.cached == len(next_turn.tokens) // WIDTH - 1, f"the next turn hit only {hit.cached} tokens")
        require([hit] == self.session(runner).generate([next_turn], params), "a hit differs from a miss")

    def _text(self, count: int, seed: int) -> bytes:
        return pack(random_tokens(self._setup.model, count, seed))

    def _with_image(self, prompt: Prompt) -> Prompt:
        inputs = pack([_FRAME_ID, *[_FEATURE_ID] * (self._image_tokens - 2), _FRAME_ID])
        digest = bytes(range(32))
        start = len(prompt.tokens) // WIDTH
        image = PromptImage(start=start, inputs=inputs, feature_id=_FEATURE_ID, grid=self._grid, digest=digest)
        return Prompt(prompt.tokens + image_keys(digest, self._image_tokens), (image,))


def _continued(prompt: Prompt, reply: Reply) -> Prompt:
    return prompt._replace(tokens=prompt.tokens + pack(reply.tokens))
