"""What every layer is written against: a `Loader` for its weights, and a `Pass` for its computation.

A mixer also states its `Footprint`, from which the shape of the pool and the size of a checkpoint follow.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from radix_kernels.interface import Activation, Backend, ClampedGate, Matrix, PackedExperts, PackedRouter, Plan, Routing
from runtime.model.layers.rope import Rope, RopeTables
from runtime.model.place import Place, Ranks

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the checkpoint, and the part of it that is wanted."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: Sequence[int] | None = None  # in this order; a range may reach past the end, which reads as zeros
    columns: range | None = None
    expert: int | None = None  # picks one matrix from a tensor that holds those of all experts
    transposed: bool = False  # the matrix is stored as [in, out]; `rows` and `columns` are the stored ones

    @property
    def bias(self) -> Weight:
        """The bias that belongs to these rows of a matrix."""
        return Weight(self.name.removesuffix("weight") + "bias", self.shape[:1], self.rows)

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of the expert's matrix, if one is picked."""
        return self.shape if self.expert is None else self.shape[1:]

    @property
    def outputs(self) -> Sequence[int] | None:
        """The wanted rows of the matrix as [out, in]."""
        return self.columns if self.transposed else self.rows

    @property
    def inputs(self) -> Sequence[int] | None:
        return self.rows if self.transposed else self.columns

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """[out, in]"""
        height, width = self.own_shape
        return (width, height) if self.transposed else (height, width)

    @property
    def num_values(self) -> int:
        """Of the wanted part."""
        sizes = list(self.own_shape)
        if self.rows is not None:
            sizes[0] = len(self.rows)
        if self.columns is not None:
            sizes[1] = len(self.columns)
        return math.prod(sizes)


class RouterWeights(NamedTuple):
    """`Routing` says what each does."""

    matrix: Weight
    rank_bias: Weight | None = None
    logit_bias: Weight | None = None
    expert_scales: Weight | None = None


class Loader(Protocol):
    """Turns weights into what the back end computes with. Several weights in one call are joined row by row."""

    place: Place

    def has(self, name: str) -> bool | None:
        """Whether the checkpoint holds a tensor of this name. It is None if there are no stored tensors to ask."""

    def is_copy(self, weight: Weight, original: Weight) -> bool: ...

    def rounded(self, number: float) -> float:
        """The nearest value of the activations' type."""

    def number(self, weight: Weight) -> float: ...

    def vector(self, *weights: Weight) -> Tensor: ...

    def exact(self, *weights: Weight, convert: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """A small tensor in float32, which is never rounded to the model's type."""

    def matrix(self, *weights: Weight, bias: bool = False) -> Matrix: ...

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation, *, bias: bool) -> Matrix: ...

    def router(self, weights: RouterWeights, routing: Routing) -> PackedRouter: ...

    def experts(
        self, weights: Sequence[Iterable[Weight]], activation: Activation | ClampedGate, biases: Sequence[Weight] = ()
    ) -> PackedExperts:
        """`weights` has each expert's gate, up and down matrices, and `biases` the three biases of all experts."""


def load_gains(loader: Loader, *weights: Weight, offset: float) -> Tensor:
    """A norm's gains are its weights plus `offset`. In bfloat16, that sum would lose most digits of a small weight."""
    if offset:
        return loader.exact(*weights, convert=lambda stored: stored + offset)
    return loader.vector(*weights)


class Footprint(NamedTuple):
    """The cells that some mixers keep in the pool."""

    per_token: int = 0  # each is a plane
    per_sequence: int = 0  # the cells of a state
    per_window_token: int = 0  # in a token's window slots

    def plus(self, other: Footprint) -> Footprint:
        return Footprint(*map(operator.add, self, other))


class ImageFeatures(NamedTuple):
    """What some of a step's tokens get in place of their embeddings."""

    tokens: Tensor  # [N]: their numbers in the step
    values: Tensor  # [N, D] float32


class Inputs(NamedTuple):
    tokens: Tensor  # [T]
    embeddings: Tensor  # [T, D], with the features of images in their places


@dataclass(frozen=True, slots=True)
class Pass:
    """What all the layers share during one forward pass."""

    ops: Backend
    plan: Plan
    rope_tables: dict[Rope, RopeTables]
    ranks: Ranks | None  # only if the layers are split over several ranks
    inputs: Inputs | None = None  # only if the blocks have inputs of their own
