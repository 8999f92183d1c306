"""The Numba gated delta rule against a naive model, against the torch reference, and against itself."""

import math
import mmap
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from radix_kernels.cpu.backend import NumbaBackend
from radix_kernels.interface import Batch, DeltaHeads, DeltaRule, Heads, States
from radix_kernels.reference import TorchBackend

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
REFERENCE = TorchBackend(torch.device("cpu"), torch.float32)
ODD = DeltaHeads(2, 6, 19, 37, 3)
PLANES = 4
FIRST_CELL = 5

backend = cache(NumbaBackend)
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), atol=3e-5, rtol=3e-5)


def assert_same_bits(actual, expected):
    assert not expected.isnan().any()
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def naive(projected, rule, dtype):
    """A whole sequence in float64, with the update written as a product of matrices."""
    heads = rule.heads
    key_width, value_width = heads.num_key * heads.key_size, heads.num_value * heads.value_size
    raw, z, b, a = projected.split([heads.conv_channels, value_width, heads.num_value, heads.num_value], 1)
    padded = np.pad(raw.to(dtype).double().numpy(), ((heads.conv_width - 1, 0), (0, 0)))
    z, b, a, conv, gain = (x.double().numpy() for x in (z, b, a, rule.conv, rule.gain))
    out = np.empty((len(projected), heads.num_value, heads.value_size))
    for head in range(heads.num_value):
        matrix = np.zeros((heads.key_size, heads.value_size))
        for token in range(len(projected)):
            mixed = (padded[token : token + heads.conv_width] * conv).sum(0)
            mixed /= 1 + np.exp(-mixed)
            q, k = mixed[: 2 * key_width].reshape(2, heads.num_key, -1)[:, head * heads.num_key // heads.num_value]
            q, k = q / math.sqrt((q @ q + 1e-6) * heads.key_size), k / math.sqrt(k @ k + 1e-6)
            v = mixed[2 * key_width :].reshape(heads.num_value, -1)[head]
            beta = (1 + math.tanh(b[token, head] / 2)) / 2
            step = np.logaddexp(0, a[token, head] + float(rule.decay_bias[head]))
            alpha = math.exp(-float(rule.decay_rate[head]) * step)
            matrix = alpha * (np.eye(heads.key_size) - beta * np.outer(k, k)) @ matrix + beta * np.outer(k, v)
            result = q @ matrix
            out[token, head] = result / math.sqrt(np.mean(result**2) + rule.eps) * gain
    return torch.from_numpy(out.reshape(z.shape) * z / (1 + np.exp(-z)))


class Layer:
    """Whole sequences' projections, and states on shuffled slots of an all-NaN pool. Later rows are checkpoints."""

    def __init__(self, heads, lengths, dtype=torch.float16, cell_size=6, checkpoints=0):
        self.rule = DeltaRule(
            heads=heads,
            conv=torch.randn(heads.conv_width, heads.conv_channels) / 2,
            decay_rate=torch.logspace(-2, 0, heads.num_value),
            decay_bias=torch.randn(heads.num_value),
            gain=0.5 + torch.rand(heads.value_size),
            eps=1e-3,
            first_cell=FIRST_CELL,
        )
        self.projected = [
            torch.randn(n, heads.conv_channels + heads.num_value * (heads.value_size + 2)) for n in lengths
        ]
        self.num_cells = heads.matrix_cells(cell_size * dtype.itemsize) + heads.conv_cells(cell_size)
        shape = len(lengths) + checkpoints, math.ceil((FIRST_CELL + self.num_cells + 1) / PLANES)
        self.pool = torch.empty(PLANES, math.prod(shape), cell_size, dtype=dtype)
        self.table = torch.empty(shape, dtype=torch.int32)
        self.clear()

    def clear(self):
        self.pool.fill_(torch.nan)
        self.table = torch.randperm(self.table.numel(), dtype=torch.int32).view_as(self.table)

    def plan(self, ops, entries, sources=(), saves=()):
        """`entries` lists (row, start, length). `sources` maps entries to rows, and `saves` tokens to rows."""
        rows, starts, lengths = np.array(entries, np.int32).T
        tokens = int(lengths.sum())
        states = States(self.table, np.where(starts > 0, rows, -1).astype(np.int32), np.full(tokens, -1, np.int32))
        for entry in sources:
            states.sources[entry] = sources[entry]
        for token in saves:
            states.saves[token] = saves[token]
        unused = torch.zeros(tokens, dtype=torch.int32)
        return ops.plan(Batch(unused[None], unused, unused, rows, starts, lengths, 0, (), states), Heads(1, 1, 2))

    def step(self, ops, entries, sources=(), saves=()):
        projected = torch.cat([self.projected[row][start : start + n] for row, start, n in entries])
        out = ops.delta_rule(projected, self.rule, self.pool, self.plan(ops, entries, sources, saves))
        return out.split([n for _, _, n in entries])

    def whole(self, ops):
        self.clear()
        return self.step(ops, [(row, 0, len(projected)) for row, projected in enumerate(self.projected)])

    def cells(self, row):
        return self.pool[:, self.table[row]].flatten(0, 1)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "cell_size"),
    [
        pytest.param(DeltaHeads(1, 2, 128, 128, 4), 256, id="published"),
        pytest.param(DeltaHeads(2, 2, 16, 8, 4), 64, id="rows-within-a-cell"),
        pytest.param(ODD, 6, id="odd"),
        pytest.param(DeltaHeads(1, 1, 1, 3, 1), 2, id="no-convolution"),
    ],
)
def test_the_delta_rule_matches_a_naive_model(dtype, heads, cell_size):
    layer = Layer(heads, [1, 2, 70], dtype, cell_size)
    for actual, projected in zip(layer.whole(backend(2)), layer.projected, strict=True):
        assert_close(actual, naive(projected, layer.rule, dtype))


