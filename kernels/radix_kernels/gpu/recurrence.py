"""Plans a step's recurrent layers on the host, and launches the kernels of `delta`.

A *stop* is a place where an entry's state is stored: after each token that is saved, and at its end. The entry's own
row is its last stop, so its source is intact until then.

As for attention, the kernels learn all this from one int32 array and nothing from their launch, so a CUDA graph can
replay any step.

    header   number of tokens without the padding, number of entries, where they start, where the stops start
    token    the first token of its entry, that entry's source row
    entry    first token, source row (-1: none), first stop, end stop
    stop     end token, row
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from radix_kernels.gpu import delta, tiles
from radix_kernels.gpu.launcher import Launcher
from radix_kernels.interface import Batch, DeltaRule, States


def max_plan_size(num_tokens: int) -> int:
    """Each token may be an entry of its own, and be saved too."""
    per_token = delta.TOKEN_FIELDS + delta.ENTRY_FIELDS + 2 * delta.STOP_FIELDS
    return int((delta.HEADER_FIELDS + per_token * num_tokens).value)


def plan_stops(batch: Batch, states: States) -> NDArray[np.int32]:
    ends = batch.lengths.cumsum()
    firsts = ends - batch.lengths
    tokens = np.stack([firsts, states.sources], 1).repeat(batch.lengths, 0)

    saved = np.flatnonzero(states.saves >= 0)
    stops = np.stack([np.concatenate([saved + 1, ends]), np.concatenate([states.saves[saved], batch.rows])], 1)
    stops = stops[np.argsort(stops[:, 0], kind="stable")]  # a save of an entry's last token stays before its end
    first_stops = np.searchsorted(stops[:, 0], firsts, "right")
    end_stops = np.searchsorted(stops[:, 0], ends, "right")
    entries = np.stack([firsts, states.sources, first_stops, end_stops], 1)
    entries = entries[np.argsort(-batch.lengths, kind="stable")]  # the longest must start first, since it ends last

    entries_start = delta.HEADER_FIELDS.value + tokens.size
    header = [len(tokens), len(entries), entries_start, entries_start + entries.size]
    return np.concatenate([header, tokens.ravel(), entries.ravel(), stops.ravel()], dtype=np.int32)


class Recurrence(NamedTuple):
    """The recurrent layers of one step."""

    launcher: Launcher
    plan: Tensor  # the result of `plan_stops`, on the device
    table: Tensor  # `States.table`

    def run(self, projected: Tensor, rule: DeltaRule, pool: Tensor) -> Tensor:
        assert projected.stride(1) == 1 and all(tensor.is_contiguous() for tensor in (rule.conv, pool[0], self.table))
        conv_cell = rule.first_cell + rule.heads.matrix_cells(pool.shape[2] * pool.itemsize)
        qkv, gates = self._convolve(projected, rule, pool, conv_cell)
        self._keep_inputs(projected, rule, pool, conv_cell)
        outputs = self._recur(qkv, gates, rule, pool.view(torch.float32))
        return self._gated_norm(outputs, projected[:, rule.heads.conv_channels :], rule)

    def _convolve(self, projected: Tensor, rule: DeltaRule, pool: Tensor, first_cell: int) -> tuple[Tensor, Tensor]:
        heads = rule.heads
        num_tokens = len(projected)
        qkv = projected.new_empty(num_tokens, heads.conv_channels, dtype=torch.float32)
        gates = qkv.new_empty(num_tokens, heads.num_value, 2)
        block_tokens = 8
        self.launcher.launch(
            delta.convolve,
            (cdiv(num_tokens, block_tokens), 2 * heads.num_key + heads.num_value),
            *(projected, rule.conv, rule.decay_rate, rule.decay_bias, qkv, gates),
            **self._states(pool, first_cell),
            ROW_STRIDE=projected.stride(0),
            WIDTH=heads.conv_width,
            NUM_KEY=heads.num_key,
            NUM_VALUE=heads.num_value,
            KEY_SIZE=heads.key_size,
            VALUE_SIZE=heads.value_size,
            BLOCK_TOKENS=block_tokens,
            BLOCK_SIZE=next_power_of_2(max(heads.key_size, heads.value_size)),
        )
        return qkv, gates

    def _keep_inputs(self, projected: Tensor, rule: DeltaRule, pool: Tensor, first_cell: int) -> None:
        heads = rule.heads
        block_channels = 256
        self.launcher.launch(
            delta.keep_inputs,
            self._entry_grid(cdiv(heads.conv_channels, block_channels), len(projected)),
            projected,
            **self._states(pool, first_cell),
            ROW_STRIDE=projected.stride(0),
            WIDTH=heads.conv_width,
            CHANNELS=heads.conv_channels,
            BLOCK_WIDTH=next_power_of_2(heads.conv_width),
            BLOCK_CHANNELS=block_channels,
        )

    def _recur(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, pool: Tensor) -> Tensor:
        heads = rule.heads
        outputs = qkv.new_empty(len(qkv), heads.num_value * heads.value_size)
        columns = math.gcd(tiles.state_columns(self.launcher.chip), heads.value_size, pool.shape[2])
        self.launcher.launch(
            delta.recur,
            self._entry_grid(outputs.shape[1] // columns, len(qkv)),
            *(qkv, gates, outputs),
            **self._states(pool, rule.first_cell),
            NUM_KEY=heads.num_key,
            NUM_VALUE=heads.num_value,
            KEY_SIZE=heads.key_size,
            VALUE_SIZE=heads.value_size,
            BLOCK_KEYS=next_power_of_2(heads.key_size),
            COLUMNS=columns,
            STAGES=4,
            num_warps=1,  # so that the sums over the keys need no barrier
        )
        return outputs

    def _gated_norm(self, outputs: Tensor, z: Tensor, rule: DeltaRule) -> Tensor:
        heads = rule.heads
        out = torch.empty_like(outputs, dtype=z.dtype)
        block_heads = 8
        self.launcher.launch(
            delta.gated_norm,
            (len(out), cdiv(heads.num_value, block_heads)),
            *(outputs, z, rule.gain, out, rule.eps),
            ROW_STRIDE=z.stride(0),
            NUM_VALUE=heads.num_value,
            VALUE_SIZE=heads.value_size,
            BLOCK_HEADS=block_heads,
            BLOCK_SIZE=next_power_of_2(heads.value_size),
        )
        return out

    def _states(self, pool: Tensor, first_cell: int) -> dict[str, object]:
        """The arguments by which a kernel finds one part of a layer's states."""
        return {
            "plan": self.plan,
            "pool": pool,
            "table": self.table,
            "first_cell": first_cell,
            "plane_stride": pool.stride(0),
            "S": self.table.shape[1],
            "CELL": pool.shape[2],
        }

    def _entry_grid(self, programs_per_entry: int, num_tokens: int) -> tuple[int, int]:
        """A graph does not know the number of entries. So this fills the chip, and programs loop if there are more."""
        chip_programs = self.launcher.chip.num_processors * tiles.MOST_RESIDENT_PROGRAMS
        return programs_per_entry, min(num_tokens, cdiv(chip_programs, programs_per_entry))
