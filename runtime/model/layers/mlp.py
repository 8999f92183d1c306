"""The dense feed-forward part: down(activation(gate(x)) * up(x)).

A rank holds some of the inner units, so its output is a partial sum.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from radix_kernels.interface import Activation, Matrix
from runtime.model.layers.base import Loader, Pass, Weight
from runtime.model.place import Place

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Mlp:
    hidden_size: int
    width: int
    activation: Activation
    bias: bool = False
    fused: bool = False  # the checkpoint has gate and up in one matrix, the gate first

    @property
    def split_sizes(self) -> str:
        return f"an MLP of width {self.width}"

    def splits_over(self, num_ranks: int) -> bool:
        return self.width % num_ranks == 0

    def weights(self, name: str, place: Place) -> tuple[Weight, Weight, Weight]:
        """This rank's part of the gate, up and down matrices."""
        units = place.share(self.width)
        if self.fused:
            shape = 2 * self.width, self.hidden_size
            gate = Weight(f"{name}.gate_up_proj.weight", shape, units)
            up = Weight(gate.name, shape, range(self.width + units.start, self.width + units.stop))
        else:
            shape = self.width, self.hidden_size
            gate = Weight(f"{name}.gate_proj.weight", shape, units)
            up = Weight(f"{name}.up_proj.weight", shape, units)
        down = Weight(f"{name}.down_proj.weight", (self.hidden_size, self.width), columns=units)
        return gate, up, down

    def load(self, loader: Loader, name: str) -> LoadedMlp:
        gate, up, down = self.weights(name, loader.place)
        return LoadedMlp(
            gate_up=loader.gated_matrix(gate, up, self.activation, bias=self.bias),
            down=loader.matrix(down, bias=self.bias and loader.place.part == 0),  # it must enter the sum once
        )


@dataclass(frozen=True, slots=True)
class LoadedMlp:
    gate_up: Matrix
    down: Matrix

    def forward(self, step: Pass, x: Tensor) -> Tensor:
        return step.ops.linear(step.ops.gated_linear(x, self.gate_up), self.down)
