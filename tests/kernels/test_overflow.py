"""On every back end, an overflow reaches the result of its own sequence as inf or NaN, and no other sequence."""

import math
from typing import get_args

import pytest
import torch

from radix_kernels import load_backend
from radix_kernels.interface import Activation, Heads, Routing
from tests.support.attention_cases import Sequences
from tests.support.triton_cases import DEVICE, ON_CARD

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter

HEADS = Heads(2, 1, 16)
QUERY, KEY, VALUE = 0, 2, 3  # among the heads of a token's qkv
TOO_LARGE = 1e5  # for float16
TRITON_MARKS = [pytest.mark.gpu] if ON_CARD else [pytest.mark.slow]
BACKENDS = [
    pytest.param(("numba", False), id="numba"),
    pytest.param(("torch", False), id="torch"),
    pytest.param(("torch", True), id="torch-deterministic"),
    pytest.param(("triton", False), id="triton", marks=TRITON_MARKS),
    pytest.param(("triton", True), id="triton-deterministic", marks=TRITON_MARKS),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    name, deterministic = request.param
    pytest.importorskip(name)
    device = DEVICE if name == "triton" else torch.device("cpu")
    return load_backend(name, device, torch.float32, deterministic=deterministic)


def random(backend, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(backend.device)


def finite_rows(tensor):
    return tensor.isfinite().all(1).tolist()


def store_and_attend(backend, sequences, entries, qkv, shared=()):
    """No rotation, so that each number stays in its column."""
    rope = torch.zeros(sequences.table.shape[1], 2, HEADS.size // 2, device=backend.device)
    rope[:, 0] = 1
    plan = backend.plan(sequences.batch(entries, shared), HEADS)
    q = backend.rope_store(qkv.flatten(1).clone(), rope, None, 1e-6, sequences.pool, plan)
    return backend.attend(q, sequences.pool, plan)


@pytest.mark.parametrize("head", [KEY, VALUE], ids=["key", "value"])
@pytest.mark.parametrize("sign", [1, -1])
def test_kv_beyond_float16_spoils_the_last_token_of_its_entry_and_no_other_entry(backend, head, sign):
    """All queries point one way. So with one of the signs the key's score is -inf, which gives a weight of 0."""
    sequences = Sequences.make(HEADS, [9, 40, 12], backend.device, torch.float16)
    entries = [(0, 8, 1), (1, 30, 10), (2, 0, 12)]
    qkv = random(backend, 23, 4, HEADS.size)
    qkv[:, :KEY, 3] = 1
    qkv[4, KEY, 3] = -6e4  # so that a value's weight is 0 too
    expected = store_and_attend(backend, sequences, entries, qkv)
    assert all(finite_rows(expected))

    qkv[4, head, 3] = sign * TOO_LARGE
    actual = store_and_attend(backend, sequences, entries, qkv)

    assert not any(finite_rows(actual[4:11]))
    assert torch.equal(actual[:1], expected[:1]) and torch.equal(actual[11:], expected[11:])


@pytest.mark.parametrize("head", [KEY, VALUE], ids=["key", "value"])
def test_an_overflow_stays_out_of_the_sequences_that_share_its_prefix(backend, head):
    shared = [(520, [0, 1, 2])]
    sequences = Sequences.make(HEADS, [530, 660, 523], backend.device, torch.float16, shared)
    entries = [(0, 529, 1), (1, 659, 1), (2, 522, 1)]
    qkv = random(backend, 3, 4, HEADS.size)
    qkv[:, :KEY, 3] = 1
    expected = store_and_attend(backend, sequences, entries, qkv, shared)

    qkv[0, head, 3] = -TOO_LARGE
    actual = store_and_attend(backend, sequences, entries, qkv, shared)

    assert finite_rows(actual) == [False, True, True]
    assert torch.equal(actual[1:], expected[1:])


@pytest.mark.parametrize("query", [math.inf, math.nan])
def test_a_query_that_is_not_finite_gives_no_finite_result(backend, query):
    """With infinity every score is -inf, which a softmax could take for a row that sees no key."""
    sequences = Sequences.make(HEADS, [20], backend.device, torch.float32)
    qkv = random(backend, 20, 4, HEADS.size)
    qkv[:, KEY, 3] = -1
    qkv[:, KEY, 3 + HEADS.size // 2] = -1
    qkv[7, QUERY, 3] = query
    rope = torch.full((23, 2, HEADS.size // 2), 0.5, device=backend.device)  # a factor of 0 would make it NaN
    rope[:, 1] = 0.25
    plan = backend.plan(sequences.batch([(0, 0, 20)]), HEADS)
    q = backend.rope_store(qkv.flatten(1), rope, None, 1e-6, sequences.pool, plan)
    assert finite_rows(backend.attend(q, sequences.pool, plan)) == [token != 7 for token in range(20)]


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e20])
def test_a_norm_does_not_hide_an_overflow(backend, value):
    """The square of 1e20 is beyond float32, and dividing by its root would give a row of zeros."""
    x = random(backend, 3, 40)
    x[1, 37] = value
    gains = torch.ones(40, device=backend.device)
    assert finite_rows(backend.add_norm(x.clone(), None, gains, 1e-6)) == [True, False, True]
    backend.norm_columns(x, 8, gains[8:], 1e-6)
    assert finite_rows(x) == [True, False, True]


def test_the_norm_of_a_head_does_not_hide_an_overflow(backend):
    sequences = Sequences.make(HEADS, [1, 1], backend.device, torch.float32)
    qkv = random(backend, 2, 4, HEADS.size)
    qkv[1, KEY, 3] = 1e20
    plan = backend.plan(sequences.batch([(0, 0, 1), (1, 0, 1)]), HEADS)
    rope = random(backend, 4, 2, HEADS.size // 2)
    q = backend.rope_store(qkv.flatten(1), rope, random(backend, 2, HEADS.size), 1e-6, sequences.pool, plan)
    assert finite_rows(backend.attend(q, sequences.pool, plan)) == [True, False]


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_activation_passes_on_a_gate_that_is_not_finite(backend, activation, value):
    gate, up = random(backend, 48, 16).cpu().chunk(2)
    gate_bias = torch.zeros(24)
    gate_bias[5] = value
    matrix = backend.pack_gated(gate, up, (gate_bias, torch.zeros(24)), activation)
    out = backend.gated_linear(random(backend, 2, 16), matrix)
    assert finite_rows(out.T) == [column != 5 for column in range(24)]


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(
    "routing",
    [Routing(top_k=2, normalize=True), Routing(top_k=2, scoring="sigmoid", num_groups=3, top_groups=2)],
    ids=["softmax", "sigmoid"],
)
def test_experts_keep_an_overflow_in_its_row(backend, routing, value):
    weights = random(backend, 6, 3, 16, 16).cpu()
    experts = backend.pack_experts(6, map(tuple, weights), "relu")
    router = backend.pack_router(weights[:, 0, 0].clone(), None, routing)
    x = random(backend, 5, 16)
    expected = backend.run_experts(x, experts, *backend.route(x, router))

    x[2, 9] = value
    chosen, shares = backend.route(x, router)
    actual = backend.run_experts(x, experts, chosen, shares)

    assert set(chosen[2].tolist()) <= set(range(6))
    assert finite_rows(actual) == [True, True, False, True, True]
    torch.testing.assert_close(actual[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
