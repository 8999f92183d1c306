"""Turns the runs that were chosen for a step into the record that a runner executes, and takes their slots."""

from array import array
from collections.abc import Sequence

import numpy as np

from radix.cache import RadixCache
from radix.sharing import shared_prefixes
from radix.tokens import IntArray
from runtime.scheduling.state import RunningRequest
from runtime.scheduling.step import PENDING, Binding, Scoring, SharedPrefix, Step, TableWrite

_MIN_SHARED_TOKENS = 64  # below this, a pass of its own costs more than it saves


def share_budget(runs: list[RunningRequest], budget: int) -> list[tuple[RunningRequest, int]]:
    """Split a step's prefill tokens: half to the oldest, so that it ends, and the rest shortest first."""
    if not runs or budget <= 0:
        return []
    chunks = {runs[0]: min(runs[0].num_unplanned, -(-budget // 2))}
    budget -= chunks[runs[0]]
    for run in sorted(runs, key=lambda run: run.num_unplanned):
        if more := min(run.num_unplanned - chunks.get(run, 0), budget):
            chunks[run] = chunks.get(run, 0) + more
            budget -= more
    return list(chunks.items())


class StepBuilder:
    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache
        self._grouped: list[RunningRequest] = []
        self._groups: list[SharedPrefix] = []

    def regroup(self) -> None:
        """Call this when a decoding sequence has moved in the tree."""
        self._grouped, self._groups = [], []

    def build(self, decodes: list[RunningRequest], chunks: list[tuple[RunningRequest, int]]) -> Step:
        runs = decodes + [run for run, _ in chunks]
        bindings, table_writes = _row_changes([run for run in runs if run.stale_from is not None])
        sequences = [run.sequence for run in decodes]
        if decodes != self._grouped:
            groups = shared_prefixes(sequences, _MIN_SHARED_TOKENS) if len(decodes) > 1 else []
            self._grouped, self._groups = decodes, [SharedPrefix(length, _ints(group)) for length, group in groups]

        starts = list(map(len, sequences))
        tokens = array("i", [PENDING if run.num_pending else run.sequence.tokens[-1] for run in decodes])
        slots = [self._cache.grow_each(sequences)]
        sampled = list(range(len(decodes)))
        scorings = []
        for entry, (run, length) in enumerate(chunks, len(decodes)):
            ticket, known, start = run.ticket, run.sequence.tokens, len(run.sequence)
            first, end = max(ticket.score_from - 1, start), min(start + length, ticket.num_prompt - 1)
            if first < end:
                scorings.append(Scoring(entry, len(tokens) + first - start, _ints(known[first + 1 : end + 1].tolist())))
            if start + length == len(known) < ticket.end:
                sampled.append(entry)
            starts.append(start)
            tokens += known[start : start + length]
            slots.append(run.sequence.grow(length))
        for entry in sampled:
            runs[entry].num_pending += 1
        return Step(
            rows=_ints([run.row for run in runs]),
            starts=_ints(starts),
            lengths=_ints([1] * len(decodes) + [length for _, length in chunks]),
            num_decodes=len(decodes),
            sampled=_ints(sampled),
            tokens=_ints(tokens),
            slots=np.concatenate(slots),
            bindings=bindings,
            table_writes=table_writes,
            scorings=scorings,
            shared_prefixes=self._groups,
        )


def _row_changes(runs: list[RunningRequest]) -> tuple[list[Binding], list[TableWrite]]:
    bindings, writes = [], []
    for run in runs:
        if not run.bound:
            bindings.append(Binding(run.row, run.params, np.array(run.sequence.tokens), run.ticket.num_prompt))
        if run.stale_from is not None and run.stale_from < len(run.sequence):
            writes.append(TableWrite(run.row, run.stale_from, run.sequence.slots[run.stale_from :].copy()))
        run.bound, run.stale_from = True, None
    return bindings, writes


def _ints(values: Sequence[int]) -> IntArray:
    return np.array(values, np.int32)
