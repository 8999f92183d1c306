"""The gated delta rule on Triton: on the card if there is one, and otherwise in Triton's interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from radix_kernels.interface import Batch, DeltaHeads, DeltaRule, Heads, States
from tests.support.triton_cases import (
    DEVICE,
    ON_CARD,
    REFERENCE,
    TRITON_MARKS,
    assert_close,
    every_dtype,
    triton_backend,
)

pytest.importorskip("triton")
pytestmark = [*TRITON_MARKS, pytest.mark.slow]

# (the recurrent heads, the size of a cell)
SMALL = DeltaHeads(1, 2, 8, 8, 4), 16
ODD = DeltaHeads(2, 4, 6, 12, 3), 40  # no size is a power of two, and rows of a matrix cross cells
REAL = DeltaHeads(16, 48, 128, 128, 4) if ON_CARD else DeltaHeads(1, 1, 128, 128, 4), 256
USUAL = REAL if ON_CARD else SMALL
NUM_ROWS = 10
NUM_PLANES = 6
FIRST_CELL = 5


class Layer:
    """One recurrent layer, with random inputs for whole sequences. Its states lie on shuffled slots among NaN."""

    def __init__(self, shape, dtype=torch.float32, pool_dtype=torch.float16, length=12):
        heads, cell_size = shape
        generator = torch.Generator().manual_seed(0)

        def random(*sizes):
            return torch.randn(sizes, generator=generator).to(DEVICE)

        self.rule = DeltaRule(
            heads=heads,
            conv=random(heads.conv_width, heads.conv_channels),
            decay_rate=random(heads.num_value).abs() / 4,
            decay_bias=random(heads.num_value),
            gain=random(heads.value_size),
            eps=1e-6,
            first_cell=FIRST_CELL,
        )
        width = heads.conv_channels + heads.num_value * (heads.value_size + 2)
        self.inputs = random(NUM_ROWS, length, width).to(dtype)
        self.matrix_cells = heads.matrix_cells(cell_size * pool_dtype.itemsize)
        num_slots = math.ceil((FIRST_CELL + self.matrix_cells + heads.conv_cells(cell_size) + 1) / NUM_PLANES)
        slots = 1 + torch.randperm(NUM_ROWS * num_slots, generator=generator, dtype=torch.int32)
        self.table = slots.view(NUM_ROWS, num_slots).to(DEVICE)
        self.pool = torch.full((NUM_PLANES, len(slots) + 1, cell_size), torch.nan, dtype=pool_dtype, device=DEVICE)

    def prepare(self, backend, entries, saves=None, padding=0):
        """`entries` lists (row, source, sequence, start, length), and `saves` maps tokens to rows."""
        rows, sources, _, starts, lengths = np.array(entries, np.int32).T
        parts = [self.inputs[sequence, start : start + length] for _, _, sequence, start, length in entries]
        projected = torch.cat([*parts, self.inputs.new_full((padding, self.inputs.shape[2]), torch.nan)])
        saved_rows = np.full(lengths.sum(), -1, np.int32)
        for token, row in (saves or {}).items():
            saved_rows[token] = row
        unused = torch.zeros(len(projected), dtype=torch.int32, device=DEVICE)
        states = States(self.table, sources, saved_rows)
        batch = Batch(unused[None], unused, unused, rows, starts, lengths, 0, states=states)
        return projected.to(backend.activation_dtype), backend.plan(batch, Heads(1, 1, self.pool.shape[2]))

    def run(self, backend, entries, saves=None, padding=0):
        projected, plan = self.prepare(backend, entries, saves, padding)
        return backend.delta_rule(projected, self.rule, self.pool, plan)[: len(projected) - padding]

    def state(self, row):
        """The matrices and the convolution's inputs in a row, as `States` lays them out."""
        heads = self.rule.heads
        cells = self.pool[:, self.table[row]].flatten(0, 1)[FIRST_CELL:]
        matrices = cells.flatten().view(torch.float32)[: heads.num_value * heads.key_size * heads.value_size]
        inputs = cells[self.matrix_cells :].flatten()[: (heads.conv_width - 1) * heads.conv_channels]
        return matrices.view(heads.num_value, -1), inputs

    def used_cells(self):
        return ~self.pool.isnan().all(2)


