"""Reads and writes recurrent states, which lie scattered over the cells of the KV pool (see `interface.States`).

A *run* takes the state in one row of the state table through some tokens, and leaves the result in a row. An entry is
one run, or several if it saves checkpoints: a run then ends in the checkpoint's row, and the next starts from there.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix_kernels.cpu.compiler import Floats, Ints, Stored, inline
from radix_kernels.cpu.target import LANES
from radix_kernels.cpu.vector import load_some, splat, store_some
from radix_kernels.interface import Batch, States

RUN_FIELDS = 4
FIRST_TOKEN, END_TOKEN, SOURCE, TARGET = range(RUN_FIELDS)

# One part of every state: (pool, plane_stride, cell_size, first_cell, table, state_slots), in the pool's elements.
Part: TypeAlias = tuple[Stored, int, int, int, Ints, int]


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
def _locate(part: Part, row: int, element: int) -> tuple[Stored, int]:
    """Where an element of a row's state lies, and how many its cell has from there on."""
    pool, plane_stride, cell_size, first_cell, table, state_slots = part
    cell, offset = divmod(element, cell_size)
    plane, column = divmod(first_cell + cell, state_slots)
    slot = table[row * state_slots + column]
    return pool + plane * plane_stride + slot * cell_size + offset, cell_size - offset


@inline
def _copy(target: Stored, source: Stored, count: int) -> None:
    for i in range(0, count, LANES):
        store_some(target + i, load_some(source + i, count - i), count - i)


@inline
def read_state(buffer: Floats, part: Part, row: int, first: int, count: int) -> None:
    """buffer[:count] = state[first : first + count]. Row -1 holds zeros."""
    if row < 0:
        for i in range(0, count, LANES):
            store_some(buffer + i, splat(0.0), count - i)
        return
    done = 0
    while done < count:
        place, room = _locate(part, row, first + done)
        _copy(buffer + done, place, min(room, count - done))
        done += room


@inline
def write_state(buffer: Floats, part: Part, row: int, first: int, count: int) -> None:
    """state[first : first + count] = buffer[:count]"""
    done = 0
    while done < count:
        place, room = _locate(part, row, first + done)
        _copy(place, buffer + done, min(room, count - done))
        done += room
