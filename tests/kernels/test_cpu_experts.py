"""Routing and experts on the Numba back end: against the torch reference, and the same bits in any batch."""

import itertools

import pytest
import torch

from radix_kernels.interface import ClampedGate, Heads, Routing
from tests.kernels.test_cpu_kernels import REFERENCE, Layer, assert_close, assert_same_bits, backend, each_dtype

ROUTINGS = {
    "softmax": (60, Routing(top_k=4)),
    "normalized": (128, Routing(top_k=8, normalize=True)),
    "all-experts": (3, Routing(top_k=3)),
    "sigmoid": (17, Routing(top_k=1, scoring="sigmoid", scale=0.5)),
    "groups": (40, Routing(top_k=6, scoring="sigmoid", normalize=True, scale=2.5, num_groups=8, top_groups=3)),
}
each_routing = pytest.mark.parametrize(("count", "routing"), ROUTINGS.values(), ids=ROUTINGS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_experts(count, size, inner, dtype):
    gates, ups = (torch.randn(2, count, inner, size) / size**0.5).to(dtype)
    downs = (torch.randn(count, size, inner) / inner**0.5).to(dtype)
    return list(zip(gates, ups, downs, strict=True))


def mixture(ops, count, routing, size=70, inner=40):
    """A whole layer, with the same weights on every call."""
    torch.manual_seed(1)
    weight = torch.randn(count, size).half() / 8
    weight[1] = weight[2]  # these two tie for every token
    router = ops.pack_router(weight, None, routing)
    experts = ops.pack_experts(count, random_experts(count, size, inner, torch.float16), "silu")
    return lambda x: ops.run_experts(x, experts, *ops.route(x, router))


@each_routing
@pytest.mark.parametrize("biased", [False, True])
def test_routing_matches_the_reference_fp16(count, routing, biased):
    x = torch.randn(50, 37)
    weight = torch.randn(count, 37).half() / 4
    bias = torch.randn(count) / 10 if biased else None
    more = {"logit_bias": torch.randn(count), "expert_scales": torch.randn(count)} if biased else {}
    ours, theirs = (ops.route(x, ops.pack_router(weight, bias, routing, **more)) for ops in (backend(2), REFERENCE))
    assert_close(ours, theirs)


@each_routing
def test_the_lower_expert_and_the_lower_group_win_a_tie_fp16(count, routing):
    logits = torch.randint(-1, 2, (200, count)).float()
    logits[0] = 0
    identity = torch.eye(count).half()
    ours, theirs = (ops.route(logits, ops.pack_router(identity, None, routing)) for ops in (backend(2), REFERENCE))
    assert ours[0][0].tolist() == list(range(routing.top_k))
    assert_close(ours, theirs)


@pytest.mark.slow
@each_routing
def test_a_row_of_nan_or_infinity_goes_to_real_experts_and_harms_no_other(count, routing):
    ops = backend(2)
    x = torch.randn(9, 70)
    layer = mixture(ops, count, routing)
    expected = layer(x)
    x[1] = torch.nan
    x[3] = torch.inf
    x[5, 0] = -torch.inf
    x[7] *= 1e30
    chosen, _ = ops.route(x, ops.pack_router(torch.randn(count, 70), None, routing))
    assert chosen.min() >= 0 and chosen.max() < count
    assert_same_bits(layer(x)[::2].contiguous(), expected[::2].contiguous())


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "size", "inner", "activation"),
    [
        (0, 2, 1, 8, 8, "silu"),
        (1, 1, 1, 1, 1, "relu"),
        (7, 30, 4, 75, 37, "gelu"),
        (700, 3, 2, 32, 96, "silu"),  # several blocks for each expert
        (90, 4, 3, 3000, 20, "relu2"),
    ],
)
def test_experts_match_the_reference(dtype, tokens, count, top_k, size, inner, activation):
    experts = random_experts(count, size, inner, dtype)
    x = torch.randn(tokens, size)
    chosen = torch.rand(tokens, count).argsort(1)[:, :top_k].int().contiguous()
    weights = torch.rand(tokens, top_k)
    ours, theirs = (
        ops.run_experts(x, ops.pack_experts(count, iter(experts), activation), chosen, weights)
        for ops in (backend(2), REFERENCE)
    )
    assert_close(ours, theirs, 5e-5)


