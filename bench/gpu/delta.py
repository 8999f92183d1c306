"""One recurrent layer, on states whose slots are shuffled one by one: the four kernels of the gated delta rule."""

import math

import numpy as np
import torch
from torch import Tensor

from bench.gpu.card import Card, Work
from bench.gpu.cases import Case, compare
from radix_kernels.interface import Backend, Batch, DeltaHeads, DeltaRule, Heads, Plan, States
from radix_kernels.reference_pool import DeltaState, read_state

_CELL_SIZE = 256
_NUM_PLANES = 8


class Delta(Case):
    """Each of `num_rows` sequences goes on from a random state by `new` tokens.

    With `far`, the last plane lies more than 2^31 float32 into the pool.
    """

    def __init__(self, card: Card, *, heads: DeltaHeads, num_rows: int, new: int, far: bool = False) -> None:
        self._card = card
        self._backend = card.backend()
        self._num_rows = num_rows
        self._new = new
        self.rule = DeltaRule(
            heads=heads,
            conv=card.random(heads.conv_width, heads.conv_channels, dtype=torch.float32) / 2,
            decay_rate=torch.logspace(-3, 0, heads.num_value, device=card.device),  # memories of 1 to 1,000 tokens
            decay_bias=card.random(heads.num_value, dtype=torch.float32),
            gain=card.random(heads.value_size, dtype=torch.float32),
            eps=1e-6,
            first_cell=0,
        )
        self.projected = card.random(num_rows * new, heads.conv_channels + heads.num_value * (heads.value_size + 2))

        cell_bytes = _CELL_SIZE * card.dtype.itemsize
        num_cells = heads.matrix_cells(cell_bytes) + heads.conv_cells(_CELL_SIZE)
        num_slots = 2 * num_rows * math.ceil(num_cells / _NUM_PLANES)  # the second half is for the reference
        first = 4 * 2**31 // ((_NUM_PLANES - 1) * cell_bytes) if far else 0
        self._table = first + card.shuffled(num_slots).view(2 * num_rows, -1)
        self._pool = card.launcher.empty(_NUM_PLANES, first + num_slots, _CELL_SIZE)
        self._pool[:, first:].normal_()  # two random bfloat16 also make a random float32
        self._plan = self._plan_for(self._backend, first_row=0)

    def run(self) -> Tensor:
        return self._backend.delta_rule(self.projected, self.rule, self._pool, self._plan)

    def expected(self) -> Tensor:
        """What the next `run` should return. The states after it go to other rows."""
        reference = self._card.reference()
        plan = self._plan_for(reference, first_row=self._num_rows)
        return reference.delta_rule(self.projected.float(), self.rule, self._pool, plan)

    def states(self, first_row: int = 0) -> DeltaState:
        """Those of all sequences, stacked."""
        rows = self._table[first_row : first_row + self._num_rows]
        states = [read_state(self._pool, slots, self.rule) for slots in rows]
        return DeltaState(*map(torch.stack, zip(*states, strict=True)))

    def check(self) -> float:
        expected = self.expected()
        error = compare(self.run(), expected, 0.01)
        return max(error, *map(compare, self.states(), self.states(self._num_rows)))

    def work(self) -> dict[str, Work]:
        heads = self.rule.heads
        num_tokens = len(self.projected)
        itemsize = self.projected.itemsize
        recent_bytes = self._num_rows * (heads.conv_width - 1) * heads.conv_channels * itemsize
        outputs = heads.num_value * heads.value_size
        elements = heads.key_size * outputs  # of one sequence's matrices
        recur_bytes = 4 * (2 * self._num_rows * elements + num_tokens * (heads.conv_channels + outputs))
        return {
            "convolve": Work(recent_bytes + num_tokens * heads.conv_channels * (itemsize + 4)),
            "keep_inputs": Work(2 * recent_bytes),
            # Each element takes four multiply-adds: the decay, the product with k, the update and the product with q.
            "recur": Work(recur_bytes, float32_flops=8 * num_tokens * elements),
        }

    def _plan_for(self, backend: Backend, first_row: int) -> Plan:
        sources = np.arange(self._num_rows, dtype=np.int32)
        states = States(self._table, sources, saves=np.full(len(self.projected), -1, np.int32))
        unused = self._table.new_zeros(len(self.projected))  # only attention needs slots and positions
        lengths = np.full_like(sources, self._new)
        batch = Batch(unused[None], unused, unused, first_row + sources, 0 * sources, lengths, 0, states=states)
        return backend.plan(batch, Heads(1, 1, _CELL_SIZE))
