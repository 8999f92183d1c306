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
from radix_kernels.interface import Batch, Heads

MAX_SWEEP_QUERIES = 64
_FEW_QUERIES = 8  # a cut by block needs a partial for each query and block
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


class Plan:
    """Queries and sweeps have the fields that `attention` names. Within a sweep, positions ascend."""

    def __init__(self, batch: Batch, heads: Heads, threads: int) -> None:
        self.heads = heads
        self._num_partials = 0
        self._queries: list[tuple[int, int, int, int]] = []
        self._sweeps: list[tuple[int, int, int, int, int]] = []
        self._even_cuts = threads // math.gcd(threads, heads.num_kv)  # the fewest that give all threads equal work

        rows, starts, lengths = batch.rows.tolist(), batch.starts.tolist(), batch.lengths.tolist()
        grouped: set[int] = set()
        for length, entries in batch.shared_prefixes:
            members = sorted(entries.tolist(), key=starts.__getitem__)
            shared = min(length, starts[members[0]]) // BLOCK
            if shared:
                grouped.update(members)
                first = self._add([(entry, starts[entry]) for entry in members], rows[members[0]], shared)
                for query, entry in enumerate(members, first):
                    self._cut_by_block(rows[entry], query, 1, shared, starts[entry] // BLOCK + 1)
        token = 0
        for entry, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
            if entry not in grouped:
                self._add([(token + i, start + i) for i in range(length)], row, -(-(start + length) // BLOCK))
            token += length
        self.num_tokens = token
        queries, sweeps = np.array(self._queries, np.int32), np.array(self._sweeps, np.int32)
        partials = torch.empty(self._num_partials * heads.num_query * partial_floats(heads.size), dtype=torch.float32)
        self._memory = batch, queries, sweeps, partials
        assert batch.table.dtype == torch.int32 and batch.table.stride(1) == 1
        self.words = Words(
            *varying(
                address(batch.positions, torch.int32),
                address(batch.slots, torch.int32),
                batch.table.data_ptr(),
                batch.table.stride(0),
                queries.ctypes.data,
                sweeps.ctypes.data,
                len(sweeps),
                len(sweeps) * heads.num_kv,
                partials.data_ptr(),
            )
        )

    def _add(self, tokens: list[tuple[int, int]], row: int, blocks: int) -> int:
        """Take (token, position) pairs over the first `blocks` blocks of a row. Return the index of the first query."""
        first, count = len(self._queries), len(tokens)
        lead = 1 if count <= _FEW_QUERIES else blocks
        for token, position in tokens:
            self._queries.append((token, position, self._num_partials, lead))
            self._num_partials += 1 + max(position // BLOCK + 1 - lead, 0)
        if count <= _FEW_QUERIES:
            self._cut_by_block(row, first, count, 0, blocks)
        else:
            cuts = min(-(-count // (MAX_SWEEP_QUERIES * self._even_cuts)) * self._even_cuts, count // 2)
            edges = [first + count * cut // cuts for cut in range(cuts + 1)]
            self._sweeps += [(row, low, high - low, 0, blocks) for low, high in pairwise(edges)]
        return first

    def _cut_by_block(self, row: int, query: int, count: int, first: int, end: int) -> None:
        for block in range(first, end, _BLOCKS_PER_SWEEP):
            self._sweeps.append((row, query, count, block, min(block + _BLOCKS_PER_SWEEP, end)))
