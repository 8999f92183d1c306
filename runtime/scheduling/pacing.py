"""Keeps a step short while replies are streaming, by shortening its chunks of prompts and leaving decodes out.

A step's time is taken to follow its *work*. A token is one unit of work at position 0, and more further on, because it
attends to all before it. Going through the head is one more. The time of a unit is measured as the server runs.
"""

from runtime.scheduling.chunks import Chunks, share_budget
from runtime.scheduling.state import RunningRequest

TARGET_S = 0.15
MIN_BATCH = 32  # of decodes, and of a prompt's work; with less, a step spends its time reading the weights
_DECAY = 0.5  # what is left of a measurement's weight after the next


class Pace:
    def __init__(self, doubling_position: int, target_s: float = TARGET_S, least_work: int = MIN_BATCH) -> None:
        """At `doubling_position` a token is twice the work. With 0, steps are left as they are."""
        self._doubling_position = doubling_position
        self._target_s = target_s
        self._least_work = least_work  # of a step's prompts
        self._work = 0.0
        self._seconds = 0.0

    def work(self, decodes: list[RunningRequest], chunks: Chunks) -> float:
        """Of a step that is yet to be built."""
        if not self._doubling_position:
            return 0.0
        work = 2 * len(decodes) + sum(len(run.sequence) for run in decodes) / self._doubling_position
        for run, length in chunks:
            mean_position = len(run.sequence) + length / 2
            work += length * (1 + mean_position / self._doubling_position)
            if run.ticket.score_from < run.ticket.num_prompt:  # each token goes through the head
                work += length
            elif length == run.num_unplanned:  # only the last does
                work += 1
        return work

    def measured(self, work: float, seconds: float) -> None:
        self._work = self._work * _DECAY + work
        self._seconds = self._seconds * _DECAY + seconds

    def most_decodes(self, decodes: list[RunningRequest]) -> int:
        """How many of these fit in half of a step."""
        if not self._is_measured:
            return len(decodes)
        share = self._work_of_a_step / 2 / self.work(decodes, [])
        return max(int(len(decodes) * share), MIN_BATCH)

    def shorten(self, decodes: list[RunningRequest], chunks: Chunks) -> Chunks:
        if not self._is_measured:
            return chunks
        # Prompts get half of a step, or a token for each decode, however slow those are.
        step_work = self._work_of_a_step
        allowed = max(step_work - self.work(decodes, []), step_work / 2, len(decodes), self._least_work)
        return self._within(allowed, chunks)

    def chunk_alone(self, run: RunningRequest, most: int) -> int:
        """How many tokens of a prompt make a step of their own. Until a step has been measured, the fewest."""
        allowed = max(self._work_of_a_step if self._is_measured else 0, self._least_work)
        [(_, length)] = self._within(allowed, [(run, most)])
        return length

    def _within(self, allowed: float, chunks: Chunks) -> Chunks:
        runs = [run for run, _ in chunks]
        while True:
            num_tokens = sum(length for _, length in chunks)
            work = self.work([], chunks)
            if work <= allowed or num_tokens == 1:
                return chunks
            chunks = share_budget(runs, max(int(num_tokens * allowed / work), 1))

    @property
    def _is_measured(self) -> bool:
        return bool(self._work and self._seconds)

    @property
    def _work_of_a_step(self) -> float:
        return self._target_s * self._work / self._seconds
