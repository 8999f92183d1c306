"""The operations of a decoder layer, as every back end provides them.

Shapes: T tokens in the step, D hidden size, H query heads, G KV heads, d head size.
Attention reads *all* keys and values through the slot table, those of this step included, so its arithmetic
cannot depend on where a cache hit or a chunk ended.

No kernel hides an overflow. If a token's query, key or value is not finite, or becomes infinite in the pool's type,
its attention is not finite either. For a key or a value, so is that of every later token that sees it, and perhaps
that of others of its sequence in the same step. Other sequences are never touched.

This file does not import torch, so that a process without it can describe a model in these terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, device, dtype

    from radix_kernels.quantized import HostMatrix

# These are in each back end's own layout.
Matrix: TypeAlias = Any  # a weight and its bias
PackedRouter: TypeAlias = Any  # what chooses among the experts of one layer
PackedExperts: TypeAlias = Any  # the weights of all the experts of one layer
Plan: TypeAlias = Any  # what a back end works out once per step, for all layers

# `gelu` is the exact form, with erf. `gelu_tanh` is its approximation by tanh, and `relu2` is relu squared.
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]

RING_MULTIPLE = 256  # of `Windows.table`'s length, so that no tile of keys wraps around


class KernelTooLargeError(RuntimeError):
    """The card cannot run a kernel with this model's sizes. Trying again will not help."""


@dataclass(frozen=True, slots=True)
class Heads:
    num_query: int
    num_kv: int
    size: int
    window: int | None = None  # up to its own key, a query sees only so many
    sees_ahead: bool = False  # a query also sees the later keys that `Batch.last_visible` names


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionLayer:
    """What `rope_store` and `attend` must know of one layer. Without it, they take the plan's first heads as they are.

    A layer's `pool` is [2, U, slots, d], with any strides but for the last. Without `first_head`, U is G, and a token's
    slot is in `Batch.table`. With it, the layer keeps only a window, in slots that all such layers share: its KV head
    g is number n = first_head + g among theirs, and lies at `pool[:, n % U, slot]` in the token's window slot n // U.

    In a pool of int8, a key or a value is its codes times its scale. The scale is its largest magnitude / 127, or NaN
    if it is not all finite, and the codes are rounded to the nearest. `cells.split_kv` gives the pool and the scales.
    A few columns of a key are often so large that they would leave the others no digits. So q and k first pass through
    an orthogonal transform, which spreads those out and keeps q @ k. With n = `cells.hadamard_order(d)`, it is
    Hadamard's of order n, on each run of n / 2 columns of the first half together with the same run of the second.
    """

    heads: Heads  # one of those that the plan was made for
    first_head: int | None = None
    scales: Tensor | None = None  # [2, U, slots] float32, only for a pool of int8
    sinks: Tensor | None = None  # [H] float32: a score, scaled already, that joins the softmax but has no value
    norms_values: bool = False  # each head of v is replaced by its RMS norm, with no gains
    stores: bool = True  # if not, `qkv` holds only q, and `pool` is that of an earlier layer


