"""Quantized matrices in Triton against their plain form: on the card if there is one, and else in the interpreter."""

import math
from dataclasses import replace

import pytest
import torch

from radix_kernels.interface import ClampedGate
from radix_kernels.layouts import Factor, Layout
from radix_kernels.quantized import plain
from tests.support import quantized
from tests.support.quantized import LAYOUTS, in_memory, random_quantized
from tests.support.triton_cases import (
    DEVICE,
    ON_CARD,
    REFERENCE,
    TRITON_MARKS,
    assert_close,
    both_modes,
    every_dtype,
    order_products,
    random,
    triton_backend,
)

pytest.importorskip("triton")
pytestmark = [*TRITON_MARKS, pytest.mark.slow]

# No format has these: spans that no tile divides, and 8-bit factors in other places.
ODD_LAYOUTS = {
    "spans of 96": Layout("uint6", (Factor("bfloat16", 96),), (Factor("float32", 160), Factor("int8", 96))),
    "long 8-bit spans": Layout("fp8", (Factor("float16", 16), Factor("float8_e8m0fnu", 64)), (Factor("float16", 64),)),
    "zero and offset": Layout(
        "uint5", (Factor("float32", 32), Factor("float8_e4m3fn", 32)), (Factor("float16", 16),), 16
    ),
}
EVERY_LAYOUT = [*LAYOUTS, *ODD_LAYOUTS]
STEP_SIZES = [1, 9, 20, 50, 100, 200, 700] if ON_CARD else [3]


@pytest.fixture(autouse=True)
def _odd_layouts(monkeypatch):
    monkeypatch.setattr(quantized, "LAYOUTS", LAYOUTS | ODD_LAYOUTS)


def linear(backend, x, weight, bias=None):
    return backend.linear(x.to(backend.activation_dtype), backend.pack(weight, bias))


def random_experts(name, count, hidden_size, inner_size, shuffled=()):
    """The experts in `shuffled` each have their own order of inputs."""
    experts = []
    for number in range(count):
        gate, up = (
            random_quantized(name, inner_size, hidden_size, 3 * number + half, number in shuffled) for half in (0, 1)
        )
        down = random_quantized(name, hidden_size, inner_size, 3 * number + 2, number in shuffled)
        experts.append((gate, replace(up, inputs=gate.inputs), down))
    return experts


def random_choices(num_tokens, num_experts):
    best = random(num_tokens, num_experts, dtype=torch.float32).topk(2)
    return best.indices.int(), best.values.sigmoid()


@every_dtype
@pytest.mark.parametrize("name", EVERY_LAYOUT)
def test_a_product_matches_the_plain_matrix(name, dtype):
    weight = random_quantized(name, 270, 608)  # no tile divides these
    bias = random(270, dtype=dtype)
    backend = triton_backend(dtype)
    matrix = backend.pack(weight, bias)
    for num_tokens in STEP_SIZES:
        x = random(num_tokens, 608, dtype=dtype)
        assert_close(backend.linear(x, matrix), linear(REFERENCE, x, plain(weight), bias), dtype)


@every_dtype
@pytest.mark.parametrize("name", EVERY_LAYOUT)
def test_embedding_gives_the_rows_of_the_plain_matrix(name, dtype):
    weight = random_quantized(name, 37, 288, shuffled=name == "awq")
    tokens = torch.tensor([36, 9], dtype=torch.int32, device=DEVICE)
    backend = triton_backend(dtype)
    assert_close(backend.embed(backend.pack(weight), tokens), plain(weight).to(DEVICE)[tokens], dtype)


@pytest.mark.parametrize("neighbours", [2, 4])
@pytest.mark.parametrize(("name", "depth"), [("q5_k", 16), ("fp8_channel", 75), ("nvfp4", 48), ("q6_k", 24)])
def test_a_row_may_end_anywhere_in_the_packing_of_any_card(name, depth, neighbours, monkeypatch):
    backend = triton_backend(torch.float32)
    monkeypatch.setattr(type(backend.launcher.chip), "neighbours", neighbours)
    weight = random_quantized(name, 5, depth)
    x = random(2, depth, dtype=torch.float32)
    assert_close(linear(backend, x, weight), linear(REFERENCE, x, plain(weight)), torch.float32)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e8m0fnu"])
def test_every_value_of_an_8_bit_factor_is_read_exactly(dtype):
    scales = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).view(8, 32)
    weight = in_memory(Layout("uint4", (Factor(dtype, 16),)), torch.ones(8, 512, dtype=torch.uint8), [scales])
    backend = triton_backend(torch.float32)
    rows = backend.embed(backend.pack(weight), torch.arange(8, device=DEVICE))[:, ::16].cpu()
    is_usable = scales.float().abs() < 2.0**100
    assert torch.equal(rows[is_usable], scales.float()[is_usable])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_matrix_takes_about_the_bits_of_its_layout(name):
    weight = random_quantized(name, 32, 1024)
    bits = 8 * triton_backend(torch.float32).pack(weight).weight.words.nbytes / math.prod(weight.shape)
    assert weight.layout.bits_per_weight <= bits <= weight.layout.bits_per_weight + 1 / 16


