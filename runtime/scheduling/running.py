"""The requests that have a row in the batch."""

import math
from collections import Counter
from collections.abc import Iterable

from radix.invariants import require
from radix.sequence import Sequence, window_of
from runtime.scheduling.state import RunningRequest, Ticket, in_turns
from runtime.scheduling.step import Limits

_STEPS_TAKEN_BACK = 3  # by a stop string: the step that wrote it, and two more until the abort arrives


class Running:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free_rows = list(reversed(range(limits.max_running)))
        self.runs: dict[int, RunningRequest] = {}  # by request id, in order of admission
        self.by_tenant: Counter[str] = Counter()
        # A run is in both of these while the step with the last of its prompt is in flight.
        self.prefilling: dict[RunningRequest, None] = {}  # the runs whose known tokens are not all computed
        self.decoding: dict[RunningRequest, None] = {}  # the runs whose known tokens have all been planned

    @property
    def num_free_rows(self) -> int:
        return len(self._free_rows)

    @property
    def num_unplanned(self) -> int:
        """The tokens of prompts that no step has yet."""
        return sum(max(run.num_unplanned, 0) for run in self.prefilling)

    @property
    def has_several_tenants(self) -> bool:
        return len(self.by_tenant) > 1

    @property
    def batch_size(self) -> int:
        """The decodes of one step, if all are ready."""
        num_batches = self._limits.steps_in_flight if self._limits.pipelined else 1
        return math.ceil(len(self.decoding) / num_batches)

    def add(self, ticket: Ticket, sequence: Sequence) -> RunningRequest:
        run = RunningRequest(ticket, sequence, self._free_rows.pop())
        self.runs[ticket.request.id] = run
        self.by_tenant[ticket.request.tenant] += 1
        self.prefilling[run] = None
        return run

    def remove(self, run: RunningRequest) -> None:
        run.live = False
        del self.runs[run.ticket.request.id]
        tenant = run.ticket.request.tenant
        self.by_tenant[tenant] -= 1
        if not self.by_tenant[tenant]:
            del self.by_tenant[tenant]
        self.prefilling.pop(run, None)
        self.decoding.pop(run, None)
        self._free_rows.append(run.row)

    def ready_decodes(self) -> list[RunningRequest]:
        if not self._limits.pipelined:
            return [run for run in self.decoding if run.can_decode]
        # Micro-batches of equal size keep every stage busy. A run is in one at a time, so each gets its turn.
        return [run for run in self.decoding if not run.num_pending and run.can_decode][: self.batch_size]

    def take_turns(self, decodes: list[RunningRequest], count: int) -> list[RunningRequest]:
        """Choose some, equally many for each tenant that has enough. Those that were left out come first next time."""
        if count >= len(decodes):
            return decodes
        tickets = in_turns([run.ticket for run in decodes])[:count]
        chosen = [self.runs[ticket.request.id] for ticket in tickets]
        for run in chosen:
            self.decoding[run] = self.decoding.pop(run)
        return chosen

    def ready_prefills(self) -> list[RunningRequest]:
        return [run for run in self.prefilling if run not in self.decoding and run.num_unplanned]

    def trail_windows(self, runs: Iterable[RunningRequest]) -> None:
        """Call this for runs that have decoded. With drafts a stop string takes back more, so the window lags more."""
        if self._limits.window:
            for run in runs:
                if run.live:
                    window_of(run.sequence).trail(run.computed - _STEPS_TAKEN_BACK * run.most_gained)

    def tighten_windows(self) -> None:
        """Take back the few more tokens that a decode's window keeps."""
        for run in self.runs.values():
            window_of(run.sequence).slide(run.computed)

    def check(self) -> None:
        runs = self.runs.values()
        rows = self._free_rows + [run.row for run in runs]
        require(self.by_tenant.total() == len(runs), "the tenants' counts of runs are right")
        require({*self.prefilling, *self.decoding} == set(runs), "a run is prefilling or decoding")
        require(sorted(rows) == list(range(self._limits.max_running)), "a row is free, or belongs to one run")
