"""Keeps a step short while replies are streaming, by shortening its chunks of prompts.

A step's time is taken to follow its *work*. A token is one unit of work at position 0, and more further on, because it
attends to all before it. The time of a unit is measured as the server runs.
"""

from runtime.scheduling.batching import Chunks, share_budget
from runtime.scheduling.state import RunningRequest

TARGET_S = 0.15
_MIN_TOKENS = 32  # with fewer, a step only reads the weights, and prompts would hardly advance
_DECAY = 0.5  # what is left of a measurement's weight after the next


class Pace:
    def __init__(self, doubling_position: int) -> None:
        """At `doubling_position` a token is twice the work. With 0, steps are left as they are."""
        self._doubling_position = doubling_position
        self._work = 0.0
        self._seconds = 0.0

    def work(self, decodes: list[RunningRequest], chunks: Chunks) -> float:
        """Of a step that is yet to be built."""
        if not self._doubling_position:
            return 0.0
        work = len(decodes) + sum(len(run.sequence) for run in decodes) / self._doubling_position
        for run, length in chunks:
            mean_position = len(run.sequence) + length / 2
            work += length * (1 + mean_position / self._doubling_position)
            if run.ticket.score_from < run.ticket.num_prompt:  # each token also goes through the head
                work += length
        return work

    def measured(self, work: float, seconds: float) -> None:
        self._work = self._work * _DECAY + work
        self._seconds = self._seconds * _DECAY + seconds

    def shorten(self, decodes: list[RunningRequest], chunks: Chunks) -> Chunks:
        if not (self._work and self._seconds):
            return chunks
        decode_work = self.work(decodes, [])
        # Prompts get at least as much as the decodes, however slow those are.
        allowed = max(TARGET_S * self._work / self._seconds - decode_work, decode_work)
        runs = [run for run, _ in chunks]
        while True:
            num_tokens = sum(length for _, length in chunks)
            work = self.work([], chunks)
            if work <= allowed or num_tokens <= _MIN_TOKENS:
                return chunks
            chunks = share_budget(runs, max(int(num_tokens * allowed / work), _MIN_TOKENS))
