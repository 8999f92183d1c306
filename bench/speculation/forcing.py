"""Makes a runner say recorded outputs, and lets it leave steps out."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from bench.speculation.stepper import Launcher
from runtime.scheduling.step import Binding, Step, StepResult, TableWrite


class Forcing:
    """For one request at a time. Several of these may share a runner, if they call `skip` or `leave` in between."""

    def __init__(self, launch: Launcher, context_length: int) -> None:
        self.text: Sequence[int] = ()  # the request's prompt, and then its output
        self._launch = launch
        self._binding: Binding | None = None
        self._slots = np.zeros(context_length, np.int32)  # the row's table, as the runner would have it
        self._runner_is_behind = True

    def skip(self, step: Step) -> Callable[[], StepResult]:
        """The recorded tokens, with nothing computed. The step's slots keep whatever KV they had."""
        self._follow(step)
        self.leave()
        return lambda: StepResult(self._recorded(step))

    def run(self, step: Step) -> Callable[[], StepResult]:
        """The real step, sampler included, with the recorded tokens in place of its samples."""
        self._follow(step)
        if self._runner_is_behind:
            assert self._binding
            whole_table = TableWrite(self._binding.row, 0, self._slots[: step.starts[0]])
            step = replace(step, bindings=[self._binding], table_writes=[whole_table])
            self._runner_is_behind = False
        wait = self._launch(step)
        return lambda: replace(wait(), tokens=self._recorded(step))

    def leave(self) -> None:
        """The runner's row may be another's before the next step."""
        self._runner_is_behind = True

    def _follow(self, step: Step) -> None:
        [start] = step.starts
        for binding in step.bindings:
            self._binding = binding
        for write in step.table_writes:
            self._slots[write.start : write.start + len(write.slots)] = write.slots
        self._slots[start : start + len(step.slots)] = step.slots

    def _recorded(self, step: Step) -> list[int]:
        last = len(self.text) - 1  # a draft may run on beyond it
        return [self.text[min(position, last)] for position in step.sample_positions.tolist()]
