"""Lists the weights that a model needs, without reading any.

The list comes from the same `load` methods that load the model, so the two cannot drift apart.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from radix_kernels.interface import Activation, ClampedGate, Routing
from runtime.model.layers.base import RouterWeights, Weight
from runtime.model.place import Place
from runtime.model.weights import Weights


class Use(NamedTuple):
    """Weights that a kernel needs in one storage: one matrix of each of a layer's experts, or a single one."""

    weights: Sequence[Weight]
    is_packed: bool  # so they may stay quantized. Vectors and routers are not


class WeightListing:
    """A `Loader` that loads nothing, and only notes what the layers ask for."""

    def __init__(self, place: Place, has: Callable[[str], bool | None], weights: Weights | None = None) -> None:
        self.place = place
        self.uses: list[Use] = []
        self.copies: list[Weight] = []  # stored, but perhaps equal to another weight, as a tied head is
        self._has = has
        self._weights = weights

    def has(self, name: str) -> bool | None:
        return self._has(name)

    def is_copy(self, weight: Weight, original: Weight) -> bool:
        """It is taken for one, unless only one of the two is quantized, or in another way."""
        self.copies.append(weight)
        if not self._weights or not self._weights.mixes_types:
            return True
        return self._weights.storage(weight) == self._weights.storage(original)

    def rounded(self, number: float) -> float:
        return number

    def number(self, weight: Weight) -> Any:
        self.vector(weight)

    def vector(self, *weights: Weight) -> Any:
        self.uses += [Use([weight], is_packed=False) for weight in weights]

    def exact(self, *weights: Weight, convert: Callable[[Any], Any] | None = None) -> Any:
        self.vector(*weights)

    def matrix(self, *weights: Weight, bias: bool = False) -> None:
        self.uses += [Use([weight], is_packed=True) for weight in weights]
        if bias:
            self.vector(*(weight.bias for weight in weights))

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation, *, bias: bool) -> None:
        self.matrix(gate, up, bias=bias)

    def router(self, weights: RouterWeights, routing: Routing) -> None:
        self.vector(*filter(None, weights))

    def experts(
        self, weights: Sequence[Iterable[Weight]], activation: Activation | ClampedGate, biases: Sequence[Weight] = ()
    ) -> None:
        self.uses += [Use(of_all, is_packed=True) for of_all in zip(*weights, strict=True)]
        self.vector(*biases)
