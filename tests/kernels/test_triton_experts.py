"""Routing and experts in Triton against the reference: on the card if there is one, and else in the interpreter."""

import pytest
import torch

from radix_kernels.interface import ClampedGate, Routing
from tests.support.triton_cases import (
    DEVICE,
    ON_CARD,
    REFERENCE,
    TRITON_MARKS,
    assert_close,
    every_dtype,
    needs_card,
    order_products,
    random,
    triton_backend,
)

mixture = pytest.importorskip("radix_kernels.gpu.mixture")
pytestmark = [*TRITON_MARKS, pytest.mark.slow]

# name -> (number of experts, routing)
ROUTERS = {
    "mixtral": (8, Routing(top_k=2, normalize=True)),
    "qwen2": (60, Routing(top_k=4)),
    "glm": (128, Routing(top_k=8, scoring="sigmoid", normalize=True, scale=2.5)),
    "groups": (30, Routing(top_k=5, scoring="sigmoid", normalize=True, num_groups=5, top_groups=2)),
    "all": (3, Routing(top_k=3)),
}
every_router = pytest.mark.parametrize(("num_experts", "routing"), ROUTERS.values(), ids=ROUTERS)


def route(backend, x, weight, bias, routing):
    return backend.route(x.to(backend.activation_dtype), backend.pack_router(weight, bias, routing))


def random_experts(count, hidden_size, inner_size, dtype):
    gates, ups, downs = random(3, count, inner_size, hidden_size, dtype=dtype) / hidden_size**0.5
    return list(zip(gates, ups, downs.transpose(1, 2), strict=True))


def random_choices(num_tokens, num_experts, top_k):
    """Low numbers are more popular, so that some experts need several tiles while others get few tokens or none."""
    ranks = random(num_tokens, num_experts, dtype=torch.float32) - torch.linspace(0, 4, num_experts, device=DEVICE)
    best = ranks.topk(top_k)
    return best.indices.int(), best.values.sigmoid()


def run_experts(backend, x, experts, chosen, weights, activation="silu", biases=None):
    packed = backend.pack_experts(len(experts), iter(experts), activation, biases=biases)
    return backend.run_experts(x.to(backend.activation_dtype), packed, chosen, weights)


@every_dtype
@every_router
@pytest.mark.parametrize("wide_weight", [False, True], ids=["same-type", "float32-weight"])
def test_routing_matches_the_reference(num_experts, routing, wide_weight, dtype):
    x = random(300 if ON_CARD else 4, 200, dtype=dtype)
    weight = random(num_experts, 200, dtype=torch.float32 if wide_weight else dtype) / 14
    bias = random(num_experts, dtype=torch.float32) / 4 if routing.scoring == "sigmoid" else None
    chosen, weights = route(triton_backend(dtype), x, weight, bias, routing)
    expected_chosen, expected_weights = route(REFERENCE, x, weight, bias, routing)
    assert torch.equal(chosen, expected_chosen)
    assert_close(weights, expected_weights, torch.float32)


@every_dtype
@pytest.mark.parametrize("option", ["logit_bias", "expert_scales"])
def test_a_router_takes_a_bias_for_its_logits_or_a_scale_for_each_expert(option, dtype):
    x = random(4, 200, dtype=dtype)
    weight = random(30, 200, dtype=dtype) / 14
    options = {option: 2 * random(30, dtype=torch.float32)}

    def choose(backend):
        router = backend.pack_router(weight, None, Routing(top_k=4, normalize=True), **options)
        return backend.route(x.to(backend.activation_dtype), router)

    chosen, weights = choose(triton_backend(dtype))
    expected_chosen, expected_weights = choose(REFERENCE)
    assert torch.equal(chosen, expected_chosen)
    assert_close(weights, expected_weights, torch.float32)


@every_dtype
@every_router
def test_the_lower_number_wins_a_tie(num_experts, routing, dtype):
    """The logits are -1, 0 or 1, so that experts and groups tie all the time. The last token's are all zero."""
    x = torch.eye(9, 16, device=DEVICE)
    x[-1] = 0
    weight = random(num_experts, 16, dtype=dtype).round().clamp(-1, 1)
    chosen, _ = route(triton_backend(dtype), x, weight, None, routing)
    assert torch.equal(chosen, route(REFERENCE, x, weight, None, routing)[0])
    assert chosen[-1].tolist() == list(range(routing.top_k))


@every_dtype
@every_router
def test_padding_of_nan_and_infinity_chooses_real_experts(num_experts, routing, dtype):
    x = random(2, 32, dtype=dtype)
    x[0] = torch.nan
    x[1, 0] = torch.inf
    chosen, _ = route(triton_backend(dtype), x, random(num_experts, 32, dtype=dtype), None, routing)
    assert all(len(set(row) & set(range(num_experts))) == routing.top_k for row in chosen.tolist())


@every_dtype
def test_nan_in_another_token_or_in_an_expert_that_was_not_chosen_does_no_harm(dtype):
    experts = random_experts(3, 32, 16, dtype)
    for matrix in experts[1]:
        matrix.fill_(torch.nan)
    x = random(3, 32, dtype=dtype)
    x[1] = torch.nan
    chosen = torch.tensor([[0, 2], [0, 2], [2, 0]], dtype=torch.int32, device=DEVICE)
    weights = torch.full((3, 2), 0.5, device=DEVICE)
    actual = run_experts(triton_backend(dtype), x, experts, chosen, weights)
    assert_close(actual[::2], run_experts(REFERENCE, x, experts, chosen, weights)[::2], dtype)


