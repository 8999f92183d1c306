"""Attention within images, and RoPE rows that are not a token's index, on every back end.

The expected values come from a dense mask in float64, with no pool and no tables.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from radix_kernels import load_backend
from radix_kernels.cells import Cell, split_kv
from radix_kernels.interface import AttentionLayer, Batch, Heads, Windows
from tests.support.triton_cases import DEVICE, ON_CARD, TRITON_MARKS, assert_close, order_products

CPU = torch.device("cpu")
RING = 512
WINDOW_SLOTS = 2
ROPE_ROWS = 700
LENGTH = 640
SHARED = 520  # rows 1 and 2 have so many tokens in common

# The first and the last position of each image in row 0. The long one crosses a block of keys, a tile of keys, the
# ring's end and a restart of the softmax. Two others touch.
IMAGES = (3, 8), (470, 560), (563, 569), (570, 580)
# (row, start, length)
HIT_INSIDE = 0, 505, 56
FEW_QUERIES = 0, 555, 15
LAST_OF_IMAGE = 0, 560, 1
ALL_LATE_IMAGES = 0, 462, 125
ENDS_INSIDE = (0, 480, 1), (0, 466, 20)  # as for layers that share KV, and compute only the tokens that are wanted
DECODES = (1, 530, 1), (2, 600, 1)

FULL = AttentionLayer(heads=Heads(4, 2, 16, sees_ahead=True))
# Its window is shorter than the long image.
WINDOW = AttentionLayer(heads=Heads(2, 1, 16, 40, sees_ahead=True), first_head=1, sinks=torch.tensor([-1.0, 3.0]))
each_layer = pytest.mark.parametrize("layer", [FULL, WINDOW], ids=["full", "window"])


class Setup(NamedTuple):
    name: str
    deterministic: bool = True
    dtype: torch.dtype = torch.float32


def on_triton(deterministic):
    setup = Setup("triton", deterministic, torch.bfloat16 if ON_CARD else torch.float32)
    name = "triton-deterministic" if deterministic else "triton"
    return pytest.param(setup, id=name, marks=[*TRITON_MARKS, pytest.mark.slow])


NUMBA = pytest.param(Setup("numba"), id="numba", marks=pytest.mark.slow)
EXACT = [NUMBA, pytest.param(Setup("torch"), id="tokenwise"), on_triton(True)]
ALL = [NUMBA, pytest.param(Setup("torch", False), id="torch"), on_triton(False)]


@pytest.fixture
def backend(request, monkeypatch):
    name, deterministic, dtype = request.param
    pytest.importorskip(name)
    order_products(monkeypatch)
    return load_backend(name, DEVICE if name == "triton" else CPU, dtype, threads=2, deterministic=deterministic)


def last_visible(row, position):
    images = IMAGES if row == 0 else ()
    return next((last for first, last in images if first <= position <= last), position)


def random_rope(generator):
    angles = torch.randn(ROPE_ROWS, 8, generator=generator)
    return torch.stack([angles.cos(), angles.sin()], 1)


class Problem:
    """Three sequences in one layer. For all that no query of a step sees, its tables name slot 0, which holds NaN."""

    def __init__(self, backend, layer, pool_dtype=None):
        self.backend = backend
        device = backend.device
        heads = layer.heads
        generator = torch.Generator().manual_seed(0)
        qkv = torch.randn(3, LENGTH, heads.num_query + 2 * heads.num_kv, heads.size, generator=generator)
        self.qkv = qkv.bfloat16().float()
        self.slots = 1 + torch.randperm(3 * LENGTH, generator=generator, dtype=torch.int32).view(3, LENGTH)
        self.rope_rows = torch.randint(ROPE_ROWS, (3, LENGTH), generator=generator, dtype=torch.int32)
        for values in self.qkv, self.slots, self.rope_rows:
            values[2, :SHARED] = values[1, :SHARED]
        self.rope = random_rope(generator).to(device)

        pool_dtype = pool_dtype or backend.activation_dtype
        cell = Cell.for_heads({heads.size}, pool_dtype.itemsize)
        shape = heads.num_kv * cell.count_for(heads.size), WINDOW_SLOTS * (1 + 3 * LENGTH), cell.size
        planes = torch.full(shape, -1 if cell.is_int8 else torch.nan, dtype=pool_dtype, device=device)
        self.pool, scales = split_kv(planes, heads.size)
        self.layer = replace(layer, scales=scales, sinks=None if layer.sinks is None else layer.sinks.to(device))
        self._store_everything()

    def _store_everything(self):
        """By the reference, which is quick. A step stores its own tokens again."""
        reference = load_backend("torch", self.backend.device, self.backend.activation_dtype)
        self.store(reference, [(row, 0, LENGTH) for row in range(3)])

    def batch(self, entries, shared=(), with_images=True):
        table = torch.zeros_like(self.slots)
        rings = torch.zeros(3, WINDOW_SLOTS, RING, dtype=torch.int32)
        offsets = (1 + 3 * LENGTH) * torch.arange(WINDOW_SLOTS, dtype=torch.int32)
        for row, start, length in entries:
            first_key = max(start + 1 - (self.layer.heads.window or math.inf), 0)
            seen = torch.arange(first_key, last_visible(row, start + length - 1) + 1)
            table[row, seen] = self.slots[row, seen]
            rings[row][:, seen % RING] = self.slots[row, seen] + offsets[:, None]
        device = self.backend.device
        slots = self.of_tokens(self.slots, entries)
        rows, starts, lengths = np.array(entries, np.int32).T
        lasts = [last_visible(row, start + i) for row, start, length in entries for i in range(length)]
        return Batch(
            table=table.to(device),
            positions=self.of_tokens(self.rope_rows, entries).to(device),
            slots=slots.to(device),
            rows=rows,
            starts=starts,
            lengths=lengths,
            num_decodes=sum(entry in DECODES for entry in entries),
            shared_prefixes=[(SHARED, np.array(shared, np.int32))] if shared else [],
            windows=Windows(rings.to(device), (slots[:, None] + offsets).to(device)),
            last_visible=np.array(lasts, np.int32) if with_images else None,
        )

    def of_tokens(self, values, entries):
        return torch.cat([values[row, start : start + length] for row, start, length in entries])

    def store(self, backend, entries, **options):
        layer = self.layer
        plan = backend.plan(self.batch(entries, **options), layer.heads)
        qkv = self.of_tokens(self.qkv, entries)
        if not layer.stores:
            qkv = qkv[:, : layer.heads.num_query]
        qkv = qkv.flatten(1).contiguous().to(backend.device, backend.activation_dtype)
        return backend.rope_store(qkv, self.rope, None, 0.0, self.pool, plan, None, layer), plan

    def step(self, entries, **options):
        q, plan = self.store(self.backend, entries, **options)
        return self.backend.attend(q, self.pool, plan, self.layer).cpu()

    def naive(self, entries):
        return torch.cat([self._naive_entry(*entry) for entry in entries])

    def _naive_entry(self, row, start, length):
        heads = self.layer.heads
        q, k, v = self.qkv[row].double().split([heads.num_query, heads.num_kv, heads.num_kv], 1)
        cos, sin = self.rope.cpu()[self.rope_rows[row], :, None].double().unbind(1)

        def rotated(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        keys = torch.arange(LENGTH)
        queries = keys[start : start + length, None]
        is_seen = keys <= queries
        for first, last in IMAGES if row == 0 and heads.sees_ahead else ():
            is_seen |= (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
        is_seen &= keys > queries - (heads.window or LENGTH)

        group = heads.num_query // heads.num_kv
        scores = torch.einsum("qhd,khd->hqk", rotated(q)[queries[:, 0]], rotated(k).repeat_interleave(group, 1))
        weights = (scores / heads.size**0.5).exp() * is_seen
        total = weights.sum(-1, keepdim=True)
        if self.layer.sinks is not None:
            total += self.layer.sinks.cpu().double().exp()[:, None, None]
        return torch.einsum("hqk,khd->qhd", weights / total, v.repeat_interleave(group, 1)).flatten(1).float()

    def check(self, entries, **options):
        assert_close(self.step(entries, **options), self.naive(entries), self.backend.activation_dtype)


def causal(layer):
    return replace(layer, heads=replace(layer.heads, sees_ahead=False))


@each_layer
@pytest.mark.parametrize("backend", ALL, indirect=True)
def test_queries_see_their_whole_image_and_no_further(backend, layer):
    problem = Problem(backend, layer)
    problem.check([*DECODES, ALL_LATE_IMAGES], shared=[0, 1])
    problem.check([(1, 5, 3), (0, 0, 12)])
    problem.check([FEW_QUERIES])


@pytest.mark.parametrize("backend", ALL, indirect=True)
def test_other_heads_stay_causal_in_a_step_with_images(backend):
    Problem(backend, causal(FULL)).check([(0, 0, 12)])


@pytest.mark.parametrize("backend", ALL, indirect=True)
def test_a_layer_that_stores_nothing_sees_beyond_its_entries_in_int8_kv(backend):
    problem = Problem(backend, WINDOW, torch.int8)
    problem.layer = replace(problem.layer, stores=False)
    actual, expected = problem.step(ENDS_INSIDE), problem.naive(ENDS_INSIDE)
    assert ((actual - expected).norm(dim=1) < 0.04 * expected.norm(dim=1)).all()


@each_layer
@pytest.mark.parametrize("backend", EXACT, indirect=True)
def test_a_token_has_the_same_bits_wherever_its_entry_starts_and_in_any_batch(backend, layer):
    problem = Problem(backend, layer)
    whole = problem.step([ALL_LATE_IMAGES])
    assert_close(whole, problem.naive([ALL_LATE_IMAGES]), backend.activation_dtype)
    for entry in HIT_INSIDE, FEW_QUERIES, LAST_OF_IMAGE, ENDS_INSIDE[0]:
        _, start, length = entry
        first = start - ALL_LATE_IMAGES[1]
        others = DECODES if entry == FEW_QUERIES else ()
        actual = problem.step([*others, entry], shared=range(len(others)))
        assert torch.equal(actual[len(others) :], whole[first : first + length])


@each_layer
@pytest.mark.parametrize("backend", EXACT, indirect=True)
def test_text_has_the_bits_of_causal_heads_and_of_a_step_without_images(backend, layer):
    entries = [DECODES[0], (0, 558, 28)]
    tokens = [(row, start + i) for row, start, length in entries for i in range(length)]
    is_causal = torch.tensor([last_visible(row, position) == position for row, position in tokens])
    problem = Problem(backend, layer)
    with_images = problem.step(entries)
    without = problem.step(entries, with_images=False)
    assert torch.equal((with_images == without).all(1), is_causal)
    problem.layer = causal(problem.layer)
    assert torch.equal(problem.step(entries), without)


@pytest.mark.parametrize("backend", ALL, indirect=True)
def test_a_change_to_the_rope_table_counts_from_the_next_step(backend):
    problem = Problem(backend, FULL)
    problem.check([(0, 0, 12)])
    problem.rope.copy_(random_rope(torch.Generator().manual_seed(1)))
    problem.check([(0, 0, 12)])


@pytest.mark.parametrize("backend", [NUMBA], indirect=True)
def test_a_recording_of_text_replays_with_an_image_and_a_changed_rope_table(backend):
    problem = Problem(backend, WINDOW)
    embedding = backend.pack(problem.qkv.flatten(0, 1).flatten(1))

    @backend.replayable
    def forward(tokens, plan):
        qkv = backend.embed(embedding, tokens)
        q = backend.rope_store(qkv, problem.rope, None, 0.0, problem.pool, plan, None, problem.layer)
        return backend.attend(q, problem.pool, plan, problem.layer)

    for row in 1, 0:
        problem.rope.copy_(random_rope(torch.Generator().manual_seed(1 + row)))
        plan = backend.plan(problem.batch([(row, 0, 12)], with_images=row == 0), WINDOW.heads)
        actual = forward(row * LENGTH + torch.arange(12, dtype=torch.int32), plan)
        assert_close(actual, problem.naive([(row, 0, 12)]), torch.float32)


@pytest.mark.skipif(not ON_CARD, reason="needs a CUDA card")
@pytest.mark.parametrize("backend", [on_triton(False)], indirect=True)
def test_a_graph_of_text_replays_with_an_image_and_a_changed_rope_table(backend):
    problem = Problem(backend, FULL)
    text, image = [(1, 0, 12)], [(0, 0, 12)]
    fixed = problem.batch(text, with_images=False)
    qkv = problem.of_tokens(problem.qkv, image).flatten(1).to(DEVICE, backend.activation_dtype)
    plan = backend.plan(fixed, FULL.heads)

    def forward():
        return backend.attend(backend.rope_store(qkv, problem.rope, None, 0.0, problem.pool, plan), problem.pool, plan)

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()

    problem.rope.copy_(random_rope(torch.Generator().manual_seed(1)))
    batch = problem.batch(image)
    for name in "table", "positions", "slots":
        getattr(fixed, name).copy_(getattr(batch, name))
    backend.plan(batch, FULL.heads)
    graph.replay()
    assert_close(replayed.cpu(), problem.naive(image), backend.activation_dtype)
