"""Times free prose, where drafts can gain little and must cost next to nothing.

The sides share the weights, and take turns every few steps. Only decode steps count. No prompt comes twice, and the
drafter keeps the earlier answers, as a server's would.
"""

import sys
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Annotated, Any

from bench.speculation.figures import (
    ALGORITHMS,
    COMPARED_COLUMNS,
    Tally,
    compare,
    print_rows,
    require_positive,
    require_same_tokens,
)
from bench.speculation.model import UNNAMED, ModelOptions
from bench.speculation.stepper import Launcher, Stepper, take_turn, warm_up
from radix.tokens import pack
from runtime.config import Config
from runtime.scheduling.request import Request, SamplingParams
from runtime.scheduling.step import Limits

_FORMS = ("a long story", "an essay", "a letter to a friend", "a magazine article", "a speech")
_TOPICS = ["a lighthouse keeper", "the first snow", "learning the violin", "a night train", "why cities need trees"]
_TOPICS += ["bees", "an old map", "the deep sea", "baking bread", "a lost dog", "volcanoes", "growing old", "chess"]
_TOPICS += ["a desert crossing", "the printing press", "a village fair", "migrating birds"]
# The two counts have no common factor, so this goes through every pair, and neighbours differ in both.
_REQUESTS = [
    f"Write {_FORMS[number % len(_FORMS)]} about {_TOPICS[number % len(_TOPICS)]}."
    for number in range(len(_FORMS) * len(_TOPICS))
]
_STEPS_PER_TURN = 4
_STEP_TOKENS = 4096  # all prompts fit in one step, so that the requests of a batch decode together from the start


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    requests: tuple[int, ...] = (1, 16)
    """How many run at once; each number is a row."""
    tokens: int = 192
    """In each answer."""
    rounds: int = 2
    """How many batches make a row."""


class Side:
    def __init__(self, config: Config, limits: Limits, launch: Launcher) -> None:
        self.stepper = Stepper(config, limits)
        self._launch = launch
        self._num_decoded = 0  # of this batch

    def start(self, requests: list[Request]) -> None:
        for request in requests:
            self.stepper.scheduler.submit(request, self.stepper.now)
        self._num_decoded = -len(requests)  # their first tokens come with the prompts
        while not all(self.stepper.outputs[request.id] for request in requests):
            self._num_decoded += self.stepper.step(self._launch).tokens

    def decode_to(self, num_tokens: int) -> Tally:
        tally = Tally()
        while self._num_decoded + tally.tokens < num_tokens and not self.stepper.is_idle:
            tally += self.stepper.step(self._launch)
        self._num_decoded += tally.tokens
        return tally


def time_batch(sides: list[Side], requests: list[Request]) -> list[tuple[Tally, Tally]]:
    for side in sides:
        side.start(requests)
    turns: list[tuple[Tally, Tally]] = []
    while not all(side.stepper.is_idle for side in sides):
        goal = (len(turns) + 1) * _STEPS_PER_TURN * len(requests)
        turns.append(take_turn(len(turns), [partial(side.decode_to, goal) for side in sides]))
    for request in requests:
        require_same_tokens(*(side.stepper.outputs[request.id] for side in sides))
    return turns


def _request(options: Options, id: int) -> Request:
    params = SamplingParams(
        max_new_tokens=options.tokens,
        min_new_tokens=options.tokens,
        stop_token_ids=options.stop_token_ids,
        temperature=0.8,
        top_p=0.95,
        seed=id,
    )
    return Request(id=id, prompt=pack(options.chat_prompt(_REQUESTS[id])), params=params, tenant="bench", namespace="")


def main(options: Annotated[Options, UNNAMED]) -> None:
    """Tokens a second of sampled prose."""
    require_positive(requests=min(options.requests, default=0), tokens=options.tokens, rounds=options.rounds)
    if sum(options.requests) * options.rounds > len(_REQUESTS):
        raise SystemExit(f"there are only {len(_REQUESTS)} different prompts; lower --requests or --rounds")
    first = options.load_runner(chunked_prefill_size=_STEP_TOKENS, max_running_requests=max(options.requests))
    second = type(first)(first.model, first.info)
    sides = []
    for algorithm, runner in zip(ALGORITHMS, (first, second), strict=True):
        warm_up(runner.launch, runner.info.limits)
        config = Config(speculative_algorithm=algorithm, chunked_prefill_size=_STEP_TOKENS)
        sides.append(Side(config, runner.info.limits, runner.launch))

    ids = count()
    rows: list[dict[str, Any]] = []
    for size in options.requests:
        turns = []
        for number in range(options.rounds):
            print(f"{size} at once, round {number + 1} of {options.rounds}", file=sys.stderr)
            turns += time_batch(sides, [_request(options, next(ids)) for _ in range(size)])
        rows.append({"requests": size} | compare(turns))
    print_rows(rows, {"Requests": "{requests}"} | COMPARED_COLUMNS, as_json=options.json)