@dataclass(frozen=True, slots=True)
class DeltaHeads:
    """The sizes of a gated delta rule. Value head h uses key head `h // (num_value // num_key)`."""

    num_key: int
    num_value: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        """The columns of q, k and v."""
        return 2 * self.num_key * self.key_size + self.num_value * self.value_size

    def matrix_cells(self, cell_bytes: int) -> int:
        """The first part of a layer's state: [num_value, key_size, value_size] float32."""
        return math.ceil(self.num_value * self.key_size * self.value_size * 4 / cell_bytes)

    def conv_cells(self, cell_size: int) -> int:
        """The second part: the convolution's last inputs, the oldest first. [conv_width - 1, conv_channels]

        They are in the pool's type, which for int8 is float32 (see `cells.as_floats`).
        """
        return math.ceil((self.conv_width - 1) * self.conv_channels / cell_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaRule:
    """One recurrent layer, but for its projections. The tensors are float32, on the device."""

    heads: DeltaHeads
    conv: Tensor  # [conv_width, conv_channels]; the last row is for the token itself
    decay_rate: Tensor  # [num_value], positive
    decay_bias: Tensor  # [num_value]
    gain: Tensor  # [value_size]
    eps: float
    first_cell: int  # where this layer's part of a state begins


@dataclass(frozen=True, slots=True)
class ClampedGate:
    """Joins gate and up as (u + 1) * g * sigmoid(alpha * g), where g = min(gate, limit) and u = up within ±limit."""

    limit: float
    alpha: float = 1.702


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """How a token chooses its experts. All of it is computed in float32, the router's logits too.

    1. The logits, plus any `logit_bias`, become scores: by a softmax over all experts, or by a sigmoid of each.
    2. An expert's rank is its score plus the router's bias, if there is one.
    3. The experts form `num_groups` equal groups of neighbours. A group's rank is the sum of its two best ranks,
       and only the `top_groups` best groups take part.
    4. The `top_k` experts of the best rank are chosen, best first. In every tie the lower number wins.
    5. Their weights are their scores, divided by the sum of those if `normalize` is set, and multiplied by `scale`
       and by any `expert_scales`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, slots=True)
class States:
    """Where the recurrent layers of a step read and write their state.

    A state lies in S ordinary slots of the KV pool, so that one memory serves both. Seen as [planes, slots, d], the
    pool is made of *cells* of d values. Cell c of the state in row r is `pool[c // S, table[r, c % S]]`.

    Entry i starts from row `sources[i]`, and leaves its last state in row `Batch.rows[i]`. The two are the same
    except at a sequence's first step. No row is written by two entries, or written by one and read by another.
    """

    table: Tensor  # [rows, S] int32 on the device: the rows of `Batch.table`, then this step's checkpoints
    sources: NDArray[np.int32]  # for each entry; -1 starts from zeros
    saves: NDArray[np.int32]  # for each token: the row that gets a copy of the state after it, or -1


@dataclass(frozen=True, slots=True)
class Windows:
    """Where the layers that keep only a window have their KV: in R more slots of the pool for each token.

    Window slot j of the token at position p in row r is `table[r, j, p % ring]`. Only the positions that one of the
    entry's queries sees are valid. Any other may name a slot that holds NaN, so it must not reach a result.
    """

    table: Tensor  # [rows, R, ring] int32 on the device, with this step's slots already in it
    slots: Tensor  # [T, R] int32 on the device


@dataclass(frozen=True, slots=True)
class Batch:
    """Entry i has `lengths[i]` tokens from position `starts[i]`, and sees `table[rows[i], : position + 1]`."""

    table: Tensor  # [rows, context] int32 on the device, with this step's slots already in it
    positions: Tensor  # [T] int32 on the device: each token's row in the tables of RoPE, which may not be its index
    slots: Tensor  # [T] int32 on the device
    rows: NDArray[np.int32]
    starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    num_decodes: int  # the first so many entries have one token each
    shared_prefixes: Sequence[tuple[int, NDArray[np.int32]]] = ()  # (length, the decode entries that share it)
    states: States | None = None  # only for a model with recurrent layers
    windows: Windows | None = None  # only for a model with layers that keep only a window
    # For each token, the last position that it sees with heads that see ahead: its own, or a later one whose KV is
    # stored by the time that it attends. That may lie beyond its entry, but a decode has none. It never decreases
    # along an entry. A window limits only what a query sees before itself. None: each token's own.
    last_visible: NDArray[np.int32] | None = None

    def last_visible_to(self, heads: Heads) -> NDArray[np.int32] | None:
        """None if these heads are causal in this step."""
        return self.last_visible if heads.sees_ahead else None


class Backend(Protocol):
    """The runner also uses two methods that only one back end has: Triton's `draw`, and Numba's `replayable`."""

    name: str
    device: device
    activation_dtype: dtype
    # Names what decides the last bits of the results: the kernels' version, the processor, and any library that does
    # the arithmetic. It never depends on the batch or on the number of threads.
    arithmetic: str

    def pack(self, weight: HostMatrix | list[HostMatrix], bias: Tensor | None = None) -> Matrix:
        """Take an [out, in] weight from the host, for `linear` and `embed`.

        A list has its rows in parts that are not alike, such as a q and k of 4 bits and a v of 6. It is for `linear`.
        """

    def pack_gated(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        biases: tuple[Tensor, Tensor] | None = None,
        activation: Activation = "silu",
    ) -> Matrix:
        """Take two [out, in] weights from the host, and perhaps a bias for each, for `gated_linear`."""

    def pack_router(
        self,
        weight: Tensor,
        bias: Tensor | None,
        routing: Routing,
        *,
        logit_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> PackedRouter:
        """Take an [experts, D] weight from the host, for `route`. The vectors are float32; `bias` is that of step 2."""

    def pack_experts(
        self,
        count: int,
        experts: Iterable[tuple[HostMatrix, HostMatrix, HostMatrix]],
        activation: Activation | ClampedGate,
        *,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> PackedExperts:
        """Take each expert's gate [I, D], up [I, D] and down [D, I] from the host, one expert at a time.

        All gates have one layout, as have all ups and all downs, but each matrix may have its own `inputs`.
        If the first expert's gate and up are alike, so are those of every other.
        `biases` has those of all experts: [count, I], [count, I] and [count, D].
        """

    def plan(self, batch: Batch, *heads: Heads) -> Plan:
        """`heads` has each kind that the layers have, once. Those with a window make no use of shared prefixes."""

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
        """x *= sigmoid(gate), for x [T, D] and gate [T, 1] or [T, D]"""

    def gelu_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= gelu_tanh(gate), both [T, D]"""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), for what `linear` returned. What is not finite stays so."""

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
        layer: AttentionLayer | None = None,
    ) -> Tensor:
        """Normalize (if asked) and rotate q and k, write k and v to their slots, and return q.

        qkv: [T, (H + 2G) * d]; rope: [context, 2, d / 2] float32 cosines and sines, for the two halves of a head;
        qk_norm: [2, d]; pool: one layer's [2, G, slots, d]; query_scales: [context] float32, a factor for the q
        with each row of `rope`. The result is for `attend` alone.

        The contents of both tables may change between steps, so a back end keeps no copy. They must stay in place.
        """

    def attend(self, q: Tensor, pool: Tensor, plan: Plan, layer: AttentionLayer | None = None) -> Tensor:
        """Attention scaled by 1 / sqrt(d), which is causal unless the heads see ahead. -> [T, H * d]

        With a window it reads no other keys, and its tiles still lie at absolute positions.
        """

    def delta_rule(self, projected: Tensor, rule: DeltaRule, pool: Tensor, plan: Plan) -> Tensor:
        """Run each entry's tokens through the gated delta rule, in float32. -> [T, num_value * value_size]

        projected: [T, ...], the columns of q, k, v, z (as many as v), b and a (one for each value head);
        pool: all of it, as [planes, slots, d] floats.

        1. q, k and v are rounded to the pool's type, as their copy in the state will be. They pass through the causal
           convolution, and SiLU.
        2. Each head of q and of k is divided by sqrt(its sum of squares + 1e-6), and q also by sqrt(key_size).
        3. For each value head, with beta = sigmoid(b) and alpha = exp(-decay_rate * softplus(a + decay_bias)):
           M = alpha * M, then M += beta * outer(k, v - M.T @ k), and the output is M.T @ q.
        4. Each head's output becomes its RMS norm, times `gain`, times SiLU(z).

        One token-by-token recurrence serves prefill and decode, so a state never depends on where a chunk ended.
        """