@pytest.mark.parametrize("num_tokens", [3, 4500], ids=["one-block", "three-blocks"])
def test_choices_are_sorted_by_expert_and_then_by_token(num_tokens):
    chosen, _ = random_choices(num_tokens, num_experts=5, top_k=2)
    choices = mixture.sort_by_expert(triton_backend(torch.float32).launcher, chosen, 5)
    counts = chosen.flatten().bincount(minlength=5)
    assert choices.order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert choices.bounds[:, 1].tolist() == counts.cumsum(0).tolist()
    assert choices.bounds.diff().flatten().tolist() == counts.tolist()


@every_dtype
@pytest.mark.parametrize("num_tokens", [1, 5, 100, 3000] if ON_CARD else [1, 100])
@pytest.mark.parametrize(("num_experts", "top_k", "activation"), [(12, 3, "silu"), (5, 1, "gelu")])
def test_experts_match_the_reference(num_experts, top_k, activation, num_tokens, dtype):
    experts = random_experts(num_experts, 264, 136, dtype)  # no tile divides these
    x = random(num_tokens, 264, dtype=dtype)
    chosen, weights = random_choices(num_tokens, num_experts, top_k)
    actual = run_experts(triton_backend(dtype), x, experts, chosen, weights, activation)
    assert_close(actual, run_experts(REFERENCE, x, experts, chosen, weights, activation), dtype)


@every_dtype
@pytest.mark.parametrize("num_tokens", [1, 100, 1000] if ON_CARD else [5])
def test_biased_and_clamped_experts_match_the_reference(num_tokens, dtype):
    size = 2880 if ON_CARD else 264
    experts = random_experts(3, size, size, dtype)
    x = random(num_tokens, size, dtype=dtype)
    choices = random_choices(num_tokens, num_experts=3, top_k=2)
    options = ClampedGate(limit=1.0, alpha=1.3), random(3, 3, size, dtype=dtype).unbind()
    actual = run_experts(triton_backend(dtype), x, experts, *choices, *options)
    assert_close(actual, run_experts(REFERENCE, x, experts, *choices, *options), dtype)


@every_dtype
@pytest.mark.parametrize(("half", "value"), [(0, torch.inf), (0, torch.nan), (1, -torch.inf), (1, torch.nan)])
def test_a_clamp_does_not_hide_an_overflow(half, value, dtype):
    biases = torch.zeros(3, 2, 16)
    biases[half, 1, 5] = value
    chosen = torch.tensor([[0], [1]], dtype=torch.int32, device=DEVICE)
    inputs = random(2, 16, dtype=dtype), random_experts(2, 16, 16, dtype), chosen, torch.ones(2, 1, device=DEVICE)
    out = run_experts(triton_backend(dtype), *inputs, ClampedGate(7.0), biases.unbind())
    assert out.isfinite().all(1).tolist() == [True, False]


@every_dtype
@pytest.mark.parametrize("counts", [(129, 1, 1, 1), (0, 0, 0, 128), (65, 65, 65, 65), (1, 0, 70, 63)], ids=str)
def test_the_launch_covers_the_most_uneven_routings(counts, dtype):
    chosen = torch.arange(4).repeat_interleave(torch.tensor(counts)).flip(0)[:, None].to(DEVICE, torch.int32)
    weights = torch.ones_like(chosen, dtype=torch.float32)
    experts = random_experts(4, 32, 16, dtype)
    x = random(len(chosen), 32, dtype=dtype)
    backend = triton_backend(dtype)
    assert_close(
        run_experts(backend, x, experts, chosen, weights), run_experts(REFERENCE, x, experts, chosen, weights), dtype
    )


@every_dtype
def test_a_token_gets_the_same_bits_in_every_batch(dtype, monkeypatch):
    order_products(monkeypatch)
    sizes = [1, 3, 16, 40, 100, 300, 1000, 3000] if ON_CARD else [1, 7, 70]
    num_experts, hidden_size, inner_size = (16, 1024, 384) if ON_CARD else (3, 32, 16)
    backend = triton_backend(dtype, deterministic=True)
    weight = random(num_experts, hidden_size, dtype=dtype) / hidden_size**0.5
    router = backend.pack_router(weight, None, Routing(top_k=2))
    experts = backend.pack_experts(num_experts, random_experts(num_experts, hidden_size, inner_size, dtype), "silu")
    x = random(sizes[-1] + 50, hidden_size, dtype=dtype)

    def layer(tokens):
        chosen, weights = backend.route(tokens, router)
        return chosen, weights, backend.run_experts(tokens, experts, chosen, weights)

    whole = layer(x)
    for size in sizes:
        for actual, expected in zip(layer(x[-size:]), whole, strict=True):
            assert torch.equal(actual, expected[-size:])


@needs_card
@pytest.mark.parametrize("num_tokens", [1, 48, 600])
def test_a_graph_replays_for_any_routing(num_tokens):
    dtype = torch.bfloat16
    backend = triton_backend(dtype)
    router = backend.pack_router(random(16, 256, dtype=dtype) / 16, None, Routing(top_k=2))
    experts = backend.pack_experts(16, random_experts(16, 256, 128, dtype), "silu")
    x = torch.zeros(num_tokens, 256, dtype=dtype, device=DEVICE)  # at the capture, all choose the first two experts

    def layer():
        return backend.run_experts(x, experts, *backend.route(x, router))

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer()
    for tokens in random(3, num_tokens, 256, dtype=dtype):
        x.copy_(tokens)
        graph.replay()
        assert torch.equal(replayed, layer())
