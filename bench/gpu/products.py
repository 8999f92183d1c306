"""The kernels that read weights, plain or quantized: dense products, the embedding, and a layer of experts."""

import torch
from torch import Tensor

from bench.gpu.card import Card, Work
from bench.gpu.cases import Case, compare, require
from bench.gpu.shapes import ExpertShape
from bench.gpu.weights import RandomWeight
from radix_kernels.gpu import mixture
from radix_kernels.gpu.packing import Packed
from radix_kernels.gpu.products import Matrix
from radix_kernels.interface import ClampedGate, Routing
from radix_kernels.layouts import Layout


class Product(Case):
    """A step's tokens times an [out, in] matrix. A gated one has a gate and an up of that shape.

    With `shuffled`, the columns are not in the order of the inputs, as in GPTQ with `desc_act`.
    """

    def __init__(
        self,
        card: Card,
        *,
        layout: Layout | None,
        shape: tuple[int, int],
        num_tokens: int,
        gated: bool = False,
        shuffled: bool = False,
        deterministic: bool = False,
    ) -> None:
        count, depth = shape
        self._card = card
        self._backend = card.backend(deterministic)
        self.x = card.random(num_tokens, depth)
        self.random = RandomWeight(card.launcher, layout, 2 * count if gated else count, depth)
        weight = self.random.weight
        self._inputs = card.shuffled(depth) if shuffled else None
        if isinstance(weight, Packed):
            weight = weight._replace(inputs=self._inputs)
        self._matrix = Matrix(weight, None, "silu" if gated else None)

    def run(self) -> Tensor:
        return self._multiply(self.x)

    def expected(self) -> Tensor:
        reference = self._card.reference()
        x = self.x.float() if self._inputs is None else self.x.float()[:, self._inputs]
        plain = self.random.plain()
        if self._matrix.activation:
            return reference.gated_linear(x, reference.pack_gated(plain[0::2], plain[1::2]))
        return reference.linear(x, reference.pack(plain))

    def check(self) -> float:
        return compare(self.run(), self.expected())

    def work(self) -> dict[str, Work]:
        """It is the same where cuBLAS takes the place of `matmul`."""
        count, depth = self.random.shape
        out_bytes = len(self.x) * self._matrix.num_outputs * self.x.itemsize
        return {"matmul": Work(self.random.num_bytes + self.x.nbytes + out_bytes, 2 * len(self.x) * count * depth)}

    def _multiply(self, x: Tensor) -> Tensor:
        multiply = self._backend.gated_linear if self._matrix.activation else self._backend.linear
        return multiply(x, self._matrix)


class SameBits(Product):
    """In deterministic mode, the first token must get the same bits alone, although other tiles then multiply it."""

    def run(self) -> Tensor:
        self._alone = self._multiply(self.x[:1])
        return super().run()

    def check(self) -> float:
        whole = self.run()
        require(torch.equal(whole[:1], self._alone), "a token's bits depend on the size of its step")
        return compare(whole, self.expected())


class Embedding(Case):
    def __init__(self, card: Card, *, layout: Layout, shape: tuple[int, int], num_tokens: int) -> None:
        self._backend = card.backend()
        self._random = RandomWeight(card.launcher, layout, *shape)
        self._tokens = torch.randint(shape[0], (num_tokens,), dtype=torch.int32, device=card.device)

    def run(self) -> Tensor:
        return self._backend.embed(Matrix(self._random.weight, None), self._tokens)

    def check(self) -> float:
        return compare(self.run(), self._random.plain()[self._tokens])

    def work(self) -> dict[str, Work]:
        count, depth = self._random.shape
        row_bytes = self._random.num_bytes / count + depth * self._backend.activation_dtype.itemsize
        return {"look_up": Work(len(self._tokens) * row_bytes)}


class Experts(Case):
    """A random router, and the experts that it chooses."""

    def __init__(self, card: Card, *, layout: Layout | None, shape: ExpertShape, num_tokens: int) -> None:
        count, top_k, hidden_size, inner_size, activation = shape
        self._card = card
        self._backend = card.backend()
        self.shape = shape
        self.x = card.random(num_tokens, hidden_size)
        self.gate_up = RandomWeight(card.launcher, layout, count, 2 * inner_size, hidden_size)
        self.down = RandomWeight(card.launcher, layout, count, hidden_size, inner_size)
        self._router_weight = card.random(count, hidden_size) * hidden_size**-0.5
        self._routing = Routing(top_k=top_k, normalize=True)
        self._router = self._backend.pack_router(self._router_weight, None, self._routing)

        has_biases = isinstance(activation, ClampedGate)
        self._experts = mixture.Experts(
            mixture.ExpertMatrices(self.gate_up.weight, self._bias(self.gate_up) if has_biases else None, activation),
            mixture.ExpertMatrices(self.down.weight, self._bias(self.down) if has_biases else None),
        )

    def run(self) -> Tensor:
        return self._backend.run_experts(self.x, self._experts, *self.route())

    def route(self) -> tuple[Tensor, Tensor]:
        return self._backend.route(self.x, self._router)

    def expected(self) -> Tensor:
        """For our own choices, because rounding may settle a near tie the other way."""
        reference = self._card.reference()
        gate_up = self.gate_up.plain()
        matrices = zip(gate_up[:, 0::2], gate_up[:, 1::2], self.down.plain(), strict=True)
        first, second = self._experts
        assert isinstance(first, mixture.ExpertMatrices)
        biases = None
        if first.bias is not None and second.bias is not None:
            biases = first.bias[:, 0::2], first.bias[:, 1::2], second.bias
        experts = reference.pack_experts(len(gate_up), matrices, self.shape.activation, biases=biases)
        return reference.run_experts(self.x.float(), experts, *self.route())

    def check(self) -> float:
        reference = self._card.reference()
        chosen, weights = self.route()
        router = reference.pack_router(self._router_weight, None, self._routing)
        expected_chosen, expected_weights = reference.route(self.x, router)
        agreement = float((chosen == expected_chosen).float().mean())
        require(agreement > 0.99, f"only {agreement:.1%} of the chosen experts are those of the reference")
        return max(compare(weights, expected_weights), compare(self.run(), self.expected()))

    def work(self) -> dict[str, Work]:
        count, _, hidden_size, inner_size, _ = self.shape
        chosen, _ = self.route()
        weight_bytes = (self.gate_up.num_bytes + self.down.num_bytes) * len(chosen.unique()) / count
        result_bytes = chosen.numel() * (2 * inner_size + hidden_size) * self.x.itemsize
        flops = 2 * chosen.numel() * 3 * inner_size * hidden_size
        return {"expert_matmul": Work(weight_bytes + self.x.nbytes + result_bytes, flops)}

    def _bias(self, matrices: RandomWeight) -> Tensor:
        return self._card.random(*matrices.shape[:2])
