"""Times a model's real decode steps, while its output is forced to be a recorded one.

Both sides take the whole trace through the real scheduler and drafter, so every draft is made from all that came before
it. The model runs only for a sample: the steps that begin in one of some short windows, which are spread evenly over
the output tokens. No step is cut at a window's edge, so each is as likely to be timed as any other.

Prompts are never computed. The pool is filled with random KV, which costs as much to attend to.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import linear_regression
from typing import Annotated, Any

import tyro

from bench.speculation.figures import (
    ALGORITHMS,
    COMPARED_COLUMNS,
    Tally,
    compare,
    print_rows,
    require_positive,
    require_same_tokens,
    total,
)
from bench.speculation.forcing import Forcing
from bench.speculation.model import UNNAMED, ModelOptions
from bench.speculation.replay import Recorded, read_trace
from bench.speculation.stepper import Launcher, Stepper, StepTime, take_turn, warm_up
from radix.tokens import pack
from runtime.config import Config
from runtime.scheduling.request import Request, SamplingParams
from runtime.scheduling.step import Limits


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    file: tyro.conf.Positional[Path]
    """A trace, as for `replay`."""
    windows: int = 64
    """How many stretches of the output are timed."""
    window_tokens: int = 10
    """The length of each."""
    all: bool = False
    """Time every step, which takes hours with a large model."""


def spread_windows(num_tokens: int, count: int, length: int) -> list[range]:
    """One in the middle of each of `count` equal parts. Windows that are too long for that fill their parts."""
    windows = []
    for number in range(count):
        part = range(num_tokens * number // count, num_tokens * (number + 1) // count)
        margin = max(len(part) - length, 0) // 2
        windows.append(part[margin : margin + length])
    return [window for window in windows if window]


def fitted(request: Recorded, stop_token: int, context_length: int) -> Recorded:
    """Its output ends with a stop token, so that the scheduler cannot foresee the end. Its prompt loses its start."""
    output = [*(token for token in request.output if token != stop_token), stop_token]
    room = context_length - len(output)
    if room < 1:
        raise SystemExit(f"an output of {len(output):,} tokens does not fit the model's context of {context_length:,}")
    return Recorded(request.tenant, request.prompt[-room:] or [stop_token], output)


def _time_like(timed: list[Tally]) -> StepTime:
    """The scheduler learns from every step what a drafted token costs. Those that do not run follow the timed ones."""
    lengths = [step.drafted for step in timed]
    if len(set(lengths)) < 2:
        return lambda _: 0.0
    slope, plain_s = linear_regression(lengths, [step.seconds for step in timed])
    return lambda step: max(plain_s + slope * (len(step.tokens) - 1), 0.0)


class Side:
    """Goes through the trace. A request's first token comes with its prompt, so it does not count as decoded."""

    def __init__(self, config: Config, limits: Limits, launch: Launcher, requests: Sequence[Recorded]) -> None:
        self.stepper = Stepper(config, limits)
        self.whole = Tally()  # of the steps so far, timed or not
        self._forcing = Forcing(launch, limits.context_length)
        self._requests = enumerate(requests)
        self._timed: list[Tally] = []  # one for each step

    def time_window(self, window: range) -> Tally:
        self.skip_to(window.start)
        self._forcing.leave()
        steps = self._decode_to(window.stop, self._forcing.run)
        self._timed += steps
        return total(steps)

    def skip_to(self, num_tokens: int) -> None:
        self._decode_to(num_tokens, self._forcing.skip, _time_like(self._timed))

    def _decode_to(self, num_tokens: int, launch: Launcher, assume_s: StepTime | None = None) -> list[Tally]:
        steps = []
        while self.whole.tokens < num_tokens:
            while self.stepper.is_idle:
                self._start_request()
            steps.append(self.stepper.step(launch, assume_s))
            self.whole += steps[-1]
        return steps

    def _start_request(self) -> None:
        id, recorded = next(self._requests)
        self._forcing.text = recorded.prompt + recorded.output
        context_length = self.stepper.scheduler.limits.context_length
        params = SamplingParams(max_new_tokens=context_length, stop_token_ids=frozenset(recorded.output[-1:]))
        request = Request(id=id, prompt=pack(recorded.prompt), params=params, tenant=recorded.tenant, namespace="")
        self.stepper.scheduler.submit(request, self.stepper.now)
        while not self.stepper.outputs[id]:
            self.stepper.step(self._forcing.skip, lambda _: 0.0)


def count_decoded(requests: Sequence[Recorded]) -> int:
    return sum(len(request.output) - 1 for request in requests)


def measure(launch: Launcher, limits: Limits, requests: Sequence[Recorded], windows: Sequence[range]) -> dict[str, Any]:
    sides = [Side(Config(speculative_algorithm=algorithm), limits, launch, requests) for algorithm in ALGORITHMS]
    turns = []
    for number, window in enumerate(windows):
        turns.append(take_turn(number, [partial(side.time_window, window) for side in sides]))
        print(f"\rwindow {number + 1} of {len(windows)}", end="", file=sys.stderr)
    print(file=sys.stderr)
    for side in sides:
        side.skip_to(count_decoded(requests))
    drafting, plain = sides
    for id in plain.stepper.outputs:
        require_same_tokens(drafting.stepper.outputs[id], plain.stepper.outputs[id])
    return compare(turns) | {
        "whole_tokens": drafting.whole.tokens,
        "whole_drafted": drafting.whole.drafted,
        "whole_tokens_per_step": drafting.whole.tokens_per_step,
    }


def main(options: Annotated[Options, UNNAMED]) -> None:
    """Tokens a second of real decode steps, with recorded outputs forced."""
    require_positive(windows=options.windows, window_tokens=options.window_tokens)
    lines = read_trace(options.file)
    if not options.stop_token_ids:
        raise SystemExit(f"{options.model} has no EOS token to end the outputs with; use a model that has one")
    runner = options.load_runner()
    limits = runner.info.limits
    if limits.checkpoint_slots:
        raise SystemExit("a model with recurrent or window layers cannot leave steps out; use one with full attention")
    runner.pool.copy_(runner.pool[0].float().normal_())
    warm_up(runner.launch, limits)

    encode = options.codec.tokenizer.encode
    recorded = [Recorded(line.group, list(encode(line.input)), list(encode(line.output))) for line in lines]
    requests = [fitted(each, min(options.stop_token_ids), limits.context_length) for each in recorded]
    num_tokens = count_decoded(requests)
    windows = spread_windows(num_tokens, options.windows, num_tokens if options.all else options.window_tokens)

    row = {"model": options.model} | measure(runner.launch, limits, requests, windows)
    whole = {"Whole trace: tokens": "{whole_tokens:,}", "Whole trace: tokens a step": "{whole_tokens_per_step:.2f}"}
    print_rows([row], {"Model": "{model}"} | COMPARED_COLUMNS | whole, as_json=options.json)
