"""Runs the scheduler's steps on a model: the KV pool, each row's slots, and the token that each row sampled last.

`launch` never waits for the device, and its host work is whole-array arithmetic. Only the function that it returns
reads results back.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radix.tokens import IntArray
from radix_kernels.interface import Batch, Plan, Windows
from runtime.execution.graphs import Graphs
from runtime.execution.images import ImageTable
from runtime.execution.logprobs import finite, pick_logprobs
from runtime.execution.mover import PoolMover
from runtime.execution.overflow import OverflowCheck, tokens_to_check
from runtime.execution.rope_rows import count_spare_rows
from runtime.execution.sampler import Sampler
from runtime.execution.states import StateTable
from runtime.execution.transfer import download, upload_ints
from runtime.execution.windows import WindowTable
from runtime.model.place import WHOLE
from runtime.model.transformer import Transformer
from runtime.scheduling.request import Logprob
from runtime.scheduling.step import PENDING, RunnerInfo, Step, StepResult

_SCORED_LOGITS = 2**23  # prompt logprobs are computed for so many logits at a time


class ModelRunner:
    def __init__(self, model: Transformer, info: RunnerInfo) -> None:
        limits = info.limits
        device = model.backend.device
        decoder = model.config.decoder
        self.model = model
        self.info = info
        self.device = device
        self.pool = model.new_pool(limits.capacity + 1, info.kv_dtype)  # the last slot is scratch, for padding
        self.mover = PoolMover(self.pool)
        self.graphs: Graphs | None = None
        rope_tables = model.rope_tables(limits.context_length, spare_rows=count_spare_rows(decoder, limits))

        # What is kept for each row.
        self.table = torch.zeros(limits.max_rows, limits.context_length, dtype=torch.int32, device=device)
        self.state_table = StateTable(limits, device) if limits.state_slots else None
        self.window_table = WindowTable(limits, device) if limits.window else None
        self.image_table = ImageTable(decoder, limits, rope_tables)
        self.last_tokens = torch.zeros(limits.max_rows, dtype=torch.int32, device=device)
        fused_draw = getattr(model.backend, "draw", None)
        self.sampler = Sampler(limits.max_rows, limits.context_length, model.config.vocab_size, device, fused_draw)

        memories = model.memories(self.pool)

        # This closure must not refer to the runner: a cycle would keep its pool alive until a collection.
        def forward(tokens: Tensor, plan: Plan, keep: Tensor | None = None, **extras: Any) -> Tensor:
            return model.forward(tokens, rope_tables, memories, plan, keep, **extras)

        self._forward_some = forward
        self._forward_all: Callable[[Tensor, Plan], Tensor] = forward
        # A step that keeps every token always makes the same calls, which a back end may record once and replay.
        # Not so on several ranks: a replay would leave out the collectives between the kernels.
        replayable = getattr(model.backend, "replayable", None)
        if replayable and model.place == WHOLE:
            self._forward_all = replayable(forward)

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], StepResult]:
        step = self.image_table.with_inputs(step)
        ends = step.lengths.cumsum()  # of each entry, among the step's tokens
        self._write_table(step)
        if not self.model.place.is_last:  # an earlier stage of a pipeline has no states to sample or to check
            self._forward(step, ends, keep=ends[:0])
            read_nothing = self._end_of_step()
            return lambda: StepResult(read_nothing())
        for binding in step.bindings:
            self.sampler.bind(binding)

        # Three kinds of tokens need their final states. Each is named by its place in the step.
        distances = step.sample_distances
        sampling = ends[step.sampled] - 1 - distances
        checked_entries, checked = tokens_to_check(step, ends, self.model.config.decoder.window)
        scored = [scoring.first + np.arange(len(scoring.targets)) for scoring in step.scorings]
        states = self._forward(step, ends, keep=np.concatenate([sampling, checked, *scored]))
        sizes = [len(sampling), len(checked), sum(map(len, scored))]
        sampling_states, checked_states, scored_states = states.split_with_sizes(sizes)

        check = OverflowCheck(self.info)
        if len(checked):
            check.add(checked_entries, checked_states)
        if distances.any():
            self._assume_drafts(step, sampling, distances > 0)
        read_sampled = self._sample(step, sampling_states, check)
        read_scores = self._score(step, scored_states, check) if step.scorings else list
        return lambda: StepResult(*read_sampled(), read_scores(), check.failures())

    @torch.inference_mode()
    def use_graphs(self) -> None:
        """From now on, pad short steps and replay them. Without a GPU they are only padded."""
        limits = self.info.limits
        self.graphs = Graphs(self.model, self._forward_all, limits.capacity, limits.step_tokens, limits.window_slots)
        if self.device.type == "cuda":
            state_table = self.state_table.slots if self.state_table else None
            window_table = self.window_table.slots if self.window_table else None
            self.graphs.capture(self.table, state_table, window_table)

    def _write_table(self, step: Step) -> None:
        """Enter the slots that rows have got from the cache."""
        if step.table_writes:
            uploaded = upload_ints(self.device, *(write.slots for write in step.table_writes))
            for write, slots in zip(step.table_writes, uploaded, strict=True):
                self.table[write.row, write.start : write.start + len(slots)] = slots

    def _forward(self, step: Step, ends: IntArray, keep: IntArray) -> Tensor:
        """Run the model, and return the final states of the tokens whose places in the step are in `keep`."""
        # A token's position is its place in the step, shifted by an amount that is the same for its whole entry.
        shifts = step.starts + step.lengths - ends
        host_positions = np.arange(ends[-1]) + shifts.repeat(step.lengths)
        host_rows = step.rows.repeat(step.lengths)
        tokens, rows, positions, slots, kept = upload_ints(
            self.device, step.tokens, host_rows, host_positions, step.slots, keep
        )
        self.table[rows, positions] = slots
        if (step.tokens == PENDING).any():
            tokens = torch.where(tokens == PENDING, self.last_tokens[rows], tokens)
        batch = Batch(
            table=self.table,
            positions=self.image_table.rope_rows(step, host_positions, positions),
            slots=slots,
            rows=step.rows,
            starts=step.starts,
            lengths=step.lengths,
            num_decodes=step.num_decodes,
            shared_prefixes=[(group.length, group.entries) for group in step.shared_prefixes],
            states=self.state_table.prepare(step) if self.state_table else None,
            windows=self.window_table.prepare(step, rows, positions) if self.window_table else None,
            last_visible=self.image_table.last_visible(step, host_positions),
        )

        features = self.image_table.features(step, self.device)  # no graph or recording has a place for them
        keeps_all = len(step.sampled) == len(keep) == len(tokens)
        if self.graphs and not features and len(tokens) <= self.graphs.sizes[-1]:
            states = self.graphs.run(tokens, batch)
            return states if keeps_all else states[kept]
        plan = self.model.plan(batch)
        if keeps_all and not features:
            return self._forward_all(tokens, plan)
        kept_batch = None
        if self.model.ends_with_readers:
            kept_batch = _part_of(batch, keep, kept, host_rows[keep], host_positions[keep])
        return self._forward_some(tokens, plan, keep=kept, kept_batch=kept_batch, features=features)

    def _end_of_step(self) -> Callable[[], list[int]]:
        """For a step that samples nothing. Its result must still wait for the device, as its KV is published next."""
        return download(self.last_tokens[:0])

    def _assume_drafts(self, step: Step, sampling_tokens: IntArray, is_drafted: NDArray[np.bool_]) -> None:
        """A drafted token is the input that follows the one whose sample it guesses."""
        rows = step.rows[step.sampled[is_drafted]]
        self.sampler.assume(rows, step.sample_positions[is_drafted], step.tokens[sampling_tokens[is_drafted] + 1])

    def _sample(
        self, step: Step, states: Tensor, check: OverflowCheck
    ) -> Callable[[], tuple[list[int], dict[int, Logprob]]]:
        entries = step.sampled
        if not len(entries):
            read_nothing = self._end_of_step()
            return lambda: (read_nothing(), {})
        rows = step.rows[entries]
        logits = self.model.logits(states)
        check.add(entries, logits)
        tokens, read_logprobs = self.sampler.sample(logits, rows, step.sample_positions, step.masks)
        self.last_tokens[upload_ints(self.device, rows)] = tokens  # after a draft it is any of them, and is never read
        read_tokens = download(tokens)
        return lambda: (read_tokens(), read_logprobs())

    def _score(self, step: Step, states: Tensor, check: OverflowCheck) -> Callable[[], list[list[Logprob]]]:
        """Scorings that want as many alternatives go through the head together, since after a hit each is short."""
        size = max(1, _SCORED_LOGITS // self.model.config.vocab_size)
        reads = []
        for num_top, group in groupby(step.scorings, lambda each: self.sampler.num_top_logprobs(step.rows[each.entry])):
            scorings = list(group)
            entries = np.concatenate([np.full(len(each.targets), each.entry, np.int32) for each in scorings])
            (tokens,) = upload_ints(self.device, np.concatenate([each.targets for each in scorings]))
            own_states = states[: len(entries)]
            states = states[len(entries) :]
            for first in range(0, len(entries), size):
                part = slice(first, first + size)
                logits = self.model.logits(own_states[part])
                check.add(entries[part], logits)
                reads.append(pick_logprobs(finite(logits).log_softmax(1), tokens[part], num_top))

        def read_scores() -> list[list[Logprob]]:
            logprobs = (logprob for read in reads for logprob in read())
            return [list(islice(logprobs, len(scoring.targets))) for scoring in step.scorings]

        return read_scores


def _part_of(batch: Batch, keep: IntArray, kept: Tensor, rows: IntArray, positions: IntArray) -> Batch:
    """The batch of the kept tokens, which have these rows and positions. They begin with all the decodes.

    `keep` and `kept` are their places in the step, on the host and on the device.
    """
    begins_entry = (np.diff(rows, prepend=-1) != 0) | (np.diff(positions, prepend=-1) != 1)
    firsts = np.flatnonzero(begins_entry)
    return replace(
        batch,
        positions=batch.positions[kept],
        slots=batch.slots[kept],
        rows=rows[firsts],
        starts=positions[firsts].astype(np.int32),
        lengths=np.diff(firsts, append=len(rows)).astype(np.int32),
        windows=Windows(batch.windows.table, batch.windows.slots[kept]) if batch.windows else None,
        last_visible=None if batch.last_visible is None else batch.last_visible[keep],
    )
