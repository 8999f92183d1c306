"""The Numba back end against the torch reference, and against itself: any cut of the work gives the same bits."""

import itertools
import mmap
import random
from functools import cache

import pytest
import torch

from radix_kernels.cpu.backend import NumbaBackend
from radix_kernels.cpu.plan import _Cut
from radix_kernels.interface import Heads
from radix_kernels.reference import ACTIVATIONS, TorchBackend
from tests.support.attention_cases import Sequences

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
REFERENCE = TorchBackend(torch.device("cpu"), torch.float32)
EPS = 1e-5

backend = cache(NumbaBackend)
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_bits(actual, expected):
    assert not expected.isnan().any()
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def bit_patterns(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "width", "depth"),
    [(0, 8, 8), (1, 1, 1), (1, 90, 64), (2, 75, 37), (7, 75, 37), (300, 130, 64), (53, 32, 3000)],
)
def test_products_match_the_reference(dtype, tokens, width, depth):
    gate, up = (torch.randn(2, width, depth) / depth**0.5).to(dtype)
    x, bias = torch.randn(tokens, depth), torch.randn(width).to(dtype)
    ours, theirs = (
        (
            ops.linear(x, ops.pack(gate, bias)),
            ops.linear(x, ops.pack(up)),
            ops.gated_linear(x, ops.pack_gated(gate, up)),
        )
        for ops in (backend(2), REFERENCE)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_products_with_biases_match_the_reference_fp16(activation):
    gate, up = torch.randn(2, 75, 37).half() / 4
    biases = tuple(torch.randn(2, 75).half())
    x = torch.randn(20, 37)
    ours, theirs = (
        ops.gated_linear(x, ops.pack_gated(gate, up, biases, activation)) for ops in (backend(2), REFERENCE)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_and_saturate_without_overflow_fp16(activation):
    extremes = torch.tensor([-1e30, -1e4, -90.0, 0.0, 90.0, 1e4, 1e18])
    x = torch.cat([torch.linspace(-20, 20, 4001), extremes])[:, None]
    one, zero = torch.ones(1, 1).half(), torch.zeros(1, 1).half()
    matrix = backend(1).pack_gated(one, zero, (zero[0], one[0]), activation)
    assert_close(backend(1).gated_linear(x, matrix), ACTIVATIONS[activation](x.double()).float(), 1e-6)


@each_dtype
def test_embedding_returns_every_weight_exactly(dtype):
    weight = (torch.randn(2**16) if dtype == torch.float32 else bit_patterns(dtype)).view(128, 512)
    weight = torch.cat([weight, weight[:3]])
    tokens = torch.randperm(len(weight), dtype=torch.int32)
    actual = backend(2).embed(backend(2).pack(weight), tokens)
    torch.testing.assert_close(actual, weight[tokens].float(), atol=0, rtol=0, equal_nan=True)


def test_a_large_result_keeps_its_memory_until_its_last_view_is_dropped():
    ops = NumbaBackend(1)
    matrix, x = ops.pack(torch.ones(1100, 1).half()), torch.ones(1000, 1)
    view = ops.linear(x, matrix)[:1]
    address = view.data_ptr()
    other = ops.linear(2 * x, matrix)
    assert (view == 1).all() and (other == 2).all()
    del view
    assert ops.linear(x[:999], matrix).data_ptr() == address


def test_a_token_outside_the_vocabulary_spoils_only_its_own_row():
    weight = torch.randn(5, 9)
    rows = backend(2).embed(backend(2).pack(weight), torch.tensor([-1, 4, 5, 2**31 - 1], dtype=torch.int32))
    assert rows[[0, 2, 3]].isnan().all() and torch.equal(rows[1], weight[4])


def test_products_have_the_same_bits_in_any_batch_and_on_any_threads_fp16():
    gate, up = torch.randn(2, 100, 700).half()
    x = torch.randn(230, 700)

    def products(ops, x):
        return torch.cat([ops.gated_linear(x, ops.pack_gated(gate, up)), ops.linear(x, ops.pack(up, gate[:, 0]))], 1)

    whole = products(backend(1), x)
    for threads, count in itertools.product((2, 3), (*range(1, 19), 97, 200)):
        assert_same_bits(products(backend(threads), x[count : 2 * count]), whole[count : 2 * count])


@pytest.mark.parametrize(("tokens", "size"), [(1, 5), (19, 100), (9, 576)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm_matches_the_reference(tokens, size, adds):
    residual, update, weight = torch.randn(tokens, size), torch.randn(tokens, size) if adds else None, torch.randn(size)
    expected = residual.clone()
    assert_close(backend(2).add_norm(residual, update, weight, 0.1), REFERENCE.add_norm(expected, update, weight, 0.1))
    assert torch.equal(residual, expected)


@pytest.mark.parametrize(("tokens", "size"), [(0, 8), (1, 5), (19, 100)])
@pytest.mark.parametrize("operation", ["add", "scale", "sigmoid_gate", "gelu_gate", "soft_cap", "norm_columns"])
def test_rowwise_operations_match_the_reference(tokens, size, operation):
    arguments = {
        "add": [torch.randn(tokens, size)],
        "scale": [0.22],
        "sigmoid_gate": [torch.randn(tokens, 1) ** 5 * 10],
        "gelu_gate": [torch.randn(tokens, size) ** 5],
        "soft_cap": [0.7],
        "norm_columns": [1, torch.randn(size - 3), 0.1],
    }[operation]
    actual = torch.randn(tokens, size)
    expected = actual.clone()
    getattr(backend(2), operation)(actual, *arguments)
    getattr(REFERENCE, operation)(expected, *arguments)
    assert_close(actual, expected, 1e-6)


def test_a_rowwise_gate_may_have_a_value_for_each_column():
    actual, gate = torch.randn(19, 100), torch.randn(19, 100) ** 5 * 10
    expected = actual * gate.double().sigmoid()
    backend(2).sigmoid_gate(actual, gate)
    assert_close(actual, expected.float(), 1e-6)


def test_a_rowwise_soft_cap_is_accurate_and_hides_no_overflow():
    x = torch.cat([torch.linspace(-400, 400, 8001), torch.tensor([-1e38, 1e38, -torch.inf, torch.inf, torch.nan])])
    expected = 30 * (x.double() / 30).tanh()
    backend(2).soft_cap(x[None], 30.0)
    assert_close(x[:-3], expected[:-3].float(), 1e-5)
    assert not x[-3:].isfinite().any()


class Layer:
    """The projections of whole sequences, which steps then write to an all-NaN pool and attend over."""

    def __init__(self, heads, lengths, dtype, shared=(), qk_norm=False):
        self.sequences = Sequences.make(heads, lengths, "cpu", dtype, shared)
        self.qkv = [torch.randn(n, (heads.num_query + 2 * heads.num_kv) * heads.size) for n in lengths]
        for length, rows in shared:
            for row in rows:
                self.qkv[row][:length] = self.qkv[rows[0]][:length]
        angles = 7 * torch.rand(max(lengths), heads.size // 2)
        self.rope = torch.stack([angles.cos(), angles.sin()], 1)
        self.qk_norm = 1 + torch.rand(2, heads.size) if qk_norm else None
        self.query_scales = None
        self.pool = self.sequences.pool.fill_(torch.nan)

    def store(self, ops, entries, groups=()):
        plan = ops.plan(self.sequences.batch(entries, groups), self.sequences.heads)
        qkv = torch.cat([self.qkv[row][start : start + n] for row, start, n in entries])
        return ops.rope_store(qkv, self.rope, self.qk_norm, EPS, self.pool, plan, self.query_scales), plan

    def step(self, ops, entries, groups=()):
        q, plan = self.store(ops, entries, groups)
        return ops.attend(q, self.pool, plan).split([n for _, _, n in entries])

    def whole(self, ops):
        self.pool.fill_(torch.nan)
        return self.step(ops, [(row, 0, len(qkv)) for row, qkv in enumerate(self.qkv)])


@each_dtype
@pytest.mark.parametrize(
    ("heads", "qk_norm"),
    [
        pytest.param(Heads(9, 3, 64), False, id="grouped"),
        pytest.param(Heads(2, 2, 16), True, id="ungrouped"),
        pytest.param(Heads(7, 1, 128), True, id="one-kv-head"),
        pytest.param(Heads(4, 2, 42), True, id="odd-size"),
        pytest.param(Heads(3, 3, 80), False, id="size-80"),
        pytest.param(Heads(4, 1, 96), True, id="size-96"),
        pytest.param(Heads(4, 1, 256), True, id="size-256"),
    ],
)
def test_rope_and_attention_match_the_reference(dtype, heads, qk_norm):
    layer = Layer(heads, [1, 17, 33, 128, 300], dtype, qk_norm=qk_norm)
    actual, stored = layer.whole(backend(2)), layer.pool.clone()
    entries = [(row, 0, len(qkv)) for row, qkv in enumerate(layer.qkv)]
    layer.pool.fill_(torch.nan)
    q, plan = layer.store(REFERENCE, entries)
    torch.testing.assert_close(stored, layer.pool, equal_nan=True)
    # Over our own KV, so that a key that was rounded the other way does not loosen the comparison.
    assert_close(torch.cat(actual), REFERENCE.attend(q, stored, plan))


def test_queries_are_scaled_by_position_fp16():
    layer = Layer(Heads(4, 2, 96), [150, 9], torch.float16, qk_norm=True)
    layer.query_scales = 0.5 + torch.rand(150)
    layer.whole(backend(2))
    entries = [(1, 8, 1), (0, 100, 50)]
    actual = torch.cat(layer.step(backend(2), entries))
    stored = layer.pool.clone()
    q, plan = layer.store(REFERENCE, entries)
    assert_close(actual, REFERENCE.attend(q, stored, plan))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_pool_is_rounded_as_torch_rounds(dtype):
    exact = bit_patterns(dtype).float()
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    values = torch.cat([values, torch.tensor([65519.0, 65520.0, -1e38])]).view(-1, 128)
    layer = Layer(Heads(1, 1, 128), [len(values)], dtype)
    layer.qkv[0][:, 256:] = values
    layer.store(backend(2), [(0, 0, len(values))])
    stored = layer.pool[1, 0, layer.sequences.table[0, : len(values)]]
    torch.testing.assert_close(stored, values.to(dtype), atol=0, rtol=0, equal_nan=True)


def test_attention_survives_scores_that_are_far_apart_fp16():
    layer = Layer(Heads(4, 2, 32), [400], torch.float16)
    layer.qkv[0][:, :192] *= 12
    (actual,) = layer.whole(backend(2))
    stored = layer.pool.clone()
    q, plan = layer.store(REFERENCE, [(0, 0, 400)])
    assert_close(actual, REFERENCE.attend(q, stored, plan), 1e-3)


@pytest.mark.parametrize(
    "heads", [Heads(9, 3, 64), Heads(2, 1, 24), Heads(8, 8, 16)], ids=["grouped", "odd-size", "many-kv-heads"]
)
def test_attention_has_the_same_bits_for_any_chunks_batches_and_threads_fp16(heads):
    lengths = [700, 385, 129, 40]
    layer, rng = Layer(heads, lengths, torch.float16, qk_norm=True), random.Random(0)
    expected = layer.whole(backend(1))
    for threads in (1, 2, 3, 2):
        layer.pool.fill_(torch.nan)
        done = [0] * len(lengths)
        while rows := [row for row, length in enumerate(lengths) if done[row] < length]:
            sizes = {
                row: rng.choice((1, 1, 1, 2, 7, 16, 17, 150)) for row in rng.sample(rows, rng.randint(1, len(rows)))
            }
            entries = [(row, done[row], min(size, lengths[row] - done[row])) for row, size in sizes.items()]
            for (row, start, n), actual in zip(entries, layer.step(backend(threads), entries), strict=True):
                assert_same_bits(actual, expected[row][start : start + n])
                done[row] += n


@pytest.mark.parametrize(("num_kv", "folds_apart"), [(1, True), (3, True), (8, False)])
@pytest.mark.parametrize("tokens", [1, 9, 16])
def test_a_draft_reads_each_block_once_and_keeps_both_threads_busy(num_kv, folds_apart, tokens):
    heads = Heads(num_kv, num_kv, 2)
    batch = Sequences.make(heads, [1000], "cpu", torch.float16).batch([(0, 980, tokens)])
    cut = _Cut(batch, heads, threads=2)
    assert [block for *_, first, end in cut.sweeps for block in range(first, end)] == list(range(8))
    assert len(cut.sweeps) * num_kv % 2 == 0
    assert (cut.num_partials > tokens) == folds_apart


@pytest.mark.parametrize(("threads", "num_kv"), [(1, 4), (2, 2), (3, 2)])
def test_shared_prefixes_change_no_bit_fp16(threads, num_kv):
    groups = [(300, [7, 0, 3]), (256, list(range(8, 80))), (50, [1, 5]), (640, [2, 6])]
    prefixes = {row: length for length, rows in groups for row in rows}
    lengths = [prefixes.get(row, 200) + 1 + row * 61 % 170 for row in range(81)]
    layer = Layer(Heads(4, num_kv, 16), lengths, torch.float16, groups)
    expected = layer.whole(backend(2))
    entries = [(row, length - 1, 1) for row, length in enumerate(lengths[:-1])] + [(80, 100, lengths[80] - 100)]
    for (row, start, _), actual in zip(entries, layer.step(backend(threads), entries, groups), strict=True):
        assert_same_bits(actual, expected[row][start:])


def test_a_shared_prefix_is_read_through_one_of_its_members():
    lengths, groups = [260, 300, 400], [(256, [0, 1, 2])]
    layer = Layer(Heads(4, 2, 16), lengths, torch.float16, groups)
    expected = torch.stack([outputs[-1] for outputs in layer.whole(backend(2))])
    table = layer.sequences.table
    table[1:, :256] = table[0, -1]  # a slot that holds NaN
    entries = [(row, length - 1, 1) for row, length in enumerate(lengths)]
    assert_same_bits(torch.cat(layer.step(backend(2), entries, groups)), expected)


def test_slots_beyond_32_bit_offsets():
    heads, capacity, tokens = Heads(2, 1, 128), 2**25 + 64, 20
    try:  # 16 GiB of addresses, of which a few pages are touched
        pages = mmap.mmap(-1, 2 * capacity * heads.size * 2, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    except OSError:
        pytest.skip("this system does not overcommit memory")
    huge = torch.frombuffer(pages, dtype=torch.float16).view(2, 1, capacity, heads.size)
    layer = Layer(heads, [tokens], torch.float16)
    (expected,) = layer.whole(backend(2))
    slots = torch.arange(capacity - tokens, capacity, dtype=torch.int32)
    layer.pool, layer.sequences.table = huge, slots[None]
    assert_same_bits(layer.step(backend(2), [(0, 0, tokens)])[0], expected)
    assert huge[:, :, slots].any(-1).all()


def test_a_replayed_step_has_the_bits_of_a_plain_one():
    ops, heads, lengths, groups = backend(2), Heads(4, 2, 16), [300, 290, 150], [(140, [0, 1])]
    layer = Layer(heads, lengths, torch.float16, groups)
    layer.whole(ops)
    embedding, norm = ops.pack(torch.randn(50, 64).half()), torch.randn(64)
    projection = ops.pack(torch.randn(128, 64).half() / 8)
    calls = []

    def forward(tokens, plan):
        calls.append(len(tokens))
        residual, update = ops.embed(embedding, tokens), None
        for _ in range(3):
            qkv = ops.linear(ops.add_norm(residual, update, norm, EPS), projection)
            update = ops.attend(ops.rope_store(qkv, layer.rope, None, EPS, layer.pool, plan), layer.pool, plan)
        return ops.add_norm(residual, update, norm, EPS)

    fast = ops.replayable(forward)
    steps = [
        ([(2, 5, 1)], ()),
        ([(0, 200, 1), (1, 150, 1)], groups),
        ([(0, 299, 1)], ()),
        ([(2, 130, 1), (1, 289, 1)], ()),
        ([(2, 127, 2)], ()),
        ([(0, 141, 1), (1, 280, 1)], groups),
        ([(2, 0, 100)], ()),
        ([(2, 0, 100)], ()),
    ]
    for entries, shared in steps:
        plan = ops.plan(layer.sequences.batch(entries, shared), heads)
        tokens = torch.randint(50, (plan.num_tokens,), dtype=torch.int32)
        assert_same_bits(fast(tokens, plan), forward(tokens, plan))
    assert len(calls) - len(steps) == 4  # one recording for each small size, and the large steps
