"""Reads and writes recurrent states, which lie scattered over the cells of the KV pool (see `interface.States`).

A *run* takes the state in one row of the state table through some tokens, and leaves the result in a row. An entry is
one run, or several if it saves checkpoints: a run then ends in the checkpoint's row, and the next starts from there.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix_kernels.cpu.compiler import Floats, Ints, Stored, inline, subroutine
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.tile import prefetch
from radix_kernels.cpu.vector import load, load_some, splat, store, store_some
from radix_kernels.interface import Batch, States

RUN_FIELDS = 4
FIRST_TOKEN, END_TOKEN, SOURCE, TARGET = range(RUN_FIELDS)
_PREFETCH_DISTANCE = 8  # in cells

# One part of every state: (pool, plane_stride, cell_size, first_cell, table, state_slots), in the pool's elements.
Part: TypeAlias = tuple[Stored, int, int, int, Ints, int]
Shape: TypeAlias = tuple[int, int, int]  # of a buffer: (lines, their size, their stride, which is in whole vectors)


def cut_into_runs(batch: Batch, states: States) -> NDArray[np.int32]:
    """The step's runs, in the order in which they must be taken. One that follows a last token's save is empty."""
    saved = np.flatnonzero(states.saves >= 0).tolist()[::-1]
    runs = []
    first = 0
    for source, row, length in zip(states.sources.tolist(), batch.rows.tolist(), batch.lengths.tolist(), strict=True):
        end = first + length
        while saved and saved[-1] < end:
            token = saved.pop()
            checkpoint = int(states.saves[token])
            runs.append((first, token + 1, source, checkpoint))
            first, source = token + 1, checkpoint
        runs.append((first, end, source, row))
        first = end
    return np.array(runs, np.int32)


@inline
def continues(runs: Ints, number: int) -> bool:
    """Whether a run starts from the state that the one before it wrote, and that is thus still in the buffer."""
    return number > 0 and runs[number * RUN_FIELDS + SOURCE] == runs[(number - 1) * RUN_FIELDS + TARGET]


@inline
def _copy(target: Stored, source: Stored, count: int) -> None:
    whole = count // LANES * LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    if whole < count:
        store_some(target + whole, load_some(source + whole, count - whole), count - whole)


@inline
def _transfer(buffer: Floats, shape: Shape, part: Part, row: int, first: int, is_write: bool) -> None:
    """Copy in pieces, each of which ends with a line of the buffer or with a cell."""
    lines, size, stride = shape
    pool, plane_stride, cell_size, first_cell, table, state_slots = part
    slots = table + row * state_slots
    cell, offset = divmod(first, cell_size)
    plane, column = divmod(first_cell + cell, state_slots)
    for line in range(lines):
        done = 0
        while done < size:
            count = min(size - done, cell_size - offset)
            in_buffer = buffer + line * stride + done
            cells = pool + plane * plane_stride + offset
            in_pool = cells + slots[column] * cell_size
            ahead = cells + slots[min(column + _PREFETCH_DISTANCE, state_slots - 1)] * cell_size
            for i in range(0, count, LANES):
                prefetch(ahead + i)
            if is_write:
                _copy(in_pool, in_buffer, count)
            else:
                _copy(in_buffer, in_pool, count)
            done += count
            offset += count
            if offset == cell_size:
                offset = 0
                column += 1
            if column == state_slots:
                column = 0
                plane += 1


@subroutine
def read_state(buffer: Floats, shape: Shape, part: Part, row: int, first: int) -> None:
    """Fill the buffer from element `first` of a row's state on. Row -1 holds zeros."""
    lines, _, stride = shape
    if row < 0:
        for i in range(0, lines * stride, LANES):
            store(buffer + i, splat(0.0))
    else:
        _transfer(buffer, shape, part, row, first, False)


@subroutine
def write_state(buffer: Floats, shape: Shape, part: Part, row: int, first: int) -> None:
    _transfer(buffer, shape, part, row, first, True)
