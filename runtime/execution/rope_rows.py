"""Gives a row of the RoPE table to a token that has three positions: one in time, one by row and one by column.

The kernels look up one row for each token. Where the three positions are equal, that is the ordinary row. For any other
token, a spare row is filled in which each pair's angle is copied from the ordinary row of that pair's axis. Nothing is
computed anew, so the bits do not depend on the step.
"""

import numpy as np
from torch import Tensor

from radix.tokens import IntArray
from runtime.execution.transfer import upload_ints
from runtime.model.decoder import Decoder
from runtime.model.layers.rope import RopeTables
from runtime.scheduling.step import Limits


def count_spare_rows(decoder: Decoder, limits: Limits) -> int:
    return limits.step_tokens if decoder.pair_axes else 0


class RopeRows:
    def __init__(self, tables: RopeTables, pair_axes: tuple[int, ...], context_length: int) -> None:
        """The rows from `context_length` on are the spare ones."""
        assert tables.query_scales is None
        angles = tables.angles
        self._angles = angles
        self._first_spare = context_length
        # The pairs that do not turn have the same angle in every row.
        (self._pair_axes,) = upload_ints(angles.device, np.pad(pair_axes, (0, angles.shape[2] - len(pair_axes))))

    def prepare(self, positions: IntArray) -> Tensor:
        """[T, 3] -> [T]. It overwrites the spare rows of the step before, which runs first on the device."""
        rows = positions[:, 0].copy()
        mixed = np.flatnonzero((positions != rows[:, None]).any(axis=1))
        rows[mixed] = self._first_spare + np.arange(len(mixed))
        device_rows, by_axis = upload_ints(self._angles.device, rows, positions[mixed].flatten())
        if len(mixed):
            by_pair = by_axis.view(-1, 1, 3)[:, :, self._pair_axes].long()
            spare = self._angles.narrow(0, self._first_spare, len(mixed))
            spare.copy_(self._angles.gather(0, by_pair.expand_as(spare)))
        return device_rows
