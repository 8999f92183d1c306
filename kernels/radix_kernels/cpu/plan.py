"""Cuts a step's attention into sweeps, once for each kind of heads. The cut changes the speed, and never a bit.

Many queries over the same keys (a prompt, or a large group on a shared prefix) are cut by query. Few queries (a decode,
or a draft) stay together, so that their keys are read once. Unless there are KV heads enough for all threads, they
are cut by block, so that one long sequence still keeps every thread busy.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from radix_kernels.cpu.attention import BLOCK, partial_floats
from radix_kernels.cpu.memory import address
from radix_kernels.cpu.recording import Varying, varying
from radix_kernels.cpu.states import cut_into_runs
from radix_kernels.interface import AttentionLayer, Batch, Heads

MAX_SWEEP_QUERIES = 64
# A token and a draft of 15. More would take much memory: a cut by block keeps a partial for each query and block.
_FEW_QUERIES = 16
_ENOUGH_ITEMS = 4  # for each thread, to share a task evenly
_BLOCKS_PER_SWEEP = 4


class SlotWords(NamedTuple):
    """Where one kind of layer finds its KV. The table is [rows, slots_per_token, ring]."""

    slots: int
    slots_per_token: int
    table: int
    table_stride: int
    ring: int


class SweepWords(NamedTuple):
    queries: int
    sweeps: int
    num_sweeps: int
    items: int
    partials: int


class StateWords(NamedTuple):
    table: int
    state_slots: int
    runs: int
    num_runs: int


class Plan:
    """All that tasks take from a step, as addresses and counts. `words` lists them all, for a replay."""

    def __init__(self, batch: Batch, kinds: Sequence[Heads], threads: int) -> None:
        self.num_tokens = sum(batch.lengths.tolist())
        self.default_layer = AttentionLayer(heads=kinds[0])
        self.words: list[Varying] = []
        self._memory: list[object] = [batch]  # tasks hold only addresses, so this keeps the memory alive
        (self.positions,) = self._vary(address(batch.positions, torch.int32))
        self.sweeps = {heads: self._sweep_words(batch, heads, threads) for heads in kinds}

        table = batch.table
        assert table.dtype == torch.int32 and table.stride(1) == 1
        slots = address(batch.slots, torch.int32)
        self.own_slots = SlotWords(*self._vary(slots, 1, table.data_ptr(), table.stride(0), table.shape[1]))
        self.window_slots: SlotWords | None = None
        if windows := batch.windows:
            _, per_token, ring = windows.table.shape
            assert ring % BLOCK == 0
            slots = address(windows.slots, torch.int32)
            rings = address(windows.table, torch.int32), per_token * ring, ring
            self.window_slots = SlotWords(*self._vary(slots, per_token, *rings))
        self.states: StateWords | None = None
        if states := batch.states:
            runs = cut_into_runs(batch, states)
            self._memory.append(runs)
            rows = address(states.table, torch.int32), states.table.shape[1]
            self.states = StateWords(*self._vary(*rows, runs.ctypes.data, len(runs)))

    def slots_of(self, layer: AttentionLayer) -> SlotWords:
        slots = self.own_slots if layer.first_head is None else self.window_slots
        assert slots
        return slots

    def _vary(self, *values: int) -> list[Varying]:
        words = varying(values, len(self.words))
        self.words += words
        return words

    def _sweep_words(self, batch: Batch, heads: Heads, threads: int) -> SweepWords:
        cut = _Cut(batch, heads, threads)
        queries = np.array(cut.queries, np.int32)
        sweeps = np.array(cut.sweeps, np.int32)
        partials = torch.empty(cut.num_partials * heads.num_query * partial_floats(heads.size), dtype=torch.float32)
        self._memory += queries, sweeps, partials
        counts = len(sweeps), len(sweeps) * heads.num_kv
        return SweepWords(*self._vary(queries.ctypes.data, sweeps.ctypes.data, *counts, partials.data_ptr()))


class _Cut:
    """Queries and sweeps have the fields that `attention` names. Along a sweep, no first or last key decreases."""

    def __init__(self, batch: Batch, heads: Heads, threads: int) -> None:
        self.num_partials = 0
        self.queries: list[tuple[int, int, int, int, int]] = []
        self.sweeps: list[tuple[int, int, int, int, int]] = []
        self._window = heads.window
        # Each sweep is an item for each KV head. This is the fewest sweeps whose items the threads can share evenly.
        self._even_cuts = threads // math.gcd(threads, heads.num_kv)
        self._has_enough_heads = self._even_cuts == 1 and heads.num_kv >= _ENOUGH_ITEMS * threads

        rows = batch.rows.tolist()
        starts = batch.starts.tolist()
        grouped: set[int] = set()
        for length, entries in () if heads.window else batch.shared_prefixes:
            members = sorted(entries.tolist(), key=starts.__getitem__)
            shared_blocks = min(length, starts[members[0]]) // BLOCK
            if shared_blocks:
                grouped.update(members)
                self._add_group(members, rows, starts, shared_blocks)
        last_visible = batch.last_visible_to(heads)
        token = 0
        for entry, length in enumerate(batch.lengths.tolist()):
            if entry not in grouped:
                start = starts[entry]
                positions = range(start, start + length)
                last_keys = positions if last_visible is None else last_visible[token : token + length].tolist()
                tokens = [(token + i, start + i, last_keys[i]) for i in range(length)]
                self._add_queries(tokens, rows[entry], last_keys[-1] // BLOCK + 1)
            token += length

    def _add_group(self, members: list[int], rows: list[int], starts: list[int], shared_blocks: int) -> None:
        """Decode entries read their shared blocks together, and then each reads the rest of its keys alone."""
        first = len(self.queries)
        # A decode entry's number is also its token's, and it has nothing ahead to see.
        tokens = [(entry, starts[entry], starts[entry]) for entry in members]
        self._add_queries(tokens, rows[members[0]], shared_blocks)
        for query, entry in enumerate(members, first):
            self._cut_by_block(rows[entry], query, 1, shared_blocks, starts[entry] // BLOCK + 1)

    def _add_queries(self, tokens: list[tuple[int, int, int]], row: int, end: int) -> None:
        """Add a query for each (token, position, last key), and sweeps for them over a row's blocks before `end`."""
        first = len(self.queries)
        count = len(tokens)
        is_few = count <= _FEW_QUERIES
        by_block = is_few and not self._has_enough_heads
        for token, position, last_key in tokens:
            first_key = max(position + 1 - self._window, 0) if self._window else 0
            leading_end = first_key // BLOCK + 1 if by_block else end
            self.queries.append((token, first_key, last_key, self.num_partials, leading_end))
            later_blocks = max(last_key // BLOCK + 1 - leading_end, 0)
            self.num_partials += 1 + later_blocks
        if by_block:
            self._cut_by_block(row, first, count, self._first_block(first), end)
        elif is_few:
            self.sweeps.append((row, first, count, self._first_block(first), end))
        else:
            self._cut_by_query(row, first, count, end)

    def _first_block(self, query: int) -> int:
        _, first_key, *_ = self.queries[query]
        return first_key // BLOCK

    def _cut_by_query(self, row: int, query: int, count: int, end: int) -> None:
        edges = self._even_edges(query, count, MAX_SWEEP_QUERIES, 2)
        self.sweeps += [(row, low, high - low, self._first_block(low), end) for low, high in pairwise(edges)]

    def _cut_by_block(self, row: int, query: int, count: int, first: int, end: int) -> None:
        edges = self._even_edges(first, end - first, _BLOCKS_PER_SWEEP, 1)
        self.sweeps += [(row, query, count, low, high) for low, high in pairwise(edges)]

    def _even_edges(self, first: int, count: int, most: int, least: int) -> list[int]:
        """Cut a range into parts of `least` to `most`, as many as the threads can share evenly if it is long enough."""
        rounds = math.ceil(count / (most * self._even_cuts))
        cuts = min(rounds * self._even_cuts, count // least)
        return [first + count * cut // cuts for cut in range(cuts + 1)]