@pytest.mark.parametrize("tokens", [1, 40])
def test_biased_and_clamped_experts_match_a_naive_model_and_the_reference_fp16(tokens):
    count, size, inner = 5, 75, 37
    experts = random_experts(count, size, inner, torch.float16)
    biases = tuple(torch.randn(count, width).half() for width in (inner, inner, size))
    x = torch.randn(tokens, size)
    chosen = torch.rand(tokens, count).argsort(1)[:, :2].int().contiguous()
    weights = torch.rand(tokens, 2)
    expected = torch.zeros(tokens, size, dtype=torch.float64)
    for token, choice in itertools.product(range(tokens), range(2)):
        expert = chosen[token, choice]
        gate, up, down = (weight.double() for weight in experts[expert])
        g = (gate @ x[token].double() + biases[0][expert]).clamp(max=0.8)
        u = (up @ x[token].double() + biases[1][expert]).clamp(-0.8, 0.8)
        expected[token] += weights[token, choice] * (down @ ((u + 1) * g * (1.3 * g).sigmoid()) + biases[2][expert])
    for ops in backend(2), REFERENCE:
        packed = ops.pack_experts(count, experts, ClampedGate(0.8, 1.3), biases=biases)
        assert_close(ops.run_experts(x, packed, chosen, weights), expected.float())


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("part", [0, 1], ids=["gate", "up"])
def test_a_clamp_hides_no_overflow(part, value):
    biases = torch.zeros(3, 1, 8)
    biases[part, 0, 5] = value
    experts = backend(2).pack_experts(1, random_experts(1, 8, 8, torch.float16), ClampedGate(7.0), biases=tuple(biases))
    out = backend(2).run_experts(torch.randn(1, 8), experts, torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    assert not out.isfinite().any()


def test_an_expert_that_no_token_chose_has_no_effect():
    ops = backend(2)
    experts = random_experts(4, 33, 21, torch.bfloat16)
    x = torch.randn(5, 33)
    chosen = torch.tensor([[2, 0]] * 5, dtype=torch.int32)
    weights = torch.rand(5, 2)
    expected = ops.run_experts(x, ops.pack_experts(4, experts, "silu"), chosen, weights)
    for weight in (*experts[1], *experts[3]):
        weight.fill_(torch.nan)
    assert_same_bits(ops.run_experts(x, ops.pack_experts(4, experts, "silu"), chosen, weights), expected)


@each_routing
def test_a_mixture_has_the_same_bits_in_any_batch_and_on_any_threads_fp16(count, routing):
    x = torch.randn(600, 70)
    whole = mixture(backend(1), count, routing)(x)
    layers = [mixture(backend(threads), count, routing) for threads in (2, 3)]
    for layer, tokens in itertools.product(layers, (*range(1, 19), 97, 300)):
        rows = torch.randperm(len(x))[:tokens]
        assert_same_bits(layer(x[rows]), whole[rows])


def test_a_replayed_step_routes_its_own_tokens():
    ops = backend(2)
    heads = Heads(2, 1, 16)
    sequences = Layer(heads, [20], torch.float16).sequences
    layer = mixture(ops, *ROUTINGS["groups"])
    embedding = ops.pack(torch.randn(50, 70))
    gate = ops.pack(torch.randn(1, 70))
    norm = torch.randn(30)
    calls = []

    def forward(tokens, plan):
        calls.append(len(tokens))
        x = ops.embed(embedding, tokens)
        for _ in range(3):
            update = layer(x)
            ops.sigmoid_gate(update, ops.linear(x, gate))
            ops.scale(update, 0.3)
            ops.norm_columns(update, 5, norm, 1e-5)
            ops.add(x, update)
        return x

    fast = ops.replayable(forward)
    steps = [1, 16, 1, 16, 16, 1]
    for length in steps:
        plan = ops.plan(sequences.batch([(0, 0, length)], ()), heads)
        tokens = torch.randint(50, (length,), dtype=torch.int32)
        assert_same_bits(fast(tokens, plan), forward(tokens, plan))
    assert len(calls) - len(steps) == 2  # one recording for each size