def test_a_matrix_is_packed_piece_by_piece(monkeypatch):
    weight = random_quantized("q4_k", 70, 256)
    backend = triton_backend(torch.float32)
    whole = backend.pack_gated(weight, weight).weight.words
    monkeypatch.setattr("radix_kernels.quantized._PIECE_WEIGHTS", 32 * 256)
    reads = []
    watched = replace(weight, read=lambda rows: reads.append(len(rows)) or weight.read(rows))
    assert torch.equal(backend.pack_gated(watched, watched).weight.words, whole)
    assert max(reads) == 16


@every_dtype
@both_modes
def test_unlike_parts_fill_one_result(deterministic, dtype):
    parts = [
        random_quantized("q4_k", 40, 256),
        random(9, 256, dtype=dtype) / 16,
        random_quantized("awq", 21, 256, shuffled=True),
    ]
    bias = random(70, dtype=dtype)
    x = random(3, 256, dtype=dtype)
    expected = linear(REFERENCE, x, torch.cat([plain(part).cpu() for part in parts]), bias)
    assert_close(linear(triton_backend(dtype, deterministic), x, parts, bias), expected, dtype)


@every_dtype
@both_modes
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gated_product_matches_the_plain_matrices(activation, deterministic, dtype):
    [(gate, up, _)] = random_experts("q4_1", 1, 320, 45, shuffled=[0])
    biases = random(2, 45, dtype=dtype).unbind()
    backend = triton_backend(dtype, deterministic)
    matrix = backend.pack_gated(gate, up, biases, activation)
    expected_matrix = REFERENCE.pack_gated(plain(gate), plain(up), biases, activation)
    for num_tokens in STEP_SIZES[::3]:
        x = random(num_tokens, 320, dtype=dtype)
        assert_close(backend.gated_linear(x, matrix), REFERENCE.gated_linear(x.float(), expected_matrix), dtype)


@every_dtype
def test_gates_and_ups_may_be_of_different_types(dtype):
    ups = [up for _, up, _ in random_experts("q8_0", 4, 160, 96, shuffled=[2])]
    experts = [(gate, up, down) for (gate, _, down), up in zip(random_experts("q4_k", 4, 160, 96), ups, strict=True)]
    biases = *random(2, 4, 96, dtype=dtype).unbind(), random(4, 160, dtype=dtype)
    x = random(7, 160, dtype=dtype)
    choices = random_choices(7, 4)

    def results(backend, x):
        gated = backend.pack_gated(*experts[2][:2], (biases[0][2], biases[1][2]), "gelu")
        packed = backend.pack_experts(4, iter(experts), ClampedGate(1.0, 1.3), biases=biases)
        return backend.gated_linear(x, gated), backend.run_experts(x, packed, *choices)

    for got, expected in zip(results(triton_backend(dtype), x), results(REFERENCE, x.float()), strict=True):
        assert_close(got, expected, dtype)


@every_dtype
@pytest.mark.parametrize(
    ("name", "activation", "shuffled"),
    [("mxfp4", ClampedGate(1.0, 1.3), ()), ("q5_k", "silu", ()), ("awq", "gelu", (1, 2))],
    ids=["mxfp4", "q5_k", "awq"],
)
def test_experts_match_the_plain_matrices(name, activation, shuffled, dtype):
    experts = random_experts(name, 4, 160, 160, shuffled)
    biases = random(3, 4, 160, dtype=dtype).unbind() if name == "mxfp4" else None
    backend = triton_backend(dtype)
    packed = backend.pack_experts(4, iter(experts), activation, biases=biases)
    plain_experts = [tuple(map(plain, expert)) for expert in experts]
    expected_experts = REFERENCE.pack_experts(4, plain_experts, activation, biases=biases)
    for num_tokens in [1, 20, 50, 700] if ON_CARD else [7]:
        x = random(num_tokens, 160, dtype=dtype)
        choices = random_choices(num_tokens, 4)
        expected = REFERENCE.run_experts(x.float(), expected_experts, *choices)
        assert_close(backend.run_experts(x, packed, *choices), expected, dtype)


@every_dtype
@pytest.mark.parametrize("name", ["q4_k", "q8_0", "mxfp4"] if ON_CARD else ["q4_k"])
def test_in_deterministic_mode_a_token_gets_the_same_bits_in_every_batch(name, dtype, monkeypatch):
    """In the other mode, the sums of the short steps would be split, and those of the longest would not."""
    order_products(monkeypatch)
    sizes, hidden_size = ([*STEP_SIZES, 3000], 1024) if ON_CARD else ([1, 300], 512)
    backend = triton_backend(dtype, deterministic=True)
    matrix = backend.pack(random_quantized(name, hidden_size, hidden_size))
    experts = backend.pack_experts(3, random_experts(name, 3, hidden_size, 32), "silu")
    x = random(sizes[-1], hidden_size, dtype=dtype)
    chosen, weights = random_choices(len(x), 3)

    def layer(size):
        tokens = x[-size:]
        return torch.cat(
            [backend.linear(tokens, matrix), backend.run_experts(tokens, experts, chosen[-size:], weights[-size:])], 1
        )

    whole = layer(sizes[-1])
    for size in sizes[:-1]:
        assert torch.equal(layer(size), whole[-size:])


@every_dtype
def test_an_overflow_reaches_only_its_own_token(dtype):
    x = random(3, 200, dtype=dtype)
    x[1, 0] = torch.inf
    out = linear(triton_backend(dtype), x, random_quantized("q8_0", 20, 200))
    assert out.isfinite().sum(1).tolist() == [20, 0, 20]
