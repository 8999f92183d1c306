"""The cell, of which the KV pool has [planes, slots]: what it holds in each type, and how a layer sees it.

A cell of floats is a key or a value of the model's largest head. A key and a value of half that size share one.

A cell of int8 has codes in the same way, then padding, and in its last 8 bytes a float32 scale for each of up to two
vectors. The padding keeps a GPU's loads aligned. Where all heads have one size, a cell has room for both key and value,
so that they share it. For the usual sizes, a token thus takes 17/32 of its 16-bit bytes.

This file does not import torch, so that a process without it can size a pool.
"""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_CODE = 127
LEAST_SCALE = 1e-30  # so that a head of zeros needs no case of its own

_SCALE_BYTES = 4
_SCALES = 2  # in a cell
_CODES_PER_SPARE_BYTE = 16


class Cell(NamedTuple):
    size: int  # in the pool's elements
    item_bytes: int

    @staticmethod
    def for_heads(sizes: Set[int], item_bytes: int) -> Cell:
        if item_bytes > 1:
            return Cell(max(sizes), item_bytes)
        codes = max(sizes) * (2 if len(sizes) == 1 else 1)
        alignment = _SCALES * _SCALE_BYTES
        while alignment * _CODES_PER_SPARE_BYTE < codes:
            alignment *= 2
        needed = codes + _SCALES * _SCALE_BYTES
        return Cell(needed + -needed % alignment, item_bytes)

    @staticmethod
    def of(pool: Tensor) -> Cell:
        return Cell(pool.shape[2], pool.itemsize)

    @property
    def num_bytes(self) -> int:
        return self.size * self.item_bytes

    @property
    def is_int8(self) -> bool:
        return self.item_bytes == 1

    @property
    def num_floats(self) -> int:
        """The length of a cell in `as_floats`."""
        return self.size // 4 if self.is_int8 else self.size

    def count_for(self, head_size: int) -> int:
        """The cells for one head's key and value. They lie side by side in one, if they fit."""
        room = self.size - _SCALES * _SCALE_BYTES if self.is_int8 else self.size
        return 1 if 2 * head_size <= room else 2

    def slots_per_plane(self, num_slots: int) -> int:
        """Triton loads byte by byte from a plane that does not begin at a multiple of 16 bytes."""
        return num_slots + num_slots % 2 if self.is_int8 else num_slots


def hadamard_order(head_size: int) -> int:
    """How many columns `AttentionLayer`'s transform mixes: the largest power of two that divides the head's size."""
    return head_size & -head_size


def as_floats(pool: Tensor) -> Tensor:
    """The pool as recurrent layers see it. A state is never quantized, so to them a cell of int8 is plain float32."""
    import torch

    return pool.view(torch.float32) if Cell.of(pool).is_int8 else pool


def split_kv(planes: Tensor, head_size: int) -> tuple[Tensor, Tensor | None]:
    """[planes, slots, cell] -> an attention layer's pool [2, U, slots, d], and for int8 its scales [2, U, slots]"""
    cell = Cell.of(planes)

    def keys_and_values(columns: Tensor, width: int) -> Tensor:
        if cell.count_for(head_size) == 1:
            return columns[:, :, : 2 * width].unflatten(2, (2, width)).movedim(2, 0)
        return columns[:, :, :width].unflatten(0, (2, -1))

    pool = keys_and_values(planes, head_size)
    if not cell.is_int8:
        return pool, None
    return pool, keys_and_values(as_floats(planes)[:, :, -_SCALES:], 1).squeeze(3)
