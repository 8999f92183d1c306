"""Drives a real runner with the real scheduler, with no process or socket in between."""

import json
import select
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch

from radix.tokens import pack
from runtime.config import Config
from runtime.core.grammar.pool import GrammarPool
from runtime.prompt.conversation import Constraint
from runtime.prompt.grammars.constraints import constraint_grammar
from runtime.scheduling.request import Admitted, Finished, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler
from tests.support.drafters import draft_with


@dataclass
class Outcome:
    """Two are equal if a caller could not tell them apart."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    reason: str = ""
    message: str = ""
    cached: int = field(default=0, compare=False)
    retractions: int = field(default=0, compare=False)


class PromptWithImages(list):
    """Its tokens, with keys where the images are. `features` are those of each image, by digest."""

    def __init__(self, tokens, images, features):
        super().__init__(tokens)
        self.images = tuple(images)
        self.features = features
        self.checkpoints = ()


def random_prompt(length, seed=0, vocab=512):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


def grammar_of(kind, source):
    text = source if isinstance(source, str) else json.dumps(source)
    return json.dumps({"grammars": [constraint_grammar(Constraint(kind, text))]})


def nan_for(pool):
    """In a pool of int8, bytes of -1 make the scales and the states NaN."""
    return torch.nan if pool.is_floating_point() else -1


class Driver:
    """An empty cache over a pool that is filled with NaN. `limits` may lower those of the runner.

    Requests with a grammar need the model's `folder`. With `poisons`, a slot that is freed or reused is NaN again.
    There are no drafts but those of a `drafter`, and all of those are checked.
    """

    def __init__(self, runner, folder=None, poisons=False, drafter=None, **limits):
        self.poisons = poisons
        self.folder = folder
        self.runner = runner
        self.limits = msgspec.structs.replace(runner.info.limits, **limits)
        self.scheduler = Scheduler(Config(speculative_algorithm="auto" if drafter else "none"), self.limits)
        if drafter:
            draft_with(self.scheduler, drafter)
        self.steps = []
        self._features = {}
        runner.pool.fill_(nan_for(runner.pool))

    def generate(self, prompt, **params):
        return self.batch([(prompt, params)])[0]

    def batch(self, jobs):
        """Runs (prompt, sampling parameters) pairs together. By default greedy, with logprobs."""
        outcomes = [Outcome() for _ in jobs]
        for id, (prompt, params) in enumerate(jobs):
            params = SamplingParams(**{"temperature": 0, "top_logprobs": 3, "max_new_tokens": 4} | params)
            request = Request(id=id, prompt=pack(prompt), params=params, tenant="t", namespace="")
            if isinstance(prompt, PromptWithImages):
                self._features |= prompt.features
                request = msgspec.structs.replace(request, images=prompt.images, checkpoints=prompt.checkpoints)
            self.scheduler.submit(request, 0)
        self._run()
        for event in self.scheduler.take_events():
            outcome = outcomes[event.id]
            match event:
                case Admitted():
                    outcome.cached = event.cached_tokens
                case Scored():
                    outcome.scores += event.logprobs
                case Sampled():
                    outcome.tokens.append(event.token)
                    outcome.logprobs.append(event.logprob)
                case Finished():
                    outcome.reason, outcome.retractions = event.reason, event.num_retractions
                    outcome.message = event.message
        assert all(outcome.reason for outcome in outcomes)
        return outcomes

    def _poison(self, step):
        free = np.flatnonzero(~self.scheduler.cache.index.allocator._taken)
        for slots in free, step.slots, step.window_slots:
            if slots is not None:
                self.runner.pool[:, torch.tensor(slots)] = nan_for(self.runner.pool)

    def _run(self):
        scheduler = self.scheduler
        in_flight = deque()
        poll = select.poll()
        with closing(GrammarPool(self.folder, poll)) as grammars:
            while scheduler.num_running or scheduler.num_waiting or in_flight:
                outcomes = grammars.take_outcomes()
                for outcome in outcomes:
                    scheduler.masked(*outcome)
                step = scheduler.plan(0)
                if step:
                    self.steps.append(step)
                    if self.poisons:
                        self._poison(step)
                    in_flight.append((step, self.runner.launch(step)))
                orders = scheduler.images.take_orders()
                for order in orders:
                    scheduler.encoded(order.id, self._features[order.image.digest])
                is_idle = not (in_flight or outcomes or orders)
                if in_flight and (not step or len(in_flight) == self.limits.steps_in_flight):
                    oldest, read = in_flight.popleft()
                    scheduler.complete(oldest, read(), 0)
                grammars.start(scheduler.masks.take_orders())
                if is_idle:
                    assert poll.poll(120_000), "nothing can run, and no mask has come"
