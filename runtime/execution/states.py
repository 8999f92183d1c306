"""Tells the recurrent layers in which slots each entry of a step finds its state, and where copies of it go."""

import numpy as np
import torch

from radix_kernels.interface import States
from runtime.execution.transfer import upload_ints
from runtime.scheduling.step import MAX_SAVES, Limits, Step


class StateTable:
    """A row of slots for each running request's state, then rows for the checkpoints that one step reads or writes.

    The table never moves, so that a graph or a recording of one step serves every later one.
    """

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._first_checkpoint_row = limits.max_rows
        most_saves = min(MAX_SAVES * limits.max_rows, limits.step_tokens)
        shape = 2 * limits.max_rows + most_saves, limits.checkpoint_slots
        scratch_slot = limits.capacity
        self.slots = torch.full(shape, scratch_slot, dtype=torch.int32, device=device)

    def prepare(self, step: Step) -> States:
        """Write the step's changes to the table. Nothing is read from the slots of a state that begins in this step."""
        sources = np.where(step.starts == 0, -1, step.rows).astype(np.int32)
        saves = np.full(len(step.tokens), -1, np.int32)
        slots_by_row = {rollback.row: rollback.slots for rollback in step.rollbacks}
        checkpoint_row = self._first_checkpoint_row
        for binding in step.bindings:
            (entry,) = np.flatnonzero(step.rows == binding.row)
            assert binding.state is not None
            slots_by_row[binding.row] = binding.state
            if step.starts[entry]:
                assert binding.resumes_from is not None
                slots_by_row[checkpoint_row] = binding.resumes_from
                sources[entry] = checkpoint_row
                checkpoint_row += 1
        for row, save in enumerate(step.saves, checkpoint_row):
            slots_by_row[row] = save.slots
            saves[save.token] = row
        if slots_by_row:
            rows = np.array(list(slots_by_row))
            device_rows, slots = upload_ints(self.slots.device, rows, np.concatenate(list(slots_by_row.values())))
            self.slots[device_rows] = slots.view(len(rows), -1)
        return States(self.slots, sources, saves)
