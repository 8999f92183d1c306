"""Turns the runs that were chosen for a step into the record that a runner executes, and takes their slots."""

from array import array
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from radix.cache import RadixCache, newest_window_slots
from radix.sequence import recurrent_states_of
from radix.sharing import shared_prefixes
from radix.tokens import IntArray, unpack
from runtime.scheduling.chunks import Chunks
from runtime.scheduling.image_spans import feature_positions, inputs_of, overlapping
from runtime.scheduling.speculation import Drafts
from runtime.scheduling.state import RunningRequest
from runtime.scheduling.step import PENDING, Binding, Features, Rollback, Save, Scoring, SharedPrefix, Step, TableWrite

_MIN_SHARED_TOKENS = 64  # for a shorter prefix, an attention pass of its own costs more than it saves


class StepBuilder:
    def __init__(self, cache: RadixCache) -> None:
        self._cache = cache
        self._is_recurrent = bool(cache.checkpoint_slots) and not cache.window
        # Most steps decode the same runs as the one before, so their groups are kept.
        self._grouped_runs: list[RunningRequest] = []
        self._groups: list[SharedPrefix] = []

    def regroup(self) -> None:
        """Call this when a decoding sequence has moved in the tree."""
        self._grouped_runs = []
        self._groups = []

    def build(self, decodes: list[RunningRequest], drafts: Drafts, chunks: Chunks) -> Step:
        """One entry for each decode with no draft, then for each with one, and then for each chunk of a prompt."""
        extends = [(run, 1 + len(draft)) for run, draft in drafts.items()] + chunks
        runs = decodes + [run for run, _ in extends]
        bindings, table_writes = self._update_rows(runs)
        rollbacks = _take_rollbacks(runs) if self._is_recurrent else []
        groups = self._shared_prefixes(decodes)

        starts = [len(run.sequence) for run in runs]
        tokens = array("i", map(_next_input, decodes))
        slots = [self._cache.grow_each([run.sequence for run in decodes])]
        sampled = list(range(len(decodes)))

        saves = []
        for entry, (run, draft) in enumerate(drafts.items(), len(decodes)):
            if self._is_recurrent:
                copies = recurrent_states_of(run.sequence).take_fallbacks(len(draft))
                saves += [Save(token, unpack(copy).copy()) for token, copy in enumerate(copies, len(tokens))]
            tokens.extend([_next_input(run), *draft])
            slots.append(run.sequence.grow(1 + len(draft)))
            sampled += [entry] * (1 + len(draft))

        scorings = []
        features = []
        for entry, (run, length) in enumerate(chunks, len(decodes) + len(drafts)):
            known = run.sequence.tokens
            start = starts[entry]
            end = start + length
            scoring = _scoring(run, entry, start, end, offset=len(tokens))
            if scoring:
                scorings.append(scoring)
            if self._is_recurrent:
                saves += _saves(run, start, end, offset=len(tokens))
            if run.ticket.features:
                features += _features(run, start, end, offset=len(tokens))
            if end == len(known) and end < run.ticket.max_length:
                sampled.append(entry)
            tokens += known[start:end]
            slots.append(run.sequence.grow(length))

        masks: dict[int, bytes] = {}
        for sample, entry in enumerate(sampled):
            if sample and sampled[sample - 1] == entry:
                continue
            run = runs[entry]
            run.num_pending += 1
            if run.ticket.masks:
                num_samples = 1 + len(drafts.get(run, ()))
                masks.update(enumerate(run.ticket.masks[:num_samples], sample))
        return Step(
            rows=_ints([run.row for run in runs]),
            starts=_ints(starts),
            lengths=_ints([1] * len(decodes) + [length for _, length in extends]),
            num_decodes=len(decodes),
            sampled=_ints(sampled),
            tokens=_ints(tokens),
            slots=np.concatenate(slots),
            window_slots=self._window_slots(decodes, extends) if self._cache.window else None,
            bindings=bindings,
            table_writes=table_writes,
            rollbacks=rollbacks,
            scorings=scorings,
            saves=saves,
            features=features,
            masks=masks,
            shared_prefixes=groups,
        )

    def _window_slots(self, decodes: list[RunningRequest], extends: Chunks) -> IntArray:
        grown = [(run.sequence, 1) for run in decodes] + [(run.sequence, length) for run, length in extends]
        return newest_window_slots(self._cache, grown)

    def _shared_prefixes(self, decodes: list[RunningRequest]) -> list[SharedPrefix]:
        if decodes != self._grouped_runs:
            self._grouped_runs = decodes
            self._groups = []
            if len(decodes) > 1:
                for length, entries in shared_prefixes([run.sequence for run in decodes], _MIN_SHARED_TOKENS):
                    self._groups.append(SharedPrefix(length, _ints(entries)))
        return self._groups

    def _update_rows(self, runs: list[RunningRequest]) -> tuple[list[Binding], list[TableWrite]]:
        """What the runner has yet to be told about the rows of these runs. It counts as told from now on."""
        bindings = []
        writes = []
        for run in runs:
            if run.stale_from is None:
                continue
            if not run.bound:
                bindings.append(self._binding(run))
            if run.stale_from < len(run.sequence):
                writes.append(TableWrite(run.row, run.stale_from, run.sequence.slots[run.stale_from :].copy()))
            run.bound = True
            run.stale_from = None
        return bindings, writes

    def _binding(self, run: RunningRequest) -> Binding:
        sequence = run.sequence
        params = replace(run.params, grammar=None)  # the runner gets masks instead, and a grammar can be large
        images = tuple(replace(image, data=b"") for image in run.ticket.request.images)
        binding = Binding(run.row, params, np.array(sequence.tokens), run.ticket.num_prompt, images=images)
        if not self._cache.checkpoint_slots:
            return binding
        state = unpack(recurrent_states_of(sequence).working).copy() if self._is_recurrent else None
        return replace(binding, state=state, resumes_from=sequence.resumes_from.copy() if sequence.hit else None)


