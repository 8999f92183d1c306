"""The products with quantized matrices alone, beside our own with the same weights in 16 bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bench.gpu import models
from bench.gpu.card import DEVICE, DTYPE, NUM_INPUTS, compare, microseconds
from radix_kernels import load_backend
from radix_kernels.interface import Backend, ClampedGate, Matrix, Routing
from radix_kernels.layouts import CODE_BITS, Layout
from radix_kernels.quantized import HostMatrix, Quantized, Rows

_DISTINCT_ROWS = 509  # a larger matrix repeats them, to be made quickly
_HIDDEN_SIZE = models.LLAMA_8B["hidden_size"]
_INNER_SIZE = models.LLAMA_8B["intermediate_size"]
_QKV_SIZE = 6144

Figures = dict[str, float]


class _Random(NamedTuple):
    quantized: Quantized
    plain: Tensor  # the same weights in float32, on the card


def _random_matrix(layout: Layout, count: int, depth: int) -> _Random:
    """Its weights are of about the size 1 / sqrt(depth)."""
    codes = torch.randint(2 ** CODE_BITS[layout.coding], (_DISTINCT_ROWS, depth), dtype=torch.uint8)
    if layout.coding == "fp8":
        codes &= 0xBF  # below 2, and so no NaN
    spread = {"fp4": 3, "fp8": 0.6}.get(layout.coding, 2 ** CODE_BITS[layout.coding] / 3)
    factors = []
    for product, size in (layout.scales, depth**-0.5 / spread), (layout.offsets, depth**-0.5):
        for number, factor in enumerate(product):
            mean = size / 8 ** (len(product) - 1) if number == 0 else 8
            values = mean * (torch.rand(_DISTINCT_ROWS, math.ceil(depth / factor.span)) + 0.5)
            factors.append(values.to(getattr(torch, factor.dtype)))

    def read(wanted: Tensor) -> Rows:
        return Rows(codes.index_select(0, wanted), tuple(factor.index_select(0, wanted) for factor in factors))

    distinct = Quantized(layout, (_DISTINCT_ROWS, depth), read)
    rows = torch.randint(_DISTINCT_ROWS, (count,))
    return _Random(distinct.take_rows(rows), distinct.dequantize().to(DEVICE)[rows])


def _inputs(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def check(layouts: dict[str, Layout], step_sizes: tuple[int, ...]) -> Figures:
    """Products and embeddings against float32. In deterministic mode, a token's bits must be the same in all steps."""
    torch.manual_seed(0)
    x = _inputs(max(step_sizes), _INNER_SIZE)
    tokens = torch.randint(_HIDDEN_SIZE, (100,), device=DEVICE)
    backend = load_backend("triton", DEVICE, DTYPE)
    deterministic = load_backend("triton", DEVICE, DTYPE, deterministic=True)
    errors = {}
    for name, layout in layouts.items():
        quantized, plain = _random_matrix(layout, _HIDDEN_SIZE, _INNER_SIZE)
        matrix = backend.pack(quantized)
        expected = x.float() @ plain.T
        whole = deterministic.linear(x, matrix)
        if not all(torch.equal(deterministic.linear(x[:size], matrix), whole[:size]) for size in step_sizes):
            raise AssertionError(f"with {name}, a token's bits depend on the size of its step")
        products = [compare(backend.linear(x[:size], matrix), expected[:size]) for size in step_sizes]
        errors[name] = max(*products, compare(whole, expected), compare(backend.embed(matrix, tokens), plain[tokens]))
    return errors


def _pack_layer(backend: Backend, weights: list[HostMatrix]) -> list[Matrix]:
    qkv, out, gate, up, down = weights
    return [backend.pack(qkv), backend.pack(out), backend.pack_gated(gate, up), backend.pack(down)]


def _run_layer(backend: Backend, x: Tensor, matrices: list[Matrix]) -> Tensor:
    qkv, out, gate_up, down = matrices
    backend.linear(x, qkv)
    backend.linear(x, out)
    return backend.linear(backend.gated_linear(x, gate_up), down)


def layer(layout: Layout, step_sizes: tuple[int, ...]) -> dict[str, Figures]:
    """The four products of a layer of the 8B model, for each number of tokens."""
    torch.manual_seed(0)
    backend = load_backend("triton", DEVICE, DTYPE)
    shapes = [(count, _HIDDEN_SIZE) for count in (_QKV_SIZE, _HIDDEN_SIZE, _INNER_SIZE, _INNER_SIZE)]
    weights = [_random_matrix(layout, *shape) for shape in [*shapes, (_HIDDEN_SIZE, _INNER_SIZE)]]
    packed = [_pack_layer(backend, [each.quantized for each in weights]) for _ in range(NUM_INPUTS)]
    plain = [_pack_layer(backend, [each.plain for each in weights]) for _ in range(NUM_INPUTS)]
    num_bytes = sum(each.plain.numel() for each in weights) * layout.bits_per_weight / 8

    def measure(x: Tensor) -> Figures:
        time_us = microseconds(lambda number: _run_layer(backend, x, packed[number]))
        plain_us = microseconds(lambda number: _run_layer(backend, x, plain[number]))
        return {"us": time_us, "plain_us": plain_us, "bytes_per_s": num_bytes / time_us * 1e6}

    return {str(num_tokens): measure(_inputs(num_tokens, _HIDDEN_SIZE)) for num_tokens in step_sizes}


def experts(shape: models.ExpertShape, layout: Layout, step_sizes: tuple[int, ...]) -> dict[str, Figures]:
    """One layer of experts, for each number of tokens. The two results must agree."""
    torch.manual_seed(0)
    backend = load_backend("triton", DEVICE, DTYPE)
    count, top_k, hidden_size, inner_size, activation = shape
    sizes = (inner_size, hidden_size), (inner_size, hidden_size), (hidden_size, inner_size)
    gate, up, down = (_random_matrix(layout, *size) for size in sizes)
    biases = None
    if isinstance(activation, ClampedGate):
        biases = _inputs(count, inner_size), _inputs(count, inner_size), _inputs(count, hidden_size)
    packed = backend.pack_experts(
        count, [(gate.quantized, up.quantized, down.quantized)] * count, activation, biases=biases
    )
    plain = backend.pack_experts(count, [(gate.plain, up.plain, down.plain)] * count, activation, biases=biases)
    router = backend.pack_router(
        _inputs(count, hidden_size) * hidden_size**-0.5, None, Routing(top_k=top_k, normalize=True)
    )

    def measure(num_tokens: int) -> Figures:
        inputs = _inputs(NUM_INPUTS, num_tokens, hidden_size).unbind()
        choices = [backend.route(x, router) for x in inputs]

        def run_packed(number: int) -> Tensor:
            return backend.run_experts(inputs[number], packed, *choices[number])

        def run_plain(number: int) -> Tensor:
            return backend.run_experts(inputs[number], plain, *choices[number])

        error = compare(run_packed(0), run_plain(0).float())
        return {"error": error, "us": microseconds(run_packed), "plain_us": microseconds(run_plain)}

    return {str(num_tokens): measure(num_tokens) for num_tokens in step_sizes}
