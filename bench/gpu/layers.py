"""The small kernels between the products, and sampling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.gpu.card import Card, Work
from bench.gpu.cases import Case, compare, require
from radix_kernels.gpu.products import activate
from radix_kernels.interface import Backend
from runtime.execution.draw import draw_by_batch


class _Operation(NamedTuple):
    kernel: str
    passes: int  # over a tensor as large as x, to read or to write it
    call: Callable[[Backend, Tensor, Tensor], Tensor | None]  # it changes x, and may also return a result


OPERATIONS = {
    "add-norm": _Operation("add_norm", 4, lambda ops, x, other: ops.add_norm(x, other, other[0], 1e-6)),
    "norm-columns": _Operation("norm_columns", 2, lambda ops, x, other: ops.norm_columns(x, 0, other[0], 1e-6)),
    "add": _Operation("add", 3, lambda ops, x, other: ops.add(x, other)),
    "scale": _Operation("scale", 2, lambda ops, x, _: ops.scale(x, 1.25)),
    "soft-cap": _Operation("soft_cap", 2, lambda ops, x, _: ops.soft_cap(x, 1.5)),
    "sigmoid-gate": _Operation("multiply_by_gate", 3, lambda ops, x, other: ops.sigmoid_gate(x, other)),
    "gelu-gate": _Operation("multiply_by_gate", 3, lambda ops, x, other: ops.gelu_gate(x, other)),
}


class InPlace(Case):
    def __init__(self, card: Card, *, operation: str, shape: tuple[int, int]) -> None:
        self._card = card
        self._backend = card.backend()
        self._operation = OPERATIONS[operation]
        self._x = card.random(*shape)
        self._other = card.random(*shape)

    def run(self) -> Tensor:
        return self._apply(self._backend, self._x, self._other)

    def check(self) -> float:
        expected_x = self._x.to(torch.float32, copy=True)
        expected = self._apply(self._card.reference(), expected_x, self._other.float())
        return max(compare(self.run(), expected), compare(self._x, expected_x))

    def work(self) -> dict[str, Work]:
        return {self._operation.kernel: Work(self._operation.passes * self._x.nbytes)}

    def _apply(self, backend: Backend, x: Tensor, other: Tensor) -> Tensor:
        result = self._operation.call(backend, x, other)
        return x if result is None else result


class Activation(Case):
    """What follows a product that could not apply its activation itself, such as one by cuBLAS."""

    def __init__(self, card: Card, *, shape: tuple[int, int]) -> None:
        self._launcher = card.launcher
        self._pairs = card.random(*shape, 2)

    def run(self) -> Tensor:
        return activate(self._launcher, self._pairs, "silu")

    def check(self) -> float:
        gate, up = self._pairs.float().unbind(2)
        return compare(self.run(), functional.silu(gate) * up)

    def work(self) -> dict[str, Work]:
        return {}


class Draw(Case):
    """With a temperature, top-k and top-p. So few tokens are left that rounding next to never decides between two."""

    def __init__(self, card: Card, *, vocab_size: int, num_rows: int) -> None:
        self._backend = card.backend()
        self._logits = card.random(num_rows, vocab_size, dtype=torch.float32)
        self._settings = np.tile(np.array([0.8, 50, 0.9, 0], np.float32), (num_rows, 1))
        self._uniform = np.random.default_rng(0).random(num_rows, np.float32)
        self._on_card = torch.from_numpy(np.column_stack([self._settings, self._uniform])).to(card.device)

    def run(self) -> Tensor:
        return self._backend.draw(self._logits, self._on_card)

    def check(self) -> float:
        expected = draw_by_batch(self._logits, self._settings, self._uniform)
        require(torch.equal(self.run(), expected), "a token is not the one that torch draws")
        return 0.0

    def work(self) -> dict[str, Work]:
        return {}