@each_dtype
def test_the_reference_and_the_kernels_go_on_from_each_other_s_states(dtype):
    layer = Layer(ODD, [30], dtype)
    (expected,) = layer.whole(REFERENCE)
    layer.clear()
    for turn, start in enumerate(range(0, 30, 5)):
        (actual,) = layer.step((backend(2), REFERENCE)[turn % 2], [(0, start, 5)])
        assert_close(actual, expected[start : start + 5])


def test_extreme_gates_saturate_fp16():
    layer = Layer(ODD, [40])
    layer.projected[0][:, -2 * ODD.num_value :] **= 9
    assert_close(layer.whole(backend(2))[0], naive(layer.projected[0], layer.rule, torch.float16))


def test_the_bits_are_the_same_for_any_chunks_batches_slots_and_threads_fp16():
    lengths = [200, 131, 64, 9]
    layer, rng = Layer(ODD, lengths), random.Random(0)
    expected = layer.whole(backend(1))
    for threads in (1, 2, 3):
        layer.clear()
        done = [0] * len(lengths)
        while rows := [row for row, length in enumerate(lengths) if done[row] < length]:
            chosen = rng.sample(rows, rng.randint(1, len(rows)))
            entries = [(row, done[row], min(rng.choice((1, 1, 2, 3, 70)), lengths[row] - done[row])) for row in chosen]
            for (row, start, n), actual in zip(entries, layer.step(backend(threads), entries), strict=True):
                assert_same_bits(actual, expected[row][start : start + n])
                done[row] += n


def test_checkpoints_resume_with_the_same_bits_and_stay_as_they_are_fp16():
    layer, ops = Layer(ODD, [100, 100], checkpoints=6), backend(2)
    expected = layer.whole(ops)
    layer.clear()
    saved = {2: (0, 1), 3: (0, 2), 4: (0, 90), 5: (1, 1), 6: (1, 66), 7: (1, 70)}  # (sequence, position), by row
    saves = {90 * sequence + position - 1: row for row, (sequence, position) in saved.items()}
    for actual, whole in zip(layer.step(ops, [(0, 0, 90), (1, 0, 70)], saves=saves), expected, strict=True):
        assert_same_bits(actual, whole[: len(actual)])
    assert_same_bits(layer.step(ops, [(0, 90, 10)])[0], expected[0][90:])
    for row, (sequence, position) in saved.items():
        before = layer.cells(row)
        layer.pool[:, layer.table[sequence]] = torch.nan
        (actual,) = layer.step(ops, [(sequence, position, 100 - position)], sources={0: row})
        assert_same_bits(actual, expected[sequence][position:])
        assert torch.equal(layer.cells(row).view(torch.int16), before.view(torch.int16))