def same_state(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("shape", "pool_dtype"),
    [
        pytest.param(SMALL, torch.float16, id="small"),
        pytest.param(ODD, torch.float16, id="odd", marks=pytest.mark.slow),
        pytest.param(ODD, torch.float32, id="odd-float32", marks=pytest.mark.slow),
        pytest.param((DeltaHeads(1, 1, 16, 4, 1), 6), torch.float16, id="no-history", marks=pytest.mark.slow),
        pytest.param(REAL, torch.bfloat16 if ON_CARD else torch.float16, id="real", marks=pytest.mark.slow),
    ],
)
@every_dtype
def test_mixed_steps_match_the_reference_and_write_only_their_states(shape, pool_dtype, dtype):
    """The second step goes on in place, resumes twice from one checkpoint, and starts afresh on a used row."""
    steps = [
        ([(3, -1, 0, 0, 1), (0, -1, 1, 0, 6), (1, -1, 2, 0, 2)], {1: 7, 4: 8}),
        ([(3, 3, 0, 1, 1), (2, 8, 1, 4, 1), (4, 8, 3, 4, 2), (1, -1, 4, 0, 1), (0, 0, 1, 6, 5)], {0: 6, 5: 9}),
    ]
    ours = Layer(shape, dtype, pool_dtype)
    theirs = Layer(shape, dtype, pool_dtype)
    for entries, saves in steps:
        actual = ours.run(triton_backend(dtype), entries, saves, padding=3)
        assert_close(actual, theirs.run(REFERENCE, entries, saves), dtype)

    assert torch.equal(ours.used_cells(), theirs.used_cells())
    for row in 0, 1, 2, 3, 4, 6, 7, 8, 9:
        matrices, inputs = ours.state(row)
        expected_matrices, expected_inputs = theirs.state(row)
        assert_close(matrices, expected_matrices, torch.float32)
        assert torch.equal(inputs, expected_inputs)


@every_dtype
def test_the_bits_are_the_same_whatever_the_chunks_the_batch_and_the_checkpoints(dtype):
    backend = triton_backend(dtype)
    length = 300 if ON_CARD else 11
    whole = Layer(USUAL, dtype, length=length)
    expected = whole.run(backend, [(0, -1, 0, 0, length)], {0: 1, 2: 2, length - 1: 3})
    assert same_state(whole.state(3), whole.state(0))

    chunked = Layer(USUAL, dtype, length=length)
    start = 0
    for number, size in enumerate([1, 2, 3, 1, length - 7]):
        neighbour = 6, -1, 1, 0, 1 + number
        actual = chunked.run(backend, [neighbour, (5, 5 if start else -1, 0, start, size)], padding=number)
        assert torch.equal(actual[-size:], expected[start : start + size])
        start += size
        if start == 3:
            assert same_state(chunked.state(5), whole.state(2))
    assert same_state(chunked.state(5), whole.state(0))

    checkpoint = whole.state(1)
    resumed = whole.run(backend, [(4, 1, 0, 1, length - 1), (5, 2, 0, 3, length - 3)], {1: 6})
    assert torch.equal(resumed, torch.cat([expected[1:], expected[3:]]))
    assert same_state(whole.state(4), whole.state(0)) and same_state(whole.state(6), whole.state(2))
    assert same_state(whole.state(1), checkpoint)


def test_programs_take_several_entries_on_a_chip_with_no_room_for_all(monkeypatch):
    entries = [(row, -1, row, 0, 1 + row % 3) for row in range(5)]
    roomy = Layer(USUAL)
    expected = roomy.run(triton_backend(torch.float32), entries)
    monkeypatch.setattr("radix_kernels.gpu.tiles.MOST_RESIDENT_PROGRAMS", 1)
    backend = triton_backend(torch.float32)
    backend.launcher.chip = replace(backend.launcher.chip, num_processors=2)
    cramped = Layer(USUAL)
    assert torch.equal(cramped.run(backend, entries), expected)
    assert all(same_state(cramped.state(row), roomy.state(row)) for row in range(5))


