"""Cuts a step's attention into sweeps, once for all layers. The cut changes the speed, and never a bit of the result.

Many queries over the same keys (a prompt, or a large group on a shared prefix) are cut by query. Few queries are cut
by block, so that one long sequence still keeps every thread busy.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from radix_kernels.cpu.attention import BLOCK, partial_floats
from radix_kernels.cpu.memory import address
from radix_kernels.cpu.recording import varying
from radix_kernels.cpu.states import cut_into_runs
from radix_kernels.interface import Batch, Heads

MAX_SWEEP_QUERIES = 64
_FEW_QUERIES = 8  # more would take too much memory, since a cut by block keeps a partial for each query and block
_BLOCKS_PER_SWEEP = 4


class Words(NamedTuple):
    """All that a task takes from a plan: addresses and counts."""

    positions: int
    slots: int
    table: int
    table_stride: int
    queries: int
    sweeps: int
    num_sweeps: int
    sweep_items: int
    partials: int
    # Only with recurrent layers:
    state_table: int = 0
    state_slots: int = 0
    runs: int = 0
    num_runs: int = 0


class Plan:
    """Queries and sweeps have the fields that `attention` names. Within a sweep, positions ascend."""

    def __init__(self, batch: Batch, heads: Heads, threads: int) -> None:
        self.heads = heads
        self._num_partials = 0
        self._queries: list[tuple[int, int, int, int]] = []
        self._sweeps: list[tuple[int, int, int, int, int]] = []
        # Each sweep is an item for each KV head. This is the fewest sweeps whose items the threads can share evenly.
        self._even_cuts = threads // math.gcd(threads, heads.num_kv)

        rows = batch.rows.tolist()
        starts = batch.starts.tolist()
        grouped: set[int] = set()
        for length, entries in batch.shared_prefixes:
            members = sorted(entries.tolist(), key=starts.__getitem__)
            shared_blocks = min(length, starts[members[0]]) // BLOCK
            if shared_blocks:
                grouped.update(members)
                self._add_group(members, rows, starts, shared_blocks)
        token = 0
        for entry, length in enumerate(batch.lengths.tolist()):
            if entry not in grouped:
                start = starts[entry]
                tokens = [(token + i, start + i) for i in range(length)]
                self._add_queries(tokens, rows[entry], math.ceil((start + length) / BLOCK))
            token += length
        self.num_tokens = token

        queries = np.array(self._queries, np.int32)
        sweeps = np.array(self._sweeps, np.int32)
        partials = torch.empty(self._num_partials * heads.num_query * partial_floats(heads.size), dtype=torch.float32)
        self._memory = batch, queries, sweeps, partials  # tasks hold only addresses, so this keeps the memory alive
        assert batch.table.dtype == torch.int32 and batch.table.stride(1) == 1
        words = [
            address(batch.positions, torch.int32),
            address(batch.slots, torch.int32),
            batch.table.data_ptr(),
            batch.table.stride(0),
            queries.ctypes.data,
            sweeps.ctypes.data,
            len(sweeps),
            len(sweeps) * heads.num_kv,
            partials.data_ptr(),
        ]
        if states := batch.states:
            self._runs = cut_into_runs(batch, states)
            words += address(states.table, torch.int32), states.table.shape[1], self._runs.ctypes.data, len(self._runs)
        self.words = Words(*varying(*words))

    def _add_group(self, members: list[int], rows: list[int], starts: list[int], shared_blocks: int) -> None:
        """Decode entries read their shared blocks together, and then each reads the rest of its keys alone."""
        first = len(self._queries)
        tokens = [(entry, starts[entry]) for entry in members]  # a decode entry's number is also its token's
        self._add_queries(tokens, rows[members[0]], shared_blocks)
        for query, entry in enumerate(members, first):
            self._cut_by_block(rows[entry], query, 1, shared_blocks, starts[entry] // BLOCK + 1)

    def _add_queries(self, tokens: list[tuple[int, int]], row: int, blocks: int) -> None:
        """Add a query for each (token, position), and sweeps that take them over the first `blocks` blocks of a row."""
        first = len(self._queries)
        count = len(tokens)
        is_few = count <= _FEW_QUERIES
        leading_blocks = 1 if is_few else blocks
        for token, position in tokens:
            self._queries.append((token, position, self._num_partials, leading_blocks))
            later_blocks = max(position // BLOCK + 1 - leading_blocks, 0)
            self._num_partials += 1 + later_blocks
        if is_few:
            self._cut_by_block(row, first, count, 0, blocks)
        else:
            self._cut_by_query(row, first, count, blocks)

    def _cut_by_query(self, row: int, query: int, count: int, blocks: int) -> None:
        rounds = math.ceil(count / (MAX_SWEEP_QUERIES * self._even_cuts))
        cuts = min(rounds * self._even_cuts, count // 2)
        edges = [query + count * cut // cuts for cut in range(cuts + 1)]
        self._sweeps += [(row, low, high - low, 0, blocks) for low, high in pairwise(edges)]

    def _cut_by_block(self, row: int, query: int, count: int, first: int, end: int) -> None:
        for block in range(first, end, _BLOCKS_PER_SWEEP):
            self._sweeps.append((row, query, count, block, min(block + _BLOCKS_PER_SWEEP, end)))
