"""The operations of a decoder layer, as every back end provides them.

Shapes: T tokens in the step, D hidden size, H query heads, G KV heads, d head size.
Attention reads *all* keys and values through the slot table, those of this step included, so its arithmetic
cannot depend on where a cache hit or a chunk ended.

No kernel hides an overflow. If a token's query, key or value is not finite, or becomes infinite in the pool's type,
its attention is not finite either. For a key or a value, so is that of every later token of its sequence, and perhaps
that of earlier ones in the same step. Other sequences are never touched.

This file does not import torch, so that a process without it can describe a model in these terms.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, device, dtype

# These are in each back end's own layout.
Matrix: TypeAlias = Any  # a weight and its bias
PackedRouter: TypeAlias = Any  # what chooses among the experts of one layer
PackedExperts: TypeAlias = Any  # the weights of all the experts of one layer
Plan: TypeAlias = Any  # what a back end works out once per step, for all layers

# `gelu` is the exact form, with erf. `gelu_tanh` is its approximation by tanh, and `relu2` is relu squared.
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class KernelTooLargeError(RuntimeError):
    """The card cannot run a kernel with this model's sizes. Trying again will not help."""


@dataclass(frozen=True, slots=True)
class Heads:
    num_query: int
    num_kv: int
    size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """How a token chooses its experts. All of it is computed in float32, the router's logits too.

    1. The logits become scores, by a softmax over all experts or by a sigmoid of each.
    2. An expert's rank is its score plus the router's bias, if there is one.
    3. The experts form `num_groups` equal groups of neighbours. A group's rank is the sum of its two best ranks,
       and only the `top_groups` best groups take part.
    4. The `top_k` experts of the best rank are chosen, best first. In every tie the lower number wins.
    5. Their weights are their scores, divided by the sum of those if `normalize` is set, and multiplied by `scale`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1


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
    # Names what decides the last bits of the results: the kernels' version, the processor, and any library that does
    # the arithmetic. It never depends on the batch or on the number of threads.
    arithmetic: str

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Take an [out, in] weight from the host, for `linear` and `embed`."""

    def pack_gated(
        self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Matrix:
        """Take two [out, in] weights from the host, and perhaps a bias for each, for `gated_linear`."""

    def pack_router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> PackedRouter:
        """Take an [experts, D] weight from the host, for `route`. The float32 bias is that of `Routing`, step 2."""

    def pack_experts(
        self, count: int, experts: Iterable[tuple[Tensor, Tensor, Tensor]], activation: Activation
    ) -> PackedExperts:
        """Take each expert's gate [I, D], up [I, D] and down [D, I] from the host, one expert at a time."""

    def plan(self, batch: Batch, heads: Heads) -> Plan: ...

    def embed(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once. [T] -> [T, D]"""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[T, in] -> [T, out]"""

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """activation(x @ gate.T + its bias) * (x @ up.T + its bias)"""

    def route(self, x: Tensor, router: PackedRouter) -> tuple[Tensor, Tensor]:
        """[T, D] -> the chosen experts [T, top_k] int32, and their weights [T, top_k] float32.

        Every chosen number is that of an expert, even in a row of NaN: padding tokens hold anything.
        """

    def run_experts(self, x: Tensor, experts: PackedExperts, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token through the gated MLPs that `route` chose; their weighted sum, added in that order. -> [T, D]"""

    def add(self, x: Tensor, update: Tensor) -> None:
        """x += update, both [T, D]"""

    def scale(self, x: Tensor, factor: float) -> None:
        """x *= factor"""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), for x [T, D] and gate [T, 1]"""

    def norm_columns(self, x: Tensor, first: int, weight: Tensor, eps: float) -> None:
        """Replace `x[:, first : first + len(weight)]` by its RMS norm."""

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def rope_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        pool: Tensor,
        plan: Plan,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        """Normalize (if asked) and rotate q and k, write k and v to their slots, and return q.

        qkv: [T, (H + 2G) * d]; rope: [context, 2, d / 2] float32 cosines and sines, for the two halves of a head;
        qk_norm: [2, d]; pool: one layer's [2, G, slots, d]; query_scales: [context] float32, a factor for the q
        at each position. The result is for `attend` alone.
        """

    def attend(self, q: Tensor, pool: Tensor, plan: Plan) -> Tensor:
        """Causal attention, scaled by 1 / sqrt(d). -> [T, H * d]"""