def _next_input(run: RunningRequest) -> int:
    return PENDING if run.num_pending else run.sequence.tokens[-1]


def _take_rollbacks(runs: list[RunningRequest]) -> list[Rollback]:
    rollbacks = []
    for run in runs:
        if run.is_rolled_back:
            run.is_rolled_back = False
            rollbacks.append(Rollback(run.row, unpack(recurrent_states_of(run.sequence).working).copy()))
    return rollbacks


def _saves(run: RunningRequest, start: int, end: int, offset: int) -> list[Save]:
    """The checkpoints that a chunk of positions `start` to `end` passes. It lies at `offset` in the step."""
    pending = recurrent_states_of(run.sequence).pending
    passed = sorted(position for position in pending if start < position <= end)
    return [Save(offset + position - 1 - start, unpack(pending[position]).copy()) for position in passed]


def _features(run: RunningRequest, start: int, end: int, offset: int) -> list[Features]:
    """Those that a chunk of positions `start` to `end` needs. It lies at `offset` in the step."""
    features = []
    for image in overlapping(run.ticket.request.images, start, end):
        positions = feature_positions(image)
        first, stop = positions.searchsorted([start, end]).tolist()
        if first < stop:
            values = run.ticket.features[image.digest]
            row_bytes = len(values) // len(positions)
            tokens = positions[first:stop] + (offset - start)
            features.append(Features(tokens, values[first * row_bytes : stop * row_bytes]))
    return features


def _scoring(run: RunningRequest, entry: int, start: int, end: int, offset: int) -> Scoring | None:
    """The prompt logprobs that a chunk of positions `start` to `end` gives. It lies at `offset` in the step."""
    # A token's logprob comes from the logits of the position before it.
    first = max(run.ticket.score_from - 1, start)
    stop = min(run.ticket.num_prompt - 1, end)
    if first >= stop:
        return None
    targets = _ints(run.sequence.tokens[first + 1 : stop + 1])
    return Scoring(entry, offset + first - start, inputs_of(run.ticket.request.images, targets, first + 1))


def _ints(values: Sequence[int]) -> IntArray:
    return np.array(values, np.int32)
