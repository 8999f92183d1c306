"""Drives a real runner with the real scheduler, with no process or socket in between."""

from collections import deque
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch

from radix.tokens import pack
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Request, Sampled, SamplingParams, Scored
from runtime.scheduling.scheduler import Scheduler


@dataclass
class Outcome:
    """Two are equal if a caller could not tell them apart."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    reason: str = ""
    cached: int = field(default=0, compare=False)
    retractions: int = field(default=0, compare=False)


def random_prompt(length, seed=0, vocab=512):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


class Driver:
    """An empty cache over a pool that is filled with NaN. `limits` may lower those of the runner."""

    def __init__(self, runner, **limits):
        self.runner = runner
        self.limits = msgspec.structs.replace(runner.info.limits, **limits)
        self.scheduler = Scheduler(Config(), self.limits)
        self.steps = []
        runner.pool.fill_(torch.nan)

    def generate(self, prompt, **params):
        return self.batch([(prompt, params)])[0]

    def batch(self, jobs):
        """Runs (prompt, sampling parameters) pairs together. By default greedy, with logprobs."""
        outcomes = [Outcome() for _ in jobs]
        for id, (prompt, params) in enumerate(jobs):
            params = SamplingParams(**{"temperature": 0, "top_logprobs": 3, "max_new_tokens": 4} | params)
            self.scheduler.submit(Request(id=id, prompt=pack(prompt), params=params, tenant="t", namespace=""), 0)
        in_flight = deque()
        while (step := self.scheduler.plan(0)) or in_flight:
            if step:
                self.steps.append(step)
                in_flight.append((step, self.runner.launch(step)))
            if not step or len(in_flight) == self.limits.steps_in_flight:
                oldest, read = in_flight.popleft()
                self.scheduler.complete(oldest, read(), 0)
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
        assert all(outcome.reason for outcome in outcomes)
        return outcomes