@each_dtype
def test_a_draft_goes_back_to_the_state_after_any_of_its_tokens(dtype):
    layer, ops = Layer(ODD, [12], dtype, checkpoints=5), backend(2)
    (expected,) = layer.whole(ops)
    layer.step(ops, [(0, 0, 3)])
    (drafted,) = layer.step(ops, [(0, 3, 6)], saves={token: 1 + token for token in range(5)})
    assert_same_bits(drafted, expected[3:9])
    for kept in range(6, 0, -1):
        (actual,) = layer.step(ops, [(0, 3 + kept, 9 - kept)], sources={0: kept} if kept < 6 else {})
        assert_same_bits(actual, expected[3 + kept :])


def test_a_layer_writes_only_its_own_cells_fp16():
    layer = Layer(ODD, [5], checkpoints=1)
    layer.whole(backend(2))
    assert layer.cells(1).isnan().all()
    assert layer.cells(0)[:FIRST_CELL].isnan().all()
    assert layer.cells(0)[FIRST_CELL + layer.num_cells :].isnan().all()


@pytest.mark.parametrize("column", [0, 2 * 19, 4 * 19], ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [1e5, -1e5, math.nan])
def test_an_overflow_shows_in_its_own_sequence_alone_fp16(column, value):
    layer = Layer(ODD, [6, 6])
    expected = layer.whole(backend(2))
    layer.projected[0][3, column] = value
    spoiled, other = layer.whole(backend(2))
    assert not spoiled[3].isfinite().all()
    assert_same_bits(other, expected[1])


def test_a_key_whose_squares_overflow_is_not_taken_for_zero_fp16():
    layer = Layer(ODD, [2])
    layer.rule = replace(layer.rule, conv=layer.rule.conv * 1e25)
    assert layer.whole(backend(2))[0].isnan().all()


def test_states_beyond_32_bit_offsets():
    layer = Layer(ODD, [9], cell_size=128)
    (expected,) = layer.whole(backend(2))
    capacity = 2**24 + 64
    try:  # 16 GiB of addresses, of which a few pages are touched
        pages = mmap.mmap(-1, PLANES * capacity * 128 * 2, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    except OSError:
        pytest.skip("this system does not overcommit memory")
    layer.pool = torch.frombuffer(pages, dtype=torch.float16).view(PLANES, capacity, 128)
    layer.table = capacity - 1 - layer.table
    layer.step(backend(2), [(0, 0, 4)])
    assert_same_bits(layer.step(backend(2), [(0, 4, 5)])[0], expected[4:])
    assert layer.cells(0)[FIRST_CELL : FIRST_CELL + layer.num_cells].any(-1).all()


def test_a_replay_follows_each_step_s_entries_sources_and_saves():
    layer, ops = Layer(ODD, [8, 8], checkpoints=1), backend(2)
    embedding = ops.pack(torch.cat(layer.projected))
    expected = torch.cat(layer.whole(ops))
    calls = []

    def forward(tokens, plan):
        calls.append(len(tokens))
        return ops.delta_rule(ops.embed(embedding, tokens), layer.rule, layer.pool, plan)

    fast = ops.replayable(forward)
    layer.clear()
    steps = [
        ([(0, 0, 2)], {}, {}),
        ([(1, 0, 1), (0, 2, 1)], {}, {}),
        ([(1, 1, 2)], {}, {0: 2}),
        ([(0, 3, 1), (1, 2, 1)], {1: 2}, {}),
        ([(1, 3, 2)], {}, {}),
    ]
    for entries, sources, saves in steps:
        tokens = torch.cat([8 * row + torch.arange(start, start + n, dtype=torch.int32) for row, start, n in entries])
        layer.table = layer.table.clone()  # a runner may give each step a table of its own
        assert_same_bits(fast(tokens, layer.plan(ops, entries, sources, saves)), expected[tokens])
    assert calls == [2]
