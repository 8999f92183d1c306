"""Cuts a step's attention into sweeps, once for all layers. The cut changes the speed, and never a bit of the result.

Many queries over the same keys (a prompt, or a large group on a shared prefix) are cut by query. Few queries are cut
by block, so that one long sequence still keeps every thread busy.
"""

import math
from itertools import pairwise

import numpy as np

from radix_kernels.cpu.attention import BLOCK
from radix_kernels.interface import Batch, Heads

MAX_SWEEP_QUERIES = 64
_FEW_QUERIES = 8  # a cut by block needs a partial for each query and block
_BLOCKS_PER_SWEEP = 4


class Plan:
    """`queries` and `sweeps` have the fields that `attention` names. Within a sweep, positions ascend."""

    def __init__(self, batch: Batch, heads: Heads, threads: int) -> None:
        self.batch, self.heads = batch, heads
        self.num_partials = 0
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
        self.queries = np.array(self._queries, np.int32)
        self.sweeps = np.array(self._sweeps, np.int32)

    def _add(self, tokens: list[tuple[int, int]], row: int, blocks: int) -> int:
        """Take (token, position) pairs over the first `blocks` blocks of a row. Return the index of the first query."""
        first, count = len(self._queries), len(tokens)
        lead = 1 if count <= _FEW_QUERIES else blocks
        for token, position in tokens:
            self._queries.append((token, position, self.num_partials, lead))
            self.num_partials += 1 + max(position // BLOCK + 1 - lead, 0)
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
