"""A scheduler and a runner in this process, so that two sides can take turns from one step to the next."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from bench.speculation.figures import Tally
from radix.tokens import pack
from runtime.config import Config
from runtime.scheduling.request import Finished, Request, Sampled, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Limits, Step, StepResult

Launcher: TypeAlias = Callable[[Step], Callable[[], StepResult]]  # as `Runner.launch`
StepTime: TypeAlias = Callable[[Step], float]


class Stepper:
    """Its scheduler's clock runs only during its own steps, so the other side's turns do not count."""

    def __init__(self, config: Config, limits: Limits) -> None:
        self.scheduler = Scheduler(config, limits)
        self.outputs: defaultdict[int, list[int]] = defaultdict(list)  # by request
        self.now = 0.0

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.num_running and not self.scheduler.num_waiting

    def step(self, launch: Launcher, assume_s: StepTime | None = None) -> Tally:
        """Plan, run and complete one step. With `assume_s` it is not timed, and that says how long it takes."""
        started = time.perf_counter()
        step = self.scheduler.plan(self.now)
        assert step
        result = launch(step)()

        def elapsed_s() -> float:
            return assume_s(step) if assume_s else time.perf_counter() - started

        self.scheduler.complete(step, result, self.now + elapsed_s())
        events = self.scheduler.take_events()
        seconds = elapsed_s()
        self.now += seconds

        for event in events:
            if isinstance(event, Finished) and event.reason not in ("stop", "length"):
                raise SystemExit(f"a request ended with {event.reason}: {event.message}")
        samples = [event for event in events if isinstance(event, Sampled)]
        for sample in samples:
            self.outputs[sample.id].append(sample.token)
        return Tally(len(samples), 1, sum(sample.num_drafted for sample in samples), seconds)


def warm_up(launch: Launcher, limits: Limits) -> None:
    """Run steps with drafts and without, so that no timed one is the first of its kind."""
    stepper = Stepper(Config(), limits)
    params = SamplingParams(max_new_tokens=8, top_p=0.9, logit_bias=((0, 100.0),))
    stepper.scheduler.submit(Request(id=0, prompt=pack([0] * 16), params=params, tenant="", namespace=""), 0.0)
    while not stepper.is_idle:
        stepper.step(launch)


def take_turn(number: int, sides: Sequence[Callable[[], Tally]]) -> tuple[Tally, Tally]:
    """Run both sides. Each goes first in every other turn."""
    order = (1, 0) if number % 2 else (0, 1)
    tallies = {index: sides[index]() for index in order}
    return tallies[0], tallies[1]
