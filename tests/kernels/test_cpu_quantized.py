"""The CPU's products with quantized weights, against float64 arithmetic on the dequantized matrix."""

import pytest
import torch
from torch.nn import functional

from radix_kernels.cpu.backend import NumbaBackend
from radix_kernels.cpu.integer.panels import PackedPanels
from radix_kernels.cpu.memory import Arena
from radix_kernels.interface import ClampedGate
from radix_kernels.layouts import CODE_BITS
from radix_kernels.quantized import plain
from radix_kernels.reference import TorchBackend
from tests.support.quantized import LAYOUTS, in_memory, random_quantized

# Each layout takes a second or two to compile.
every_layout = pytest.mark.parametrize(
    "name", [name if name == "q4_k" else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
DEPTH = 600  # ends inside a group
WIDTH = 45  # ends inside a panel


@pytest.fixture(scope="module")
def cpu():
    return NumbaBackend(2)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def as_rounded(x, weight):
    """Each group of 32 activations becomes int8 with a scale of its own, unless the weights are floats."""
    if isinstance(weight, torch.Tensor) or weight.layout.coding == "fp8":
        return x.double()
    order = torch.arange(x.shape[1]) if weight.inputs is None else weight.inputs.long()
    groups = functional.pad(x[:, order], (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-20)
    rounded = (groups * (torch.tensor(127.0) / largest)).round().double() * largest / 127
    return rounded.flatten(1)[:, order.argsort()]


def product(x, weight):
    return (as_rounded(x, weight) @ plain(weight).double().T).float()


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@every_layout
def test_a_product_is_that_of_the_rounded_activations_whatever_the_batch(cpu, name):
    weight = random_quantized(name, WIDTH, DEPTH)
    bias = noise(WIDTH)
    x = noise(203, DEPTH) * noise(203, 1, seed=1).exp()
    x[5, 32:96] = 0
    matrix = cpu.pack(weight, bias)
    whole = cpu.linear(x, matrix)
    assert_close(whole, product(x, weight) + bias)
    for count in range(1, 18):  # each mix of tiles, with every row in another place of its tile than in the whole
        rows = slice(4 * count + 1, 5 * count + 1)
        assert torch.equal(cpu.linear(x[rows], matrix), whole[rows])
    assert torch.equal(NumbaBackend(1).linear(x, matrix), whole)


@every_layout
def test_no_sum_overflows_on_the_largest_codes_and_activations(cpu, name):
    random = random_quantized(name, WIDTH, DEPTH)
    bits = CODE_BITS[random.layout.coding]
    extremes = [0x7E, 0xFE] if random.layout.coding == "fp8" else [0, 2**bits - 1, 2 ** (bits - 1) - 1, 2 ** (bits - 1)]
    codes = torch.tensor(extremes * WIDTH, dtype=torch.uint8)[:WIDTH, None].repeat(1, DEPTH)
    weight = in_memory(random.layout, codes, random.read(torch.arange(WIDTH)).factors)
    x = torch.tensor([1.0, -1.0] * 3)[:, None].repeat(1, DEPTH)
    matrix = cpu.pack(weight)
    assert_close(cpu.linear(x, matrix), product(x, weight))
    assert_close(cpu.linear(x[:1], matrix), product(x[:1], weight))


@every_layout
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_shows_in_its_own_row_alone(cpu, name, bad):
    matrix = cpu.pack(random_quantized(name, WIDTH, DEPTH))
    x = noise(6, DEPTH)
    clean = cpu.linear(x, matrix)
    x[2, 70] = bad
    got = cpu.linear(x, matrix)
    assert not got[2].isfinite().any()
    assert torch.equal(got[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


@every_layout
def test_embeddings_are_the_dequantized_rows(cpu, name):
    weight = random_quantized(name, WIDTH, DEPTH, shuffled=name == "awq")
    rows = cpu.embed(cpu.pack(weight), torch.tensor([44, 0, 17, WIDTH, -1]))
    assert torch.equal(rows[:3], weight.dequantize()[[44, 0, 17]])
    assert rows[3:].isnan().all()


def test_a_matrix_of_many_pieces_is_packed_whole_and_takes_the_layout_s_bits(cpu):
    weight = random_quantized("q4_k", 1100, 2048)
    arena = Arena()
    start, end = (PackedPanels(arena, [weight]).address for _ in range(2))
    assert end - start == pytest.approx(1100 * 2048 * weight.layout.bits_per_weight / 8, rel=0.02)
    matrix = cpu.pack(weight)
    x = noise(3, 2048)
    assert_close(cpu.linear(x, matrix), product(x, weight))


def test_a_gate_and_shuffled_inputs(cpu):
    gate, up = (random_quantized("q4_k", WIDTH, DEPTH, seed) for seed in (1, 2))
    inputs = torch.randperm(DEPTH, generator=torch.Generator().manual_seed(0)).int()
    gate, up = (in_memory(each.layout, *each.read(torch.arange(WIDTH)), inputs) for each in (gate, up))
    biases = noise(WIDTH, seed=1), noise(WIDTH, seed=2)
    x = noise(7, DEPTH)
    expected = functional.silu(product(x, gate) + biases[0]) * (product(x, up) + biases[1])
    assert_close(cpu.gated_linear(x, cpu.pack_gated(gate, up, biases)), expected)


@pytest.mark.slow
def test_a_gate_and_an_up_of_different_types(cpu):
    gate, up = random_quantized("q4_k", WIDTH, DEPTH), (noise(WIDTH, DEPTH) / 24).half()
    biases = noise(WIDTH, seed=1), noise(WIDTH, seed=2)
    x = noise(19, DEPTH)
    expected = functional.gelu(product(x, gate) + biases[0]) * (product(x, up) + biases[1])
    assert_close(cpu.gated_linear(x, cpu.pack_gated(gate, up, biases, "gelu")), expected)


@pytest.mark.slow
def test_unlike_parts_make_one_product_which_can_be_replayed(cpu):
    parts = [random_quantized("q4_k", 21, DEPTH), noise(5, DEPTH).half(), random_quantized("q6_k", WIDTH, DEPTH)]
    bias = noise(21 + 5 + WIDTH)
    matrix = cpu.pack(parts, bias)
    table = noise(9, DEPTH)
    embedding = cpu.pack(table)
    forward = cpu.replayable(lambda tokens, _: cpu.linear(cpu.embed(embedding, tokens), matrix))
    plan = type("Plan", (), {"num_tokens": 3, "words": [0]})
    for tokens in [0, 1, 2], [8, 3, 5]:
        expected = torch.cat([product(table[tokens], part) for part in parts], 1) + bias
        assert_close(forward(torch.tensor(tokens, dtype=torch.int32), plan), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "of_up", "second", "activation"),
    [
        ("q4_k", "q4_k", "q6_k", "silu"),
        ("mxfp4", "q4_k", "mxfp4", ClampedGate(1.5)),
        ("mxfp4", "mxfp4", "mxfp4", ClampedGate(1.5)),
        ("awq", "awq", None, "gelu_tanh"),
    ],
)
def test_experts_match_the_reference_whatever_the_batch(cpu, first, of_up, second, activation):
    count, size, width, tokens = 5, 288, 300, 420

    def expert(number):
        gate = random_quantized(first, width, size, number, shuffled=first == "awq" and number > 0)
        up = random_quantized(of_up, width, size, number + 10)
        up = in_memory(up.layout, *up.read(torch.arange(width)), gate.inputs)
        down = random_quantized(second, size, width, number + 20) if second else noise(size, width, seed=number) / 17
        return gate, up, down

    biases = noise(count, width), noise(count, width, seed=1), noise(count, size)
    x = noise(tokens, size)
    chosen = (noise(tokens, count, seed=3) + torch.tensor([3, 0, 0, -9, 0])).topk(2).indices.int()
    weights = noise(tokens, 2, seed=4).softmax(1)

    def pack(backend):
        return backend.pack_experts(count, map(expert, range(count)), activation, biases=biases)

    reference = TorchBackend(torch.device("cpu"), torch.float32)
    expected = reference.run_experts(x, pack(reference), chosen, weights)
    experts = pack(cpu)
    got = cpu.run_experts(x, experts, chosen, weights)
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03  # the rounding of the activations
    for rows in slice(7, 8), slice(100, 111):
        assert torch.equal(cpu.run_experts(x[rows], experts, chosen[rows], weights[rows]), got[rows])
