"""The operations of a decoder layer, as every back end provides them.

Shapes: T tokens in the step, D hidden size, H query heads, G KV heads, d head size.
Attention reads *all* keys and values through the slot table, those of this step included, so its arithmetic
cannot depend on where a cache hit or a chunk ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, device, dtype

Matrix: TypeAlias = Any  # a weight in the back end's own layout
Plan: TypeAlias = Any  # what a back end works out once per step, for all layers


@dataclass(frozen=True, slots=True)
class Heads:
    num_query: int
    num_kv: int
    size: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Entry i has `lengths[i]` tokens from position `starts[i]`, and sees `table[rows[i], : position + 1]`."""

    table: Tensor  # [rows, context] int32 on the device, with this step's slots already in it
    positions: Tensor  # [T] int32 on the device
    slots: Tensor  # [T] int32 on the device
    rows: NDArray[np.int32]
    starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    num_decodes: int  # the first so many entries have one token each
    shared_prefixes: Sequence[tuple[int, NDArray[np.int32]]] = ()  # (length, the decode entries that share it)


class Backend(Protocol):
    name: str
    device: device
    activation_dtype: dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Take an [out, in] weight from the host, for `linear` and `embed`."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Take two [out, in] weights from the host, for `gated_linear`."""

    def plan(self, batch: Batch, heads: Heads) -> Plan: ...

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once. [T] -> [T, D]"""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[T, in] -> [T, out]"""

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(x @ gate.T) * (x @ up.T)"""

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def rope_store(
        self, qkv: Tensor, rope: Tensor, qk_norm: Tensor | None, eps: float, pool: Tensor, plan: Plan
    ) -> Tensor:
        """Normalize (if asked) and rotate q and k, write k and v to their slots, and return q.

        qkv: [T, (H + 2G) * d]; rope: [context, 2, d / 2] float32 cosines and sines, for the two halves of a head;
        qk_norm: [2, d]; pool: one layer's [2, G, slots, d]. The result is for `attend` alone.
        """

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        """Causal attention, scaled by 1 / sqrt(d). -> [T, H * d]"""