def test_a_launch_serves_any_later_plan_with_as_many_tokens():
    """This is what a CUDA graph needs. Without a card, the first plan's launches are made again."""
    backend = triton_backend(torch.float32)
    layer = Layer(USUAL)
    projected, plan = layer.prepare(backend, [(0, -1, 0, 0, 1)], padding=7)
    entries = [(1, -1, 1, 0, 2), (0, 0, 0, 1, 4), (2, -1, 2, 0, 1)]
    out = backend.delta_rule(projected, layer.rule, layer.pool, plan)
    if ON_CARD:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = backend.delta_rule(projected, layer.rule, layer.pool, plan)

    projected.copy_(layer.prepare(backend, entries, {3: 5}, padding=1)[0])
    if ON_CARD:
        graph.replay()
    else:
        out = backend.delta_rule(projected, layer.rule, layer.pool, plan)

    eager = Layer(USUAL)
    eager.run(backend, [(0, -1, 0, 0, 1)])
    assert torch.equal(out[:7], eager.run(backend, entries, {3: 5}))
    assert all(same_state(layer.state(row), eager.state(row)) for row in (0, 1, 2, 5))


@pytest.mark.parametrize(
    ("part", "pool_dtype", "value"),
    [("q", torch.float16, -1e5), ("v", torch.float16, 1e5), ("k", torch.float32, 1e25), ("v", torch.float32, 1e25)],
    ids=str,
)
def test_an_overflow_reaches_its_own_token_and_no_other_entry(part, pool_dtype, value):
    """The square of 1e25 is beyond float32, and dividing by its root would give a head of zeros."""
    backend = triton_backend(torch.float32)
    entries = [(0, -1, 0, 0, 1), (1, -1, 1, 0, 2), (2, -1, 2, 0, 1)]
    layer = Layer(SMALL, pool_dtype=pool_dtype)
    layer.rule.conv.abs_()
    expected = layer.run(backend, entries)

    layer.inputs[1, 1, "qkv".index(part) * layer.rule.heads.key_size] = value
    actual = layer.run(backend, entries)

    assert not actual[2].isfinite().all()
    assert torch.equal(actual[[0, 1, 3]], expected[[0, 1, 3]])


def test_a_slow_decay_keeps_its_digits():
    """1 + exp(-17) is 1 in float32, so the plain formula for softplus would never let this head forget."""
    layer = Layer(SMALL)
    heads = layer.rule.heads
    layer.rule.decay_rate.fill_(1e7)
    layer.rule.decay_bias.fill_(-17)
    layer.inputs[:, :, -heads.num_value :] = 0
    entries = [(0, -1, 0, 0, 3)]
    assert_close(layer.run(triton_backend(torch.float32), entries), layer.run(REFERENCE, entries), torch.float32)


@pytest.mark.parametrize("far", ["planes", "slots"])
def test_states_beyond_two_to_the_31_elements_give_the_same_result(far):
    """Only the pages that are touched take memory, so this runs without a card too."""
    backend = triton_backend(torch.float32)
    low = Layer(SMALL, pool_dtype=torch.float32)
    high = Layer(SMALL, pool_dtype=torch.float32)
    _, num_slots, cell_size = low.pool.shape
    first_slot = (1 << 31) // cell_size if far == "slots" else 0
    plane_stride = 1 << 29 if far == "planes" else num_slots * cell_size
    try:
        shape = NUM_PLANES, first_slot + num_slots, cell_size
        high.pool = torch.empty_strided(shape, (plane_stride, cell_size, 1), device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 10 GiB of address space")
    high.table += first_slot
    for entries in [(0, -1, 0, 0, 2)], [(1, 0, 0, 2, 1)]:
        assert torch.equal(high.run(backend, entries), low.run(backend, entries))
    assert same_state(high.state(1), low.state(1))
